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
from cerco.core.linux import mount_steps
from cerco.core.linux.guard.baseline import (
    Baseline,
    BaselineDifference,
    Expectation,
    Sweep,
    accept,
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
_AUTHORSHIP_AFTER = 0.1  # short runs are spared the import of `authorship`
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
_MOST_SWEEPS = 8  # in a row, while each finds new paths to watch


class Guard:
    def __init__(
        self,
        perimeter: Perimeter,
        disk: Disk,
        run: str,
        tmpdir: str,
        is_open: Callable[[str], bool],
    ) -> None:
        """There is a `tmpdir` only under Landlock. `is_open` tells what commands could write."""
        self._state, self._workspace, self._run = perimeter.state_folder, perimeter.workspace, run
        self._repository = perimeter.workspace
        self._kept_folder = perimeter.kept_folder
        self._journal = GuardJournal(self._state, run, self._workspace, tmpdir)
        # Nothing that the agent could have rewritten may be run on the host.
        own_code = (runtime.PACKAGE_FOLDER, runtime.interpreter())
        self._trusts_own_code = not any(map(is_open, own_code))
        self._judged: JudgedFiles | None = None
        try:
            self._baseline = self._take_baseline(perimeter, disk, is_open)
            if scope := judged_scope_of(perimeter, disk, has_mounts=not tmpdir):
                quarantine = self._journal.quarantine
                self._judged = JudgedFiles(scope, self._baseline, self._state, quarantine)
                self._repository = next(iter(perimeter.git_roots[1:] or perimeter.git_roots), "/")
            # While it is open, no new folder can get its inode's number.
            self._workspace_fd = os.open(self._workspace, os.O_PATH)
        except BaseException:
            self._journal.discard()
            raise
        self.alive_fd = self._journal.alive
        self._lock = _thread.allocate_lock()

        # Whether the sandbox is idle or busy.
        self._commands_running = self._commands_begun = 0
        self._has_leftovers = False  # processes that have outlived their command
        self._is_stopped = False

        # The guard's own thread, and what it has yet to do.
        self._thread_running = _thread.allocate_lock()
        self._stop_fd: int | None = None
        self._watch: Watch | None = None
        self._watched: dict[str, set[str] | None] = {}  # as in `Sweep.watched`
        self._watches_all_fixed = False
        self._sweep_due: float | None = None
        self._needs_final_sweep = False
        self._next_poll = self._next_leftovers_check = 0.0

        # What there is to report.
        self._denials = DenialCounts()
        self._repairs = 0  # since the last final check
        self._on_held: Callable[[Denial], None] | None = None
        self._untold: dict[str, tuple[Denial, float]] = {}  # each with the time to tell it

        # The parts that come later, and only in some sandboxes.
        self._controls: SandboxControls | None = None
        self._recovery: RecoveryProcess | None = None
        self._view: MountView | None = None
        self._mounted: MountedPaths | None = None
        self._shown: ShownVersions | None = None
        self._calls: tuple[CallTracker, int | None] | None = None
        self._authorship_due = 0.0
        self._authorship: Authorship | None = None
        self._gate: Gate | None = None
        self.replaced: ReplacedSources | None = None
        self.replacer: Replacer | None = None
        if self._judged:
            self.replacer = Replacer(
                self._judged, perimeter.rules, self._report, self._acting, self._write_journal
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
        """Use the observer's record of calls to tell which new files the host made."""
        self._calls = (calls, init)
        self._authorship_due = time.monotonic() + _AUTHORSHIP_AFTER

    def open_gate(self, on_host: str, inside: str) -> str:
        """Make git wait for the guard, in a sandbox that has no listener.

        The arguments are the two paths of the run's folder. Returns a config for git to include.
        """
        from cerco.core.linux.guard.gate import CONFIG, Gate

        assert self._judged is not None and self.replacer is not None
        with self._lock:
            tops = {*self._judged.judged_scope.tops, *self._judged.work_trees_with_mounts()}
            self._gate = Gate(on_host, inside, tops, self.replacer.can_write)
        self._gate.start(self._catch_up)
        return f"{inside}/{CONFIG}"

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
        """Every folder in which a command could make a repository. Read it before `start`."""
        return self._judged.sites.finder.stamps.keys() if self._judged else ()

    @property
    def git_folders(self) -> Collection[str]:
        """The folders in which the repositories keep their commits. Read it before `start`."""
        sites = self._judged.sites.by_folder.values() if self._judged else ()
        return {item.data for site in sites for item in site.items.values() if item.data}

    def remove_at_end(self, cgroups: Sequence[str]) -> None:
        self._journal.note_cgroups(cgroups)

    def command_begins(self) -> int | None:
        """Catch up and become busy. Returns a ticket for `command_ends`, or None if others run."""
        with self._lock:
            if not self._is_stopped:
                self._follow_host(is_urgent=True)
                self._take_events()
                if self._sweep_due is not None or (
                    self._commands_begun and not self._watches_all_fixed
                ):
                    self._sweep(is_final=False)
                if (self._commands_begun or self._watch) and not self._is_quiet:
                    self._check_workspace()
                    self._set_alarms()
                    self._judge(is_final=False, must_poll=True)
                if self._shown and not self.is_busy:
                    self._shown.show_what_is_back()
                self._journal.set_busy(True)
            self._commands_running += 1
            self._commands_begun += 1
            return self._commands_begun if self._commands_running == 1 else None

    def command_ends(self, ticket: int | None, *, others_remain: bool) -> Sequence[Denial]:
        """Make the final check, and return the denials since the last one."""
        with self._lock:
            if not self._is_stopped:
                self._take_events()
                if self._needs_final_sweep or not self._watches_all_fixed:
                    self._sweep(is_final=True)
                # Neither the held versions that are shown nor the copies of hooks have a watch.
                has_unwatched = self.replacer and (self.replacer.shown or self.replacer.has_copies)
                if others_remain or has_unwatched or not self._is_quiet:
                    self._judge(is_final=True)
                self._check_gate()
            self._commands_running -= 1
            # "None remain" is old news unless this command had the sandbox to itself.
            if others_remain or ticket == self._commands_begun:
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
            if self._judged and self._judged.show:
                # Nothing can be mounted now, but a later sandbox is to show what is still held.
                self._judged.show = lambda _: None
            if self._mounted:
                self._mounted.close()
                self._mounted = None

    def finish(self) -> Sequence[Denial]:
        """Make the last check and clear up. Call once every process has ended."""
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
        return self._commands_running > 0 or self._has_leftovers

    @property
    def _is_quiet(self) -> bool:
        """Whether no judged file can have changed since the last command began."""
        if self._judged is None or self._watch is None:
            return False
        return not self._watch.has_stirred and self._judged.is_at_rest

    @property
    def _has_nothing_to_do(self) -> bool:
        """Whether a round can be skipped. The rounds of a server's idle sandboxes would slow it.

        This is read without the lock, since a wrong answer only waits for the next round.
        """
        return not (self.is_busy or self._sweep_due or self._untold) and self._is_quiet

    def _set_alarms(self) -> None:
        """Alarms pay only from the second command on, and hold only if no file is open already."""
        if self._judged and self._watch and self._commands_begun and not self.is_busy:
            self._judged.sites.set_alarms(self._watch)
            self._watch.has_stirred = False

    # The guard's own thread.

    def _keep_watch(self, stop: int) -> None:
        poll = select.poll()
        poll.register(stop, select.POLLIN)
        try:
            if poll.poll(_WATCH_AFTER * 1000):
                return
            with self._lock:  # which the last look at a large workspace may have held all this time
                is_over = self._commands_begun and not self.is_busy
            if is_over and poll.poll(_WATCH_AFTER * 1000):
                return
            with self._lock:
                self._watch = watch = Watch()
                self._sweep(is_final=False)
            if watch.fd is not None:
                poll.register(watch.fd, select.POLLIN)
            wait = 0.0
            while stop not in (ready := dict(poll.poll(wait * 1000))):
                wait = self._run_round(watch, has_events=bool(ready))
        except Exception as error:
            self._end(f"the sandbox was stopped, because its guard failed ({error!r})")
        finally:
            self._thread_running.release()

    def _run_round(self, watch: Watch, *, has_events: bool) -> float:
        """Returns how long the next round may wait for an event."""
        if self._view:
            close_if_left_open(self._kept_folder)
        if not has_events and self._has_nothing_to_do:
            return _IDLE_SECONDS
        with self._lock:
            self._check_workspace()  # no event tells that a folder above it has moved
            self._follow_host(is_urgent=False)
            self._begin_authorship(watch)
            self._take_events()
            has_more = self._watch_folders(watch)
            self._judge(is_final=False)
            if self._sweep_due is not None and time.monotonic() >= self._sweep_due:
                self._sweep(is_final=False)
            if self.is_busy:
                self._journal.beat()
            if self._has_leftovers and not self._commands_running:
                self._notice_end_of_leftovers()
            wait = 0 if has_more else self._seconds_to_wait()
            news = self._due_to_tell()
        if self._on_held:
            for denial in news:
                self._on_held(denial)
        if has_events:
            time.sleep(_GATHER_SECONDS)
        else:
            time.sleep(0.0001 if has_more else 0)  # so that another thread can get the lock
        return wait

    def _follow_host(self, *, is_urgent: bool) -> None:
        """Follow the host's changes that make no event. `is_urgent` skips the usual waits."""
        if self.replaced and self._view:
            if self._commands_begun:
                self._view.refresh_stores(is_urgent=is_urgent)
            try:
                if covered := self.replaced.mount_again(self._view, self._paused):
                    self._denials.add(covered)
            except (SandboxError, OSError) as error:
                reason = mount_steps.as_clause(error)
                self._end(f"the sandbox was stopped, because the host replaced a file: {reason}")
        if self._shown:
            self._shown.uncover_what_is_dropped(is_urgent=is_urgent)

    def _begin_authorship(self, watch: Watch) -> None:
        if self._judged and self._calls and time.monotonic() >= self._authorship_due:
            from cerco.core.linux.guard.authorship import Authorship

            calls, init = self._calls
            self._calls = None
            self._authorship = Authorship(calls, watch, init)
            self._judged.is_made_outside = self._is_made_outside

    def _is_made_outside(self, path: str) -> bool:
        assert self._authorship is not None
        if not self._authorship.is_made_outside(path):
            return False
        return not any(busy_neighbours(self._journal)) and not self._is_repository_shared()

    def _notice_end_of_leftovers(self) -> None:
        assert self._controls is not None
        if time.monotonic() < self._next_leftovers_check:
            return
        self._next_leftovers_check = time.monotonic() + _IDLE_SECONDS
        with contextlib.suppress(SandboxError):
            if self._controls.is_empty():
                self._sweep(is_final=True)
                self._judge(is_final=True)
                self._has_leftovers = False
                self._journal.set_busy(False)

    def _seconds_to_wait(self) -> float:
        # Another thread may take the events, or begin a command, so a wait is never long.
        follows_host = self.is_busy and self.replaced and self.replaced.is_urgent
        may_be_written = (self.is_busy or not self._commands_begun) and not self._is_quiet
        wait = _TICK_SECONDS if follows_host or (self._judged and may_be_written) else _IDLE_SECONDS
        if self._sweep_due is None:
            return wait
        return min(wait, max(0, self._sweep_due - time.monotonic()) + 0.001)

    def _read_events(self) -> Events:
        source = self._authorship or self._watch
        events = source.events() if source else []
        if self._judged and events:
            self._judged.sites.notice(events)
        return events

    def _take_events(self) -> None:
        fixed = [
            (path, mask) for path, mask in self._read_events() if self._concerns_baseline(path)
        ]
        if fixed:
            self._sweep_due = self._sweep_due or time.monotonic() + _SETTLE_SECONDS
            self._needs_final_sweep = True
            self._mount_again(fixed)
            if any(self._is_denied_and_new(path) for path, _ in fixed):
                # It may be a secret of the host's, which commands can read until it is hidden.
                self._sweep_due = time.monotonic()

    def _concerns_baseline(self, path: str) -> bool:
        if not path or path in self._watched:
            return True
        names = self._watched.get(parent_of(path), ())
        return names is None or name_of(path) in names

    def _is_denied_and_new(self, path: str) -> bool:
        expected = self._baseline.expected.get(path)
        return expected is not None and (expected.kind, expected.level) == ("absent", "deny")

    def _watch_folders(self, watch: Watch) -> bool:
        """Watch some more of the workspace, and poll the rest. Returns whether more remain."""
        if not self._judged:
            return False
        sites = self._judged.sites
        has_more = not sites.finder.is_watched and sites.finder.watch_some(watch, _WATCHES_AT_ONCE)
        began = time.monotonic()
        if began >= self._next_poll and not has_more:
            sites.finder.poll()
            sites.poll_some()
            # Where the kernel has run out of watches, this may take a tenth of the time.
            self._next_poll = began + max(_TICK_SECONDS / 2, 10 * (time.monotonic() - began))
        return has_more

    # The judged files.

    def _judge(self, *, is_final: bool, must_poll: bool = False) -> None:
        """Judge the changes to the judged files if the sandbox is busy, or else adopt them."""
        judged, replacer = self._judged, self.replacer
        if judged is None or replacer is None:
            return
        try:
            replacer.judge_copies(is_final=is_final)
            if is_final or must_poll:
                if replacer.shown and self.is_busy:
                    replacer.take_resolutions()
                judged.sites.poll()
            if self.is_busy:
                self._report_repairs(judged.judge(self._paused, is_final=is_final), is_final)
                if is_final:
                    judged.note_tips(is_agents=True, everywhere=not judged.sites.finder.is_watched)
            elif judged.adopt(lambda: any(busy_neighbours(self._journal))):
                self._mount_judged(judged)
            if not self.is_busy and judged.has_unnoted_tips:
                judged.note_tips(is_agents=self._is_repository_shared())
            if judged.has_news or is_final or (must_poll and not self.is_busy):
                replacer.update_marks()
            if judged.has_news:
                self._write_journal()
        except (CercoError, OSError) as error:
            self._end(f"the sandbox was stopped, because git's files cannot be checked: {error}")

    def _update_marks(self) -> None:
        if self.replacer:
            self.replacer.update_marks()

    def _is_repository_shared(self) -> bool:
        return any(busy_neighbours(self._journal, self._repository))

    @contextlib.contextmanager
    def _acting(self, *, must_poll: bool = False) -> Iterator[None]:
        """Take the lock and catch up, for the supervisor, which must judge by the present state.

        With `must_poll`, every stamp is checked too, whatever inotify has said.
        """
        with self._lock:
            if self._is_stopped:
                raise PermissionError
            self._take_events()
            # Without mounts, git may have written a fixed path, which its index must not record.
            if (
                must_poll
                and not self._view
                and (self._needs_final_sweep or not self._watches_all_fixed)
            ):
                self._sweep(is_final=True)
            self._judge(is_final=False, must_poll=must_poll or self._watch is None)
            try:
                yield
            finally:
                if self._authorship:
                    self._authorship.forget()
            if self._judged and self._judged.has_news:
                self._write_journal()

    def _catch_up(self) -> None:
        try:
            with self._acting(must_poll=True):
                self._update_marks()
                self._check_gate()
        except Exception as error:
            if not self._is_stopped:
                self._end(f"the sandbox was stopped, because its guard failed ({error!r})")

    def _check_gate(self) -> None:
        if self._gate and self.replacer:
            self._report(self._gate.check(self.replacer.undone))

    def _mount_judged(self, judged: JudgedFiles) -> None:
        """Mount the judged files that lack a mount. A busy sandbox could keep a descriptor."""
        if self.replacer and self._view and not self._is_stopped:
            paths = [path for path in judged.unmounted() if path not in self.replacer.shown]
            for path in paths[:MOST_IN_A_FOLDER]:
                self._baseline.expected[path] = Expectation("mounted", "protected")
                self._baseline.judged.append(path)
            if paths:
                self._write_journal()
                self._sweep(is_final=False)

    # The fixed paths.

    def _sweep(self, *, is_final: bool) -> None:
        """Undo the changes to the fixed paths if the sandbox is busy, or else adopt them."""
        if not self._is_stopped:
            self._check_workspace()
        self._sweep_due = None
        self._needs_final_sweep = not is_final
        self._mount_again([])
        for _ in range(_MOST_SWEEPS):
            before = dict(self._baseline.expected)
            if self.is_busy:
                sweep = self._undo_differences(is_final)
            else:
                sweep = self._adopt_differences()
                self._needs_final_sweep = False
            if self._baseline.expected != before:
                self._mount_again([])
            if self._is_stopped or not self._watch or not self._watch_fixed(self._watch, sweep):
                break
            self._mount_again([])  # it may have been replaced before it was watched
        else:
            self._sweep_due = time.monotonic() + _SETTLE_SECONDS
        if self._watch and not self._watches_all_fixed:
            self._sweep_due = time.monotonic() + _POLL_SECONDS

    def _watch_fixed(self, watch: Watch, sweep: Sweep) -> bool:
        """Returns whether any watch is new. Its path may have changed before it was watched."""
        self._watched = sweep.watched
        count = watch.count
        added = [watch.add(path, is_urgent=True) for path in sweep.watched]
        self._watches_all_fixed = watch.fd is not None and all(added)
        return watch.count > count

    def _undo_differences(self, is_final: bool) -> Sweep:
        journal = self._journal
        with contextlib.ExitStack() as pause:
            denials, sweep = sweep_and_repair(
                self._baseline,
                journal.store,
                journal.quarantine,
                is_final=is_final,
                is_hosts=self._accept_if_trusted,
                hold_still=lambda: pause.enter_context(self._paused()),
            )
        self._report_repairs(denials, is_final)
        if self.replacer:
            self.replacer.undone.update(each.target for each in denials)
        return sweep

    def _accept_if_trusted(self, difference: BaselineDifference) -> bool:
        """A policy that a person has just saved or trusted is theirs, whatever is running."""
        if difference.expected.rule != "policy":
            return False
        content = read_beneath(difference.path, LARGEST_POLICY)
        workspace = self._baseline.workspace
        if content is None or not is_vouched_for(self._state, workspace, difference.path, content):
            return False
        accept(self._baseline, difference, self._journal.store)
        self._write_journal()
        return True

    def _adopt_differences(self) -> Sweep:
        sweep = Sweep(self._baseline, self._journal.store, is_final=True)
        try:
            differences = sweep.differences()
            if differences and any(busy_neighbours(self._journal)):
                self._sweep_due = (
                    time.monotonic() + _SETTLE_SECONDS
                )  # its own guard will judge them
                return sweep
            for difference in differences:
                accept(self._baseline, difference, self._journal.store)
            if differences:
                self._write_journal()
                sweep = Sweep(self._baseline, self._journal.store, is_final=True)
                sweep.differences()
        except (CercoError, OSError) as error:
            self._end(f"the sandbox was stopped, because a protected path changed: {error}")
        return sweep

    def _mount_again(self, events: Events) -> None:
        """Put back the mounts that fell off as the host replaced their files."""
        if self._mounted:
            again = self._mounted.check(events, self._read_events, is_busy=self.is_busy)
            if again:
                self._sweep_due = min(again, self._sweep_due or again)
        if self.replacer:
            self.replacer.follow_mounts()

    # Pausing, stopping and reporting.

    def _check_workspace(self) -> None:
        """Stop the sandbox if its workspace has moved. Mounts and grants would go along with it."""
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

    def _write_journal(self) -> None:
        self._journal.write(self._baseline)

    def _report(self, denials: Sequence[Denial]) -> None:
        self._denials.add(denials)
        for denial in (each for each in denials if each.is_from_guard):
            self._untold.setdefault(denial.target, (denial, time.monotonic() + _TELL_AFTER))

    def _report_repairs(self, denials: Sequence[Denial], is_final: bool) -> None:
        self._report(denials)
        self._repairs = 0 if is_final else self._repairs + len(denials)
        if self._repairs > _MOST_REPAIRS:
            self._end(f"the sandbox was stopped after {_MOST_REPAIRS} changes to protected files")

    def _due_to_tell(self) -> list[Denial]:
        due = [path for path, (_, when) in self._untold.items() if when <= time.monotonic()]
        return [self._untold.pop(path)[0] for path in due]

    def _end(self, reason: str) -> None:
        if self._controls:
            self._controls.end(reason)
