"""Erasing an approver's name and reasons from the requests of other people.

A reason is copied when it is given: into the turn that tells the requester, into the refusal of a
repeated call, and from those into posts, a group's thread, a summary and the audit trail.
"""

import json
import re

from cerco.gateway import jsontext
from cerco.gateway.approvals import ApprovalRecord
from cerco.gateway.audit_chain import Chain
from cerco.gateway.database import Database
from cerco.gateway.turns.inbox import Turn

FORGOTTEN = "(forgotten)"


def erase_verdicts(database: Database, chain: Chain, approver: str, channel: str | None) -> int:
    """Gives how many requests they had decided."""
    # Only the audit trail has an approver's channel. Where it has none, the decision counts.
    rows = database.all(
        "SELECT * FROM approvals WHERE approver = ?1 AND coalesce(("
        " SELECT max(audit.channel = ?2) FROM audit"
        " WHERE (audit.session, audit.sender) = (approvals.session, ?1)), 1)",
        *(approver, channel),
    )
    for approval in (ApprovalRecord(*row) for row in rows):
        _erase_from_notices(database, approval, approver)
        if approval.reason:
            _erase_reason(database, chain, approval, approval.reason)
        database.update("approvals", approval.id, approver=FORGOTTEN, reason=None)
    return len(rows)


def _erase_from_notices(database: Database, approval: ApprovalRecord, approver: str) -> None:
    """A notice ends with the approver's name. Earlier in it, the same digits may be an amount."""
    rows = database.all(
        "SELECT * FROM outbox WHERE turn IS NULL AND created >= ?1 AND instr(post, ?2)"
        " AND (session = ?3 OR session IS NULL)",
        *(approval.decided, approval.id, approval.session),
    )
    for row in rows:
        post = jsontext.parse_own(row["post"])
        before, name, after = post["text"].rpartition(approver)
        text = before + FORGOTTEN + after if name else after
        post["text"] = _without(approval.reason, text) if approval.reason else text
        database.update("outbox", row["id"], post=jsontext.canonical(post))


def _erase_reason(database: Database, chain: Chain, approval: ApprovalRecord, reason: str) -> None:
    rows = database.all(
        "SELECT * FROM turns WHERE session = ?1 AND coalesce(answered, ?2) >= ?2"
        " AND (approval = ?3 OR instr(steps, ?3))",
        *(approval.session, approval.decided, approval.id),
    )
    for turn in map(Turn.of, rows):
        _erase_from_turn(database, turn, approval, reason)
        _erase_from_reply(database, turn, approval.channel, reason)
    database.run("DELETE FROM summaries WHERE session = ?", approval.session)
    sql = "SELECT * FROM audit WHERE session = ? AND time >= ? AND code = 'approval_rejected'"
    for entry in database.all(sql, approval.session, approval.decided):
        chain.amend(dict(entry), reason=_without(reason, entry["reason"]))


def _erase_from_turn(database: Database, turn: Turn, approval: ApprovalRecord, reason: str) -> None:
    if turn.approval == approval.id:
        turn.text = turn.text.replace(f" Their reason: {reason}]", "]")
    for action in turn.actions:
        if action.get("reason") == reason:
            action["reason"] = None
    for step in turn.steps:
        # This is the provider's own form of the step, with the model's reasoning about the words.
        step.pop("native", None)
        if step.get("content"):
            step["content"] = _without(reason, step["content"])
    database.update(
        "turns",
        turn.id,
        text=turn.text,
        reply=turn.reply and _without(reason, turn.reply),
        notice=turn.notice and _without(reason, turn.notice),
        actions=jsontext.canonical(turn.actions),
        steps=jsontext.canonical(turn.steps),
    )


def _erase_from_reply(database: Database, turn: Turn, channel: str, reason: str) -> None:
    """A long reply is posted in pieces that may split the reason, so those that were sent go."""
    posts = "FROM outbox WHERE (session, turn) = (?, ?)"
    database.run(f"DELETE {posts} AND state = 'done'", turn.session, turn.id)
    for row in database.all(f"SELECT * {posts}", turn.session, turn.id):
        post = jsontext.parse_own(row["post"])
        if "text" in post:
            post["text"] = _without(reason, post["text"])
            database.update("outbox", row["id"], post=jsontext.canonical(post))
    where, key = "WHERE (channel, id) = (?, ?)", (channel, f"reply {turn.id}")
    if line := database.one(f"SELECT text FROM thread_lines {where}", *key):
        database.run(f"UPDATE thread_lines SET text = ? {where}", _without(reason, line[0]), *key)


def _without(words: str, text: str) -> str:
    """A tool's result holds the words as JSON, and a reason of "no" must leave "not" alone."""
    escaped = (jsontext.canonical(words)[1:-1], json.dumps(words)[1:-1])
    spellings = "|".join(map(re.escape, (*escaped, words)))
    return re.sub(rf"(?<![A-Za-z0-9])(?:{spellings})(?![A-Za-z0-9])", FORGOTTEN, text)
