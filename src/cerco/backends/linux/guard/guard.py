"""When to sweep, and whose a change is.

While no process is alive in any sandbox of this workspace, a change is the host's, and joins the
baseline. At any other time nobody can tell, so it is undone.
"""

import _thread
import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from cerco.activity.denials import Denial, Tally
from cerco.backends.linux.guard.baseline import (
    expect_as_is,
    expect_settings,
    read_beneath,
    take_baseline,
)
from cerco.backends.linux.guard.enforce import put_right
from cerco.backends.linux.guard.git_targets import expect_new_targets
from cerco.backends.linux.guard.journal import Journal
from cerco.backends.linux.guard.mounted import Controls, Events, MountedPaths
from cerco.backends.linux.guard.neighbours import busy_neighbours, inherit
from cerco.backends.linux.guard.sweep import Difference, Sweep
from cerco.backends.linux.guard.view import MountView
from cerco.backends.linux.guard.watch import Watch
from cerco.errors import CercoError, SandboxError
from cerco.host.disk import Disk
from cerco.host.paths import is_within
from cerco.policy.loader.sources import LARGEST_POLICY
from cerco.policy.loader.trust import is_vouched_for
from cerco.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


# Closing an inotify descriptor takes milliseconds, which the shortest runs are spared.
_WATCH_AFTER = 0.01
# Git writes a file in several steps, and must not find it changed between them.
_SETTLE_SECONDS = 0.2
_POLL_SECONDS = 0.1
_IDLE_SECONDS = 0.25
_MOST_REPAIRS = 1000


class Guard:
    def __init__(
        self,
        perimeter: Perimeter,
        disk: Disk,
        run: str,
        scratch: str,
        is_open: Callable[[str], bool],
        *,
        follows_git: bool,
    ) -> None:
        self._journal = Journal(perimeter.state_folder, run, perimeter.workspace, scratch)
        try:
            self._baseline = take_baseline(perimeter, disk, self._journal.store, is_open)
            inherit(self._baseline, self._journal)
            self._journal.write(self._baseline)
        except BaseException:
            self._journal.discard()
            raise
        self._state, self._rules = perimeter.state_folder, perimeter.rules
        self._follows_git = follows_git
        self.alive_fd = self._journal.alive
        self._lock = _thread.allocate_lock()
        self._thread_running = _thread.allocate_lock()
        self._stop_fd: int | None = None
        self._controls: Controls | None = None
        self._mounted: MountedPaths | None = None
        self._watch: Watch | None = None
        self._is_stopped = False
        self._due: float | None = None  # when the pending changes are to be swept
        self._needs_final_sweep = False
        self._denials = Tally()
        self._repairs = 0
        self._running = self._begun = 0
        self._has_leftovers = False

    def start(self, controls: Controls, view: MountView | None) -> None:
        self._controls = controls
        if view:
            self._mounted = MountedPaths(
                view, controls, self._baseline, self._journal, self._denials
            )
        self._stop_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread_running.acquire()
        _thread.start_new_thread(self._keep_watch, (self._stop_fd,))

    @contextlib.contextmanager
    def changing_to(
        self, perimeter: Perimeter, disk: Disk, is_open: Callable[[str], bool]
    ) -> Iterator[None]:
        """Guard another perimeter once the block has mounted it. The sandbox is paused and settled,
        so what is on the disk now is nothing that this guard would undo."""
        with self._lock:
            baseline = take_baseline(perimeter, disk, self._journal.store, is_open)
            inherit(baseline, self._journal)
            yield
            self._baseline, self._rules = baseline, perimeter.rules
            self._journal.write(baseline)
            if self._mounted:
                self._mounted.baseline = baseline
            self._sweep(is_final=False)

    def remove_at_end(self, cgroups: Sequence[str]) -> None:
        self._journal.note_cgroups(cgroups)

    def command_begins(self) -> int | None:
        """A ticket for `command_ends`; None if other commands are running."""
        with self._lock:
            if not self._is_stopped:
                self._take_events()
                if self._due is not None or (self._begun and not self._is_watching):
                    self._sweep(is_final=False)
                self._journal.set_busy(True)
            self._running += 1
            self._begun += 1
            return self._begun if self._running == 1 else None

    def command_ends(self, ticket: int | None, *, others_remain: bool) -> Sequence[Denial]:
        with self._lock:
            if not self._is_stopped:
                self._take_events()
                if self._needs_final_sweep or not self._is_watching:
                    self._sweep(is_final=True)
            self._running -= 1
            # "None remain" is old news unless this command had the sandbox to itself.
            if others_remain or ticket == self._begun:
                self._has_leftovers = others_remain
            if not self._is_stopped and not self._is_busy:
                self._journal.set_busy(False)
            return self._denials.take()

    def settle(self) -> None:
        """Put everything right now, for a host process that is about to stop or has just woken."""
        with self._lock:
            if not self._is_stopped:
                self._sweep(is_final=True)

    def stop_watching(self) -> None:
        if self._stop_fd is not None:
            os.eventfd_write(self._stop_fd, 1)
            self._thread_running.acquire()
            os.close(self._stop_fd)
        with self._lock:
            self._is_stopped = True
            if self._mounted:
                self._mounted.close()
                self._mounted = None

    def finish(self) -> Sequence[Denial]:
        """Call once every process has ended."""
        with self._lock:
            if self._is_busy:
                self._sweep(is_final=True)
            if self._watch:
                self._watch.close()
            self._journal.discard()
            return self._denials.take()

    @property
    def _is_busy(self) -> bool:
        return self._running > 0 or self._has_leftovers

    @property
    def _is_watching(self) -> bool:
        return self._watch is not None and self._watch.is_complete

    def _keep_watch(self, stop: int) -> None:
        poll = select.poll()
        poll.register(stop, select.POLLIN)
        try:
            if poll.poll(_WATCH_AFTER * 1000):
                return
            with self._lock:
                self._watch = watch = Watch()
                self._sweep(is_final=False)
            if watch.fd is not None:
                poll.register(watch.fd, select.POLLIN)
            while all(fd != stop for fd, _ in poll.poll(self._milliseconds_to_wait())):
                with self._lock:
                    self._take_events()
                    is_due = self._due is not None and time.monotonic() >= self._due
                    if is_due or not self._is_watching:
                        self._sweep(is_final=False)
                    if self._is_busy:
                        self._journal.beat()
                    if self._has_leftovers and not self._running:
                        self._notice_end_of_leftovers()
        except Exception as error:
            self._end(f"the sandbox was stopped, because its guard failed ({error!r})")
        finally:
            self._thread_running.release()

    def _notice_end_of_leftovers(self) -> None:
        assert self._controls is not None
        with contextlib.suppress(SandboxError):
            if self._controls.is_empty():
                self._sweep(is_final=True)
                self._has_leftovers = False
                self._journal.set_busy(False)

    def _milliseconds_to_wait(self) -> float:
        if not self._is_watching:
            return _POLL_SECONDS * 1000
        due = self._due
        # Another thread may take the events, so a wait is never endless.
        return _IDLE_SECONDS * 1000 if due is None else max(0, due - time.monotonic()) * 1000 + 1

    def _take_events(self) -> None:
        if self._watch and (events := self._watch.events()):
            self._due = self._due or time.monotonic() + _SETTLE_SECONDS
            self._needs_final_sweep = True
            self._mount_again(events)
            if any(self._is_denied_and_new(path) for path, _ in events):
                self._due = time.monotonic()  # it may be a secret of the host's, and is readable

    def _is_denied_and_new(self, path: str) -> bool:
        expected = self._baseline.expected.get(path)
        return expected is not None and (expected.kind, expected.level) == ("absent", "deny")

    def _sweep(self, *, is_final: bool) -> None:
        # The shortest runs end with no news of the host, and are spared a second look at git.
        follows_git = self._follows_git and (not is_final or self._due is not None)
        self._due = None
        self._needs_final_sweep = not is_final
        self._mount_again([])
        for _ in range(8):
            before = dict(self._baseline.expected)
            if self._is_busy:
                sweep = self._undo(is_final)
            else:
                sweep = self._adopt()
                self._needs_final_sweep = False
            has_new_targets = follows_git and not self._is_stopped and self._follow_git()
            if self._baseline.expected != before:
                self._mount_again([])
            if has_new_targets:
                continue  # the next sweep finds what to watch for them
            if self._is_stopped or not self._watch or not self._watch.update(sweep.watched):
                return
            self._mount_again([])  # it may have been replaced before it was watched
        self._due = time.monotonic() + _SETTLE_SECONDS

    def _follow_git(self) -> bool:
        try:
            if has_new := expect_new_targets(self._baseline, self._rules, self._journal.store):
                self._journal.write(self._baseline)
        except (CercoError, OSError) as error:
            self._end(f"the sandbox was stopped, because git's settings changed: {error}")
            return False
        return has_new

    def _undo(self, is_final: bool) -> Sweep:
        journal = self._journal
        with contextlib.ExitStack() as held:
            denials, sweep = put_right(
                self._baseline,
                journal.store,
                journal.quarantine,
                is_final=is_final,
                is_hosts=self._takes_as_trusted,
                hold_still=lambda: held.enter_context(self._paused()),
            )
        self._denials.add(denials)
        self._repairs += len(denials)
        if self._repairs > _MOST_REPAIRS and not is_final:
            self._end(f"the sandbox was stopped after {_MOST_REPAIRS} changes to protected files")
        self._repairs *= not is_final
        return sweep

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        def ask(verb: bytes) -> None:
            with contextlib.suppress(SandboxError, OSError):  # it has ended, which is as good
                if self._controls and not self._is_stopped:
                    self._controls.ask(verb)

        ask(b"pause")
        try:
            yield
        finally:
            ask(b"resume")

    def _takes_as_trusted(self, difference: Difference) -> bool:
        """A policy that a person has just saved or trusted is theirs, whatever is running."""
        if difference.expected.rule != "policy":
            return False
        content = read_beneath(difference.path, LARGEST_POLICY)
        workspace = self._baseline.workspace
        if content is None or not is_vouched_for(self._state, workspace, difference.path, content):
            return False
        self._accept(difference)
        self._journal.write(self._baseline)
        return True

    def _adopt(self) -> Sweep:
        sweep = Sweep(self._baseline, self._journal.store, is_final=True)
        try:
            differences = sweep.differences()
            if differences and any(busy_neighbours(self._journal)):
                self._due = time.monotonic() + _SETTLE_SECONDS  # its own guard will judge them
                return sweep
            for difference in differences:
                self._accept(difference)
            if differences:
                self._journal.write(self._baseline)
                sweep = Sweep(self._baseline, self._journal.store, is_final=True)
                sweep.differences()
        except (CercoError, OSError) as error:
            self._end(f"the sandbox was stopped, because a protected path changed: {error}")
        return sweep

    def _accept(self, difference: Difference) -> None:
        baseline, disk = self._baseline, Disk()
        if difference.remedy == "discard":
            return
        if difference.remedy == "rewrite" and disk.entry(difference.path).kind == "file":
            expect_settings(baseline, difference.path)
            return
        affected = {
            p: like for p, like in baseline.expected.items() if is_within(p, difference.path)
        }
        for path in affected:
            del baseline.expected[path]
        # If it is a link now, what it leads to needs the protection too.
        for path, like in ({difference.path: difference.expected} | affected).items():
            real, links = disk.resolve(path)
            is_ancestor = bool(affected) and path not in affected
            for step in links if is_ancestor else (*links, real):
                if baseline.is_writable(step) and step not in (
                    *baseline.writable,
                    *baseline.expected,
                ):
                    expect_as_is(baseline, step, like, disk, self._journal.store)

    def _mount_again(self, events: Events) -> None:
        if self._mounted and (
            again := self._mounted.check(events, self._watch, is_busy=self._is_busy)
        ):
            self._due = min(again, self._due or again)

    def _end(self, reason: str) -> None:
        if self._controls:
            self._controls.end(reason)
