"""The preferred Linux backend: namespaces and mounts, with Landlock and seccomp inside."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Mapping, Sequence

from cerco.core import coverage
from cerco.core.backend import Backend, LaunchOptions, Overlay, Plan
from cerco.core.coverage import Coverage
from cerco.core.git.checkouts import worktree_pointers
from cerco.core.host.disk import Disk
from cerco.core.host.files import remove_tree
from cerco.core.host.light_typing import TYPE_CHECKING, NamedTuple
from cerco.core.host.paths import ancestors, top_down
from cerco.core.linux import gaps, run_files, seccomp
from cerco.core.linux.bwrap_program import check_namespaces, find_bubblewrap
from cerco.core.linux.grants import LandlockGrant
from cerco.core.linux.judged_mounts import for_mounts
from cerco.core.linux.mounts import Mount, change_between, compile_mounts, with_outer
from cerco.core.linux.ruleset import LandlockRules, probe_abi
from cerco.core.policy.limits import limits_in_force
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix import plan_notes, run_setup
from cerco.core.posix.home import PrivateHome
from cerco.core.posix.home_lock import KeptOpen
from cerco.errors import BackendError, SandboxError

if TYPE_CHECKING:
    from cerco.core.linux.instance import LinuxInstance
    from cerco.core.linux.limiter import Limiter
    from cerco.core.linux.mount_steps import MountError
    from cerco.core.linux.stores import StoreSlot
    from cerco.core.linux.supervisor import CallHandler


# Landlock's rules can never be widened, so the mounts alone decide which files can be used. It
# still keeps out the host's sockets, and the host's files behind a command's own descriptors.
_LANDLOCK_GRANTS = (LandlockGrant("/", "write"), LandlockGrant("/dev", "device"))
_MOST_MOUNTS = 50_000  # the kernel allows a namespace 100,000
_MOST_ATTEMPTS = 5
_without_overlay: set[str] = set()  # the folders on which this kernel has refused one


class BubblewrapPlan(NamedTuple):
    perimeter: Perimeter
    disk: Disk
    abi: int  # 0 when Landlock is not used
    mounts: list[Mount]
    coverage: Mapping[str, Coverage]
    overlay: Overlay | None
    limiter: Limiter | None
    seals_proc: bool = False  # for a file server, whose clients could write /proc/self/mem
    keeps_home_open: bool = False  # where no capability leads through a folder of mode 0

    @property
    def warning(self) -> str | None:
        return plan_notes.grant_problem(self.perimeter, self.disk)

    @property
    def guarded(self) -> Perimeter:
        if not self.overlay:
            return self.perimeter
        from cerco.core.linux.review import left_to_guard

        return left_to_guard(self.perimeter)

    def socket_grants(self) -> list[LandlockGrant]:
        return [
            LandlockGrant(rule.path, "connect") for rule in self.perimeter.sockets if self.abi >= 9
        ]

    def landlock_rules(self) -> LandlockRules:
        return LandlockRules(self.abi, self.socket_grants(), _LANDLOCK_GRANTS if self.abi else ())

    def describe(self) -> list[tuple[str, str]]:
        mounts: list[tuple[str, str]] = [
            (m.action, f"{m.path} -> {m.source}" if m.action in ("link", "kept") else m.path)
            for m in self.mounts
        ]
        grants = [(f"grant {right}", path) for path, right in self.socket_grants()]
        refused = seccomp.describe(seccomp.refusals(True, self.abi))
        if self.perimeter.network:
            mounts.append(("listen", "the proxy, the DNS responder and allowed ports, inside"))
        mounts += plan_notes.described_limits(self.perimeter)
        return [("unshare", "user, pid, net, ipc, uts, cgroup"), *mounts, *grants, *refused]

    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> LinuxInstance:
        program, plan, attempts = find_bubblewrap(self.perimeter), self, 1
        from cerco.core.linux.mount_steps import MountError

        while True:
            try:
                return plan._start(program, run, terminal, launch_options)
            except SandboxError as error:
                failed = error if isinstance(error, MountError) else None
                may_retry = attempts < _MOST_ATTEMPTS
                if failed and may_retry and (another := self._plan_after(plan, failed)):
                    plan = another
                    attempts += 1
                    continue
                check_namespaces(program)
                if self.overlay and failed and failed.path == self.perimeter.workspace:
                    from cerco.core.linux.review import not_mounted

                    raise not_mounted(error) from None
                raise SandboxError(f"{plan.warning}: {error}" if plan.warning else error) from None

    def _plan_after(self, tried: BubblewrapPlan, error: MountError) -> BubblewrapPlan | None:
        """A new plan for this one's perimeter, unless that would fail as `tried` has."""
        actions = {mount.action for mount in tried.mounts if mount.path == error.path}
        may_succeed, is_open = error.is_stale, tried.keeps_home_open
        if "whiteouts" in actions:
            _without_overlay.add("/etc")
            may_succeed = True
        if "kept" in actions and error.number == errno.EACCES and not is_open:
            may_succeed = is_open = True  # an NFS server, for one, goes by the mode alone
        if not may_succeed:
            return None
        plan = compile_plan(self.perimeter, Disk(), self.overlay)
        return plan._replace(seals_proc=self.seals_proc, keeps_home_open=is_open)

    def is_writable(self, path: str) -> bool:
        """As the mounts have it: a rule for a name that was missing at the start has none."""
        rules = self.perimeter.rules
        rule = rules.governing(path)
        is_unmounted = rule.level != "private" and not self.disk.entry(rule.path).exists
        return (rules.above(rule.path) if is_unmounted else rule).level == "write"

    def _start(
        self, program: str, run: str, terminal: bool, launch_options: LaunchOptions
    ) -> LinuxInstance:
        from cerco.core.linux import early_start, mount_steps
        from cerco.core.linux.instance import HostServices, LinuxInstance, Restrictions

        try:
            init = early_start.take(program)
        except OSError as error:
            raise SandboxError(f"the sandbox could not start: {error}") from None
        instance = LinuxInstance(self.perimeter, run, init, launch_options, terminal=terminal)
        live = _LiveMounts(instance, self)
        # The init boots meanwhile, on another core.
        with instance.closing_on_failure():  # type: ignore[has-type, unused-ignore]
            handlers = live.prepare()
            shared = run_files.write(self.perimeter, run, launch_options.files)
            last = mount_steps.last_steps(self.mounts, shared, seals_proc=self.seals_proc)
            restrictions = Restrictions(
                self.landlock_rules(),
                seccomp.refusals(True, self.abi),
                self.is_writable,
                mounts=mount_steps.steps_for(live.mounts, self.disk) + last,
            )
            services = HostServices(self.guarded, self.limiter, live.replaced, handlers)
        instance.set_up(restrictions, services, self.disk)
        live.note_stores_left_out()
        if self.keeps_home_open:
            instance.coverage = {**instance.coverage, **gaps.open_home("on this file system")}
        instance.change_files = live.follow
        return instance


class _LiveMounts:
    """Keeps track of what is mounted in a running sandbox, and changes it for a new plan."""

    def __init__(self, instance: LinuxInstance, plan: BubblewrapPlan) -> None:
        from cerco.core.linux.replaced import ReplacedSources

        self._instance, self._first = instance, plan
        self.mounts: list[Mount] = []
        self._layers: dict[str, str] = {}  # of each store that has an overlay
        guarded = (plan.perimeter.workspace, *plan.perimeter.git_roots)
        self.replaced = ReplacedSources(guarded, self._new_layers)
        self._last_slot: StoreSlot | None = None
        instance.at_close.append(self.replaced.close)

    def prepare(self) -> list[CallHandler]:
        """Make the host's folders for the first mounts. Returns the handlers that those need."""
        perimeter = self._first.perimeter
        if self._first.keeps_home_open:
            self._instance.at_close.append(KeptOpen(perimeter.kept_folder).release)
        run_setup.prepare_cache(perimeter)
        self._home = PrivateHome(perimeter, has_mounts=True)
        self._instance.at_close.append(self._home.close)
        self._note_mount_points(self._first.mounts)
        handlers = self._prepare_stores()
        self.mounts = self._wanted_by(self._first)
        self.replaced.follow(self.mounts, self._first.disk, perimeter.rules)
        if overlay := self._first.overlay:
            from cerco.core.linux.overlay_calls import OverlayCalls

            remove_tree(f"{overlay.work}/work")  # or a volatile overlay mounts only once
            return [OverlayCalls([perimeter.workspace], has_accounts=False), *handlers]
        return handlers

    def _prepare_stores(self) -> list[CallHandler]:
        pairs = with_outer(self._first.mounts)
        stores = [(mount.path, outer) for mount, outer in pairs if mount.action == "store"]
        if not stores:
            return []
        from cerco.core.linux.store_removal import StoreRemoval

        slot = self._new_slot()
        removable: set[str] = set()  # each store in the private home, and the folders around it
        for path, outer in stores:
            covered = ""
            if outer and outer.action == "kept":
                covered = outer.source + path.removeprefix(outer.path)
                removable |= {p for p in (path, *ancestors(path)) if len(p) > len(outer.path)}
            self._layers[path] = "\0".join(slot.layers(path, covered))
        return [StoreRemoval(removable)] if removable else []

    def _new_slot(self) -> StoreSlot:
        from cerco.core.linux.stores import StoreSlot

        self._last_slot = slot = StoreSlot(self._first.perimeter.kept_folder, self._last_slot)
        self._instance.at_close.append(slot.close)
        return slot

    def _new_layers(self, store: Mount) -> str:
        """The overlay that is covered keeps its upper folder, so this one takes another slot."""
        layers = "\0".join(self._new_slot().above(store.path, store.source.split("\0")))
        self.mounts = [m._replace(source=layers) if m == store else m for m in self.mounts]
        return layers

    def note_stores_left_out(self) -> None:
        if stores_left_out := self._instance.stores_left_out:
            self.mounts = [mount for mount in self.mounts if mount.path not in stores_left_out]
            self.replaced.follow(self.mounts, self._first.disk, self._first.perimeter.rules)
            which = self._first.perimeter.short(stores_left_out[0])
            gap = coverage.partial(
                f"the host's {which} is left out, as the kernel gave it no overlay: that takes a "
                "state folder on a local file system, and no mounts in the store"
            )
            self._instance.coverage = {**self._instance.coverage, "stores": gap}

    def _note_mount_points(self, mounts: list[Mount]) -> None:
        folders = self._first.perimeter.private_folders(has_mounts=True).values()
        pairs = with_outer(mounts)
        self._home.prepare([m.path for m, outer in pairs if outer and outer.source in folders])

    def _set_stale_mounts_aside(self, disk: Disk) -> tuple[set[str], list[Mount]]:
        """Returns the paths that must be mounted anew, and the stores that the host has deleted.

        Those stay, since they still take new entries.
        """
        stale = self.replaced.stop()
        emptied, mounts = list[Mount](), list[Mount]()
        for mount in self.mounts:
            is_missing = mount.path in stale and not disk.entry(mount.path).exists
            if mount.action == "store" and is_missing:
                emptied.append(mount)
            elif mount.action == "store" and mount.path in stale:
                mount = mount._replace(source=self._new_layers(mount))
            elif is_missing:
                mounts += filter(None, [stale[mount.path]])
                continue
            mounts.append(mount)
        self.mounts = mounts
        return stale.keys() - {mount.path for mount in emptied}, emptied

    def _wanted_by(self, plan: BubblewrapPlan, emptied: Sequence[Mount] = ()) -> list[Mount]:
        mounts = [Mount("read-from", run_files.INSIDE, self._instance.files_on_host)]
        mounts += (m for m in emptied if plan.perimeter.rules.governing(m.path).level == "private")
        for mount in plan.mounts:
            if mount.action != "store":
                mounts.append(mount)
            elif mount.path in self._layers:
                mounts.append(mount._replace(source=self._layers[mount.path]))
            elif mount.path not in self._instance.stores_left_out:
                mounts.append(Mount("read", mount.path))
        return sorted(mounts, key=lambda mount: top_down(mount.path))

    def follow(self, plan: Plan, policy: Perimeter) -> bool:
        """Change the mounts to those of `plan`. Returns False if that takes a new sandbox."""
        from cerco.core.linux import mount_steps

        assert isinstance(plan, BubblewrapPlan)
        if plan.mounts[0] != self.mounts[0] or plan.socket_grants() != self._first.socket_grants():
            return False
        if self.replaced.covered:
            return False
        stale, emptied = self._set_stale_mounts_aside(plan.disk)
        # An overlay that was covered is still there, so its folders cannot serve another.
        self._layers = {m.path: m.source for m in self.mounts if m.action == "store"}
        self._note_mount_points(plan.mounts)
        change = change_between(self.mounts, self._wanted_by(plan, emptied), plan.disk)
        # The guard may have protected a path that no plan had a mount for.
        rules = plan.perimeter.rules
        granted = [r.path for r in rules if r.level == rules.above(r.path).level == "write"]
        existing = {mount.path: mount for mount in self.mounts if mount.path not in stale}
        steps = mount_steps.steps_for(change.mounts, plan.disk, existing)
        shown = {path for path, mount in existing.items() if mount.action in ("read", "write")}
        # A mask that is stacked on a file of the host's would fall off when that is replaced.
        files = [
            path for _, path, _, is_folder, _, own_folder in steps if own_folder and not is_folder
        ]
        detached = sorted(stale | shown.intersection(files))
        self._instance.remount(
            [
                *(mount_steps.new_step("unprotect", path) for path in (*change.lifted, *granted)),
                *(mount_steps.new_step("detach", path) for path in detached),
                *steps,
            ],
            plan.disk,
            policy=policy,
            enforced=plan.perimeter,
            guarded=plan.guarded,
            is_writable=plan.is_writable,
        )
        self.mounts = change.mounts
        self.replaced.follow(self.mounts, plan.disk, rules)
        return True


def examine() -> str:
    program = find_bubblewrap()
    version = check_namespaces(program)
    abi = probe_abi()
    seccomp.compile_filter(seccomp.refusals(True, abi))
    return f"{version} at {program}, " + (
        f"with Landlock ABI {abi}" if abi > 1 else "without Landlock"
    )


def compile_plan(
    perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None
) -> BubblewrapPlan:
    """The plan of an ordinary sandbox. `disposable/plan.py` compiles that of a disposable one."""
    perimeter = for_mounts(perimeter, disk, is_review=bool(overlay))
    sockets = sockets_to_mask(perimeter, disk)
    extra = run_files.replaced_settings(perimeter, disk)
    # Not the real file: git would work in that empty folder, and could commit that all is deleted.
    for pointer in worktree_pointers(perimeter.git_roots, disk):
        if not perimeter.rules.governing(pointer).is_readable:
            extra.append(Mount("text", pointer, "This worktree is hidden by Cerco.\n"))
    if overlay and perimeter.rules.is_writable(perimeter.workspace):
        layers = filter(None, (overlay.work, overlay.upper, overlay.held))
        extra.append(Mount("overlay", perimeter.workspace, "\0".join(layers)))
    tmp_size = run_files.mount_size(limits_in_force(perimeter))
    mounts = compile_mounts(
        perimeter,
        disk,
        sockets=sockets,
        extra=extra,
        tmp_size=tmp_size,
        may_white_out=_may_white_out(),
    )
    if overlay:
        from cerco.core.linux.review import check_reviewable

        check_reviewable(perimeter, mounts)
    return plan_of(perimeter, disk, mounts, overlay)


def plan_of(
    perimeter: Perimeter, disk: Disk, mounts: list[Mount], overlay: Overlay | None = None
) -> BubblewrapPlan:
    abi = _usable_abi()
    if len(mounts) > _MOST_MOUNTS:
        raise BackendError(
            f"this policy needs {len(mounts):,} mounts, and Cerco makes at most {_MOST_MOUNTS:,}. "
            "Deny whole folders instead of the many files in them."
        )
    found = gaps.common_gaps(perimeter, disk)
    if sys.platform == "linux" and os.geteuid() == 0 and not perimeter.disposable:
        found |= gaps.open_home("as root")
    if abi < 9:
        found["sockets"] = coverage.partial(
            "before Landlock ABI 9, a socket that the host makes after the start, in a folder that "
            "is shown, can be reached; so can a named pipe there"
        )
    elif any(rule.name == "files.read" for rule in perimeter.rules):
        found["sockets"] = coverage.partial(
            "a program that races Cerco can write to a named pipe in a read-only folder"
        )
    found |= gaps.display_gap(perimeter, found.get("sockets") if abi < 9 else None)
    limiter = None
    if perimeter.limits and sys.platform == "linux":
        from cerco.core.linux.limiter import Limiter

        limiter = Limiter(perimeter, has_mounts=True)
        found |= limiter.coverage()
    return BubblewrapPlan(
        perimeter, disk, abi, mounts, coverage.complete(found, perimeter.plain), overlay, limiter
    )


def _usable_abi() -> int:
    abi = probe_abi()
    return abi if abi >= 2 else 0  # the first ABI forbids moving a file to another folder


def sockets_to_mask(perimeter: Perimeter, disk: Disk) -> set[str]:
    granted = {rule.path for rule in perimeter.sockets}
    return set() if _usable_abi() >= 9 else _host_sockets(disk) - granted


def _may_white_out() -> bool:
    """A folder with mounts in it, as /etc has in a container, can have no overlay."""
    if sys.platform != "linux" or os.geteuid() != 0 or "/etc" in _without_overlay:
        return False
    with open("/proc/self/mounts", "rb") as table:
        return b" /etc/" not in table.read()


def _host_sockets(disk: Disk) -> set[str]:
    """The host's Unix sockets, to which a read-only mount would not stop `connect`."""
    try:
        with open("/proc/net/unix", "rb") as table:
            rows = [row.rstrip(b"\n").split(None, 7) for row in table]
    except OSError:
        return set()
    paths = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return {disk.resolve(path).path for path in paths}


BACKEND = Backend(examine, compile_plan, has_own_network=True)
