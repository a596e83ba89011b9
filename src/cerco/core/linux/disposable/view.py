"""What a disposable sandbox sees: the policy's view, with each shown folder made a layer.

A layer is an overlay of three parts. At the bottom is the host's folder. Above that is a tmpfs with
a whiteout for each hidden name, whether or not the host has it yet, so no guard has to watch for
it. On top is the folder that takes the writes. The root is a layer too, on an image or on nothing.

What the policy makes read-only in so many words stays a read-only mount, as in any sandbox.
"""

import os
import re
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, child_of, is_within, parent_of, top_down
from cerco.core.host.text import printable
from cerco.core.linux import run_files
from cerco.core.linux.disposable import image_setup
from cerco.core.linux.mounts import BANNED_PROGRAM, OWN_FOLDERS, Mount, compile_mounts
from cerco.core.policy.disposable import IMAGE, DisposableSpec
from cerco.core.policy.limits import limits_in_force
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import DENY_EXEC, SOCKETS, Rule, RuleTable
from cerco.errors import BackendError, UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_LAYER, _HIDDEN = "layer", "hidden"
# These rules keep an agent from what the host would run later, and the host runs nothing of this.
_FOR_THE_HOST = ("protected", "policy", "policy.outside", "code")
_SHOWN_UNASKED = ("toolchain", "store", "runtime")
# An overlay cannot copy up what belongs to another user. So the tmpfs holds folders of the user's
# own in the place of those where programs are put, down to this depth. Every other layer has 1.
_OPENED_DEPTHS = {"/etc": 2, "/usr/local": 3}
_MOST_OPENED = 400
_HOSTS_ACCOUNT_FILES = """
    .pwd.lock passwd- group- shadow shadow- gshadow gshadow- subuid subuid- subgid subgid-
"""


class Layer(NamedTuple):
    source: str  # the host's folder; empty for a root with no image
    hidden: list[str]  # these and the next two are relative to the layer
    folders: dict[str, int]  # each with its mode
    texts: dict[str, str]


class DisposableView(NamedTuple):
    mounts: list[Mount]
    layers: dict[str, Layer]  # by their paths inside, as is all else here
    workspace: str
    read_only: list[str]  # folders that should have been layers, and cannot be


def compile_view(
    perimeter: Perimeter, disk: Disk, sockets: Collection[str], refused: Collection[str]
) -> DisposableView:
    """`refused` are the folders on which the kernel has refused an overlay."""
    assert perimeter.disposable is not None
    asked, workspace = perimeter.disposable, perimeter.workspace
    compiler = _Compiler(perimeter, disk, sockets, refused)
    rules = [rule for rule in perimeter.rules if rule.source != IMAGE]
    outer = [rule for rule in rules if not is_within(rule.path, workspace)]
    inner = [rule for rule in rules if rule.path.startswith(f"{workspace}/")]
    top = perimeter.rules.governing(workspace)._replace(path=workspace)

    mounts, layers = compiler.compile([*outer, Rule(workspace, "deny", _HIDDEN)], is_outer=True)
    place = _place_of_workspace(perimeter, disk)
    mounts = [mount for mount in mounts if not is_within(mount.path, place)]
    layers = {path: layer for path, layer in layers.items() if not is_within(path, place)}
    _check_place(place, mounts)

    own_mounts, own_layers = compiler.compile([Rule("/", "deny", _HIDDEN), top, *inner])
    if workspace in compiler.read_only:
        raise not_mounted(workspace, "another file system is mounted in it")
    for mount in (each for each in own_mounts if is_within(each.path, workspace)):
        path = place + mount.path.removeprefix(workspace)
        is_hosts = mount.action == "read"
        mounts.append(
            Mount("read-from", path, mount.path) if is_hosts else mount._replace(path=path)
        )
        if mount.path in own_layers:
            layers[path] = own_layers[mount.path]
    layers["/"] = _root_layer(layers["/"], asked, perimeter, disk)
    return DisposableView(
        sorted(mounts, key=lambda m: top_down(m.path)), layers, place, compiler.read_only
    )


def not_mounted(folder: str, reason: object) -> BackendError:
    return BackendError(
        f"a disposable sandbox cannot have its overlay on {printable(folder)} ({reason}). That "
        "takes a folder with no mounts in it, and XDG_STATE_HOME on a local file system that is "
        "no overlay itself, such as a volume in a container."
    )


class _Compiler:
    def __init__(
        self, perimeter: Perimeter, disk: Disk, sockets: Collection[str], refused: Collection[str]
    ) -> None:
        self._perimeter, self._disk, self._sockets = perimeter, disk, sockets
        self._unfit = {*refused, *_folders_with_mounts()}
        self._has_image = bool(perimeter.disposable and perimeter.disposable.image)
        self.read_only: list[str] = []

    def compile(
        self, rules: list[Rule], *, is_outer: bool = False
    ) -> tuple[list[Mount], dict[str, Layer]]:
        """Returns the mounts and the layers for these rules, both by the host's paths."""
        perimeter, disk = self._perimeter, self._disk
        table, layers = RuleTable([Rule("/", "deny", _HIDDEN)]), {"/": Layer("", [], {}, {})}
        extra = list(self._entries_of_root(rules))
        for rule in sorted(rules, key=lambda rule: top_down(rule.path)):
            if rule.path != "/":
                self._fit(rule, table, layers)
        if is_outer and not self._has_image:
            for text in run_files.replaced_settings(perimeter, disk):
                if (around := table.governing(text.path)).name == _LAYER:
                    layers[around.path].texts[_below(text.path, around.path)] = text.source
                else:
                    extra.append(text)
            if perimeter.disposable and perimeter.disposable.has_accounts and "/etc" in layers:
                _give_own_accounts(layers["/etc"], perimeter)
        for path, layer in layers.items():
            layer.folders.update(_folders_to_open(path, layer, table) if layer.source else {})
        seen = perimeter._replace(
            rules=table,
            shown_links=perimeter.shown_links if is_outer and not self._has_image else (),
            devices=perimeter.devices if is_outer else (),
        )
        mounts = compile_mounts(
            seen,
            disk,
            sockets=self._sockets,
            extra=[*extra, *(Mount("layer", path) for path in layers)],
            tmp_size=run_files.mount_size(limits_in_force(perimeter)),
        )
        # A layer shows the host's links by itself.
        kept = (m for m in mounts if m.action != "link" or table.governing(m.path).name != _LAYER)
        return list(kept), layers

    def _entries_of_root(self, rules: list[Rule]) -> Iterator[Mount]:
        """The host's root can be no layer. If it is granted, add a rule for each of its entries,
        and yield its links."""
        by_path = {rule.path: rule for rule in rules}
        for name in self._disk.names("/") if by_path["/"].is_readable else ():
            if (entry := self._disk.entry(f"/{name}")).kind == "link":
                yield Mount("link", f"/{name}", entry.target)
            elif f"/{name}" not in by_path and entry.kind in ("folder", "file"):
                rules.append(by_path["/"]._replace(path=f"/{name}"))

    def _fit(self, rule: Rule, table: RuleTable, layers: dict[str, Layer]) -> None:
        """Add the rule to the table, or to the layer that it lies in, or leave it out."""
        path, around = rule.path, table.above(rule.path)
        if rule.name in _FOR_THE_HOST or self._is_replaced_by_image(rule):
            if rule.is_readable:
                return
            rule = Rule(path, "deny", _HIDDEN)
        is_soft = rule.level == "deny" and rule.name in ("default", "strict", _HIDDEN)
        # The temporary folders lie in the root, like an image's, unless their size is limited.
        is_in_root = rule.name == "tmp" and "tmp_size" not in self._perimeter.limits
        if (is_soft or is_in_root) and not around.is_readable:
            return
        if is_soft:
            rule = Rule(path, "deny", _HIDDEN)
        if rule.level == "deny" and around.name == _LAYER:
            layer = layers[around.path]
            if rule.name == DENY_EXEC and self._disk.entry(path).exists:
                layer.texts[_below(path, around.path)] = BANNED_PROGRAM
            else:
                layer.hidden.extend(_hiding(path, around.path, self._disk))
        elif rule.is_readable and self._takes_writes(rule):
            if around.name == _LAYER or (around.is_readable and not rule.takes_writes):
                return
            is_folder = self._disk.entry(path).kind == "folder"
            if is_folder and path not in self._unfit:
                layers[path] = Layer(path, [], {}, {})
                # To the compiler of mounts it is writable, so that it rebuilds no folder in it.
                rule = rule._replace(level="write", name=_LAYER)
            else:
                self.read_only += [path] if is_folder or rule.level == "write" else []
                rule = rule._replace(level="read", name="toolchain")
        elif rule.is_readable:
            rule = rule._replace(level="read")
        table.put(rule)

    def _takes_writes(self, rule: Rule) -> bool:
        if rule.name == SOCKETS or is_within(rule.path, "/sys") or is_within(rule.path, "/dev"):
            return False
        return rule.level == "write" or rule.name in _SHOWN_UNASKED

    def _is_replaced_by_image(self, rule: Rule) -> bool:
        if not self._has_image or rule.path == "/sys":
            return False
        if rule.name == "cache":
            return not self._perimeter.cache_files
        return rule.name in (*_SHOWN_UNASKED, "home")


def _give_own_accounts(etc: Layer, perimeter: Perimeter) -> None:
    """`useradd` must write these files, and no root in a sandbox may write the host's root's."""
    for name in ("passwd", "group"):
        if perimeter.rules.governing(f"/etc/{name}").is_readable:
            etc.texts[name] = run_files.text_of(f"/etc/{name}")
    etc.hidden.extend(_HOSTS_ACCOUNT_FILES.split())


def _below(path: str, folder: str) -> str:
    return path[len(folder) :].lstrip("/")


def _hiding(path: str, layer: str, disk: Disk) -> list[str]:
    """The name to take away, if any. Hiding a path must not make the folders above it appear."""
    steps = (path, *ancestors(path))
    first = next(each for each in steps if disk.entry(parent_of(each)).kind == "folder")
    return [] if first != path and disk.entry(first).exists else [_below(first, layer)]


def _folders_with_mounts() -> set[str]:
    """A user namespace gets no overlay on these, since that would show what the mounts cover."""
    with open("/proc/self/mounts", "rb") as table:
        points = {row.split(b" ")[1] for row in table}
    plain = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), p) for p in points)
    return {folder for point in plain for folder in ancestors(os.fsdecode(point))}


def _folders_to_open(top: str, layer: Layer, table: RuleTable) -> dict[str, int]:
    if os.stat(top).st_uid == os.geteuid():
        return {}
    found: dict[str, int] = {}
    pending = [(top, _OPENED_DEPTHS.get(top, 1))]
    for folder, depth in pending:
        try:
            with os.scandir(folder) as entries:
                names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError:
            found.pop(_below(folder, top), None)
            continue
        for path in (child_of(folder, name) for name in names[: _MOST_OPENED - len(found)]):
            if not table.at(path) and _below(path, top) not in layer.hidden:
                found[_below(path, top)] = 0o755
                if left := _OPENED_DEPTHS.get(path, depth - 1):
                    pending.append((path, left))
    return found


def _place_of_workspace(perimeter: Perimeter, disk: Disk) -> str:
    """A mount point cannot be made through a link, such as /lib or an image's /var/run."""
    assert perimeter.disposable is not None
    place, image = perimeter.disposable.mount_at or perimeter.workspace, perimeter.disposable.image
    if image:
        return image_setup.resolve_in(image.root, place)
    real, links = disk.resolve(place)
    shown = (x in perimeter.shown_links or perimeter.rules.governing(x).is_readable for x in links)
    return real if all(shown) else place


def _check_place(place: str, mounts: list[Mount]) -> None:
    around = [mount for mount in mounts if is_within(place, mount.path)]
    is_system = place == "/" or any(is_within(place, each) for each in ("/dev", "/proc", "/sys"))
    if is_system or around[-1].action not in OWN_FOLDERS:
        raise UsageError(
            f"the workspace cannot be at {printable(place)}, which is the system's or is "
            'read-only. Give another folder, as in mount_at="/workspace".'
        )


def _root_layer(layer: Layer, asked: DisposableSpec, perimeter: Perimeter, disk: Disk) -> Layer:
    if (image := asked.image) is None:
        layer.folders.update({"run": 0o755, "tmp": 0o1777, "var/tmp": 0o1777})
        return layer
    # An image that is a folder of the host's shows no more than a grant of that folder would.
    inside = (rule for rule in perimeter.rules if rule.path.startswith(f"{image.root}/"))
    hidden = [rule.path for rule in inside if not rule.is_readable]
    names = [name for path in hidden for name in _hiding(path, image.root, disk)]
    return Layer(image.root, names, *image_setup.for_image(image, perimeter))
