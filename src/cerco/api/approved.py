"""Keeping a sandbox's launch in step with the requests that were approved for it.

Under bubblewrap a file grant changes the running launch's mounts. Any other backend's perimeter is
fixed when it starts, so there the launch is replaced, once nothing runs in it any more.
"""

from __future__ import annotations

import contextlib
from _thread import RLock
from collections.abc import Callable, Sequence

from cerco.api.launch import EventSink, Launch, first_available
from cerco.api.options import Options
from cerco.backends import registry
from cerco.core.backend import Overlay
from cerco.core.denials import Denial
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import is_within
from cerco.core.host.text import say
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.workspace import way_in
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import APPROVED
from cerco.core.policy.settings import Settings, Source
from cerco.errors import BackendError, CercoError, PolicyError, SandboxError

if TYPE_CHECKING:
    from cerco.requests.grant import Grant


class ApprovedAccess:
    """Owns a sandbox's launch, and the grants that a person has approved on top of its policy."""

    def __init__(
        self, run: str, workspace: str, options: Options, host: Host, prove: Callable[[str], None]
    ) -> None:
        """`prove` raises unless an experimental backend has passed its probes on this machine."""
        self._run, self._workspace, self._options = run, workspace, options
        self._host, self._prove = host, prove
        self._way_in = way_in(workspace, host, Disk(), options.workspace)
        self._hosts_for_once: list[str] = []
        self.lock = RLock()  # held from choosing the launch until its command is on its way
        self.has_run = self.is_closed = False
        self._granted: list[Grant] = []  # in force
        self._waiting: list[Grant] = []  # for the launch's replacement
        self._unused: list[Grant] = []  # of those in force, the ones for the next command only
        self._holds_spent_grant = False  # if so, the launch must be replaced
        self._late_denials: list[Denial] = []
        self._launch_count = 0
        self.launch: Launch  # from `start` on
        self.on_restart: Callable[[Launch, Launch], None] | None = None  # gets the old and the new

    def load(
        self, disk: Disk, grants: Sequence[Grant] = (), *, permissive: bool = False
    ) -> Perimeter:
        # A person approved a real path. If a link has come since, the grant has lapsed.
        grants = [each for each in grants if each.is_network or not disk.resolve(each.target).links]
        options = self._options
        extra = [_as_source(grants)] if grants else []
        if options.spec:
            from cerco.core.policy.loader.disposable import load_disposable

            sources = (options.policy, options.flags)
            return options.perimeter or load_disposable(
                self._workspace, *sources, options.spec, self._host, disk, extra
            )
        return load_perimeter(
            self._workspace,
            options.policy,
            options.flags,
            self._host,
            disk,
            permissive=permissive,
            extra=extra,
            way=self._way_in,
        )

    def start(
        self,
        policy: Perimeter,
        disk: Disk,
        approved: Sequence[Grant],
        events: EventSink,
        overlay: Overlay | None,
    ) -> None:
        """Starts the first launch. The `approved` grants are for its first command only."""
        self._events, self._overlay = events, overlay
        if not approved or not self._try_start(approved):
            self._start(policy, disk, [])
        self._options = self._options._replace(backend=self.launch.backend)

    def apply(self, grant: Grant) -> bool:
        """Returns False if the grant waits for the next command. Raises if it can never apply."""
        with self.lock:
            if self.is_closed:
                raise SandboxError("the sandbox has ended")
            if grant.is_network:
                self.launch.allow_host(grant.target, once=grant.scope == "once")
                if grant.scope == "once":
                    self._hosts_for_once.append(grant.target)
                else:
                    self._granted.append(grant)
                return True
            if self._options.disposable:
                raise SandboxError("a disposable sandbox takes no more files; start a new one")
            if self._options.review and is_within(grant.target, self._workspace):
                raise SandboxError("a workspace under review takes no grant; start a new sandbox")
            can_wait = self._options.keeps_running and not self._options.review
            try:
                if self._add_to_running([grant]):
                    return True
            except PolicyError:  # somebody is editing it, perhaps
                if not can_wait:
                    raise
            if not can_wait:
                raise SandboxError("this backend cannot give it to a running command")
            self._waiting.append(grant)
            return False

    def ready_launch(self, *, tells_of_delay: bool = True) -> Launch:
        """Returns the launch, after replacing it if its grants need that. Hold the lock."""
        if self.is_closed or not (self._waiting or self._holds_spent_grant):
            return self.launch
        self.upcoming_policy()  # if the policy has a mistake, this raises while the launch lives
        if self._holds_spent_grant:
            if not self.launch.is_idle():
                say("a request for one command is used up, which ends the running processes")
            self.restart()
        elif self._add_to_running(self._waiting):
            self._waiting = []
        elif self.launch.is_idle():
            self.restart()
        elif tells_of_delay:
            say("an approved request applies once the running processes have ended")
        return self.launch

    def use_grants_for_once(self) -> Callable[[], None] | None:
        """Gives the one-time grants to the next command. Returns what to call at its end."""
        used, self._unused = self._unused, []
        return (lambda: self._revoke(used)) if used and self._options.keeps_running else None

    def upcoming_policy(self) -> Perimeter:
        """Returns the policy by which the next command will be judged."""
        with self.lock:
            if not self._waiting and not self._holds_spent_grant:
                return self.launch.policy
            return self.load(Disk(), [*self._granted, *self._waiting])

    def restart(self) -> None:
        """Replace the launch. Its grants carry over."""
        with self.lock:
            self._late_denials += self.launch.close()
            if not self._waiting or not self._try_start(self._waiting):
                disk = Disk()
                self._start(self.load(disk, self._granted), disk, self._granted)
            self._waiting, self._holds_spent_grant = [], False

    def close(self) -> list[Denial]:
        """Returns what the guard undid when no command was left to report it."""
        self.is_closed = True
        if self._launch_count:
            self._late_denials += self.launch.close()
        late, self._late_denials = self._late_denials, []
        return late

    def _revoke(self, used: list[Grant]) -> None:
        with self.lock:
            rest = list(self._granted)
            for grant in used:
                rest.remove(grant)
            self._granted = rest
            is_done = self.is_closed
            # A launch that was started with a host keeps it, and so does one that fails to change.
            if not is_done and not any(grant.is_network for grant in used):
                with contextlib.suppress(CercoError):
                    is_done = self._change_to(rest)
            if not is_done:
                self._holds_spent_grant = True

    def _add_to_running(self, more: list[Grant]) -> bool:
        is_done = self._change_to([*self._granted, *more])
        if is_done:
            self._unused += [grant for grant in more if grant.scope == "once"]
        return is_done

    def _change_to(self, grants: list[Grant]) -> bool:
        """Gives the running launch exactly these grants. Returns False if it cannot take them."""
        instance = self.launch.instance
        if instance.change_files is None:
            return False
        # Pausing also puts protected files right, so that none of the agent's is read as policy.
        instance.pause()
        try:
            disk = Disk()
            policy = self.load(disk, grants)
            if not self.launch.change_files(policy, self._enforced(policy, disk, grants), disk):
                return False
        finally:
            with contextlib.suppress(SandboxError):
                instance.resume()
        self._granted = grants
        return True

    def _try_start(self, more: Sequence[Grant]) -> bool:
        """Starts a launch with these grants too. Returns False if the backend refuses them."""
        disk, grants = Disk(), [*self._granted, *more]
        try:
            self._start(self.load(disk, grants), disk, grants)
        except BackendError as error:
            say(f"an approved request is left out: {error}")
            return False
        self._granted = grants
        self._unused += [grant for grant in more if grant.scope == "once"]
        return True

    def _enforced(self, policy: Perimeter, disk: Disk, grants: Sequence[Grant]) -> Perimeter:
        is_permissive = self._options.mode == "permissive"
        return self.load(disk, grants, permissive=True) if is_permissive else policy

    def _start(self, policy: Perimeter, disk: Disk, grants: Sequence[Grant]) -> None:
        enforced = self._enforced(policy, disk, grants)
        name = f"{self._run}-{self._launch_count + 1}" if self._launch_count else self._run
        launch = self._new_launch(name, policy, enforced, disk)
        try:
            if self.on_restart:
                self.on_restart(self.launch, launch)
        except BaseException:
            launch.close()
            raise
        self.launch = launch
        self._launch_count += 1
        if self.is_closed:
            self._late_denials += self.launch.close()
        for target in self._hosts_for_once.copy():
            with contextlib.suppress(SandboxError):
                self.launch.allow_host(target, once=True)

    def _new_launch(self, name: str, policy: Perimeter, enforced: Perimeter, disk: Disk) -> Launch:
        options = self._options

        def under(backend: str) -> Launch:
            if backend in registry.EXPERIMENTAL:
                check = registry.backend_named(backend).check_before_proof
                check(options.mode, options.accept_weaker)
                self._prove(backend)
            launch = Launch(
                backend, options, self._host, self._events, self._overlay, self._hosts_for_once
            )
            launch.start(name, policy, enforced, disk)
            return launch

        return first_available(options.backend, under)


def _as_source(grants: Sequence[Grant]) -> Source:
    def targets(operation: str, *, is_network: bool = False) -> list[str]:
        return [g.target for g in grants if (g.operation, g.is_network) == (operation, is_network)]

    settings = Settings(
        write=targets("write"),
        read=[path for path in targets("read") if path not in targets("write")],
        sockets=targets("connect"),
        allow_hosts=targets("connect", is_network=True),
    )
    return Source(APPROVED, settings)
