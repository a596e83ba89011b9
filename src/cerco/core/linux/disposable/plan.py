"""Compiling and starting a disposable sandbox."""

import errno
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cerco.core import coverage
from cerco.core.backend import LaunchOptions
from cerco.core.coverage import Coverage
from cerco.core.host.disk import Disk
from cerco.core.host.files import open_folder
from cerco.core.host.folders import make_own_folder
from cerco.core.host.paths import ancestors, top_down
from cerco.core.host.text import printable
from cerco.core.linux import bundle, early_start, mount_steps, run_files, seccomp
from cerco.core.linux.bubblewrap import BubblewrapPlan, plan_of, sockets_to_mask
from cerco.core.linux.bwrap_program import check_namespaces, find_bubblewrap
from cerco.core.linux.copying import copy_tree
from cerco.core.linux.disposable import image_setup
from cerco.core.linux.disposable.storage import Storage
from cerco.core.linux.disposable.view import DisposableView, compile_view, not_mounted
from cerco.core.linux.init import account
from cerco.core.linux.instance import HostServices, LinuxInstance, Restrictions
from cerco.core.linux.limiter import Limiter
from cerco.core.linux.mounts import Mount
from cerco.core.policy.disposable import DisposableSpec
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule, RuleTable
from cerco.core.posix import run_setup
from cerco.core.posix.home import PrivateHome
from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_MOST_ATTEMPTS = 8
# What `Perimeter.kept_folder` is until the run has a folder, which it then takes the place of.
_KEPT = "/kept"
# Root may open and change any file in its sandbox. The kernel lets these apply only to files of
# the one user that is mapped there.
_LONE_ROOTS = (account.CAP_DAC_OVERRIDE, account.CAP_FOWNER)
# Where no other user exists, these would fail, and package managers would stop.
_FEIGNED = """
    chown fchown fchownat lchown setuid setgid setreuid setregid setresuid setresgid setgroups
"""


class DisposableInstance(LinuxInstance):
    storage: Storage
    view: DisposableView


class DisposablePlan(NamedTuple):
    base: BubblewrapPlan
    view: DisposableView

    @property
    def coverage(self) -> Mapping[str, Coverage]:
        # Nothing written here reaches the host, so nothing protected can appear there.
        found = {**self.base.coverage, "protected.new": coverage.ENFORCED}
        if paths := self.view.read_only:
            found["files.grants"] = coverage.partial(
                f"{printable(', '.join(paths))} can have no overlay, and so is read-only"
            )
        return found

    @property
    def warning(self) -> str | None:
        return self.base.warning

    def describe(self) -> list[tuple[str, str]]:
        return self.base.describe()

    def launch(
        self, run: str, *, terminal: bool, launch_options: LaunchOptions
    ) -> DisposableInstance:
        program, plan, refused = find_bubblewrap(), self, set[str]()
        for attempt in range(_MOST_ATTEMPTS):
            try:
                return plan._start(program, run, terminal, launch_options)
            except mount_steps.MountError as error:
                if error.number in (errno.ENOSPC, errno.EDQUOT):
                    raise storage_error(self.base.perimeter, error) from None
                layer = plan.view.layers.get(error.path)
                if layer and not error.is_stale:
                    if error.path in ("/", plan.view.workspace):
                        raise not_mounted(layer.source or "/", error.reason) from None
                    refused.add(layer.source)
                if not (layer or error.is_stale) or attempt == _MOST_ATTEMPTS - 1:
                    raise
                plan = _compile(self.base.perimeter, Disk(), refused)
            except SandboxError:
                check_namespaces(program)
                raise
            except OSError as error:
                raise storage_error(self.base.perimeter, error) from None
        raise AssertionError

    def _start(
        self, program: str, run: str, terminal: bool, launch_options: LaunchOptions
    ) -> DisposableInstance:
        perimeter, asked = self.base.perimeter, self.base.perimeter.disposable
        assert asked is not None
        storage = Storage(
            perimeter.state_folder, run, list(self.view.layers), has_accounts=asked.has_accounts
        )
        try:
            if asked.image and asked.image.is_stored:
                storage.hold_image(asked.image.root)
            steps = self._prepare(storage, run, launch_options)
            init = _init_for(asked, program)
        except BaseException:
            storage.finish()
            raise
        inside = _as_seen_inside(perimeter, self.view)
        # No write is refused here, so only a question about a connection needs the observer.
        observation = None
        if launch_options.observation and launch_options.observation.is_needed:
            observation = launch_options.observation._replace(policy=inside)
        options = launch_options._replace(observation=observation)
        instance = DisposableInstance(perimeter, run, init, options, terminal=terminal)
        instance.storage, instance.view = storage, self.view
        if asked.image:
            instance.env = image_setup.variables(asked.image, perimeter, run)
        refusals = seccomp.refusals(True, self.base.abi)
        capabilities: tuple[int, ...] = account.INITS if asked.has_accounts else ()
        if asked.as_root and not asked.has_accounts:
            capabilities = _LONE_ROOTS
            refusals += tuple(
                seccomp.SyscallRule("one user", name, error=0) for name in _FEIGNED.split()
            )
        restrictions = Restrictions(
            self.base.landlock_rules(), refusals, inside.rules.is_writable, steps, capabilities
        )
        services = HostServices(storage, Limiter(inside, has_mounts=True))
        instance.set_up(restrictions, services, self.base.disk)
        return instance

    def _prepare(
        self, storage: Storage, run: str, launch_options: LaunchOptions
    ) -> list[mount_steps.Step]:
        """Make the host's folders. Returns the steps that mount them."""
        perimeter, kept = self.base.perimeter, storage.written + _KEPT
        assert perimeter.disposable is not None
        os.mkdir(storage.written, 0o700)
        if origin := perimeter.disposable.copy_of:
            with open_folder(origin) as source, open_folder(storage.written) as target:
                copy_written(perimeter.disposable, source, target)
        else:
            _make_home(perimeter._replace(kept_folder=kept, private_cache=f"{kept}/cache"))
        shared = run_files.write(perimeter, run, launch_options.files)
        if perimeter.disposable.has_accounts:
            run_files.open_to_all(shared)
        mounts = [Mount("read-from", run_files.INSIDE, shared)]
        for mount in self.view.mounts:
            is_kept = mount.action == "kept"
            mounts.append(
                mount._replace(source=storage.written + mount.source) if is_kept else mount
            )
        mounts.sort(key=lambda mount: top_down(mount.path))
        steps = []
        for step in mount_steps.steps_for(mounts, self.base.disk):
            operation, path, *_, own_folder = step
            is_layer = operation == "layer"
            steps.append(self._layer_step(path, own_folder, storage) if is_layer else step)
        return steps + mount_steps.last_steps(mounts, shared)

    def _layer_step(self, path: str, own_folder: str, storage: Storage) -> mount_steps.Step:
        layer = self.view.layers[path]
        hidden = {f"/{name}" for name in layer.hidden}
        in_memory = [
            *(f"d{mode:o}\0{name}" for name, mode in layer.folders.items()),
            *(f"f{text}\0{name}" for name, text in layer.texts.items()),
            *(f"-\0{each[1:]}" for each in hidden if hidden.isdisjoint(ancestors(each))),
        ]
        details = (*storage.make_folders(path), layer.source, *in_memory)
        identity = self.base.disk.entry(layer.source).identity if layer.source else None
        return mount_steps.new_step(
            "layer", path, *details, is_folder=True, identity=identity, own_folder=own_folder
        )


def compile_plan(perimeter: Perimeter, disk: Disk) -> DisposablePlan:
    perimeter = perimeter._replace(kept_folder=_KEPT, private_cache=f"{_KEPT}/cache")
    return _compile(perimeter, disk, set())


def _compile(perimeter: Perimeter, disk: Disk, refused: set[str]) -> DisposablePlan:
    view = compile_view(perimeter, disk, sockets_to_mask(perimeter, disk), refused)
    return DisposablePlan(plan_of(perimeter, disk, view.mounts), view)


def _init_for(asked: DisposableSpec, program: str) -> bundle.Helper:
    if asked.has_accounts:
        from cerco.core.linux.disposable import accounts

        return accounts.boot(program, as_root=asked.as_root)
    return early_start.take(program, as_root=asked.as_root)


def copy_written(asked: DisposableSpec, source: int, target: int) -> None:
    """Copy a folder of a paused sandbox's into one of its fork's."""
    if asked.has_accounts:
        from cerco.core.linux.disposable.accounts import call_as_owner

        call_as_owner(copy_tree, source, target, fds=(source, target))
    else:
        copy_tree(source, target)


def _make_home(perimeter: Perimeter) -> None:
    make_own_folder(perimeter.private_cache, "XDG_STATE_HOME")
    run_setup.prepare_cache(perimeter)
    if perimeter.disposable and not perimeter.disposable.image:
        home = PrivateHome(perimeter, has_mounts=True)
        try:
            home.prepare()
        finally:
            home.close()
        if perimeter.disposable.has_accounts:  # toolchains, and perhaps the workspace, are in it
            for folder in perimeter.private_folders(has_mounts=True).values():
                os.chmod(folder, 0o711)


def _as_seen_inside(perimeter: Perimeter, view: DisposableView) -> Perimeter:
    """The perimeter for the limits and the observer, which judge by the paths inside."""
    names = {"dev": "system", "proc": "system", "tmpfs": "tmp"}
    own = [Rule(m.path, "private", names[m.action]) for m in view.mounts if m.action in names]
    return perimeter._replace(rules=RuleTable([Rule("/", "private", "home"), *own]))


def storage_error(perimeter: Perimeter, error: OSError | mount_steps.MountError) -> SandboxError:
    number = error.errno if isinstance(error, OSError) else error.number
    reason = error.strerror if isinstance(error, OSError) else error.reason
    fix = "Free some space there" if number in (errno.ENOSPC, errno.EDQUOT) else "Put that right"
    return SandboxError(
        f"the sandbox could not start, as its files cannot be made in "
        f"{printable(perimeter.state_folder)} ({reason}). {fix}, or set XDG_STATE_HOME to another "
        "folder."
    )
