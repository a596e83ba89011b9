"""The host's end of a sandbox's one seccomp listener.

The observer, git's supervisor and the emulator share it.

Every run pays for this module, and most short ones make no watched call, or none that is refused.
So the fast path is loaded at the first such call, and the observer at the first that does not pass.
"""

from __future__ import annotations

import _thread
import os
import select
import sys
from collections.abc import Callable, Collection, Sequence

from cerco.core.backend import Observation
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.linux import seccomp
from cerco.core.linux.observer.calls import CallLayout, notify_rules, watched_calls
from cerco.core.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.core.linux.emulation.emulator import Emulator
    from cerco.core.linux.emulation.plan import Emulation
    from cerco.core.linux.notices import Notices
    from cerco.core.linux.observer.dispatch import Dispatcher
    from cerco.core.linux.observer.files import FileJudge
    from cerco.core.linux.observer.observer import Observer
    from cerco.core.linux.supervisor import Supervisor


class SeccompListener:
    def __init__(
        self,
        observation: Observation,
        enforced: Perimeter,
        *,
        has_mounts: bool,
        decoys: tuple[int, ...],
        own_folders: Collection[str],
        is_writable: Callable[[str], bool],
        on_failure: Callable[[str], None],
        supervisor: Supervisor | None,
        emulation: Emulation | None = None,
    ) -> None:
        self._observation, self._enforced, self._is_writable = observation, enforced, is_writable
        self._has_mounts, self._decoys, self._own = has_mounts, decoys, own_folders
        self._on_failure, self._supervisor = on_failure, supervisor
        self._emulation = emulation
        self._stop: int | None = None
        self._dispatcher: Dispatcher | None = None
        self._observer: Observer | None = None
        self._loading, self._running = _thread.RLock(), _thread.allocate_lock()

    def compile_filter(self) -> bytes:
        """One filter serves the supervisor and the emulator too, since they share the listener."""
        reads = self._observation.watches_files
        rules = notify_rules(reads=reads, mounts=self._has_mounts, decoys=self._decoys)
        rules += self._supervisor.rules if self._supervisor else ()
        rules += self._emulation.notify_rules() if self._emulation else ()
        return seccomp.compile_filter(tuple(dict.fromkeys(rules)), notify=True)

    def compile_fallback(self) -> bytes | None:
        """The filter for a sandbox that can get no listener, which refuses the sockets that were
        left to the observer. Returns None if such a sandbox must not run."""
        if self._observation.is_needed or self._emulation:
            return None
        tests = ((seccomp.equal(0, family),) for family in self._decoys)
        rules = tuple(seccomp.SyscallRule("sockets", "socket", each) for each in tests)
        return seccomp.compile_filter(rules) if rules else b""

    def start(self, listener: int, root: int | None) -> None:
        """`root` is the sandbox's root folder, if it has its own."""
        self._listener = listener
        self._root = os.open("/", os.O_PATH) if root is None else os.dup(root)
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._running.acquire()
        _thread.start_new_thread(self._serve, (self._stop,))

    def stop(self) -> None:
        """Call once every process has ended: with nobody to answer them, watched calls fail."""
        if self._stop is not None:
            os.eventfd_write(self._stop, 1)
            self._running.acquire()
            if self._observer:
                self._observer.stop()
            for fd in (self._stop, self._root, self._listener):
                os.close(fd)

    def follow(
        self, policy: Perimeter, enforced: Perimeter, is_writable: Callable[[str], bool]
    ) -> None:
        """Judge calls by these perimeters from now on, as the sandbox's files have changed."""
        with self._loading:
            self._observation = self._observation._replace(policy=policy)
            self._enforced, self._is_writable = enforced, is_writable
            if self._dispatcher:
                self._give_orders(self._dispatcher)
            if self._observer:
                self._observer.follow(self._observation, self._file_judge())

    def note_command(self, name: bytes, search: bytes, cwd: bytes) -> None:
        """The init looks a command up and starts it, and cannot be read while it does."""
        if self._observation.watches_files:
            folders: Sequence[str] = os.fsdecode(search).split(":")
            self._loaded_observer().note_command(os.fsdecode(name), folders, os.fsdecode(cwd))

    def settle(self) -> None:
        """Record what is still in doubt, as a command has ended or asks why."""
        if self._observer:
            self._observer.settle()

    def _serve(self, stop: int) -> None:
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        poll.register(stop, select.POLLIN)
        try:
            if poll.poll() == [(self._listener, select.POLLIN)]:
                self._new_dispatcher(stop).run()
        except Exception as error:
            self._on_failure(f"the sandbox was stopped, because its observer failed ({error!r})")
        finally:
            self._running.release()

    def _new_dispatcher(self, stop: int) -> Dispatcher:
        from cerco.core.linux.notices import Notices
        from cerco.core.linux.observer.dispatch import Dispatcher

        def observe(notice: tuple[int, ...]) -> None:
            self._loaded_observer().take(notice)

        def overhear(notice: tuple[int, ...]) -> bool:
            return self._observer is not None and self._observer.overhear(notice)

        with self._loading:
            notices = Notices(self._listener)
            emulator = self._new_emulator(notices)
            self._dispatcher = Dispatcher(
                notices, self._root, stop, self._supervisor, observe, overhear, emulator
            )
            self._give_orders(self._dispatcher)
            return self._dispatcher

    def _new_emulator(self, notices: Notices) -> Emulator | None:
        if self._emulation is None:
            return None
        from cerco.core.linux.emulation.emulator import Emulator
        from cerco.core.linux.notices import program_of

        def explain(pid: int, path: str) -> None:
            if denial := self._file_judge().existing(pid, "attributes", path, follows=False):
                self._observation.record(denial._replace(program=program_of(pid)))

        return Emulator(self._emulation, notices, self._observation, explain)

    def _give_orders(self, dispatcher: Dispatcher) -> None:
        from cerco.core.linux.observer.dispatch import orders_for

        policy, reads = self._observation.policy, self._observation.watches_files
        dispatcher.follow(
            orders_for(self._calls(), policy, self._own, has_mounts=self._has_mounts, reads=reads)
        )

    def _loaded_observer(self) -> Observer:
        with self._loading:
            if self._observer is None:
                from cerco.core.linux.observer.observer import Observer

                self._observer = Observer(
                    self._observation,
                    self._calls(),
                    self._file_judge(),
                    self._listener,
                    self._root if self._has_mounts else None,
                    self._on_failure,
                    self._supervisor,
                )
            return self._observer

    def _calls(self) -> dict[int, CallLayout]:
        reads, decoys = self._observation.watches_files, bool(self._decoys)
        calls = watched_calls(reads=reads, mounts=self._has_mounts, decoys=decoys)
        return {seccomp.number_of(name): call for name, call in calls.items()}

    def _file_judge(self) -> FileJudge:
        from cerco.core.linux.observer.files import FileJudge

        return FileJudge(
            self._observation.policy,
            self._enforced,
            has_mounts=self._has_mounts,
            own_folders=self._own,
            is_writable=self._is_writable,
        )
