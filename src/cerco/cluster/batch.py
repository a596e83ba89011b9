"""One run: its jobs, taken no faster than they finish, and exactly one result for each."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from cerco import CercoError, Policy, UsageError
from cerco.api.call import path_of
from cerco.cluster.bundles import Bundles
from cerco.cluster.job import Defaults, JobParser, checked_mode, checked_tenant, with_timeout
from cerco.cluster.jobs import JobsFile, from_iterable, is_stream
from cerco.cluster.link import DispatcherClient
from cerco.cluster.output import OutputFolder
from cerco.cluster.result import JobResult
from cerco.cluster.returns import accepted
from cerco.cluster.wire import BatchSettings, Cancel, Job, Submit
from cerco.core.host.folders import fingerprint
from cerco.core.host.text import quoted
from cerco.core.policy.limits import parse_size, shown_size

Path = str | os.PathLike[str]
Jobs = Path | Iterable[Mapping[str, Any]]

MAX_OUTPUT, MAX_FILES = "1MiB", "16MiB"
JOBS_PER_WORKER = 4  # under way at once, so that no worker waits for its next
_MOST_BYTES = 1 << 30  # of input under way
_LARGEST_RETURN = 1 << 30
_TICK_SECONDS = 0.25
_tickets = itertools.count()  # never reused, so that a cancelled run's result fits no later one


class _Sent(NamedTuple):
    id: str
    definition: str
    size: int


class Batch:
    """The jobs of one run. Its constructor checks all that can be checked before Ray starts."""

    def __init__(
        self,
        jobs: Jobs,
        *,
        output: Path | None,
        policy: Policy | Path | None,
        tenant: str | None,
        timeout: float | str | None,
        mode: str,
        max_output: int | str,
        max_files: int | str,
    ) -> None:
        if policy is not None and not isinstance(policy, Policy):
            policy = Policy.load(path_of(policy, "policy"))
        try:
            rules = with_timeout(policy.to_dict() if policy else {}, timeout)
            defaults = Defaults(rules, checked_tenant(tenant), checked_mode(mode))
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        self._max_output = _size("max_output", max_output)
        self._max_files = _size("max_files", max_files)
        self._output = None if output is None else path_of(output, "output")
        if self._output == "":
            raise UsageError("the output folder's path is empty. Name a folder.")
        self._hidden = [] if self._output is None else [os.path.realpath(self._output)]
        self.total: int | None = None
        self.changed = 0  # jobs that ran again because their definition had changed
        self._jobs: Iterable[Job]
        if isinstance(jobs, str | os.PathLike):
            path = path_of(jobs, "jobs")
            self._hidden += [os.path.realpath(path)] if os.path.isfile(path) else []
            folder = os.getcwd() if is_stream(path) else os.path.dirname(os.path.abspath(path))
            parser = JobParser(defaults, folder, self._hidden)
            self._jobs = file = JobsFile(path, parser)
            self.total = file.count
        elif isinstance(jobs, Iterable) and not isinstance(jobs, Mapping | bytes):
            parser = JobParser(defaults, os.getcwd(), self._hidden)
            self._jobs = from_iterable(jobs, parser)
        else:
            raise UsageError("jobs must be a file's path, or an iterable of dicts.")
        self._bundles = parser.bundles

    def results(
        self,
        connect: Callable[[], DispatcherClient],
        *,
        reloads: bool,
        tick: Callable[[], None] = lambda: None,
    ) -> Generator[JobResult, None, None]:
        """`connect` is called only if a job must run. `reloads` reads resumed jobs' files."""
        with contextlib.ExitStack() as stack:
            output = None
            if self._output is not None:
                output = stack.enter_context(contextlib.closing(OutputFolder(self._output)))
            hidden = [*map(os.fsencode, self._hidden)]
            settings = BatchSettings(self._max_output, self._max_files, hidden)
            window = _Window(connect, output, settings, tick, self._bundles)
            stack.callback(window.close)
            jobs = iter(self._jobs)
            while True:
                try:
                    job = next(jobs, None)
                except Exception:
                    yield from window.rest()  # what is under way is not thrown away
                    raise
                if job is None:
                    break
                data = msgspec.msgpack.encode(job, order="deterministic")
                definition = fingerprint(data)
                if output and (earlier := output.earlier(job.id)) and not earlier[0].error:
                    if earlier[1] == definition:
                        yield output.with_content(earlier[0]) if reloads else earlier[0]
                        continue
                    self.changed += 1
                yield from window.add(job, data, definition)
            yield from window.rest()


class _Window:
    """The jobs that are under way."""

    def __init__(
        self,
        connect: Callable[[], DispatcherClient],
        output: OutputFolder | None,
        settings: BatchSettings,
        tick: Callable[[], None],
        bundles: Bundles,
    ) -> None:
        self._connect, self._output, self._tick = connect, output, tick
        self._settings, self._bundles = settings, bundles
        self._link: DispatcherClient | None = None
        self._sent: dict[int, _Sent] = {}
        self._size = 0

    def add(self, job: Job, data: bytes, definition: str) -> Generator[JobResult, None, None]:
        """Sends the job, and yields results until there is room for another."""
        link = self._link = self._link or self._connect()
        ticket = next(_tickets)
        self._sent[ticket] = _Sent(job.id, definition, len(data))
        self._size += len(data)
        names = job.disposable.bundles if job.disposable else []
        for part in itertools.chain.from_iterable(map(self._bundles.parts, names)):
            link.send(part)
        link.send(Submit(ticket, job.tenant, data, msgspec.msgpack.encode(self._settings), names))
        while result := self._receive(link, 0):
            yield result
        while self._is_full(link):
            if result := self._receive(link, _TICK_SECONDS):
                yield result

    def rest(self) -> Generator[JobResult, None, None]:
        while self._sent and self._link:
            if result := self._receive(self._link, _TICK_SECONDS):
                yield result

    def close(self) -> None:
        if self._link and self._link.is_open:
            with contextlib.suppress(CercoError):
                self._link.send(Cancel())

    def _is_full(self, link: DispatcherClient) -> bool:
        return len(self._sent) >= JOBS_PER_WORKER * (link.workers or 1) or self._size > _MOST_BYTES

    def _receive(self, link: DispatcherClient, seconds: float) -> JobResult | None:
        if not link.is_open:
            raise UsageError("this cluster was closed before its run had ended.")
        done = link.receive(seconds)
        if done is None or (sent := self._sent.pop(done.ticket, None)) is None:
            self._tick()
            return None
        self._size -= sent.size
        result = replace(accepted(done.result, self._settings), id=sent.id, attempts=done.attempts)
        if self._output:
            self._output.add(result, sent.definition)
        return result


def _size(name: str, written: Any) -> int:
    try:
        if isinstance(written, bool) or not isinstance(written, int | str):
            raise ValueError('write a size, such as "1MiB"')
        size = 0 if written in (0, "0") else parse_size(written)
        if size > _LARGEST_RETURN:
            raise ValueError(f"the most is {shown_size(_LARGEST_RETURN)}")
    except ValueError as error:
        raise UsageError(f"{name} {quoted(str(written))}: {error}.") from None
    return size
