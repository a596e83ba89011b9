"""Placing jobs on Ray by their tenant, and trying again when a worker or a node is lost."""

import functools
import queue
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions

from cerco import __version__
from cerco.cluster.result import JobFault, JobResult, packed
from cerco.cluster.tenants import LABEL, described, label_of, selector_for
from cerco.cluster.wire import Cancel, DispatcherSettings, Done, Part, Ready, Reply, Submit
from cerco.cluster.worker import run_on_ray
from cerco.core.host.text import printable
from cerco.tenancy import HOST_RECORD

_LOSSES = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,  # Ray killed the worker to save its node
)
_SURVEY_SECONDS = 1


@dataclass
class _PendingJob:
    request: Submit
    attempts: int = 0
    task: Any = None


class Scheduler:
    """All its state belongs to the thread that calls `serve`. Others put to `events`."""

    def __init__(
        self,
        settings: DispatcherSettings,
        events: queue.SimpleQueue[Any],
        reply: Callable[[Reply], None],
    ) -> None:
        self._settings, self._events, self._reply = settings, events, reply
        self._pending: dict[int, _PendingJob] = {}
        self._workers: Counter[str | None] = Counter()  # by label
        self._last_seen: dict[str | None, float] = {}
        self._functions: dict[str | None, Any] = {}
        self._bundles: dict[str, list[Any]] = {}  # each one's parts, in Ray's object store
        self._surveyed = 0.0

    def serve(self) -> None:
        """Handles orders and finished tasks until None is put to `events`."""
        self._survey()
        while True:
            try:
                event = self._events.get(timeout=_SURVEY_SECONDS)
            except queue.Empty:
                event = ()
            if event is None:
                return
            if time.monotonic() - self._surveyed >= _SURVEY_SECONDS:
                self._survey()
            if isinstance(event, Submit):
                self._pending[event.ticket] = job = _PendingJob(event)
                self._launch(job)
            elif isinstance(event, Part):
                self._bundles.setdefault(event.bundle, []).append(ray.put(event.data))
            elif isinstance(event, Cancel):
                self._bundles = {}
                while self._pending:
                    ray.cancel(self._pending.popitem()[1].task, force=True)
            elif event:
                self._take_result(*event)

    def _launch(self, job: _PendingJob) -> None:
        request = job.request
        if self._has_no_node(label := _label(request)):
            self._fail(job, _no_node(request.tenant))
            return
        job.attempts += 1
        # Within a dict they stay references, which a worker follows only if its node lacks them.
        bundles = {name: self._bundles[name] for name in request.bundles}
        job.task = self._function(label).remote(__version__, request.job, request.settings, bundles)
        ticket, events = request.ticket, self._events
        job.task.future().add_done_callback(lambda done: events.put((ticket, done)))

    def _take_result(self, ticket: int, done: Any) -> None:
        if (job := self._pending.get(ticket)) is None:
            return  # it was cancelled, or has had its result
        error = done.exception()
        if error is None:
            answer = done.result()
            self._finish(job, answer if isinstance(answer, bytes) else b"")
        elif not isinstance(error, _LOSSES):
            cause = printable(str(error).strip().rpartition("\n")[2][:400])
            self._fail(job, JobFault("failed", f"the worker could not run it: {cause}"))
        elif job.attempts <= self._settings.retries:
            self._launch(job)
        else:
            message = (
                f"its worker or node was lost on each of {job.attempts} attempts "
                f"({type(error).__name__}). If it uses up the node's memory, set process.memory."
            )
            self._fail(job, JobFault("lost", message))

    def _fail(self, job: _PendingJob, error: JobFault) -> None:
        self._finish(job, packed(JobResult("", error=error)))

    def _finish(self, job: _PendingJob, result: bytes) -> None:
        del self._pending[job.request.ticket]
        self._reply(Done(job.request.ticket, job.attempts, result))

    def _survey(self) -> None:
        """Counts the workers, and fails the jobs that no node fits. Ray would wait for ever."""
        workers: Counter[str | None] = Counter()
        for node in ray.nodes():
            if node["Alive"] and (cpus := int(node["Resources"].get("CPU", 0))):
                workers[node["Labels"].get(LABEL)] += cpus
        if workers != self._workers or not self._surveyed:
            self._workers, self._functions = workers, {}
            self._reply(Ready(workers.total()))
        self._surveyed = time.monotonic()
        self._last_seen |= dict.fromkeys(workers, self._surveyed)
        for job in list(self._pending.values()):
            if self._has_no_node(_label(job.request)):
                ray.cancel(job.task, force=True)
                self._fail(job, _no_node(job.request.tenant))

    def _has_no_node(self, label: str | None) -> bool:
        """A tenant that has lost its last node is given time to get one back."""
        if label not in self._last_seen:
            return True
        return self._surveyed - self._last_seen[label] > self._settings.node_wait

    def _function(self, label: str | None) -> Any:
        if label not in self._functions:
            selector = selector_for(label, filter(None, self._last_seen))
            self._functions[label] = _remote().options(label_selector=selector)
        return self._functions[label]


@functools.cache
def _remote() -> Any:
    return ray.remote(num_cpus=1, max_retries=0)(run_on_ray)


def _label(request: Submit) -> str | None:
    return label_of(request.tenant) if request.tenant else None


def _no_node(tenant: str | None) -> JobFault:
    fix = (
        f"Write that name in {HOST_RECORD} on a machine, and start a node there."
        if tenant
        else "Give the job a tenant, or add a node that has none."
    )
    return JobFault("no_node", f"no node with workers serves {described(tenant)}. {fix}")
