"""Telling approvers in their chats that a request waits, and later what became of it."""

import time

from cerco.gateway import jsontext, outcomes, safe_text
from cerco.gateway.approvals import ApprovalRecord
from cerco.gateway.channels.chats import Chats
from cerco.gateway.channels.outbox import Outbox
from cerco.gateway.channels.service import pieces
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.refusal import Json

_BESIDE_BUTTONS = 1000  # WhatsApp takes the least, 1,024
_LONGEST_ARGUMENTS = 3000


class Announcer:
    def __init__(self, pipeline: Pipeline, chats: Chats, outbox: Outbox) -> None:
        self._pipeline, self._chats, self._outbox = pipeline, chats, outbox

    def ask(self, approval: ApprovalRecord) -> None:
        """A button that approves stands only under arguments that are shown whole."""
        config = self._pipeline.current.config
        say, number = config.wording(), approval.id
        facts = {key: getattr(approval, key) for key in ("id", "account", "agent", "tool")}
        sender = safe_text.exactly(approval.sender)
        lines = [say("request", **facts, sender=sender, until=_moment(approval.expires))]
        arguments = "\n".join(
            f"{safe_text.exactly(name)}: {safe_text.exactly(value)}"
            for name, value in jsontext.parse_own(approval.arguments).items()
        )
        buttons = [[say("approve"), f"approve {number}"], [say("reject"), f"reject {number}"]]
        if len(arguments) > _LONGEST_ARGUMENTS:
            arguments, buttons = say("request_too_long"), buttons[1:]
        lines.append(arguments)
        if before := self._pipeline.approvals.made_before(approval):
            lines.append(say("request_repeats", when=_moment(before)))
        lines.append(say("request_hint", id=number))
        if config.settings.url:
            lines.append(f"{config.settings.url.rstrip('/')}/console/approvals/{number}")
        *first, last = pieces("\n\n".join(filter(None, lines)), _BESIDE_BUTTONS)
        about = {"session": approval.session, "approval": number}
        for channel, address in self._approvers(approval):
            for text in first:
                self._outbox.add(channel, address, {"text": text}, **about)
            self._outbox.add(channel, address, {"text": last, "buttons": buttons}, **about)

    def close(self, approval: ApprovalRecord) -> None:
        for channel, address in self._outbox.addresses_told_of(approval.id, approval.session):
            about = {"session": approval.session, "approval": approval.id}
            self._outbox.say(channel, address, self.standing_of(approval), **about)

    def standing_of(self, approval: ApprovalRecord) -> str:
        config = self._pipeline.current.config
        if not approval.is_settled:
            return config.wording()("already_approved", id=approval.id, approver=approval.approver)
        receipt = outcomes.receipt(config, approval.agent, approval.action(), config.wording())
        return f"{receipt} ({', '.join(filter(None, [approval.id, approval.approver]))})"

    def _approvers(self, approval: ApprovalRecord) -> list[tuple[str, Json]]:
        """Gives the chats to ask in: each approver's `notify`, or else that account's senders."""
        services, places = self._chats.services, dict[tuple[str, str], None]()
        for name, account in self._pipeline.current.settings.accounts.items():
            if approval.agent not in account.approves or name == approval.account:
                continue
            people = [
                (channel, sender)
                for channel, service in services.items()
                for sender, theirs in service.channel.accounts.items()
                if theirs == name and sender != approval.sender
            ]
            places |= dict.fromkeys(account.notify.items() or people)
        return [(channel, services[channel].address_of(chat)) for channel, chat in places]


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
