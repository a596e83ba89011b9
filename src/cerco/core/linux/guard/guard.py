"""Decides when the guarded paths are checked, and whether the host or the sandbox made a change.

The package's docstring explains the three states, idle, busy and final, and the races.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from cerco.core.denials import Denial, DenialCounts
from cerco.core.git.checkouts import git_folder_of
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import name_of, parent_of
from cerco.core.host.text import printable
from cerco.core.judge.git_history import note_tips
from cerco.core.linux import mounter
from cerco.core.linux.guard.baseline import (
    Baseline,
    Expectation,
    read_beneath,
    take_baseline,
)
from cerco.core.linux.guard.journal import GuardJournal, RecoveryProcess
from cerco.core.linux.guard.judged import JudgedFiles
from cerco.core.linux.guard.mounted import MountedPaths, MountView, SandboxControls
from cerco.core.linux.guard.other_sandboxes import (
    baseline_among_neighbours,
    busy_neighbours,
    has_open_neighbour,
    known_to_neighbours,
)
from cerco.core.linux.guard.repair import sweep_and_repair
from cerco.core.linux.guard.replacing import Replacer
from cerco.core.linux.guard.shown import ShownVersions
from cerco.core.linux.guard.sites import judged_scope_of
from cerco.core.linux.guard.sweep import BaselineDifference, Sweep, accept
from cerco.core.linux.guard.watch import Events, Watch
from cerco.core.linux.judged_mounts import MOST_IN_A_FOLDER
from cerco.core.policy.loader.policy_file import LARGEST_POLICY
from cerco.core.policy.loader.trust import is_vouched_for
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home_lock import close_if_left_open
from cerco.errors import CercoError, SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.linux.guard.authorship import Authorship
    from cerco.core.linux.guard.gate import Gate
    from cerco.core.linux.replaced import ReplacedSources
    from cerco.core.linux.supervisor import CallTracker


# Closing an inotify descriptor takes milliseconds, which the shortest runs are spared.
_WATCH_AFTER = 0.01
_AUTHORSHIP_AFTER = 0.1  # and short ones the import
# Git writes a file in several steps, and must not find it changed between them.
_SETTLE_SECONDS = 0.2
_POLL_SECONDS = 0.1
_IDLE_SECONDS = 0.25
# How often a busy sandbox's judged files are checked for changes of which inotify says nothing.
_TICK_SECONDS = 0.02
_GATHER_SECONDS = 0.002  # lets a flood of events be read in batches
_TELL_AFTER = 0.25  # a command that ends sooner reports it itself
_WATCHES_AT_ONCE = 500
_MOST_REPAIRS = 1000


class Guard:
    def __init__(
        self,
        perimeter: Perimeter,
        disk: Disk,
        run: str,
        tmpdir: str,
        is_open: Callable[[str], bool],
    ) -> None:
        self._journal = journal = GuardJournal(
            perimeter.state_folder, run, perimeter.workspace, tmpdir
        )
        self._state, self._repository = perimeter.state_folder, perimeter.workspace
        self._workspace, self._run = perimeter.workspace, run
        self._kept_folder = perimeter.kept_folder
        # Nothing that the agent could have rewritten may be run on the host.
        self._trusts_own_code = not any(
            map(is_open, (runtime.PACKAGE_FOLDER, runtime.interpreter()))
        )
        self._judged: JudgedFiles | None = None
        self._recovery: RecoveryProcess | None = None
        try:
            self._baseline = self._take_baseline(perimeter, disk, is_open)
            if judged_scope := judged_scope_of(perimeter, disk, has_mounts=not tmpdir):
                self._judged = JudgedFiles(
                    judged_scope, self._baseline, self._state, journal.quarantine
                )
                self._repository = next(iter(perimeter.git_roots[1:] or perimeter.git_roots), "/")
            # While it is open, no new folder can get its inode's number.
            self._workspace_fd = os.open(self._workspace, os.O_PATH)
        except BaseException:
            journal.discard()
            raise
        self.alive_fd = self._journal.alive
        self._lock = _thread.allocate_lock()
        self._thread_running = _thread.allocate_lock()
        self._stop_fd: int | None = None
        self._controls: SandboxControls | None = None
        self._mounted: MountedPaths | None = None
        self._watch: Watch | None = None
        self._is_stopped = False
        self._due: float | None = None  # when the pending changes are to be swept
        self._needs_final_sweep = False
        self._denials = DenialCounts()
        self._repairs = 0
        self._running = self._begun = 0
        self._has_leftovers = False
        self._watched: dict[str, set[str] | None] = {}
        self._is_watching = False  # every fixed path
        self._next_poll = self._next_question = 0.0
        self._shown: ShownVersions | None = None
        self._view: MountView | None = None
        self._on_held: Callable[[Denial], None] | None = None
        self._untold: dict[str, tuple[Denial, float]] = {}
        self._calls: tuple[CallTracker, int | None, float] | None = None
        self._authorship: Authorship | None = None
        self._gate: Gate | None = None
        self.replaced: ReplacedSources | None = None
        self.replacer: Replacer | None = None
        if self._judged:
            self.replacer = Replacer(
                self._judged, perimeter.rules, self._note, self._acting, self._save
            )

    def _take_baseline(
        self, perimeter: Perimeter, disk: Disk, is_open: Callable[[str], bool]
    ) -> Baseline:
        return baseline_among_neighbours(
            lambda: take_baseline(perimeter, disk, self._journal.store, is_open), self._journal
        )

    def take_first_look(self, disk: Disk) -> None:
        """Learn the person's versions, and journal them. The init is mounting meanwhile."""
        judged, journal = self._judged, self._journal
        self._judged = None  # if this fails, `finish` must not save half of what there is
        if judged:
            journal.share_busy(self._repository)
            judged.begin(known_to_neighbours(journal), is_shared=self._is_repository_shared())
        elif data := git_folder_of(self._workspace, disk):  # `cerco apply` will ask
            note_tips(self._state, data, is_agents=any(busy_neighbours(journal, data)))
        self._judged = journal.judged = judged
        journal.write(self._baseline)
        if judged and self._trusts_own_code:
            self._recovery = RecoveryProcess(self._state, self._run)
        if self.replacer:
            self.replacer.follow_mounts()

    def start(
        self,
        controls: SandboxControls,
        view: MountView | None,
        on_held: Callable[[Denial], None] | None,
    ) -> None:
        self._controls, self._on_held = controls, on_held
        if view:
            self._mounted = MountedPaths(
                view, controls, self._baseline, self._journal, self._denials
            )
        self._view = view
        if self._judged and self.replacer and view:
            self._shown = ShownVersions(self._judged, self.replacer, view)
            self._judged.show = self._shown.show
            self._shown.show_all()
        self._update_marks()
        self._stop_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread_running.acquire()
        _thread.start_new_thread(self._keep_watch, (self._stop_fd,))

    def follow_calls(self, calls: CallTracker, init: int | None) -> None:
        """Only where an observer listens."""
        self._calls = (calls, init, time.monotonic() + _AUTHORSHIP_AFTER)

    def open_gate(self, on_host: str, inside: str) -> str:
        """Only where nothing listens, and given the run's folder. Returns a config for git."""
        from cerco.core.linux.guard.gate import CONFIG, Gate

        assert self._judged is not None and self.replacer is not None
        with self._lock:
            tops = {*self._judged.judged_scope.tops, *self._judged.work_trees_with_mounts()}
            self._gate = Gate(on_host, inside, tops, self.replacer.can_write)
        self._gate.start(self._catch_up)
        return f"{inside}/{CONFIG}"

    def _catch_up(self) -> None:
        try:
            with self._acting(True):
                self._update_marks()
                self._check_gate()
        except Exception as error:
            if not self._is_stopped:
                self._end(f"the sandbox was stopped, because its guard failed ({error!r})")

    def _check_gate(self) -> None:
        if self._gate and self.replacer:
            self._note(self._gate.check(self.replacer.undone))

    @contextlib.contextmanager
    def changing_to(
        self, perimeter: Perimeter, disk: Disk, is_open: Callable[[str], bool]
    ) -> Iterator[None]:
        """Guard another perimeter once the block has mounted it. The sandbox is paused and settled,
        so what is on the disk now is nothing that this guard would undo."""
        with self._lock:
            baseline = self._take_baseline(perimeter, disk, is_open)
            yield
            earlier, self._baseline = self._baseline, baseline
            if self._judged:
                self._judged.baseline = baseline
                # A command may still have a descriptor from before their mounts.
                self._judged.released |= set(baseline.judged) - earlier.expected.keys()
            if self.replacer:
                self.replacer.rules = perimeter.rules
            self._journal.write(baseline)
            if self._mounted:
                self._mounted.baseline = baseline
            self._sweep(is_final=False)

    @property
    def folders(self) -> Collection[str]:
        """All those in which a command could make a repository. Read them before `start`."""
        return self._judged.sites.finder.stamps.keys() if self._judged else ()

    @property
    def git_folders(self) -> Collection[str]:
        """Where those repositories keep their commits. Read them before `start`."""
        sites = self._judged.sites.by_folder.values() if self._judged else ()
        return {item.data for site in sites for item in site.items.values() if item.data}

    def remove_at_end(self, cgroups: Sequence[str]) -> None:
        self._journal.note_cgroups(cgroups)

    def command_begins(self) -> int | None:
        """A ticket for `command_ends`; None if other commands are running."""
        with self._lock:
            if not self._is_stopped:
                self._follow_host(is_urgent=True)
                self._take_events()
                if self._due is not None or (self._begun and not self._is_watching):
                    self._sweep(is_final=False)
                if (self._begun or self._watch) and not self._is_quiet:
                    self._check_workspace()
                    self._set_alarms()
                    self._judge(is_final=False, polls=True)
                if self._shown and not self.is_busy:
                    self._shown.show_what_is_back()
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
                # Neither the held versions that are shown nor the copies of hooks have a watch.
                has_unwatched = self.replacer and (self.replacer.shown or self.replacer.has_copies)
                if others_remain or has_unwatched or not self._is_quiet:
                    self._judge(is_final=True)
                self._check_gate()
            self._running -= 1
            # "None remain" is old news unless this command had the sandbox to itself.
            if others_remain or ticket == self._begun:
                self._has_leftovers = others_remain
            if not self._is_stopped and not self.is_busy:
                self._journal.set_busy(False)
            self._untold.clear()
            return self._denials.take()

    def settle(self) -> None:
        """Put everything right now, for a host process that is about to stop or has just woken."""
        with self._lock:
            if not self._is_stopped:
                self._follow_host(is_urgent=True)
                self._sweep(is_final=True)
                self._take_events()
                self._judge(is_final=True)

    def stop_watching(self) -> None:
        if self._stop_fd is not None:
            os.eventfd_write(self._stop_fd, 1)
            self._thread_running.acquire()
            os.close(self._stop_fd)
        if self._gate:
            self._gate.close()
        with self._lock:
            self._is_stopped = True
            if self._judged:
                self._judged.show = None if self._judged.show is None else lambda *_: None
            if self._mounted:
                self._mounted.close()
                self._mounted = None

    def finish(self) -> Sequence[Denial]:
        """Call once every process has ended."""
        with self._lock:
            if self.is_busy:
                self._sweep(is_final=True)
                self._take_events()
                self._judge(is_final=True)
            if self._judged:
                self._judged.sites.save()
            if self._watch:
                self._watch.close()
            os.close(self._workspace_fd)
            self._journal.discard()
            marks = self._judged and self._judged.marks
            if marks and not has_open_neighbour(self._journal.folder, self._journal.workspace):
                marks.release()
            if self._recovery:
                self._recovery.dismiss()
            return self._denials.take()

    @property
    def is_busy(self) -> bool:
        return self._running > 0 or self._has_leftovers

    @property
    def _is_quiet(self) -> bool:
        """Whether no judged file can have changed since the last command began."""
        if self._judged is None or self._watch is None:
            return False
        return not self._watch.has_stirred and self._judged.is_at_rest

    @property
    def _has_nothing_to_do(self) -> bool:
        """A server keeps hundreds of idle sandboxes, whose rounds would slow its calls.

        It is read without the lock, since a wrong answer only waits for the next round.
        """
        return not (self.is_busy or self._due or self._untold) and self._is_quiet

    def _set_alarms(self) -> None:
        """Only for a second command, and only while no process can have a file open already."""
        if self._judged and self._watch and self._begun and not self.is_busy:
            self._judged.sites.set_alarms(self._watch)
            self._watch.has_stirred = False

    def _keep_watch(self, stop: int) -> None:
        poll = select.poll()
        poll.register(stop, select.POLLIN)
        try:
            if poll.poll(_WATCH_AFTER * 1000):
                return
            with self._lock:  # which the last look at a large workspace may have held all this time
                is_over = self._begun and not self.is_busy
            if is_over and poll.poll(_WATCH_AFTER * 1000):
                return
            with self._lock:
                self._watch = watch = Watch()
                self._sweep(is_final=False)
            if watch.fd is not None:
                poll.register(watch.fd, select.POLLIN)
            wait = 0.0
            while stop not in (ready := dict(poll.poll(wait * 1000))):
                if self._view:
                    close_if_left_open(self._kept_folder)
                if not ready and self._has_nothing_to_do:
                    wait = _IDLE_SECONDS
                    continue
                with self._lock:
                    self._check_workspace()  # no event tells that a folder above it has moved
                    self._follow_host(is_urgent=False)
                    self._begin_authorship(watch)
                    self._take_events()
                    has_more = self._watch_folders(watch)
                    self._judge(is_final=False)
                    is_due = self._due is not None and time.monotonic() >= self._due
                    if is_due:
                        self._sweep(is_final=False)
                    if self.is_busy:
                        self._journal.beat()
                    if self._has_leftovers and not self._running:
                        self._notice_end_of_leftovers()
                    wait = 0 if has_more else self._seconds_to_wait()
                    news = self._due_to_tell()
                for denial in news:
                    if self._on_held:
                        self._on_held(denial)
                time.sleep(_GATHER_SECONDS if ready else 0.0001 if has_more else 0)
        except Exception as error:
            self._end(f"the sandbox was stopped, because its guard failed ({error!r})")
        finally:
            self._thread_running.release()

    def _follow_host(self, *, is_urgent: bool) -> None:
        """Of what the person has done since, no event tells. `is_urgent` as a command begins."""
        if self.replaced and self._view:
            if self._begun:
                self._view.refresh_stores(is_urgent=is_urgent)
            try:
                if covered := self.replaced.mount_again(self._view, self._paused):
                    self._denials.add(covered)
            except (SandboxError, OSError) as error:
                reason = mounter.as_clause(error)
                self._end(f"the sandbox was stopped, because the host replaced a file: {reason}")
        if self._shown:
            self._shown.uncover_what_is_dropped(is_urgent=is_urgent)

    def _begin_authorship(self, watch: Watch) -> None:
        if self._judged and self._calls and time.monotonic() >= self._calls[2]:
            from cerco.core.linux.guard.authorship import Authorship

            (calls, init, _), self._calls = self._calls, None
            self._authorship = Authorship(calls, watch, init)
            self._judged.is_made_outside = self._is_made_outside

    def _is_made_outside(self, path: str) -> bool:
        assert self._authorship is not None
        if not self._authorship.is_made_outside(path):
            return False
        return not any(busy_neighbours(self._journal)) and not self._is_repository_shared()

    def _notice_end_of_leftovers(self) -> None:
        assert self._controls is not None
        if time.monotonic() < self._next_question:
            return
        self._next_question = time.monotonic() + _IDLE_SECONDS
        with contextlib.suppress(SandboxError):
            if self._controls.is_empty():
                self._sweep(is_final=True)
                self._judge(is_final=True)
                self._has_leftovers = False
                self._journal.set_busy(False)

    def _seconds_to_wait(self) -> float:
        # Another thread may take the events, or begin a command, so a wait is never long.
        follows_host = self.is_busy and self.replaced and self.replaced.is_urgent
        is_urgent = follows_host or (self._judged and self._is_lively)
        wait = _TICK_SECONDS if is_urgent else _IDLE_SECONDS
        return (
            wait if self._due is None else min(wait, max(0, self._due - time.monotonic()) + 0.001)
        )

    @property
    def _is_lively(self) -> bool:
        return (self.is_busy or not self._begun) and not self._is_quiet

    def _take_events(self) -> None:
        if not (events := self._read_events()):
            return
        if fixed := [event for event in events if self._concerns_baseline(event[0])]:
            self._due = self._due or time.monotonic() + _SETTLE_SECONDS
            self._needs_final_sweep = True
            self._mount_again(fixed)
            if any(self._is_denied_and_new(path) for path, _ in fixed):
                self._due = time.monotonic()  # it may be a secret of the host's, and is readable

    def _concerns_baseline(self, path: str) -> bool:
        if not path or path in self._watched:
            return True
        names = self._watched.get(parent_of(path), ())
        return names is None or name_of(path) in names

    def _watch_folders(self, watch: Watch) -> bool:
        """Returns whether there are more to watch."""
        if not self._judged:
            return False
        sites = self._judged.sites
        has_more = not sites.finder.is_watched and sites.finder.watch_some(watch, _WATCHES_AT_ONCE)
        if (began := time.monotonic()) >= self._next_poll and not has_more:
            sites.finder.poll()
            sites.poll_some()
            # Where the kernel has run out of watches, this may take a tenth of the time.
            self._next_poll = began + max(_TICK_SECONDS / 2, 10 * (time.monotonic() - began))
        return has_more

    def _judge(self, *, is_final: bool, polls: bool = False) -> None:
        if (judged := self._judged) is None:
            return
        try:
            if self.replacer and self.replacer.has_copies:
                self.replacer.judge_copies(is_final=is_final)
            if is_final or polls:
                if self.replacer and self.replacer.shown and self.is_busy:
                    self.replacer.take_resolutions()
                judged.sites.poll()
            if self.is_busy:
                self._count(judged.judge(self._paused, is_final=is_final), is_final)
                if is_final:
                    judged.note_tips(is_agents=True, everywhere=not judged.sites.finder.is_watched)
            elif judged.adopt(lambda: any(busy_neighbours(self._journal))):
                self._mount_judged(judged)
            if not self.is_busy and judged.has_unnoted_tips:
                judged.note_tips(is_agents=self._is_repository_shared())
            if judged.has_news or is_final or (polls and not self.is_busy):
                self._update_marks()
            if judged.has_news:
                self._save()
        except (CercoError, OSError) as error:
            self._end(f"the sandbox was stopped, because git's files cannot be checked: {error}")

    def _update_marks(self) -> None:
        if self.replacer:
            self.replacer.update_marks()

    def _is_repository_shared(self) -> bool:
        return any(busy_neighbours(self._journal, self._repository))

    def _save(self) -> None:
        self._journal.write(self._baseline)

    @contextlib.contextmanager
    def _acting(self, polls: bool) -> Iterator[None]:
        """For the supervisor, which must judge by the present state."""
        with self._lock:
            if self._is_stopped:
                raise PermissionError
            self._take_events()
            # Without mounts, git may have written a fixed path, which its index must not record.
            if polls and not self._view and (self._needs_final_sweep or not self._is_watching):
                self._sweep(is_final=True)
            self._judge(is_final=False, polls=polls or self._watch is None)
            try:
                yield
            finally:
                if self._authorship:
                    self._authorship.forget()
            if self._judged and self._judged.has_news:
                self._save()

    def _mount_judged(self, judged: JudgedFiles) -> None:
        """Only while idle, since a command could keep a descriptor that no mount covers."""
        if self.replacer and self._view and not self._is_stopped:
            paths = [path for path in judged.unmounted() if path not in self.replacer.shown]
            for path in paths[:MOST_IN_A_FOLDER]:
                self._baseline.expected[path] = Expectation("mounted", "protected")
                self._baseline.judged.append(path)
            if paths:
                self._save()
                self._sweep(is_final=False)

    def _is_denied_and_new(self, path: str) -> bool:
        expected = self._baseline.expected.get(path)
        return expected is not None and (expected.kind, expected.level) == ("absent", "deny")

    def _check_workspace(self) -> None:
        """Mounts and grants stay with the old folder, wherever it goes, and this guard does not."""
        try:
            is_gone = not os.path.samestat(os.lstat(self._workspace), os.fstat(self._workspace_fd))
        except OSError as error:
            is_gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        if is_gone:
            self._end(
                f"the sandbox was stopped, because its workspace, {printable(self._workspace)}, "
                "was replaced, moved or removed. A sandbox can follow a change of what is in that "
                "folder, but not of the folder itself"
            )

    def _sweep(self, *, is_final: bool) -> None:
        if not self._is_stopped:
            self._check_workspace()
        self._due = None
        self._needs_final_sweep = not is_final
        self._mount_again([])
        for _ in range(8):
            before = dict(self._baseline.expected)
            if self.is_busy:
                sweep = self._undo(is_final)
            else:
                sweep = self._adopt()
                self._needs_final_sweep = False
            if self._baseline.expected != before:
                self._mount_again([])
            if self._is_stopped or not self._watch or not self._watch_fixed(self._watch, sweep):
                break
            self._mount_again([])  # it may have been replaced before it was watched
        else:
            self._due = time.monotonic() + _SETTLE_SECONDS
        if self._watch and not self._is_watching:
            self._due = time.monotonic() + _POLL_SECONDS

    def _watch_fixed(self, watch: Watch, sweep: Sweep) -> bool:
        """Returns whether there is something new, which may have changed before it was watched."""
        self._watched, count = sweep.watched, watch.count
        added = [watch.add(path, is_urgent=True) for path in sweep.watched]
        self._is_watching = watch.fd is not None and all(added)
        return watch.count > count

    def _undo(self, is_final: bool) -> Sweep:
        journal = self._journal
        with contextlib.ExitStack() as held:
            denials, sweep = sweep_and_repair(
                self._baseline,
                journal.store,
                journal.quarantine,
                is_final=is_final,
                is_hosts=self._takes_as_trusted,
                hold_still=lambda: held.enter_context(self._paused()),
            )
        self._count(denials, is_final)
        if self.replacer:
            self.replacer.undone.update(each.target for each in denials)
        return sweep

    def _note(self, denials: Sequence[Denial]) -> None:
        self._denials.add(denials)
        for denial in (each for each in denials if each.is_from_guard):
            self._untold.setdefault(denial.target, (denial, time.monotonic() + _TELL_AFTER))

    def _due_to_tell(self) -> list[Denial]:
        due = [path for path, (_, when) in self._untold.items() if when <= time.monotonic()]
        return [self._untold.pop(path)[0] for path in due]

    def _count(self, denials: Sequence[Denial], is_final: bool) -> None:
        self._note(denials)
        self._repairs = 0 if is_final else self._repairs + len(denials)
        if self._repairs > _MOST_REPAIRS:
            self._end(f"the sandbox was stopped after {_MOST_REPAIRS} changes to protected files")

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
            if self._authorship:
                self._authorship.forget()
            ask(b"resume")

    def _takes_as_trusted(self, difference: BaselineDifference) -> bool:
        """A policy that a person has just saved or trusted is theirs, whatever is running."""
        if difference.expected.rule != "policy":
            return False
        content = read_beneath(difference.path, LARGEST_POLICY)
        workspace = self._baseline.workspace
        if content is None or not is_vouched_for(self._state, workspace, difference.path, content):
            return False
        accept(self._baseline, difference, self._journal.store)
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
                accept(self._baseline, difference, self._journal.store)
            if differences:
                self._journal.write(self._baseline)
                sweep = Sweep(self._baseline, self._journal.store, is_final=True)
                sweep.differences()
        except (CercoError, OSError) as error:
            self._end(f"the sandbox was stopped, because a protected path changed: {error}")
        return sweep

    def _mount_again(self, events: Events) -> None:
        if self._mounted and (
            again := self._mounted.check(events, self._read_events, is_busy=self.is_busy)
        ):
            self._due = min(again, self._due or again)
        if self.replacer:
            self.replacer.follow_mounts()

    def _read_events(self) -> Events:
        source = self._authorship or self._watch
        events = source.events() if source else []
        if self._judged and events:
            self._judged.sites.notice(events)
        return events

    def _end(self, reason: str) -> None:
        if self._controls:
            self._controls.end(reason)
