"""`Cluster`, the public way in."""

import platform
import threading
from collections.abc import Generator
from typing import Self

from cerco import Policy, UsageError
from cerco.cluster.addresses import check_reachable, head_address
from cerco.cluster.batch import MAX_FILES, MAX_OUTPUT, Batch, Jobs, Path
from cerco.cluster.link import DispatcherClient
from cerco.cluster.result import JobResult
from cerco.cluster.wire import DispatcherSettings
from cerco.core.policy.settings import parse_duration

RETRIES, NODE_WAIT = 2, "60s"
_MOST = 10_000


class Cluster:
    """The Ray cluster whose head is at `address`, or else a private Ray on this machine.

    Ray starts with the first job, and its workers stay warm until `close`. `workers` is how many
    jobs a private Ray runs at once. A job whose worker or node is lost is tried `retries` more
    times, and a tenant that has lost its last node has `node_wait` to get one back.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        workers: int | None = None,
        retries: int = RETRIES,
        node_wait: float | str = NODE_WAIT,
    ) -> None:
        if platform.system() != "Linux":
            raise UsageError("cerco.cluster works only on Linux.")
        if address is not None and workers is not None:
            raise UsageError("give an address or workers, not both. Each node has its own workers.")
        if workers is not None:
            check_count("workers", workers, 1)
        check_count("retries", retries, 0)
        try:
            seconds = parse_duration(node_wait)
        except (ValueError, TypeError):
            raise UsageError('node_wait must be a duration above zero, such as "60s".') from None
        self._head = None if address is None else head_address(address)
        self._start = DispatcherSettings(
            str(self._head) if self._head else None, workers, retries, seconds
        )
        self._link: DispatcherClient | None = None
        self._running, self._is_closed = threading.Lock(), False

    def run(
        self,
        jobs: Jobs,
        *,
        output: Path | None = None,
        policy: Policy | Path | None = None,
        tenant: str | None = None,
        timeout: float | str | None = None,
        mode: str = "enforce",
        max_output: int | str = MAX_OUTPUT,
        max_files: int | str = MAX_FILES,
    ) -> Generator[JobResult, None, None]:
        """Yield one result for each job, as they finish. Jobs run only while you iterate.

        `jobs` is a JSONL file's path, or an iterable of dicts shaped like its lines. With an
        `output` folder, results are stored there, and jobs that it has finished do not run again.
        Closing the iterator cancels what is under way.
        """
        batch = Batch(
            jobs,
            output=output,
            policy=policy,
            tenant=tenant,
            timeout=timeout,
            mode=mode,
            max_output=max_output,
            max_files=max_files,
        )
        return self._results(batch)

    def close(self) -> None:
        """Cancel what is under way, and stop a private Ray. Closing twice is harmless."""
        self._is_closed = True
        if self._link:
            self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _results(self, batch: Batch) -> Generator[JobResult, None, None]:
        if not self._running.acquire(blocking=False):
            raise UsageError("this Cluster has a run under way. Finish or close that one first.")
        try:
            yield from batch.results(self._connect, reloads=True)
        finally:
            self._running.release()

    def _connect(self) -> DispatcherClient:
        if self._is_closed:
            raise UsageError("this Cluster is closed. Make a new one.")
        if not (self._link and self._link.is_open):
            if self._head:
                check_reachable(self._head)
            self._link = DispatcherClient(self._start)
        return self._link


def check_count(name: str, count: object, least: int) -> None:
    if type(count) is not int or not least <= count <= _MOST:
        raise UsageError(f"{name} must be a whole number from {least} to {_MOST:,}.")
