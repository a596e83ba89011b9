"""Approvals: each is for one requester, session, tool and exact arguments, and is used once."""

import secrets
import time
from collections.abc import Collection
from typing import NamedTuple

from cerco.gateway import jsontext
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.listing import ListFilter, joined
from cerco.gateway.refusal import Json, Refusal

_MOST_PENDING = 20  # in one session
LONGEST_REASON = 500


class ApprovalRecord(NamedTuple):
    id: str
    session: str
    turn: int | None  # in which the model asked, if it did
    agent: str
    tool: str
    arguments: str  # canonical JSON
    account: str
    channel: str
    sender: str
    state: str  # "pending", then "rejected", or "approved" and then "used"
    created: float
    expires: float
    approver: str | None = None
    decided: float | None = None
    reason: str | None = None  # the approver's
    outcome: str | None = None  # "running", and then one of `outcomes.Outcome`
    detail: str | None = None
    told: str = "nothing"  # to people in chats: then its "request", and last "all"

    @property
    def requester(self) -> Caller:
        return Caller(self.account, self.channel, self.sender)

    @property
    def standing(self) -> str:
        is_open = self.state in ("pending", "approved")
        return "expired" if is_open and self.expires <= time.time() else self.state

    @property
    def fate(self) -> str:
        """What became of the call, or else of the request."""
        return self.outcome or self.standing

    @property
    def is_settled(self) -> bool:
        return self.fate not in ("pending", "approved", "running")

    def action(self) -> Json:
        """Describes the call for a receipt. A row of an earlier version has no outcome."""
        outcome = dict.fromkeys(("pending", "approved"), "waiting")
        outcome |= dict.fromkeys(("running", "used"), "unknown")
        return {
            "tool": self.tool,
            "arguments": jsontext.parse_own(self.arguments),
            "outcome": outcome.get(self.fate, self.fate),
            "reason": self.reason,
        }

    def is_requested_by(self, caller: Caller) -> bool:
        """One person may reach an account on several channels, or several accounts on one."""
        return caller.account == self.account or caller.sender == self.sender

    def describe(self) -> Json:
        shown = {name: value for name, value in self._asdict().items() if name != "told"}
        return {**shown, "arguments": jsontext.parse_own(self.arguments), "state": self.standing}


class ApprovalStore:
    def __init__(self, database: Database, current: CurrentConfig) -> None:
        self._database, self._current = database, current

    def require(
        self, caller: Caller, session: SessionRecord, tool: str, arguments: Json, turn: int | None
    ) -> ApprovalRecord:
        """Gives the approval for this very call. Without one, it asks for one and refuses."""
        exact, now = jsontext.canonical(arguments), time.time()
        sql = "SELECT * FROM approvals WHERE session = ? AND state != 'used' AND expires > ?"
        live = [ApprovalRecord(*row) for row in self._database.all(sql, session.id, now)]
        same = (x for x in live if (x.requester, x.tool, x.arguments) == (caller, tool, exact))
        if (approval := next(same, None)) is None:
            if sum(each.state == "pending" for each in live) >= _MOST_PENDING:
                reason = f"{_MOST_PENDING} of this session's calls already wait for approval."
                raise Refusal("tool", "too_many_approvals", reason, 429)
            self._check_room(caller, now)
            approval = ApprovalRecord(
                id=secrets.token_hex(8),
                session=session.id,
                turn=turn,
                agent=session.agent,
                tool=tool,
                arguments=exact,
                account=caller.account,
                channel=caller.channel,
                sender=caller.sender,
                state="pending",
                created=now,
                expires=now + self._current.limits.approval_expiry,
            )
            with self._database.transaction(synced=True):
                self._database.insert("approvals", **approval._asdict())
        if approval.state == "approved":
            return approval
        details = {"approval": {"id": approval.id, "expires": approval.expires}}
        if approval.state == "rejected":
            reason = f"an approver rejected this call. {approval.reason or ''}".strip()
            raise Refusal("tool", "approval_rejected", reason, details=details)
        then = "Repeat it once approved." if approval.turn is None else "It runs once approved."
        reason = f"this call waits for an approver. {then}"
        raise Refusal("tool", "approval_required", reason, details=details)

    def _check_room(self, caller: Caller, now: float) -> None:
        """Sessions cost a sender nothing, so a limit for each would not protect the approvers."""
        (count,) = self._database.one(
            "SELECT count(*) FROM approvals WHERE state = 'pending' AND expires > ?"
            " AND (account, channel, sender) = (?, ?, ?)",
            *(now, caller.account, caller.channel, caller.sender),
        )
        if count >= self._current.limits.approvals_per_sender:
            reason = (
                f"{count} of your calls already wait for approval (limits.approvals_per_sender). "
                "Wait for a decision."
            )
            raise Refusal("tool", "too_many_approvals", reason, 429)

    def check_usable(self, approval_id: str) -> None:
        """Refuses a spent or expired approval, since asking again would invite a second write."""
        standing = self.get(approval_id).standing
        if standing == "used":
            reason = "the approved call has been made already, so it is not made again."
            raise Refusal("tool", "approval_used", reason, 409)
        if standing != "approved":
            reason = "the approval expired before the call could be made."
            raise Refusal("tool", "approval_expired", reason, 409)

    def use(self, approval: ApprovalRecord) -> None:
        if not self._spend(approval.id, "running", None):
            raise Refusal("tool", "approval_used", "this approval has been used.", 409)

    def finish(self, approval_id: str, outcome: str, detail: str) -> None:
        self._database.update("approvals", approval_id, outcome=outcome, detail=detail)

    def give_up(self, approval_id: str, detail: str) -> None:
        """Records that a layer refused the approved call, unless the call has been made."""
        self._spend(approval_id, "not_run", detail)

    def recover(self) -> None:
        self._database.run(
            "UPDATE approvals SET outcome = 'unknown', detail = 'the gateway stopped meanwhile'"
            " WHERE outcome = 'running'"
        )

    def decide(
        self, approval: ApprovalRecord, approver: Caller, *, is_approved: bool, reason: str
    ) -> ApprovalRecord:
        if approval.is_requested_by(approver):
            why = "nobody decides their own account's request. Ask another approver."
            raise Refusal("tool", "own_request", why)
        if approval.standing != "pending":
            why = f"this request is already {approval.standing}."
            raise Refusal("tool", f"approval_{approval.standing}", why, 409)
        self._database.update(
            "approvals",
            approval.id,
            state="approved" if is_approved else "rejected",
            approver=approver.sender,
            decided=time.time(),
            reason=self._current.secrets.redact(" ".join(reason.split()))[:LONGEST_REASON] or None,
        )
        return self.get(approval.id)

    def expire_in(self, session: SessionRecord) -> None:
        sql = "UPDATE approvals SET expires = min(expires, ?) WHERE session = ?"
        self._database.run(sql, time.time(), session.id)

    def get(self, approval_id: str) -> ApprovalRecord:
        row = self._database.one("SELECT * FROM approvals WHERE id = ?", approval_id)
        return ApprovalRecord(*row)

    def find(self, approval_id: str, caller: Caller, agents: Collection[str]) -> ApprovalRecord:
        """Finds a request that the caller made, or that belongs to one of these agents."""
        row = self._database.one("SELECT * FROM approvals WHERE id = ?", approval_id)
        if row and (row["agent"] in agents or ApprovalRecord(*row).requester == caller):
            return ApprovalRecord(*row)
        raise Refusal("tool", "approval_not_found", "you have no request with this ID.", 404)

    def made_before(self, approval: ApprovalRecord) -> float | None:
        """When the same call was, or may have been, last made under another approval."""
        (moment,) = self._database.one(
            "SELECT max(coalesce(decided, created)) FROM approvals"
            " WHERE (agent, tool, arguments) = (?, ?, ?) AND id != ?"
            " AND coalesce(outcome, state) IN ('used', 'running', 'done', 'failed', 'unknown')",
            *(approval.agent, approval.tool, approval.arguments, approval.id),
        )
        return float(moment) if moment else None

    def untold(self) -> list[ApprovalRecord]:
        """Gives the requests that are new or decided, of which the chats have yet to hear."""
        rows = self._database.all(
            "SELECT * FROM approvals WHERE told != 'all' AND (told = 'nothing'"
            " OR state != 'pending' OR expires <= ?) ORDER BY created",
            time.time(),
        )
        return [ApprovalRecord(*row) for row in rows]

    def listed(
        self, wanted: ListFilter, *, pending: bool, oldest_first: bool = False
    ) -> tuple[list[ApprovalRecord], bool]:
        rows, has_more = wanted.select(
            self._database,
            "approvals",
            searched=joined(
                *("id", "tool", "arguments", "sender", "approver", "reason", "state", "outcome")
            ),
            dated="created",
            order="created" if oldest_first else "created DESC",
            where="(state = 'pending' AND expires > ?) = ?",
            values=(time.time(), pending),
        )
        return [ApprovalRecord(*row) for row in rows], has_more

    def count_pending(self, agents: Collection[str]) -> int:
        (count,) = self._database.one(
            "SELECT count(*) FROM approvals WHERE told != 'all' AND state = 'pending'"
            " AND expires > ? AND agent IN (SELECT value FROM json_each(?))",
            *(time.time(), jsontext.canonical(list(agents))),
        )
        return int(count)

    def _spend(self, approval_id: str, outcome: str, detail: str | None) -> bool:
        changed = self._database.run(
            "UPDATE approvals SET state = 'used', outcome = ?, detail = ?"
            " WHERE id = ? AND state = 'approved'",
            *(outcome, detail, approval_id),
        )
        return changed.rowcount == 1
