"""The tasks that a running gateway repeats in the background, each at its own interval."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cerco.gateway.audit import Trail, verify
from cerco.gateway.channels.outbox import Outbox
from cerco.gateway.channels.service import DAY, REMEMBERED
from cerco.gateway.database import StorageError
from cerco.gateway.health import Health
from cerco.gateway.layers.workspace import clear_session
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.quota import DiskMeter
from cerco.gateway.refusal import Refusal
from cerco.gateway.turns.decisions import Decisions
from cerco.gateway.turns.inbox import Inbox
from cerco.gateway.turns.threads import Threads

_POSTING_INTERVAL = 0.25
_CLEARING_INTERVAL = 2
_MEASURING_INTERVAL = 5
_PRUNING_INTERVAL = 600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Housekeeping:
    pipeline: Pipeline
    inbox: Inbox
    threads: Threads
    outbox: Outbox
    decisions: Decisions
    health: Health
    meter: DiskMeter = field(default_factory=DiskMeter)

    async def run(self) -> None:
        def at_most(seconds: float) -> Callable[[], float]:
            current = self.pipeline.current
            return lambda: min(seconds, current.limits.sandbox_idle, current.limits.session_expiry)

        await asyncio.gather(
            _repeat(self._post, lambda: 0),
            _repeat(self._clear_ended_sessions, at_most(_CLEARING_INTERVAL)),
            _repeat(self._end_oversized_sessions, at_most(_MEASURING_INTERVAL)),
            _repeat(self._prune, lambda: _PRUNING_INTERVAL),
            _repeat(self._verify_audit, lambda: DAY),
        )

    async def _post(self) -> None:
        self.pipeline.database.catch_up()
        self.decisions.tell()
        self.outbox.wanted.clear()
        self.outbox.send_due()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POSTING_INTERVAL):
                await self.outbox.wanted.wait()

    async def _clear_ended_sessions(self) -> None:
        pipeline = self.pipeline
        pipeline.sandboxes.reap_idle()
        for session in pipeline.sessions.to_clear():
            pipeline.approvals.expire_in(session)
            await pipeline.sandboxes.close(session.id)
            await asyncio.to_thread(clear_session, pipeline.current.config, session.id)
            pipeline.sessions.mark_cleared(session)

    async def _end_oversized_sessions(self) -> None:
        sessions, limit = self.pipeline.sessions, self.pipeline.current.limits.session_size
        with contextlib.ExitStack() as stack:
            folders = self.pipeline.sandboxes.folders(stack)
            reasons = await self.meter.sessions_to_end(folders, limit)
        for session_id, reason in reasons.items():
            if session := sessions.find(session_id):
                trail = Trail("end", "", session.caller(session.opener), session.agent, session.id)
                with contextlib.suppress(Refusal), self.pipeline.audit.following(trail):
                    sessions.end(session)
                    raise Refusal("workspace", "session_too_large", reason)

    async def _prune(self) -> None:
        now, retention = time.time(), self.pipeline.current.limits.retention
        while self.pipeline.audit.forget_before(now - retention):
            await asyncio.sleep(0.1)
        self.pipeline.sessions.forget_before(now - retention)
        self.inbox.forget_events_before(now - REMEMBERED)
        self.threads.forget_before(now - min(retention, REMEMBERED))
        self.outbox.tidy(retention)

    async def _verify_audit(self) -> None:
        verdict = await asyncio.to_thread(verify, self.pipeline.current.config.folder)
        self.health.audit_problems = verdict.problems
        if verdict.problems:
            log.error("the audit trail was tampered with: %s", "; ".join(verdict.problems))


async def _repeat(chore: Callable[[], Awaitable[None]], interval: Callable[[], float]) -> None:
    is_failing = False
    while True:
        try:
            await chore()
            is_failing = False
        except Exception as error:
            if not is_failing:  # said once, since a log may share the disk that is full
                is_expected = isinstance(error, StorageError)
                log.error("housekeeping failed: %s", error, exc_info=not is_expected)
            is_failing = True
        await asyncio.sleep(min(max(interval(), 1), 60) if is_failing else interval())
