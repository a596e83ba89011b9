"""Whether the gateway can do its work, for /healthz and the metrics."""

import shutil
import time

from cerco.gateway.database import StorageError
from cerco.gateway.metrics import Metrics
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.refusal import Refusal
from cerco.gateway.turns.intake import Intake

_LEAST_DISK = 16 << 20
_LONGEST_SILENCE = 120  # of a channel's connection
_CACHED_SECONDS = 0.5  # anyone may ask, and a check writes
_POST_STATES = ("queued", "held", "undelivered", "unconfirmed")


class Health:
    def __init__(self, pipeline: Pipeline, intake: Intake, metrics: Metrics) -> None:
        self._pipeline, self._intake, self._metrics = pipeline, intake, metrics
        self._checked, self._failing = 0.0, list[str]()
        self.audit_problems: list[str] = []  # as of the last verification

    def failing(self) -> list[str]:
        """Names the checks that fail. It gives no details, since strangers may ask."""
        if time.monotonic() - self._checked > _CACHED_SECONDS:
            checks = {
                "database": self._can_write,
                "disk": self._has_disk,
                "tenant": self._serves_tenant,
                "channels": self._hears_channels,
            }
            self._failing = [name for name, passes in checks.items() if not passes()]
            self._checked = time.monotonic()
        return self._failing

    def measure(self) -> None:
        pipeline, metrics = self._pipeline, self._metrics

        def count(rows: str, *values: str) -> int:
            return int(pipeline.database.one(f"SELECT count(*) FROM {rows}", *values)[0])

        metrics.healthy.set(not self.failing())
        metrics.audit_intact.set(not self.audit_problems)
        metrics.sandboxes.set(len(pipeline.sandboxes))
        metrics.sessions.set(count("sessions WHERE state = 'open'"))
        metrics.turns.set(count("turns WHERE state = 'queued'"))
        metrics.approvals.set(pipeline.approvals.count_pending(pipeline.current.config.agents))
        for state in _POST_STATES:
            metrics.outbox.labels(state).set(count("outbox WHERE state = ?", state))

    def _can_write(self) -> bool:
        try:
            self._pipeline.database.catch_up()
            self._pipeline.database.run("UPDATE owner SET probed = ?", time.time())
        except StorageError:
            return False
        return True

    def _has_disk(self) -> bool:
        try:
            return shutil.disk_usage(self._pipeline.database.path).free >= _LEAST_DISK
        except OSError:
            return False

    def _serves_tenant(self) -> bool:
        try:
            self._pipeline.tenant.check()
        except Refusal:
            return False
        return True

    def _hears_channels(self) -> bool:
        oldest = time.monotonic() - _LONGEST_SILENCE
        return all(since > oldest for since in self._intake.deaf_since.values())
