"""Working through the inbox: each session's turns in order, and every one to an answer."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from cerco.gateway.audit import Trail
from cerco.gateway.channels.outbox import Outbox
from cerco.gateway.database import StorageError
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.refusal import Refusal
from cerco.gateway.turns.dialogue import Dialogue
from cerco.gateway.turns.inbox import Inbox, Turn
from cerco.gateway.turns.notices import notice_for
from cerco.gateway.turns.threads import Threads

_MOST_AT_ONCE = 64
_DISK_PAUSE = 1

log = logging.getLogger(__name__)


@dataclass(eq=False)
class SessionWatcher:
    """Someone who follows a session as it happens."""

    changed: asyncio.Event = field(default_factory=asyncio.Event)
    turns: set[int] = field(default_factory=set)  # that are new or have ended
    draft: tuple[int, str] | None = None  # a turn, and what its model has written so far


class TurnRunner:
    def __init__(
        self, pipeline: Pipeline, inbox: Inbox, threads: Threads, dialogue: Dialogue, outbox: Outbox
    ) -> None:
        self._pipeline, self._inbox, self._threads = pipeline, inbox, threads
        self._dialogue, self._outbox = dialogue, outbox
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._awaited: dict[int, asyncio.Event] = {}
        self._watchers: dict[str, set[SessionWatcher]] = {}
        self._room = asyncio.Semaphore(_MOST_AT_ONCE)
        self._shares: WeakValueDictionary[Caller, asyncio.Semaphore] = WeakValueDictionary()

    def start(self, turn: Turn) -> None:
        self._announce(turn)
        self.wake(turn.session)

    def wake(self, session: str) -> None:
        if session not in self._workers:
            self._workers[session] = asyncio.create_task(self._work(session))

    async def finished(self, turn: Turn) -> Turn:
        """Waits for the turn to end. It comes back still queued if the disk has failed."""
        if turn.state == "queued":
            await self._awaited.setdefault(turn.id, asyncio.Event()).wait()
        return self._inbox.get(turn.id)

    @contextlib.contextmanager
    def watching(self, session: str) -> Iterator[SessionWatcher]:
        watcher, watchers = SessionWatcher(), self._watchers.setdefault(session, set())
        watchers.add(watcher)
        try:
            yield watcher
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._watchers[session]

    def conclude(self, turn: Turn, session: SessionRecord) -> None:
        """Ends a turn and queues what the person is told, both or neither."""
        config = self._pipeline.current.config
        files = self._pipeline.files.offered_in(session.id, turn.id)
        turn.notice = notice_for(config, session.agent, turn, has_files=bool(files))
        state = turn.state
        turn.state = "answered" if turn.address and (turn.said or files) else "done"
        turn.answered = turn.answered or time.time()
        try:
            with self._pipeline.database.transaction():
                self._inbox.save(turn)
                if turn.address:
                    self._post(turn, session, files)
        except StorageError:
            turn.state = state
            raise
        self._announce(turn)

    def fail(self, turn: Turn, session: SessionRecord, refusal: Refusal) -> None:
        refusal.reason = self._pipeline.current.secrets.redact(refusal.reason)
        self._dialogue.note_unanswered_call(turn, session, refusal.reason)
        turn.refusal = {**refusal.body(), "status": refusal.status}
        self.conclude(turn, session)

    async def stop(self, patience: float) -> None:
        """Gives turns `patience` seconds. Unfinished ones stay in the inbox for the next start."""
        if self._workers:
            await asyncio.wait(self._workers.values(), timeout=patience)
        for worker in (left := list(self._workers.values())):
            worker.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _work(self, session_id: str) -> None:
        try:
            session = self._pipeline.sessions.find(session_id)
            while session and (turn := self._inbox.next_in(session_id)):
                # The share comes first, or a backlog would queue ahead of other senders.
                async with self._share_of(session.caller(turn.sender)), self._room:
                    await self._answer_despite_disk(turn, session)
        except Exception:
            log.exception("the turns of the session %s have stopped", session_id)
        finally:
            del self._workers[session_id]

    def _share_of(self, caller: Caller) -> asyncio.Semaphore:
        """A sender's semaphore lasts while one of their turns holds it or waits for it."""
        share = self._pipeline.current.limits.turns_per_sender
        return self._shares.setdefault(caller, asyncio.Semaphore(share))

    async def _answer_despite_disk(self, turn: Turn, session: SessionRecord) -> None:
        """While the disk fails, the turn waits in memory with all that it has got so far."""
        while True:
            try:
                self._inbox.save(turn)
                await self._answer(turn, session)
                return
            except StorageError:
                pass
            finally:
                self._awaited.pop(turn.id, asyncio.Event()).set()
            await asyncio.sleep(_DISK_PAUSE)

    async def _answer(self, turn: Turn, session: SessionRecord) -> None:
        if turn.refusal:
            self.conclude(turn, session)
            return
        on_draft = partial(self._draft, turn) if session.id in self._watchers else None
        trail = Trail("turn", str(turn.id), session.caller(turn.sender))
        try:
            with self._pipeline.audit.following(trail):
                turn.reply = await self._dialogue.answer(turn, trail, on_draft)
        except Refusal as refusal:
            self.fail(turn, session, refusal)
        except StorageError:
            raise
        except Exception:
            # Left queued, it would fail again at every start and hold up its session.
            log.exception("turn %d failed", turn.id)
            reason = "the turn failed. See the gateway's log."
            self.fail(turn, session, Refusal("session", "turn_failed", reason, 500))
        else:
            self.conclude(turn, session)

    def _post(self, turn: Turn, session: SessionRecord, files: list[dict[str, str]]) -> None:
        say = self._pipeline.current.config.wording(session.agent)
        about = {"session": session.id, "turn": turn.id}
        self._outbox.say(session.channel, turn.address, turn.said, **about)
        for file in files:
            post = {"file": file["id"], "else": say("file_unsent", name=file["name"])}
            self._outbox.add(session.channel, turn.address, post, **about)
        if session.is_group and turn.said:
            self._threads.add(
                session.channel,
                session.conversation,
                f"reply {turn.id}",
                turn.sender,
                turn.said,
                session=session.id,
                speaker=f"the agent {session.agent}",
            )

    def _announce(self, turn: Turn) -> None:
        for watcher in self._watchers.get(turn.session, ()):
            watcher.turns.add(turn.id)
            watcher.changed.set()

    def _draft(self, turn: Turn, text: str) -> None:
        for watcher in self._watchers.get(turn.session, ()):
            watcher.draft = (turn.id, text)
            watcher.changed.set()
