"""Builds the table of file rules, in which the deepest rule on a path wins.

The table starts by denying "/" and granting the workspace, and takes the rules that a person wrote.
Cerco's built-in rules come last. `_BuiltInRules` lists those that this machine calls for, and
`TableBuilder` puts each into the table only if it fits the rules that are there already: a
protection must not show what was hidden, and a toolchain must not undo a person's deny.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from cerco.core.git.checkouts import worktree_pointers
from cerco.core.host import fs, runtime
from cerco.core.host.disk import Disk
from cerco.core.host.folders import PROJECT_FILE, Host, UserFolders
from cerco.core.host.paths import ancestors, child_of, is_within, named_by, search_path
from cerco.core.host.text import printable
from cerco.core.judge.editors import AGENTS_WORKTREES, STARTUP_FILES
from cerco.core.policy.decide import SEALED, reason_for
from cerco.core.policy.loader.git import GitLayout, missing_from
from cerco.core.policy.loader.tool_settings import (
    SYSTEM_FILES,
    existing_files,
    file_holds_secret,
    remembers_login,
)
from cerco.core.policy.loader.toolchains import Toolchains
from cerco.core.policy.loader.view import PROJECT_ENVIRONMENTS, shell_files_in
from cerco.core.policy.presets import (
    BASE,
    MOVED_CREDENTIALS,
    PERSONAL_IN_STORES,
    RUNTIME_FOLDERS,
    SYSTEM_CREDENTIALS,
    USER_CREDENTIALS,
    combined,
    expand_paths,
    presets_in_force,
)
from cerco.core.policy.rules import BUILT_IN, Level, Rule, RuleTable, strictness
from cerco.errors import PolicyError, UsageError

# These built-in rules hide a path only by default, so a toolchain may be shown beneath them.
_HIDING_BY_DEFAULT = ("default", "strict", "home", "sockets", "tmp", "shm", "cache")
# These built-in rules show what programs need in order to run.
_SHOWING = ("toolchain", "store", "runtime")
# Shared folders under /dev that a policy may grant by their exact path.
_GRANTABLE_DEVICES = ("/dev/shm", "/dev/pts")
_MOST_LINKED_SECRETS = 256  # entries that are looked at in one credential store


class TableBuilder:
    """Looks up the built-in rules once, and can then build a table for any written rules.

    Each of `policy_files` comes with whether it lies in the workspace. Unless `by_variable` is
    set, the user's variables do not choose which toolchain folders are shown.
    """

    def __init__(
        self,
        workspace: str,
        presets: Sequence[str],
        policy_files: Sequence[tuple[str, bool]],
        git: GitLayout,
        host: Host,
        disk: Disk,
        *,
        by_variable: bool = True,
    ) -> None:
        self._workspace, self._presets, self._git = workspace, presets, git
        self._host, self._disk = host, disk
        self._home = disk.resolve(host.folders.home).path
        self._installations_links: tuple[str, ...] = ()
        rules = _BuiltInRules(workspace, presets, host, disk, by_variable=by_variable)
        self.shell_files = rules.shell_files
        self._local_programs = rules.local_programs()
        self._environments = rules.toolchain_paths(combined(presets, "environments"))
        self._agent_programs = rules.resolved(combined(presets, "programs"))
        self._agent_folders = rules.resolved(combined(presets, "hides"))
        # They are sorted by depth, so that each rule is fitted after all those above it.
        self._built_in = sorted(
            [*rules.hidden(), *rules.shown(), *rules.moved(), *rules.read_only(policy_files, git)],
            key=lambda rule: rule.path.count("/"),
        )

    def build(self, written: Iterable[Rule]) -> RuleTable:
        table = self._empty_sandbox()
        self._add_workspace(table)
        for rule in sorted(written, key=strictness):  # of two on one path, the stricter stays
            _check_not_system(rule)
            table.put(rule)
        self._add_repository(table)
        self._add_private_folders(table)
        for rule in self._built_in:
            self._fit(rule, table)
        self._add_installations(table)
        self._add_agents_worktrees(table)
        return table

    def credential_stores(self) -> list[str]:
        return [rule.path for rule in self._built_in if rule.name == "credentials"]

    def shown_links(self) -> tuple[str, ...]:
        """The links by which programs reach the last table's toolchains, like /bin to usr/bin."""
        links = (link for rule in self._built_in if rule.name in _SHOWING for link in rule.links)
        return tuple(dict.fromkeys((*links, *self._installations_links)))

    def protected_links(self, table: RuleTable) -> dict[str, str]:
        """Links that the agent could replace, on the way to something it must not change."""

        def is_lifted(rule: Rule) -> bool:
            exact = table.at(rule.path)
            return exact is not None and exact.name == "files.write"

        passed = [_rule(path, "read", "protected", self._disk) for path in self._git.passed_through]
        return {
            link: rule.name
            for rule in (*passed, *self._built_in, *table)
            if rule.level in ("read", "deny") and rule.name not in _SHOWING
            for link in rule.links
            if table.is_writable(link) and not is_lifted(rule)
        }

    def _empty_sandbox(self) -> RuleTable:
        name = "strict" if "strict" in self._presets else "default"
        if sys.platform == "win32":
            # Windows has no way to hide a whole disk from an account, only the person's profile.
            return RuleTable([Rule("/", "deny" if name == "strict" else "read", name)])
        return RuleTable(
            [
                Rule("/", "deny", name),
                Rule("/dev", "private", "system"),
                Rule("/proc", "private", "system"),
                _rule("/dev/shm", "private", "shm", self._disk),
                _rule("/tmp", "private", "tmp", self._disk),
            ]
        )

    def _add_workspace(self, table: RuleTable) -> None:
        if table.governing(self._workspace).name == "system":
            raise UsageError(f"{printable(self._workspace)} cannot be a workspace. Choose another.")
        table.put(Rule(self._workspace, "write", "workspace"))
        if self._git.shared:
            table.put(Rule(self._git.shared, "write", "git"))

    def _add_repository(self, table: RuleTable) -> None:
        """The repository's parts outside the workspace are never more open than the workspace."""
        data = table.at(self._git.shared or "")
        if self._git.top:
            around = table.governing(self._git.top)
            if around.is_built_in and around.level != "write":
                table.put(Rule(self._git.top, "read", "repository"))
        if data and data.name == "git" and not table.is_writable(self._workspace):
            table.put(data._replace(level="read"))

    def _add_private_folders(self, table: RuleTable) -> None:
        """The sandbox has its own /var/tmp and home, unless a person's rule covers the real one."""
        if sys.platform == "win32":
            if table.governing(self._home) == Rule("/", "read", "default"):
                table.put(Rule(self._home, "deny", "default"))
            return
        shows_all = table.governing("/").is_readable
        var_tmp = _rule("/var/tmp", "private", "tmp", self._disk)
        if table.governing(var_tmp.path).name in ("default", "strict") and not shows_all:
            table.put(var_tmp)
        around = table.governing(self._home)
        if around.is_readable or not around.is_built_in or around.path == self._home:
            return
        if shows_all and "strict" not in self._presets:
            table.put(Rule(self._home, "read", "toolchain"))  # only a private /tmp was hiding it
        elif around.name != "system":
            table.put(_rule(self._host.folders.home, "private", "home", self._disk))

    def _add_installations(self, table: RuleTable) -> None:
        """Shows what the programs on PATH, Python's environments and git's settings need."""
        found = Toolchains(table, self._host, self._disk)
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
        if self._local_programs:
            found.add_programs_in(self._local_programs)
        for prefix in self._environments:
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

    def _add_agents_worktrees(self, table: RuleTable) -> None:
        """An agent's folder in the project is protected, but not the work trees that it makes."""
        if sys.platform == "win32":
            return
        for name in AGENTS_WORKTREES:
            path = f"{self._workspace}/{name}"
            is_protected = table.governing(path).name == "protected" and not table.at(path)
            if is_protected and not self._disk.resolve(path).links:
                table.put(Rule(path, "write", "workspace"))

    def _fit(self, rule: Rule, table: RuleTable) -> None:
        """Puts a built-in rule into the table if it fits. Raises if the policy contradicts it."""
        current = table.governing(rule.path)
        if current.name == "system":
            return  # a dotfile that links to /dev/null, say
        if rule.name in SEALED:
            _check_sealed(rule, table)
        if rule.name == "credentials":
            self._check_workspace_outside(rule, table)
        if self._fits(rule, current, table):
            table.put(rule)

    def _fits(self, rule: Rule, current: Rule, table: RuleTable) -> bool:
        """`current` is the rule that governs the path so far."""
        if rule.name == "state":
            return True
        if current.path == rule.path and not _may_replace(rule, current):
            return False
        if rule.name == "credentials":
            return True
        if rule.name in _SHOWING:
            return self._gives_way(current, rule, table) and not _is_redirectable(rule, table)
        if rule.name == "home":
            return self._can_be_private(rule, current, table)
        if rule.level == "read":  # a protection only takes write away
            return current.level == "write"
        # What is left is the private cache, and the folders that hold the host's sockets.
        if is_within(rule.path, self._workspace) or is_within(self._home, rule.path):
            return False
        return rule.level == "private" or current.is_readable

    def _gives_way(self, current: Rule, shown: Rule, table: RuleTable) -> bool:
        """Whether `shown` may make its path visible, although `current` governs it."""
        if current.is_readable:
            # Only a store has more to add: it takes new entries.
            return shown.name == "store" and current.level == "read" and current.name != "store"
        if shown.name == "runtime":
            return current.name in _HIDING_BY_DEFAULT or current.level == "deny"
        # An agent's installer may have put the program into the agent's own, hidden folder.
        is_agent = current.name == "credentials" and shown.path in self._agent_programs
        if is_agent and current.path in self._agent_folders:
            return not _is_under_written_deny(table.above(current.path), table)
        return current.name in _HIDING_BY_DEFAULT and not _is_under_written_deny(current, table)

    def _can_be_private(self, moved: Rule, current: Rule, table: RuleTable) -> bool:
        """Whether a tool's folder that a variable has moved needs, and can get, a private one."""
        if table.governing(self._home).name != "home" or _is_redirectable(moved, table):
            return False
        if current.is_readable:  # no mount point can be made among the host's files
            return current.name == "toolchain" and self._disk.entry(moved.path).kind == "folder"
        is_private = current.name == "cache" or moved.path.startswith(f"{self._home}/.")
        return not is_private and self._gives_way(current, moved, table)

    def _check_workspace_outside(self, store: Rule, table: RuleTable) -> None:
        if not is_within(self._workspace, store.path):
            return
        exact = table.at(store.path)
        if exact is None or not exact.is_readable or exact.is_built_in:
            raise PolicyError(
                f"the workspace lies in {printable(store.path)}, which holds credentials. "
                f"If you mean it, pass --write {printable(store.path)}."
            )


def _may_replace(built_in: Rule, current: Rule) -> bool:
    """Whether a built-in rule may take the place of one for the very same path."""
    if built_in.name == "credentials":
        return current.name in ("toolchain", "store", "cache", "sockets")
    return built_in.name == "store" and current.name == "toolchain"


def _is_redirectable(rule: Rule, table: RuleTable) -> bool:
    """Whether an agent could aim the rule elsewhere, by replacing a link on its way."""
    return any(map(table.is_writable, rule.links))


def _is_under_written_deny(rule: Rule, table: RuleTable) -> bool:
    """A private folder within a denied one must not bring the host's files back."""
    while rule.name in _HIDING_BY_DEFAULT and rule.path != "/":
        rule = table.above(rule.path)
    return rule.name == "files.deny"


def _check_not_system(written: Rule) -> None:
    path = written.path
    is_grantable = path in _GRANTABLE_DEVICES or is_within(path, "/dev/shm")
    if (is_within(path, "/dev") or is_within(path, "/proc")) and not is_grantable:
        raise PolicyError(
            f"{printable(str(written))}: file rules under /dev and /proc are not supported, "
            f"except for {' and '.join(_GRANTABLE_DEVICES)}. Remove it; to grant a device, "
            "list it in devices under [process]."
        )


def _check_sealed(sealed: Rule, table: RuleTable) -> None:
    for rule in table.granted_within(sealed.path):
        if rule.level == "write" or sealed.level == "deny":
            raise PolicyError(
                f"{printable(str(rule))} cannot be granted: {reason_for(sealed)} "
                f"({printable(sealed.path)}). Choose another folder."
            )


def _rule(written: str, level: Level, name: str, disk: Disk) -> Rule:
    path, links = disk.resolve(written)
    return Rule(path, level, name, BUILT_IN, links=links)


def hidden_secrets(workspace: str, host: Host) -> list[str]:
    """The real paths of the credential stores and of Cerco's state, hidden by default."""
    no_git = GitLayout(None, [], [], [], [])
    table = TableBuilder(workspace, presets_in_force(set()), [], no_git, host, Disk()).build([])
    return [rule.path for rule in table if rule.name in ("credentials", "state")]


class _BuiltInRules:
    """Finds on the disk what Cerco would hide, show and protect, whatever a policy grants."""

    def __init__(
        self, workspace: str, presets: Sequence[str], host: Host, disk: Disk, *, by_variable: bool
    ) -> None:
        self._workspace, self._presets, self._by_variable = workspace, presets, by_variable
        self._host, self._disk = host, disk
        self._home = disk.resolve(host.folders.home).path
        self.shell_files = shell_files_in(workspace, host, disk)
        self._shown_paths = self.toolchain_paths(
            f"{BASE.shows} {combined(presets, 'shows')} {combined(presets, 'programs')}"
        )

    def hidden(self) -> Iterator[Rule]:
        host, disk = self._host, self._disk
        yield from self._user_credentials()
        yield from self._system_credentials()
        own = [f"{base}/cerco" for each in host.all_folders for base in (each.state, each.cache)]
        for path in dict.fromkeys([host.state_folder, *own]):
            yield _rule(path, "deny", "state", disk)
        for path in self._paths(RUNTIME_FOLDERS):
            yield _rule(path, "deny", "sockets", disk)
        for path in dict.fromkeys((host.folders.cache, f"{host.folders.home}/.cache")):
            yield _rule(path, "private", "cache", disk)

    def shown(self) -> Iterator[Rule]:
        toolchains = self._shown_paths
        if sys.platform == "win32":
            environments = self.toolchain_paths(combined(self._presets, "environments"))
            toolchains = [*toolchains, *environments]
        else:
            local_programs = self.local_programs()
            toolchains = [path for path in toolchains if path != local_programs]
        too_wide = {self._home, *ancestors(self._home)}
        for name, paths in (
            ("toolchain", toolchains),
            ("store", self.toolchain_paths(combined(self._presets, "stores"))),
            ("runtime", [*runtime.interpreter_paths(), runtime.PACKAGE_FOLDER]),
        ):
            for path in paths:
                rule = _rule(path, "read", name, self._disk)
                kind = self._disk.entry(rule.path).kind
                if name == "store":
                    can_show = kind == "folder" and not remembers_login(rule.path)
                else:
                    can_show = kind in ("folder", "file", "special")
                if can_show and (rule.path not in too_wide or path in BASE.shows.split()):
                    yield rule

    def local_programs(self) -> str | None:
        """People keep all sorts in ~/.local/bin, so a preset shows only the programs in it."""
        folder = f"{self._host.folders.home}/.local/bin"
        return folder if folder in self._shown_paths else None

    def moved(self) -> Iterator[Rule]:
        """A tool's folder that a variable takes out of the home is as private as the home."""
        for path in self.toolchain_paths(combined(self._presets, "moves")):
            rule = _rule(path, "private", "home", self._disk)
            is_prefix = self._disk.entry(f"{rule.path}/lib").exists  # as in CARGO_HOME=/usr/local
            holds_work = is_within(self._home, rule.path) or is_within(self._workspace, rule.path)
            if not (is_prefix or holds_work):
                yield rule

    def read_only(self, policy_files: Sequence[tuple[str, bool]], git: GitLayout) -> Iterator[Rule]:
        disk = self._disk
        for file, is_in_workspace in policy_files:
            yield _rule(file, "read", "policy" if is_in_workspace else "policy.outside", disk)
        yield _rule(f"{self._workspace}/{PROJECT_FILE}", "read", "policy", disk)
        for folders in self._host.all_folders:
            yield _rule(f"{folders.config}/cerco", "read", "policy.outside", disk)
        yield _rule(runtime.PACKAGE_FOLDER, "read", "code", disk)
        names = f"{STARTUP_FILES} {combined(self._presets, 'protects')}".split()
        startup = [f"{self._workspace}/{name}" for name in names]
        # Under Linux git can write its config anyway, through the judge.
        is_open = "git-config" in self._presets and sys.platform != "linux"
        configs = () if is_open else git.configs
        for path in (*startup, *self.shell_files, *configs, *git.executed):
            yield _rule(path, "read", "protected", disk)

    def _user_credentials(self) -> Iterator[Rule]:
        host, disk = self._host, self._disk
        templates = f"{USER_CREDENTIALS} {combined(self._presets, 'hides')}"
        paths = self._paths(templates)
        for folders in host.all_folders[1:]:
            if disk.entry(folders.home).exists:
                paths += expand_paths(templates, folders, host.environ)
        paths += self._paths(MOVED_CREDENTIALS, self._from_workspace)
        for path in dict.fromkeys(paths):
            store = _rule(path, "deny", "credentials", disk)
            if not is_within(self._home, store.path) and store.path not in ("/tmp", "/private/tmp"):
                yield store
                if disk.entry(store.path).kind == "folder":
                    yield from self._linked_secrets(store.path)

    def _from_workspace(self, value: str) -> str:
        """A variable's relative path counts if it names something in the workspace."""
        if named_by(value) or not value:
            return named_by(value)
        path = fs.path.join(self._workspace, value)
        return path if self._disk.entry(path).exists else ""

    def _linked_secrets(self, store: str) -> Iterator[Rule]:
        """Dotfile managers fill a store with links to files that are kept elsewhere."""
        for name in self._disk.names(store)[:_MOST_LINKED_SECRETS]:
            if self._disk.entry(child_of(store, name)).kind == "link":
                secret = _rule(child_of(store, name), "deny", "credentials", self._disk)
                if self._disk.entry(secret.path).kind == "file":
                    yield secret

    def _system_credentials(self) -> Iterator[Rule]:
        """These secrets lie within the system's folders and toolchains, which are shown."""
        for path in self._paths(SYSTEM_CREDENTIALS):
            yield _rule(path, "deny", "credentials", self._disk)
        if sys.platform == "win32":
            return
        personal = existing_files(self._paths(PERSONAL_IN_STORES), self._disk)
        settings = existing_files(self.toolchain_paths(SYSTEM_FILES), self._disk)
        for path in (*personal, *filter(file_holds_secret, settings)):
            rule = _rule(path, "deny", "credentials", self._disk)
            # What the project's own environment holds is the project's.
            if not any(is_within(step, self._workspace) for step in (rule.path, *rule.links)):
                yield rule

    def toolchain_paths(self, templates: str) -> list[str]:
        if self._by_variable:
            return self._paths(templates)
        return expand_paths(templates, UserFolders.of(self._host.folders.home, {}), {})

    def resolved(self, templates: str) -> set[str]:
        return {self._disk.resolve(path).path for path in self._paths(templates)}

    def _paths(self, templates: str, locate: Callable[[str], str] = named_by) -> list[str]:
        return expand_paths(templates, self._host.folders, self._host.environ, locate)


def override_grants(denies: list[Rule], table: RuleTable) -> None:
    """Adds denies that also beat the deeper rules beneath them, as a glob's matches do."""
    denied = {rule.path for rule in denies}
    if not denied:
        return
    for rule in list(table):
        if rule.name not in ("runtime", "system") and not denied.isdisjoint(ancestors(rule.path)):
            table.remove(rule.path)
    for rule in denies:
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
    for rule in sorted(held, key=strictness):
        table.put(rule)
