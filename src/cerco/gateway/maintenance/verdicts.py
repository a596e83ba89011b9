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
_SHORTEST_SEARCHED = 20  # a shorter reason, such as "no" or "99", may occur in any text by chance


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
        receipt, mark, rest = _without_last(approver, post["text"]).rpartition(f" ({approval.id}")
        post["text"] = _without_last(approval.reason, receipt) + mark + rest
        database.update("outbox", row["id"], post=jsontext.canonical(post))


def _erase_reason(database: Database, chain: Chain, approval: ApprovalRecord, reason: str) -> None:
    rows = database.all(
        "SELECT * FROM turns WHERE session = ?1 AND coalesce(answered, ?2) >= ?2"
        " AND (approval = ?3 OR instr(steps, ?3))",
        *(approval.session, approval.decided, approval.id),
    )
    for turn in map(Turn.of, rows):
        receipt = _erase_from_turn(database, turn, approval, reason)
        _erase_from_reply(database, turn, approval.channel, reason, receipt)
    database.run("DELETE FROM summaries WHERE session = ?", approval.session)
    sql = "SELECT * FROM audit WHERE session = ? AND time >= ? AND code = 'approval_rejected'"
    for entry in database.all(sql, approval.session, approval.decided):
        chain.amend(dict(entry), reason=_without(reason, entry["reason"]))


def _erase_from_turn(database: Database, turn: Turn, approval: ApprovalRecord, reason: str) -> str:
    """Gives the receipt that ended with the reason, if the turn has one."""
    receipt, lines = "", (turn.notice or "").split("\n")
    if turn.approval == approval.id:
        turn.text = turn.text.replace(f" Their reason: {reason}]", "]")
        # A notice ends with one line for each action.
        for line, action in enumerate(turn.actions, len(lines) - len(turn.actions)):
            if action.get("reason") == reason:
                action["reason"] = None
                receipt = lines[line] if line >= 0 else ""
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
        notice=turn.notice and _without(reason, turn.notice, receipt),
        actions=jsontext.canonical(turn.actions),
        steps=jsontext.canonical(turn.steps),
    )
    return receipt


def _erase_from_reply(
    database: Database, turn: Turn, channel: str, reason: str, receipt: str
) -> None:
    """A long reply is posted in pieces that may split the reason, so those that were sent go."""
    posts = "FROM outbox WHERE (session, turn) = (?, ?)"
    database.run(f"DELETE {posts} AND state = 'done'", turn.session, turn.id)
    for row in database.all(f"SELECT * {posts}", turn.session, turn.id):
        post = jsontext.parse_own(row["post"])
        if "text" in post:
            post["text"] = _without(reason, post["text"], receipt)
            database.update("outbox", row["id"], post=jsontext.canonical(post))
    where, key = "WHERE (channel, id) = (?, ?)", (channel, f"reply {turn.id}")
    if line := database.one(f"SELECT text FROM thread_lines {where}", *key):
        text = _without(reason, line[0], receipt)
        database.run(f"UPDATE thread_lines SET text = ? {where}", text, *key)


def _without_last(words: str | None, text: str) -> str:
    return FORGOTTEN.join(text.rsplit(words, 1)) if words else text


def _without(reason: str, text: str, receipt: str = "") -> str:
    """A short reason goes only from the gateway's own phrases. A tool's result holds it as JSON."""
    text = text.replace(receipt, _without_last(reason, receipt))
    escaped = (jsontext.canonical(reason)[1:-1], json.dumps(reason)[1:-1])
    spellings = "|".join(map(re.escape, (*escaped, reason)))
    if len(reason) >= _SHORTEST_SEARCHED:
        return re.sub(spellings, FORGOTTEN, text)
    quoted = rf'(rejected this call\. |Their reason: )(?:{spellings})(?=[\\"\]]|$)'
    return re.sub(quoted, rf"\1{FORGOTTEN}", text)
