"""Getting a workspace's private home ready for a sandbox.

With mounts it appears at the real home's path. Without them HOME names it, and links in it lead to
whatever of the real home is shown. An agent has written all of it, so no link there is followed.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable

from cerco.core.host import homes, light_json, locks
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.files import open_folder, read_small, remove_tree, replace_file, unlock
from cerco.core.host.folders import make_own_folder
from cerco.core.host.light_typing import Any
from cerco.core.host.paths import ancestors, name_of, parent_of
from cerco.core.policy.dotfiles import Dotfile
from cerco.core.policy.loader.view import links_to_make, may_copy, refuses_writes
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home_lock import KeptOpen, reachable

RECORD_VERSION = 1
_RECORD = "record.json"
_LARGEST_SETTINGS = 1 << 20


class PrivateHome:
    """Fills a workspace's private home, and holds a lock on its kept folder until `close`."""

    def __init__(self, perimeter: Perimeter, *, has_mounts: bool) -> None:
        self._perimeter, self._has_mounts = perimeter, has_mounts
        self._lock, self._is_alone = homes.lock_kept_folder(
            perimeter.kept_folder, perimeter.workspace
        )
        self._kept_open = None if has_mounts else KeptOpen(perimeter.kept_folder)

    def prepare(self, mount_points: Collection[str] = ()) -> None:
        perimeter = self._perimeter
        if self._kept_open is None:
            with reachable(perimeter.kept_folder, perimeter.private_cache) as cache:
                self._fill(perimeter._replace(private_cache=cache), mount_points)
        else:
            self._kept_open.bring_back_linked_homes()
            self._fill(perimeter, None)
        self._is_alone = False
        locks.flock(self._lock, locks.LOCK_SH)

    def _fill(self, perimeter: Perimeter, mount_points: Collection[str] | None) -> None:
        for place, folder in perimeter.private_folders(has_mounts=self._has_mounts).items():
            _PrivateFolder(perimeter, place, folder, self._is_alone).prepare(mount_points)
        if perimeter.agents:
            from cerco.core import agent_files

            home = perimeter.private_home(has_mounts=self._has_mounts)
            agent_files.prepare(perimeter, home=home, has_mounts=self._has_mounts)

    def close(self) -> None:
        if self._kept_open:
            self._kept_open.release()
        os.close(self._lock)


class _PrivateFolder:
    """The `folder` that a sandbox has for the host's `place`: the home, or a tool's own."""

    def __init__(self, perimeter: Perimeter, place: str, folder: str, is_alone: bool) -> None:
        self._perimeter, self._place, self._is_alone = perimeter, place, is_alone
        self._folder = folder

    def prepare(self, mount_points: Iterable[str] | None) -> None:
        """Copy the person's settings in. If `mount_points` is None, link to what is shown."""
        make_own_folder(self._folder, "XDG_STATE_HOME")
        os.chmod(self._folder, 0o700)  # an agent may have locked itself out
        if mount_points is None:
            links = self._links()
            self._update(links, self._folder)
            for path, target in links.items():
                self._link(path, target)
        else:
            self._update(mount_points, self._place)

    def _update(self, places: Iterable[str], seen_at: str) -> None:
        """`places` get a mount or a link. `seen_at` is this folder's path for commands."""
        whole = _read_record(self._perimeter.kept_folder)
        old = whole.get(name_of(self._folder), {"places": [], "settings": {}})
        home, rules = self._place, self._perimeter.rules
        wanted = {path[len(home) :] for path in places if path.startswith(f"{home}/")}
        self._unlock_toward(wanted)
        # Removing a mount point would take the mount from another sandbox that is running.
        if self._is_alone:
            for stale in set(old["places"]) - wanted:
                self._remove_if_blank(stale)
        else:
            wanted.update(old["places"])
        own = (d for d in self._perimeter.dotfiles if rules.governing(d.folder).path == home)
        kinds = {each.kind: each for each in own}
        new = {
            "places": sorted(wanted),
            "settings": {
                kind: self._copy(kinds.get(kind, Dotfile(kind)), old["settings"].get(kind), seen_at)
                for kind in sorted({*kinds, *old["settings"]})
            },
        }
        if new != old:
            whole |= {"version": RECORD_VERSION, name_of(self._folder): new}
            replace_file(f"{self._perimeter.kept_folder}/{_RECORD}", light_json.dumps(whole))

    def _unlock_toward(self, places: Iterable[str]) -> None:
        """A folder that an agent has locked would keep later sandboxes from what is shown in it."""
        for relative in sorted({folder for path in places for folder in ancestors(path)} - {"/"}):
            with contextlib.suppress(OSError), open_folder(self._folder + relative) as folder:
                unlock(folder)

    def _remove_if_blank(self, relative: str) -> None:
        name = name_of(relative)
        with (
            contextlib.suppress(OSError),
            open_folder(parent_of(self._folder + relative)) as folder,
        ):
            entry = look_at(self._folder + relative)
            if entry.kind == "folder":
                os.rmdir(name, dir_fd=folder)
            elif entry.kind == "link" or not os.stat(name, dir_fd=folder).st_size:
                os.unlink(name, dir_fd=folder)

    def _copy(
        self, dotfile: Dotfile, before: dict[str, Any] | None, seen_at: str
    ) -> dict[str, Any]:
        """Copy one kind of settings, unless the last copy is there and its sources are the same."""
        sources, order = dotfile.sources, repr(dotfile)
        if before and before.get("order") == order:
            read_then = before["stamps"].items()
            is_same = all(self._stamp(path, path in sources) == stamp for path, stamp in read_then)
            if is_same and all(os.path.lexists(f"{self._folder}/{p}") for p in before["files"]):
                return before
        stamps: dict[str, list[int] | None] = {}

        def read(path: str) -> bytes | None:
            stamps[path] = self._stamp(path, path in sources)
            try:
                return read_small(path, _LARGEST_SETTINGS) if stamps[path] else None
            except OSError:
                return None

        from cerco.core.policy.dotfiles.copying import DotfileCopy

        files = {}
        if dotfile.folder:
            below = dotfile.folder[len(self._place) :]
            made = DotfileCopy(dotfile, self._perimeter.home, seen_at + below, read).make()
            files = {f"{below}/{name}"[1:]: text for name, text in made.items() if text}
        old_files: dict[str, str] = before["files"] if before else {}
        for path in {*old_files, *files}:
            text = files.get(path, "")
            if path == ".gitconfig":
                from cerco.core.policy.dotfiles.git import merged

                text = merged(old_files.get(path, ""), self._own_text(path), text)
            self._write(f"/{path}", text)
        return {"order": order, "stamps": stamps, "files": files}

    def _stamp(self, path: str, is_source: bool) -> list[int] | None:
        """What tells a file's version, or None if it is missing or is not to be copied."""
        if not may_copy(self._perimeter, path, is_source=is_source):
            return None
        try:
            status = os.stat(path)
        except OSError:
            return None
        return [status.st_ino, status.st_ctime_ns, status.st_size]

    def _own_text(self, relative: str) -> str:
        path = f"{self._folder}/{relative}"
        try:
            with open_folder(parent_of(path)) as folder:
                content = read_small(name_of(path), _LARGEST_SETTINGS, dir_fd=folder)
            return content.decode(errors="surrogateescape")
        except OSError:
            return ""

    def _write(self, relative: str, text: str) -> None:
        path = self._folder + relative
        if not text and not look_at(path).exists:
            return
        with contextlib.suppress(PermissionError):  # the agent has locked it, and goes without
            homes.clear_way(self._folder, relative, is_folder=False)
            with open_folder(parent_of(path), create=True) as folder:
                if text:
                    content = text.encode(errors="surrogateescape")
                    replace_file(name_of(path), content, dir_fd=folder)
                else:
                    remove_tree(name_of(path), dir_fd=folder)

    def _links(self) -> dict[str, str]:
        """The links to make, with their targets. One to a hidden folder makes writes there fail."""
        perimeter, disk = self._perimeter, Disk()
        made = links_to_make(perimeter, disk)
        # A relative target would lead elsewhere from here, so the host's own link is used.
        links = {path: target if target[:1] == "/" else path for path, target in made.items()}
        for rule in perimeter.rules:
            if rule.name == "cache":
                links[rule.path] = perimeter.private_cache
            elif rule.is_readable or refuses_writes(rule, perimeter.rules, disk):
                links[rule.path] = rule.path
        links = {p: target for p, target in links.items() if p.startswith(f"{self._place}/")}
        return {p: target for p, target in links.items() if links.keys().isdisjoint(ancestors(p))}

    def _link(self, path: str, target: str) -> None:
        relative = path[len(self._place) :]
        place, name = self._folder + relative, name_of(path)
        entry = look_at(place)
        if entry.target == target:
            return
        with contextlib.suppress(FileExistsError, PermissionError):
            if parent_of(relative) != "/":
                homes.clear_way(self._folder, parent_of(relative), is_folder=True)
            with open_folder(parent_of(place), create=True) as folder:
                if entry.exists:
                    aside = f"{name[:100]}.moved-{os.urandom(3).hex()}"
                    os.rename(name, aside, src_dir_fd=folder, dst_dir_fd=folder)
                os.symlink(target, name, dir_fd=folder)


def own_paths(perimeter: Perimeter, home: str) -> set[str]:
    """What Cerco itself has put in a private home, each from its top."""
    record = _read_record(perimeter.kept_folder).get(name_of(home), {})
    places = {step for place in record.get("places", ()) for step in (place, *ancestors(place))}
    settings = record.get("settings", {}).values()
    return places | {f"/{file}" for each in settings for file in each["files"]}


def _read_record(kept_folder: str) -> dict[str, Any]:
    try:
        whole = light_json.loads(read_small(f"{kept_folder}/{_RECORD}", 1 << 26))
    except (OSError, ValueError):
        return {}  # the settings are then copied again
    return whole if whole.get("version") == RECORD_VERSION else {}
