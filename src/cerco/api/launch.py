"""One launch of a sandbox: a backend's instance under one perimeter, with its proxy.

Most sandboxes have one launch. Another follows when the instance has died, or when an approval
needs more than the backend can give to one that is running.
"""

from __future__ import annotations

import contextlib
import os
import sys
from _thread import RLock
from collections.abc import Callable, Sequence

from cerco.api.options import Options
from cerco.api.recording import policy_digest
from cerco.backends import registry
from cerco.core import coverage
from cerco.core.backend import (
    DECOY_PROXY,
    LaunchOptions,
    Observation,
    Overlay,
    Plan,
    RuledOutError,
    UnavailableError,
)
from cerco.core.denials import Denial
from cerco.core.git.gitconfig import as_variables
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.light_typing import TYPE_CHECKING, Protocol
from cerco.core.host.text import printable
from cerco.core.policy.loader.git import denied_in_work_tree
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC
from cerco.core.policy.settings import Source
from cerco.errors import BackendError, SandboxError

if TYPE_CHECKING:
    from cerco.api.desktop import Desktop
    from cerco.api.git_broker import GitBroker
    from cerco.api.lazy_proxy import LazyProxy
    from cerco.api.networking import Networking
    from cerco.core.policy.network import Network

_PERMISSIVE_WARNING = (
    "permissive mode: what the policy would refuse is allowed, and recorded. Credential stores and "
    "this workspace's protected files still hold, but the command can change what you, or a later "
    "run, will execute or trust"
)
LINUX_BACKENDS = ("bubblewrap", "landlock")
_SEPARATORS = {"JAVA_TOOL_OPTIONS": " ", "no_proxy": ",", "NO_PROXY": ","}
_LET_THROUGH = ("files.write", "files.read", "files.deny", "files.globs", "network")


class EventSink(Protocol):
    """Whoever a launch tells of what happens in it. `SandboxEvents` explains each method."""

    def record(self, denial: Denial) -> None: ...
    def note_held(self, denial: Denial) -> None: ...
    def note_hidden_write(self, path: str) -> None: ...
    def receive(self, line: bytes) -> None: ...
    def ask(self, target: str) -> bool: ...


class Launch:
    """A backend's instance with its proxy. The caller must call `start` after creating it."""

    def __init__(
        self,
        backend: str,
        options: Options,
        host: Host,
        events: EventSink,
        overlay: Overlay | None,
        hosts_for_once: list[str],
    ) -> None:
        """Each of `hosts_for_once` is approved for one connection. All launches share it."""
        self.backend, self._options, self._host, self._events = backend, options, host, events
        self._overlay, self._hosts_for_once = overlay, hosts_for_once
        self._networking: Networking | None = None
        # With no network rule, the proxy starts on first use.
        self._lazy_proxy: LazyProxy | None = None
        self._waking = RLock()
        self._broker: GitBroker | None = None
        self.desktop: Desktop | None = None
        self.policy: Perimeter  # from `start` on
        self.warnings = [_PERMISSIVE_WARNING] if options.mode == "permissive" else []

    def start(self, name: str, policy: Perimeter, enforced: Perimeter, disk: Disk) -> None:
        """Accesses are judged by `policy`. `enforced` is the same but in permissive mode."""
        options, backend = self._options, registry.backend_named(self.backend)
        self.set_policy(policy)
        plan, enforced = accepted_plan(self.backend, options, enforced, disk, self._overlay)
        self._enforced = enforced
        self._broker = broker = self._git_broker(enforced)
        network, logins = broker.with_logins(enforced.network) if broker else (enforced.network, {})
        launch_options = LaunchOptions(
            self._receive,
            observation=self._observation(),
            on_held=self._events.note_held,
            opens_terminals=options.opens_terminals,
        )
        with contextlib.ExitStack() as undo:
            if enforced.network or options.mode != "enforce":
                self._networking = self._new_networking(network, logins)
                undo.callback(self._networking.close)
                launch_options = self._networking.with_proxy(launch_options, backend.proxy_ports)
            files = {**launch_options.files, **options.files, **(broker.files() if broker else {})}
            launch_options = launch_options._replace(files=files)
            self.instance = plan.launch(
                name, terminal=options.has_terminal, launch_options=launch_options
            )
            undo.callback(self.instance.close)
            self._set_up_variables(disk, undo)
            if enforced.display == "private" and plan.coverage["ui.display"].level != "none":
                self._open_desktop()
            undo.pop_all()
        self._note_what_holds(plan)

    def _set_up_variables(self, disk: Disk, undo: contextlib.ExitStack) -> None:
        """Join the proxy to the new instance, and lead its commands there and to git's helpers."""
        instance, broker = self.instance, self._broker
        added = self._networking.attach(instance) if self._networking else {}
        self._check_moved_ports()
        env = self._stand_in_for_proxy(undo) | instance.env
        env |= self._git_excludes(env, self._enforced, disk)
        env |= broker.variables(env, instance.files_folder) if broker else {}
        for name, value in added.items():
            is_joined = name in env and name in _SEPARATORS
            env[name] = env[name] + _SEPARATORS[name] + value if is_joined else value
        self.env = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}

    def _stand_in_for_proxy(self, undo: contextlib.ExitStack) -> dict[str, str]:
        """With no network rule, something must still hear which host a program wants."""
        if sys.platform != "linux" or self.backend not in LINUX_BACKENDS or self.has_proxy:
            return {}
        from cerco.api.lazy_proxy import LazyProxy, variables

        if self.backend != "bubblewrap":
            return variables(DECOY_PROXY[1]) if self.instance.is_observed else {}
        self._lazy_proxy = LazyProxy(self.instance.make_socket, self._wake_proxy)
        undo.callback(self._lazy_proxy.close)
        return variables(self._lazy_proxy.port)

    def _open_desktop(self) -> None:
        if sys.platform == "linux":  # elsewhere a desktop is the backend's own
            from cerco.api.desktop import Desktop

            self.desktop = Desktop(self.instance, self._enforced)
            self.env |= self.desktop.env

    def _note_what_holds(self, plan: Plan) -> None:
        """Set `coverage`, `observed` and `warnings`."""
        mode, is_observed = self._options.mode, self.instance.is_observed
        self.coverage = {**plan.coverage, **self.instance.coverage}
        if mode == "permissive":
            self.coverage |= dict.fromkeys(
                (*_LET_THROUGH, *([DENY_EXEC] if self.policy.deny_exec else [])),
                coverage.partial("permissive mode only records"),
            )
        sees_hosts = self._networking or self._lazy_proxy or is_observed
        self.observed = ["protected", *(["network"] if sees_hosts else [])]
        if mode != "enforce":
            self.observed += ["file", "socket"]
        elif is_observed:
            self.observed += ["write", "socket"]
        if warning := plan.warning:
            self.warnings.append(printable(warning))
        if self._enforced.services and self.backend != "seatbelt":
            self.warnings.append(
                f"network.services grants nothing under {self.backend}: it names services of macOS"
            )

    @property
    def has_proxy(self) -> bool:
        is_running = self._networking is not None and self._networking.network is not None
        return is_running or self._lazy_proxy is not None

    def allow_host(self, target: str, *, once: bool) -> None:
        self._wake_proxy()
        if self._networking is None or not self.has_proxy:
            raise SandboxError(
                "this sandbox has no proxy; one with a network rule, or with --ask, can take a host"
            )
        self._networking.allow(target, once=once)
        self.policy = self.policy._replace(network=self._networking.network)

    def running_networking(self) -> Networking | None:
        """Starts the proxy if it was waiting. Returns None if this launch can have no proxy."""
        self._wake_proxy()
        return self._networking if self.has_proxy else None

    def change_files(self, policy: Perimeter, enforced: Perimeter, disk: Disk) -> bool:
        """Gives the paused instance these file rules. Returns False if that needs a new launch."""
        first = self._enforced
        # Only files can change, whatever else the policy's own file may say by now.
        enforced = enforced._replace(network=first.network, limits=first.limits)
        policy = policy._replace(network=self.policy.network, limits=self.policy.limits)
        plan = accepted_plan(self.backend, self._options, enforced, disk, self._overlay)[0]
        if not self.instance.change_files or not self.instance.change_files(plan, policy):
            return False
        self.set_policy(policy)
        return True

    def set_policy(self, policy: Perimeter) -> None:
        self.policy, self.digest = policy, policy_digest(policy)

    def is_idle(self) -> bool:
        try:
            return self.instance.is_empty()
        except SandboxError:
            return True

    def close(self) -> Sequence[Denial]:
        denials = self.instance.close()
        if self._broker:
            self._broker.close()
        if self.desktop:
            self.desktop.close()
        if self._lazy_proxy:
            self._lazy_proxy.close()
        with self._waking:
            if self._networking:
                self._networking.close()
        return denials

    def _new_networking(self, network: Network | None, logins: dict[str, str]) -> Networking:
        from cerco.api.networking import Networking

        options, events = self._options, self._events
        return Networking(
            self.policy,
            network,
            {**self._host.environ, **logins},
            events.record,
            mode=options.mode,
            ask=events.ask if options.ask else None,
            hosts_for_once=self._hosts_for_once,
            has_own_network=registry.backend_named(self.backend).has_own_network,
        )

    def _wake_proxy(self) -> None:
        with self._waking:
            if self._lazy_proxy is None or self.instance.why_ended():
                return
            networking = self._loaded_networking()
            if networking.network is not None:
                return
            try:
                networking.take_over(self.instance, self._lazy_proxy.hand_over())
            except SandboxError:
                if not self.instance.why_ended():
                    raise

    def _loaded_networking(self) -> Networking:
        with self._waking:
            self._networking = self._networking or self._new_networking(None, {})
            return self._networking

    def _observation(self) -> Observation | None:
        options, events = self._options, self._events
        watches_files = options.mode != "enforce"
        has_own_network = registry.backend_named(self.backend).has_own_network
        is_needed = watches_files or (options.ask and has_own_network)
        if not is_needed and self.backend not in LINUX_BACKENDS:
            return None
        return Observation(
            self.policy,
            watches_files,
            events.record,
            lambda attempt: self._loaded_networking().on_connect(attempt),
            events.note_hidden_write,
            lambda fd, attempt: self._loaded_networking().refuse_client(fd, attempt),
            is_needed,
        )

    def _git_broker(self, enforced: Perimeter) -> GitBroker | None:
        named = [name for name in ("git-sign", "git-push") if name in enforced.presets]
        if self.backend not in LINUX_BACKENDS or sys.platform != "linux":
            if named:
                raise BackendError(
                    f"the {named[0]} preset needs the bubblewrap or landlock backend. Remove it."
                )
            return None
        if not named and not enforced.signs_commits:
            return None
        from cerco.api.git_broker import GitBroker

        return GitBroker(enforced, self._host, self._events.record)

    def _git_excludes(self, env: dict[str, str], enforced: Perimeter, disk: Disk) -> dict[str, str]:
        is_linux = self.backend in LINUX_BACKENDS
        if not is_linux or not (denied := denied_in_work_tree(enforced, disk)):
            return {}
        from cerco.api.git_excludes import provide

        folders = self.instance.files_on_host, self.instance.files_folder
        return as_variables(env, provide(denied, enforced, disk, *folders))

    def _receive(self, line: bytes) -> None:
        if not (self._broker and self._broker.receive(line)):
            self._events.receive(line)

    def _check_moved_ports(self) -> None:
        """Warns of each published port that is in use on the host, or refuses to start.

        A policy file serves every run in a project, so its port may move. But whoever names a port
        for this one sandbox is about to connect to it, and must not reach another server there.
        """
        given = (self._options.flags, self._options.policy)
        own = [each.settings for each in given if isinstance(each, Source) and not each.file]
        for port, other in (self._networking.moved_ports if self._networking else {}).items():
            if any(port in each.publish for each in own):
                raise SandboxError(
                    f"cannot publish port {port}, which is in use on the host. Stop what is using "
                    "it, or publish another."
                )
            self.warnings.append(
                f"port {port} is in use on the host, so this sandbox's is at localhost:{other}"
            )


def first_available(named: str | None, start: Callable[[str], Launch]) -> Launch:
    """Call `start` with the named backend, or else with each of this system's until one works."""
    problems: list[str] = []
    for backend in [named] if named else registry.NAMES:
        try:
            launch = start(backend)
        except UnavailableError as error:
            if named:
                raise BackendError(f"nothing was run: {error}") from None
            problems.append(error.problem)
        except BackendError as error:
            if not problems:
                raise
            kind = RuledOutError if isinstance(error, RuledOutError) else BackendError
            raise kind(", and ".join([*problems, str(error)])) from None
        else:
            if problems:
                weaker = f"so this uses the weaker {backend} backend; see `cerco doctor`"
                launch.warnings.append(f"{problems[0]}, {weaker}")
            return launch
    raise BackendError(
        f"nothing was run: {', and '.join(dict.fromkeys(problems))}. "
        "Run `cerco doctor` for the fix."
    )


def accepted_plan(
    name: str, options: Options, enforced: Perimeter, disk: Disk, overlay: Overlay | None = None
) -> tuple[Plan, Perimeter]:
    """Returns the plan and its perimeter, which may have gained a proxy. Raises if too weak."""
    backend, accepted = registry.backend_named(name), set(options.accept_weaker)
    # Without a network of its own, a proxy weakens the sandbox, which must have been accepted.
    is_open = options.mode == "permissive" and not (
        enforced.network_ceiling or "accept-weaker" in enforced.forbidden
    )
    if is_open:
        accepted.add("network")
    wants_proxy = options.ask or (
        (options.mode != "enforce" or options.on_request)
        and (backend.has_own_network or "network" in accepted or backend.confines_to_proxy())
    )
    if enforced.network is None and wants_proxy:
        from cerco.api.networking import without_allowed_hosts

        enforced = enforced._replace(network=without_allowed_hosts(enforced))
    plan: Plan
    if enforced.disposable and sys.platform == "linux":
        from cerco.core.linux.disposable.plan import compile_plan

        plan = compile_plan(enforced, disk)
    else:
        plan = backend.compile_plan(enforced, disk, overlay)
    if enforced.ceiling:
        from cerco.backends import ceiling

        ceiling.require(name, plan.coverage, enforced, options.waived)
    once = backend.accepted_once()
    coverage.require(name, plan.coverage, {*accepted, *options.waived}, once)
    return plan, enforced
