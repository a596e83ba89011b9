"""Building the rule table: what a person wrote, with the built-in rules fitted around it."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

from cerco.core.git.checkouts import worktree_pointers
from cerco.core.host import fs, runtime
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host, UserFolders
from cerco.core.host.paths import ancestors, child_of, is_within, named_by, search_path
from cerco.core.host.text import printable
from cerco.core.judge.editors import AGENTS_WORKTREES, STARTUP_FILES
from cerco.core.policy import presets
from cerco.core.policy.decide import SEALED, reason_for
from cerco.core.policy.dotfiles import Dotfile
from cerco.core.policy.loader.git import GitLayout, missing_from
from cerco.core.policy.loader.tool_settings import (
    existing_files,
    find_dotfiles,
    remembers_login,
    system_files_with_secrets,
)
from cerco.core.policy.loader.toolchains import Toolchains
from cerco.core.policy.loader.view import PROJECT_ENVIRONMENTS
from cerco.core.policy.presets import BASE, PRESETS, WITH_SETTINGS
from cerco.core.policy.rules import BUILT_IN, Level, Rule, RuleTable
from cerco.errors import PolicyError, UsageError

_STRICTNESS = {"write": 0, "read": 1, "deny": 2}
# Built-in rules that hide by default, and give way to a toolchain's folder.
_SOFT = ("default", "strict", "home", "sockets", "tmp", "shm", "cache")
_SHOWING = ("toolchain", "store", "runtime")
_LISTS = ("$KUBECONFIG", "$GOPATH")
# Shared folders under /dev that a policy may grant by their exact path.
_GRANTABLE_DEVICES = ("/dev/shm", "/dev/pts")


if sys.platform == "win32":
    from cerco.windows_host.account import system_drive, windows_folder

    _SYSTEM_PLACES = {"$windows": windows_folder(), "$drive": system_drive()}
else:
    _SYSTEM_PLACES: dict[str, str] = {}


def _variable_in(template: str) -> str:
    """Empty if it starts with one of the usual places instead."""
    head = template.partition("/")[0]
    is_place = head in ("$config", "$data", "$state", "$cache", *_SYSTEM_PLACES)
    return head[1:] if head.startswith("$") and not is_place else ""


def _is_under_written_deny(soft: Rule, table: RuleTable) -> bool:
    """A private folder within a denied one must not bring the host's files back."""
    while soft.name in _SOFT and soft.path != "/":
        soft = table.above(soft.path)
    return soft.name == "files.deny"


class TableBuilder:
    def __init__(
        self,
        workspace: str,
        presets: Sequence[str],
        policy_files: Sequence[tuple[str, bool]],  # each with whether it is in the workspace
        git: GitLayout,
        host: Host,
        disk: Disk,
        *,
        by_variable: bool = True,  # whether variables may name toolchain folders to show
    ) -> None:
        self._workspace, self._presets, self._git = workspace, presets, git
        self._host, self._disk = host, disk
        self._home = disk.resolve(host.folders.home).path
        self._by_variable = by_variable
        self._local_programs = f"{host.folders.home}/.local/bin"
        self._shown_paths = self._named_by_presets(
            " ".join([BASE.shows, self._of("shows"), self._of("programs")])
        )
        self._installations_links: tuple[str, ...] = ()
        self._programs, self._agent_homes = (
            {disk.resolve(path).path for path in self._expand(self._of(field), host.folders)}
            for field in ("programs", "hides")
        )
        # Sorted by depth, so that each rule is fitted after all those above it.
        self._built_in = sorted(
            [*self._hidden(), *self._shown(), *self._moved(), *self._read_only(policy_files)],
            key=lambda rule: rule.path.count("/"),
        )

    def build(self, written: Iterable[Rule]) -> RuleTable:
        if "strict" in self._presets:
            root = Rule("/", "deny", "strict")
        else:
            # Windows has no way to hide a whole disk from an account, only the person's profile.
            root = Rule("/", "read" if sys.platform == "win32" else "deny", "default")
        table = RuleTable([root])
        if sys.platform != "win32":
            table.put(Rule("/dev", "private", "system"))
            table.put(Rule("/proc", "private", "system"))
            table.put(self._rule("/dev/shm", "private", "shm"))
            table.put(self._rule("/tmp", "private", "tmp"))
        if table.governing(self._workspace).name == "system":
            raise UsageError(f"{printable(self._workspace)} cannot be a workspace. Choose another.")
        table.put(Rule(self._workspace, "write", "workspace"))
        if self._git.shared:
            table.put(Rule(self._git.shared, "write", "git"))
        for rule in sorted(written, key=lambda rule: _STRICTNESS[rule.level]):
            self._check_written(rule)
            table.put(rule)
        self._fit_repository(table)
        if sys.platform != "win32":
            self._add_private_folders(table)
        elif root.is_readable and table.governing(self._home) is root:
            table.put(Rule(self._home, "deny", "default"))
        for rule in self._built_in:
            self._fit(rule, table)
        self._add_installations(table)
        self._spare_worktrees(table)
        return table

    def _spare_worktrees(self, table: RuleTable) -> None:
        """An agent's folder in the project is protected, but not the work trees that it makes."""
        for name in AGENTS_WORKTREES if sys.platform != "win32" else ():
            path = f"{self._workspace}/{name}"
            is_protected = table.governing(path).name == "protected" and not table.at(path)
            if is_protected and not self._disk.resolve(path).links:
                table.put(Rule(path, "write", "workspace"))

    def _add_private_folders(self, table: RuleTable) -> None:
        """Whoever grants the real /var/tmp or home, or a folder above it, gets that instead."""
        shows_all = table.governing("/").is_readable
        var_tmp = self._rule("/var/tmp", "private", "tmp")
        if table.governing(var_tmp.path).name in ("default", "strict") and not shows_all:
            table.put(var_tmp)
        around = table.governing(self._home)
        if around.is_readable or not around.is_built_in or around.path == self._home:
            return
        if shows_all and "strict" not in self._presets:
            table.put(Rule(self._home, "read", "toolchain"))  # it lies in /tmp
        elif around.name != "system":
            table.put(self._rule(self._host.folders.home, "private", "home"))

    def _add_installations(self, table: RuleTable) -> None:
        """What the programs on PATH and Python's environments need."""
        found = Toolchains(
            self._host,
            self._disk,
            is_shown=lambda path: table.governing(path).is_readable,
            is_writable=table.is_writable,
        )
        if sys.platform != "win32":
            self._find_installations(found)
        elif "default" in self._presets:
            for folder in search_path(self._host.environ):
                found.add_whole_folder(folder)
        if "default" in self._presets and (missing := missing_from(table, self._git, self._disk)):
            from cerco.core.policy.loader.git_outside import judged_by_now, show_outside

            missing = judged_by_now(missing, self._git, self._host.state_folder, self._disk)
            show_outside(missing, table, found, self._disk)
        if sys.platform == "win32":  # elsewhere git can tell that a hidden file is there
            pointers = worktree_pointers(self._git.roots, self._disk)
            found.paths |= dict.fromkeys(p for p in pointers if not table.governing(p).is_readable)
        for path in sorted(found.paths, key=len):
            self._fit(Rule(path, "read", "toolchain"), table)
        self._installations_links = tuple(found.links)

    def _find_installations(self, found: Toolchains) -> None:
        if self._local_programs in self._shown_paths:
            found.add_programs_in(self._local_programs)
        if self._by_variable:
            for prefix in self._expand(self._of("environments"), self._host.folders):
                found.add_environment(prefix)
        if "default" in self._presets:
            for prefix in dict.fromkeys((sys.prefix, sys.base_prefix)):
                found.add_environment(prefix)
            for name in PROJECT_ENVIRONMENTS:
                found.add_base_python(f"{self._workspace}/{name}")
            found.add_search_path()
            for folder in self._git.own_hooks:  # or git would skip them without a word
                found.add_hooks_in(folder)
            found.add_version_files_above(self._workspace)

    def dotfiles(self, table: RuleTable, registries: Collection[str]) -> tuple[Dotfile, ...]:
        passed = {"", *self._of("passes").split(), *self.moved_variables(table)}

        def inside(templates: str) -> Iterator[str]:
            words = templates.split()
            known = (word for word in words if _variable_in(word) in passed)
            return self._expand(" ".join(known), self._host.folders)

        def is_in_use(program: str) -> bool:
            folders = search_path(self._host.environ)
            signs = (f"{self._workspace}/package.json", *(f"{f}/{program}" for f in folders))
            return any(self._disk.entry(path).exists for path in signs)

        if table.governing(self._home).is_readable:
            return ()
        found = find_dotfiles(
            table,
            self._disk,
            on_host=lambda templates: self._expand(templates, self._host.folders),
            inside=inside,
            registries=registries,
            takes_all=not set(WITH_SETTINGS).isdisjoint(self._presets),
            is_in_use=is_in_use,
        )
        return tuple(found)

    def moved_variables(self, table: RuleTable) -> dict[str, str]:
        """The variables that move a tool's folder to a place that takes its writes inside."""
        found, environ = {}, self._host.environ
        for template in self._of("moves").split():
            name = _variable_in(template)
            for path in self._expand(template, self._host.folders) if name in environ else ():
                if table.governing(self._disk.resolve(path).path).takes_writes:
                    found[name] = environ[name]
        return found

    def _fit_repository(self, table: RuleTable) -> None:
        """What lies outside the workspace is never more open than the workspace itself."""
        top, data = self._git.top, table.at(self._git.shared or "")
        if top and (around := table.governing(top)).is_built_in and around.level != "write":
            table.put(Rule(top, "read", "repository"))
        if data and data.name == "git" and not table.is_writable(self._workspace):
            table.put(data._replace(level="read"))

    def credential_stores(self) -> list[str]:
        return [rule.path for rule in self._built_in if rule.name == "credentials"]

    def protected_links(self, table: RuleTable) -> dict[str, str]:
        """Links that the agent could replace, on the way to something it must not change."""
        passed = [self._rule(path, "read", "protected") for path in self._git.passed_through]
        return {
            link: rule.name
            for rule in (*passed, *self._built_in, *table)
            if rule.level in ("read", "deny") and rule.name not in _SHOWING
            for link in rule.links
            if table.is_writable(link) and not self._is_lifted(rule, table)
        }

    @staticmethod
    def _is_lifted(rule: Rule, table: RuleTable) -> bool:
        exact = table.at(rule.path)
        return exact is not None and exact.name == "files.write"

    def _check_written(self, rule: Rule) -> None:
        is_system = is_within(rule.path, "/dev") or is_within(rule.path, "/proc")
        if (
            is_system
            and rule.path not in _GRANTABLE_DEVICES
            and not is_within(rule.path, "/dev/shm")
        ):
            raise PolicyError(
                f"{printable(str(rule))}: file rules under /dev and /proc are not supported, "
                f"except for {' and '.join(_GRANTABLE_DEVICES)}. Remove it; to grant a device, "
                "list it in devices under [process]."
            )

    def _fit(self, rule: Rule, table: RuleTable) -> None:
        current = table.governing(rule.path)
        is_exact = current.path == rule.path
        if current.name == "system":
            return  # a dotfile that links to /dev/null, say
        if rule.name in SEALED:
            self._check_sealed(rule, table)
        if rule.name in _SHOWING:
            is_redirectable = any(table.is_writable(link) for link in rule.links)
            is_same = is_exact and current.name == "toolchain" and rule.name == "store"
            fits = self._gives_way(current, rule, table) and not is_redirectable
            fits = fits and (is_same or not is_exact)
        elif rule.name == "home":
            fits = not is_exact and self._can_be_private(rule, current, table)
        elif rule.level == "read":
            fits = current.level == "write" and not is_exact
        elif rule.name == "credentials":
            self._check_workspace_outside(rule, table)
            fits = not is_exact or current.name in ("toolchain", "store", "cache", "sockets")
        elif rule.name == "state":
            fits = True
        else:
            fits = not is_exact and not is_within(rule.path, self._workspace)
            fits = fits and not is_within(self._home, rule.path)
            fits = fits and (rule.level == "private" or current.is_readable)
        if fits:
            table.put(rule)

    def _can_be_private(self, moved: Rule, current: Rule, table: RuleTable) -> bool:
        if table.governing(self._home).name != "home" or any(map(table.is_writable, moved.links)):
            return False
        if current.is_readable:  # no mount point can be made among the host's files
            return current.name == "toolchain" and self._disk.entry(moved.path).kind == "folder"
        is_private = current.name == "cache" or moved.path.startswith(f"{self._home}/.")
        return not is_private and self._gives_way(current, moved, table)

    def _gives_way(self, current: Rule, shown: Rule, table: RuleTable) -> bool:
        if current.is_readable:
            # Only a store has more to add: it takes new entries.
            return shown.name == "store" and current.level == "read" and current.name != "store"
        if shown.name == "runtime":
            return current.name in _SOFT or current.level == "deny"
        is_agent = current.name == "credentials" and shown.path in self._programs
        if is_agent and current.path in self._agent_homes:
            return not _is_under_written_deny(table.above(current.path), table)
        return current.name in _SOFT and not _is_under_written_deny(current, table)

    def _check_sealed(self, sealed: Rule, table: RuleTable) -> None:
        for rule in table.granted_within(sealed.path):
            if rule.level == "write" or sealed.level == "deny":
                raise PolicyError(
                    f"{printable(str(rule))} cannot be granted: {reason_for(sealed)} "
                    f"({printable(sealed.path)}). Choose another folder."
                )

    def _check_workspace_outside(self, store: Rule, table: RuleTable) -> None:
        if not is_within(self._workspace, store.path):
            return
        exact = table.at(store.path)
        if exact is None or not exact.is_readable or exact.is_built_in:
            raise PolicyError(
                f"the workspace lies in {printable(store.path)}, which holds credentials. "
                f"If you mean it, pass --write {printable(store.path)}."
            )

    def _of(self, field: str) -> str:
        """One list of paths, from every preset in force."""
        return " ".join(getattr(PRESETS[name], field) for name in self._presets)

    def _rule(self, written: str, level: Level, name: str) -> Rule:
        path, links = self._disk.resolve(written)
        return Rule(path, level, name, BUILT_IN, "", links)

    def _expand(self, templates: str, folders: UserFolders, *, base: str = "") -> Iterator[str]:
        """A variable that holds a relative path counts only if there is a `base` for it."""
        starts = {"": [] if sys.platform == "win32" else [""]}
        for template in templates.split():
            head, slash, tail = template.replace("%20", " ").partition("/")
            if head not in starts:
                starts[head] = list(self._places_named(head, folders, base))
            for place in starts[head]:
                yield place + slash + tail

    def _places_named(self, head: str, folders: UserFolders, base: str) -> Iterator[str]:
        places = {"~": folders.home, "$config": folders.config, "$data": folders.data}
        places |= {"$state": folders.state, "$cache": folders.cache, **_SYSTEM_PLACES}
        value = places.get(head) or self._host.environ.get(head[1:], "")
        for start in value.split(os.pathsep) if head in _LISTS else [value]:
            place = named_by(start)
            if not place and start and base and self._disk.entry(fs.path.join(base, start)).exists:
                place = fs.path.join(base, start)
            if place:
                yield place

    def _hidden(self) -> Iterator[Rule]:
        host = self._host
        # An account's home that is not there holds nothing, and can be left out.
        others = [each for each in host.all_folders[1:] if self._disk.entry(each.home).exists]
        stores = [
            path
            for folders in (host.folders, *others)
            for path in self._expand(f"{presets.USER_CREDENTIALS} {self._of('hides')}", folders)
        ]
        for path in dict.fromkeys(
            [
                *stores,
                *self._expand(presets.MOVED_CREDENTIALS, host.folders, base=self._workspace),
            ]
        ):
            store = self._rule(path, "deny", "credentials")
            if not is_within(self._home, store.path) and store.path not in ("/tmp", "/private/tmp"):
                yield store
                if self._disk.entry(store.path).kind == "folder":
                    yield from self._linked_secrets(store.path)
        for path in self._expand(presets.SYSTEM_CREDENTIALS, host.folders):
            yield self._rule(path, "deny", "credentials")
        if sys.platform != "win32":
            personal = self._expand(presets.PERSONAL_IN_STORES, host.folders)
            with_secrets = system_files_with_secrets(self._named_by_presets, self._disk)
            for path in (*existing_files(personal, self._disk), *with_secrets):
                rule = self._rule(path, "deny", "credentials")
                # What the project's own environment holds is the project's.
                if not any(is_within(step, self._workspace) for step in (rule.path, *rule.links)):
                    yield rule
        own = [f"{base}/cerco" for each in host.all_folders for base in (each.state, each.cache)]
        for path in dict.fromkeys([host.state_folder, *own]):
            yield self._rule(path, "deny", "state")
        for path in self._expand(presets.RUNTIME_FOLDERS, host.folders):
            yield self._rule(path, "deny", "sockets")
        for path in dict.fromkeys((host.folders.cache, f"{host.folders.home}/.cache")):
            yield self._rule(path, "private", "cache")

    def _linked_secrets(self, store: str) -> Iterator[Rule]:
        """Dotfile managers fill a store with links to files that are kept elsewhere."""
        for name in self._disk.names(store)[:256]:
            if self._disk.entry(child_of(store, name)).kind == "link":
                secret = self._rule(child_of(store, name), "deny", "credentials")
                if self._disk.entry(secret.path).kind == "file":
                    yield secret

    def _named_by_presets(self, templates: str) -> list[str]:
        folders = self._host.folders
        if not self._by_variable:
            templates = " ".join(each for each in templates.split() if not _variable_in(each))
            folders = UserFolders.of(folders.home, {})
        return list(self._expand(templates, folders))

    def _shown(self) -> Iterator[Rule]:
        # People keep all sorts in ~/.local/bin, so `_add_installations` picks out its programs.
        toolchains = [path for path in self._shown_paths if path != self._local_programs]
        if sys.platform == "win32":
            toolchains = [*self._shown_paths, *self._named_by_presets(self._of("environments"))]
        too_wide = {self._home, *ancestors(self._home)}
        for name, group in (
            ("toolchain", toolchains),
            ("store", self._named_by_presets(self._of("stores"))),
            ("runtime", [*runtime.interpreter_paths(), runtime.PACKAGE_FOLDER]),
        ):
            for path in group:
                rule = self._rule(path, "read", name)
                kind = self._disk.entry(rule.path).kind
                is_there = kind == "folder" or (name != "store" and kind in ("file", "special"))
                if is_there and name == "store" and remembers_login(rule.path):
                    continue
                if is_there and (rule.path not in too_wide or path in BASE.shows.split()):
                    yield rule

    def _moved(self) -> Iterator[Rule]:
        """A tool's folder that a variable takes out of the home is as private as the home."""
        for path in self._named_by_presets(self._of("moves")):
            rule = self._rule(path, "private", "home")
            is_prefix = self._disk.entry(f"{rule.path}/lib").exists  # as in CARGO_HOME=/usr/local
            holds_work = is_within(self._home, rule.path) or is_within(self._workspace, rule.path)
            if not (is_prefix or holds_work):
                yield rule

    def _read_only(self, policy_files: Sequence[tuple[str, bool]]) -> Iterator[Rule]:
        for file, is_in_workspace in policy_files:
            yield self._rule(file, "read", "policy" if is_in_workspace else "policy.outside")
        yield self._rule(f"{self._workspace}/{PROJECT_FILE}", "read", "policy")
        for folders in self._host.all_folders:
            yield self._rule(f"{folders.config}/cerco", "read", "policy.outside")
        yield self._rule(runtime.PACKAGE_FOLDER, "read", "code")
        names = f"{STARTUP_FILES} {self._of('protects')}".split()
        startup = [f"{self._workspace}/{name}" for name in names]
        # Under Linux git can write its config anyway, through the judge.
        is_open = "git-config" in self._presets and sys.platform != "linux"
        configs = () if is_open else self._git.configs
        for path in (*startup, *configs, *self._git.executed):
            yield self._rule(path, "read", "protected")

    def shown_links(self) -> tuple[str, ...]:
        """The links by which programs reach the toolchains, such as /bin to usr/bin."""
        links = (link for rule in self._built_in if rule.name in _SHOWING for link in rule.links)
        return tuple(dict.fromkeys((*links, *self._installations_links)))


def override_grants(matches: list[Rule], table: RuleTable) -> None:
    denied = {rule.path for rule in matches}
    if not denied:
        return
    for rule in list(table):
        if rule.name not in ("runtime", "system") and not denied.isdisjoint(ancestors(rule.path)):
            table.remove(rule.path)
    for rule in matches:
        table.put(rule)


def hold_locked_folders(table: RuleTable, disk: Disk) -> None:
    """A rule behind a folder that cannot be searched applies to that whole folder.

    Otherwise an agent could `chmod 0` the folder in one run, and open it in the next.
    """
    held = []
    for rule in table:
        if rule.level in ("read", "deny") and disk.entry(rule.path).kind == "locked":
            folder = next(path for path in ancestors(rule.path) if disk.entry(path).exists)
            if table.is_writable(folder):
                held.append(rule._replace(path=folder))
    for rule in sorted(held, key=lambda rule: rule.level == "deny"):
        table.put(rule)
