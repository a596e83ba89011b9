"""Accepts a chat service's authenticated events, which come by webhook, socket or polling."""

import asyncio
import contextlib
import logging
import re
import time
from functools import partial
from typing import NamedTuple

from cerco.gateway.audit import Trail
from cerco.gateway.channels.announcer import Announcer
from cerco.gateway.channels.chats import Chats
from cerco.gateway.channels.outbox import Outbox
from cerco.gateway.channels.service import Bounce, ButtonPress, ChatMessage, Service, require_recent
from cerco.gateway.database import StorageError
from cerco.gateway.identity.caller import Caller, account_on
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.rates import Throttle
from cerco.gateway.refusal import Refusal, restored
from cerco.gateway.turns.decisions import Decisions
from cerco.gateway.turns.inbox import Inbox
from cerco.gateway.turns.runner import TurnRunner
from cerco.gateway.turns.threads import Threads

_VERDICT = re.compile(r"(?is)\s*[/!]?(approve|reject) +([0-9a-f]{16})(?:\s+(.*))?")
_LONGEST_PAUSE = 60
_SHORTEST_ROUND = 0.2

log = logging.getLogger(__name__)


class IntakeResult(NamedTuple):
    accepted: int
    refusals: list[Refusal]

    @property
    def busy(self) -> Refusal | None:
        """The services send again whatever is not acknowledged, which helps only in this case."""
        return next((each for each in self.refusals if each.status in (429, 503)), None)


class Intake:
    def __init__(
        self,
        pipeline: Pipeline,
        chats: Chats,
        throttle: Throttle,
        inbox: Inbox,
        threads: Threads,
        runner: TurnRunner,
        decisions: Decisions,
        announcer: Announcer,
        outbox: Outbox,
    ) -> None:
        self._pipeline, self._chats, self._throttle = pipeline, chats, throttle
        self._inbox, self._threads, self._runner = inbox, threads, runner
        self._decisions, self._announcer, self._outbox = decisions, announcer, outbox
        self._listeners: list[asyncio.Task[None]] = []
        self.deaf_since: dict[str, float] = {}  # for each channel whose connection is failing

    async def take(self, name: str, body: bytes, *, may_defer: bool = True) -> IntakeResult | str:
        """Each event is on disk when this returns. Text is the answer to a challenge.

        Without `may_defer`, a sender who is over a limit is told so, and not left to a redelivery.
        """
        trail = Trail("webhook", name, records_success=False, passed={"tenant"})
        try:
            with self._pipeline.audit.following(trail):
                self._pipeline.tenant.check()
                events = await self._chats.named(name).read(body)
        except Refusal as refusal:
            return IntakeResult(0, [refusal])
        if isinstance(events, str):
            return events
        accepted, refusals = 0, []
        for event in events:
            try:
                service = self._chats.named(name)
                if isinstance(event, Bounce):
                    self._outbox.bounce(name, event)
                elif isinstance(event, ButtonPress):
                    await service.acknowledge(event)
                    self._decide(name, service, event)
                    accepted += 1
                else:
                    accepted += self._receive(name, service, event)
            except Refusal as refusal:
                if refusal.status == 429 and not may_defer:
                    apology = self._pipeline.current.config.wording()("unanswered")
                    if refusal.code != "rate_limited" and isinstance(event, ChatMessage):
                        self._outbox.say(name, event.address, apology)
                    refusal.status = 403
                refusals.append(refusal)
        return IntakeResult(accepted, refusals)

    async def listen(self) -> None:
        """Connects to the services that need no webhook, in place of any earlier connection."""
        await self.stop()
        self._listeners = [
            asyncio.create_task(self._keep_listening(name, service))
            for name, service in self._chats.services.items()
            if service.listens
        ]

    async def stop(self) -> None:
        for listener in self._listeners:
            listener.cancel()
        await asyncio.gather(*self._listeners, return_exceptions=True)
        self.deaf_since.clear()

    async def _keep_listening(self, name: str, service: Service) -> None:
        failures = 0
        while True:
            started, pause = time.monotonic(), 0.0
            # A connection that lasts is in order, whether or not anything arrives on it.
            recovery = asyncio.get_running_loop().call_later(45, self.deaf_since.pop, name, None)
            try:
                await service.listen(partial(self._is_taken, name))
                failures = 0
                self.deaf_since.pop(name, None)
            except Exception as error:
                failures = 1 if time.monotonic() - started > _LONGEST_PAUSE else failures + 1
                pause = getattr(error, "retry_after", None) or min(_LONGEST_PAUSE, failures**2 / 2)
                self.deaf_since.setdefault(name, time.monotonic())
                is_expected = isinstance(error, Refusal)
                log.warning("%s cannot be heard: %s", name, error, exc_info=not is_expected)
            finally:
                recovery.cancel()
            await asyncio.sleep(max(pause, started + _SHORTEST_ROUND - time.monotonic()))

    async def _is_taken(self, name: str, body: bytes) -> bool:
        """A connection has one queue of events, so putting one off would hold up everyone's."""
        try:
            taken = await self.take(name, body, may_defer=False)
        except StorageError:
            return False
        except Exception:
            log.exception("an event from %s was passed over", name)
            return True
        return isinstance(taken, str) or taken.busy is None

    def _receive(self, name: str, service: Service, message: ChatMessage) -> bool:
        """Handles a message, and gives False if it was not addressed to the gateway."""
        pipeline, text = self._pipeline, self._pipeline.current.secrets.redact(message.text)
        if _VERDICT.fullmatch(text):
            require_recent(message.sent, service.oldest)
            address = message.address if message.is_group else service.address_of(message.sender)
            self._decide(name, service, ButtonPress(message.id, message.sender, text, address))
            return True
        line = partial(self._threads.add, name, message.conversation, message.id, message.sender)
        if not self._is_addressed(name, service, message):
            with contextlib.suppress(Refusal):
                require_recent(message.sent, service.oldest)
                account_on(service.channel, [message.sender])
                line(text)
            return False
        trail = Trail("message", caller=Caller("", name, message.sender), passed={"tenant"})
        with pipeline.audit.following(trail), pipeline.database.transaction(synced=True):
            require_recent(message.sent, service.oldest)
            self._identify(trail, service, message.conversation.partition("/")[0])
            self._inbox.note_event(name, message.id)
            session = pipeline.open(trail, message.conversation, is_group=message.is_group)
            if message.is_group:
                line(text, session=session.id)
            files = [each._asdict() for each in message.attachments]
            turn = self._inbox.accept(
                session, message.sender, text, address=message.address, attachments=files
            )
            trail.target = str(turn.id)
            self._outbox.release(name, message.address)
            if message.sent < pipeline.database.one("SELECT amnesia_until FROM owner")[0]:
                self._runner.fail(turn, session, restored())
        self._runner.start(turn)
        return True

    def _is_addressed(self, name: str, service: Service, message: ChatMessage) -> bool:
        if message.addressee == "bot" or service.channel.answers == "all":
            return True
        is_follow_up = message.addressee == "thread" and service.channel.answers == "addressed"
        return is_follow_up and self._pipeline.sessions.is_open_in(name, message.conversation)

    def _identify(self, trail: Trail, service: Service, chat: str | None) -> None:
        channel, sender = trail.caller.channel, trail.caller.sender
        trail.caller = Caller(account_on(service.channel, [sender]), channel, sender, chat=chat)
        self._throttle.count(trail)

    def _decide(self, name: str, service: Service, press: ButtonPress) -> None:
        """Whoever pressed hears what came of it, unless the channel does not know them at all."""
        if (verdict := _VERDICT.fullmatch(press.value)) is None:
            return
        pipeline, action, number = self._pipeline, verdict[1].lower(), verdict[2].lower()
        say = pipeline.current.config.wording()
        answer = partial(self._outbox.say, name, press.address)
        trail = Trail(action, number, Caller("", name, press.sender), passed={"tenant"})
        try:
            with pipeline.audit.following(trail), pipeline.database.transaction(synced=True):
                self._identify(trail, service, None)
                self._inbox.note_event(name, press.id)
                approval = self._decisions.decide(
                    trail, number, is_approved=action == "approve", reason=verdict[3] or ""
                )
                about = {"session": approval.session, "approval": number}
                told = self._outbox.addresses_told_of(number, approval.session)
                if action == "approve":
                    answer(say("you_approved", id=number), **about)
                elif (name, press.address) not in told:
                    answer(self._announcer.standing_of(approval), session=approval.session)
                self._outbox.release(name, press.address)
        except Refusal as refusal:
            if not trail.caller.account or refusal.code in ("duplicate", "rate_limited"):
                raise
            with pipeline.database.transaction():
                self._inbox.note_event(name, press.id)
                if refusal.status == 409:
                    approval = pipeline.approvals.get(number)
                    answer(self._announcer.standing_of(approval), session=approval.session)
                else:
                    answer(
                        f"{say('not_decided', id=number)} {say('reason', reason=refusal.reason)}"
                    )
            refusal.status = 403  # they have been told, so the service need not deliver it again
            raise
