"""Posts to chats, kept on disk until their service has taken them.

Each address gets its posts in order. A post is "queued", then "sending", and ends as one of:

- "done";
- "undelivered": the service refused it for good, or for three days;
- "unconfirmed": the service may have taken it. It is not sent again, because a second "Done"
  would read as a second payment.

WhatsApp refuses to reach someone who has not written for a day. Such a post is "held" for them.

A post that WhatsApp takes, and later reports as failed for now, is sent again up to ten times.
"""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from cerco.gateway import jsontext
from cerco.gateway.audit import Trail
from cerco.gateway.channels.chats import Chats
from cerco.gateway.channels.service import DAY, Bounce, Post, pieces
from cerco.gateway.database import StorageError
from cerco.gateway.identity.caller import Caller
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.refusal import Json, Refusal

_MOST_AT_ONCE = 64
_PATIENCE = 3 * DAY
_LONGEST_PAUSE = 300
_MOST_BOUNCES = 10
# A wrong token is among them, because a reload can put it right.
_NOT_TAKEN = ("unreachable", "rate_limited", "unauthorized", "unavailable", "timeout")

log = logging.getLogger(__name__)


class Outbox:
    def __init__(self, pipeline: Pipeline, chats: Chats) -> None:
        self._pipeline, self._database, self._chats = pipeline, pipeline.database, chats
        self._sending: dict[tuple[str, str], asyncio.Task[None]] = {}
        self.wanted = asyncio.Event()  # there may be something to send

    def say(self, channel: str, address: Json, text: str, **about: Any) -> None:
        for piece in pieces(text):
            self.add(channel, address, {"text": piece}, **about)

    def add(self, channel: str, address: Json, post: Json, **about: Any) -> None:
        """`about` names its session, and its turn or approval."""
        now = time.time()
        self._database.insert(
            "outbox",
            channel=channel,
            address=jsontext.canonical(address),
            post=jsontext.canonical(post),
            state="queued",
            attempts=0,
            due=now,
            created=now,
            **about,
        )
        self.wanted.set()

    def send_due(self) -> None:
        rows = self._database.all(
            "SELECT * FROM outbox WHERE due <= ? AND id IN ("
            " SELECT min(id) FROM outbox WHERE state = 'queued' GROUP BY channel, address)"
            " ORDER BY id LIMIT ?",
            *(time.time(), 2 * _MOST_AT_ONCE),
        )
        for row in rows:
            lane = (row["channel"], row["address"])
            if lane not in self._sending and len(self._sending) < _MOST_AT_ONCE:
                with self._database.transaction(synced=True):
                    attempts = row["attempts"] + 1
                    self._database.update("outbox", row["id"], state="sending", attempts=attempts)
                self._sending[lane] = asyncio.create_task(self._deliver(row))

    def bounce(self, channel: str, bounce: Bounce) -> None:
        row = self._database.one(
            "SELECT * FROM outbox WHERE channel = ? AND state IN ('sending', 'done', 'unconfirmed')"
            " AND (remote_id = ? OR id = ? AND remote_id IS NULL)",
            *(channel, bounce.remote_id, bounce.post),
        )
        if row is None:
            return
        state = {"retry": "queued", "hold": "held", "give up": "undelivered"}[bounce.then]
        if row["attempts"] >= _MOST_BOUNCES:
            state = "undelivered"
        refusal = Refusal("external", "reply_bounced", f"it was not delivered: {bounce.problem}")
        with contextlib.suppress(Refusal), self._pipeline.audit.following(self._trail(row)):
            raise refusal
        self._settle(row, row["state"], state, problem=refusal.reason, due=_next_attempt(row, None))

    def release(self, channel: str, address: Json) -> None:
        """Queues the held posts for this address again, because its recipient has written."""
        self._database.run(
            "UPDATE outbox SET state = 'queued', due = 0"
            " WHERE (state, channel, address) = (?, ?, ?)",
            *("held", channel, jsontext.canonical(address)),
        )

    def addresses_told_of(self, approval: str, session: str) -> list[tuple[str, Json]]:
        sql = "SELECT DISTINCT channel, address FROM outbox WHERE (session, approval) = (?, ?)"
        rows = self._database.all(sql, session, approval)
        return [(row["channel"], jsontext.parse_own(row["address"])) for row in rows]

    def recover(self) -> None:
        for row in self._database.all("SELECT * FROM outbox WHERE state = 'sending'"):
            self._settle(row, "sending", "unconfirmed", problem="the gateway stopped meanwhile")

    def tidy(self, retention: float) -> None:
        sql = "SELECT * FROM outbox WHERE state = 'held' AND created < ?"
        for row in self._database.all(sql, time.time() - _PATIENCE):
            self._settle(row, "held", "undelivered")
        self._database.run(
            "DELETE FROM outbox WHERE state IN ('done', 'undelivered', 'unconfirmed')"
            " AND created < ?",
            time.time() - retention,
        )

    async def stop(self, patience: float) -> None:
        """Replies that are ready get their chance. The rest wait for the next start."""
        with contextlib.suppress(TimeoutError, StorageError):
            async with asyncio.timeout(patience):
                self.send_due()
                while self._sending:
                    await asyncio.wait(self._sending.values())
                    self.send_due()
        for task in (left := list(self._sending.values())):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _deliver(self, row: sqlite3.Row) -> None:
        settle = partial(self._settle, row, "sending")
        ending: Callable[[], None] = partial(settle, "unconfirmed", problem="it was cut short")
        try:
            with self._pipeline.audit.following(self._trail(row)) as trail:
                remote_id = await self._send(row, trail)
                ending = partial(settle, "done", remote_id=remote_id, problem=None)
        except Refusal as refusal:
            problem = self._pipeline.current.secrets.redact(refusal.reason)
            due = _next_attempt(row, refusal.retry_after)
            ending = partial(settle, _state_after(row, refusal), problem=problem, due=due)
        except Exception:
            log.exception("a post to %s failed", row["channel"])
        finally:
            del self._sending[row["channel"], row["address"]]
            self._database.eventually(ending)
            self.wanted.set()

    async def _send(self, row: sqlite3.Row, trail: Trail) -> str | None:
        pipeline, post = self._pipeline, jsontext.parse_own(row["post"])
        if row["turn"]:
            pipeline.enter(trail, row["session"], live=False)
        if "buttons" in post and pipeline.approvals.get(row["approval"]).standing != "pending":
            return None  # it was decided while this waited
        file = pipeline.files.offered(row["session"], post["file"]) if "file" in post else None
        address, text = jsontext.parse_own(row["address"]), post.get("text", "")
        service = self._chats.named(row["channel"])
        buttons, is_exact = post.get("buttons", []), row["approval"] is not None
        remote_id = await service.send(Post(row["id"], address, text, buttons, file, is_exact))
        trail.passed.add("external")
        return remote_id

    def _trail(self, row: sqlite3.Row) -> Trail:
        address = jsontext.parse_own(row["address"])
        session = self._pipeline.sessions.find(row["session"] or "")
        if session is None:
            return Trail("notify", "", Caller("", row["channel"], ""), arguments=address)
        if not row["turn"]:
            caller = Caller(session.account, row["channel"], "")
            return Trail(
                "notify", row["approval"] or "", caller, session.agent, session.id, address
            )
        turn = self._database.one("SELECT sender FROM turns WHERE id = ?", row["turn"])
        caller = session.caller(turn["sender"] if turn else "")
        return Trail("reply", str(row["turn"]), caller, session.agent, session.id, address)

    def _settle(self, row: sqlite3.Row, before: str, state: str, **more: Any) -> None:
        """Moves a post from `before` to `state`, unless the service has reported on it since."""
        with self._database.transaction():
            sql = "SELECT 1 FROM outbox WHERE (id, state) = (?, ?)"
            if not self._database.one(sql, row["id"], before):
                return
            self._database.update("outbox", row["id"], state=state, **more)
            if state in ("undelivered", "unconfirmed"):
                log.warning("a post to %s is %s: %s", row["channel"], state, more.get("problem"))
            if not row["turn"]:
                return
            post = jsontext.parse_own(row["post"])
            if state == "undelivered" and "file" in post:
                about = {"session": row["session"], "turn": row["turn"]}
                self.say(row["channel"], jsontext.parse_own(row["address"]), post["else"], **about)
            sql = "SELECT DISTINCT state FROM outbox WHERE (session, turn) = (?, ?)"
            states = {x["state"] for x in self._database.all(sql, row["session"], row["turn"])}
            worst = next((x for x in ("undelivered", "unconfirmed") if x in states), "done")
            is_waiting = states & {"queued", "sending", "held"}
            self._database.update("turns", row["turn"], state="answered" if is_waiting else worst)


def _state_after(row: sqlite3.Row, refusal: Refusal) -> str:
    if refusal.code == "outside_window":
        return "held"
    is_busy = refusal.service_status == 503  # which says that it did not begin
    if refusal.may_have_run and not is_busy:
        return "unconfirmed"
    may_pass = is_busy or refusal.code in _NOT_TAKEN
    return "queued" if may_pass and time.time() < row["created"] + _PATIENCE else "undelivered"


def _next_attempt(row: sqlite3.Row, asked: float | None) -> float:
    own = min(_LONGEST_PAUSE, 2 ** min(row["attempts"], 10) / 2)
    return time.time() + float(max(own, asked or 0))
