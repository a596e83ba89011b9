"""Reads the user's settings and finds their tools, except any that an agent could have written."""

import contextlib
import os
import subprocess
from collections.abc import Sequence

from cerco.core.host import fs, runtime
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small
from cerco.core.host.folders import HOME_VARIABLE, Host
from cerco.core.host.paths import (
    is_within,
    named_by,
    program_files,
    root_of,
    search_path,
    system_path,
    typed,
)
from cerco.core.host.text import decoded
from cerco.core.policy.dotfiles import Dotfile
from cerco.core.policy.dotfiles.copying import DotfileCopy, Table, parse_toml, parsed
from cerco.core.policy.loader.written_rules import resolve_written
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.settings import Source

_LARGEST_FILE = 1 << 20
_PATIENCE_SECONDS = 30


class User:
    """The person's variables, files and programs on the host, as a registry's finder sees them."""

    def __init__(
        self, perimeter: Perimeter, sources: Sequence[Source], host: Host, disk: Disk
    ) -> None:
        self.environ, self.folders = host.environ, host.folders
        self.workspace, self.rules = perimeter.workspace, perimeter.rules
        self._passed, self._disk = perimeter.env, disk
        # Whole trees, whatever rules lie in them: an untrusted policy may make a folder
        # read-only after the agent has filled it.
        self._agents_own = [perimeter.workspace, perimeter.private_cache, *perimeter.git_roots]
        self._granted = [
            rule.path
            for source in sources
            for rule in resolve_written(source, perimeter.workspace, perimeter.home, disk).rules
            if rule.level == "write"
        ]

    def is_safe(self, path: str) -> bool:
        """Whether the path is absolute, and no agent could have written or redirected it."""
        path = named_by(path)
        if not path:
            return False
        real, links = self._disk.resolve(path)
        return not any(map(self._is_in_reach, (real, *links)))

    def _is_in_reach(self, path: str) -> bool:
        # A grant of the home folder leaves ~/.npmrc hidden.
        is_store = self.rules.governing(path).name == "credentials"
        trees = self._agents_own if is_store else [*self._agents_own, *self._granted]
        return self.rules.is_writable(path) or any(is_within(path, tree) for tree in trees)

    def variable(self, *names: str) -> str:
        """The first of these that is set."""
        return next(filter(None, map(self.environ.get, names)), "")

    def path(self, *names: str, default: str) -> str:
        """Where a variable moves some settings, unless that is within the agent's reach."""
        named = self.variable(*names)
        return typed(named) if self.is_safe(named) else default

    def inside(self, *names: str, default: str) -> str:
        """The real path of a folder that a variable may move, for a tool in the sandbox."""
        named = next(filter(None, map(self._passed.get, names)), "").split(os.pathsep)[0]
        return self._disk.resolve(named_by(named) or default).path

    def read_bytes(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            if self.is_safe(path):
                return read_small(path, _LARGEST_FILE)
        return b""

    def read(self, path: str) -> str:
        return decoded(self.read_bytes(path), "replace")

    def toml(self, path: str) -> Table:
        return parsed(parse_toml, self.read(path))

    def copy(self, kind: str, *sources: str, seen_at: str = "") -> DotfileCopy:
        """Starts a copy of a tool's settings that is to go into the private cache."""
        dotfile = Dotfile(kind, sources, is_for_registry=True)
        return DotfileCopy(dotfile, self.folders.home, seen_at, self.read_bytes)

    def program(self, name: str) -> str:
        """The program's path; empty if there is none that is safe to run."""
        files = program_files(name, self.environ)
        paths = [named_by(name), *(f"{each}/{file}" for each in self._searched() for file in files)]
        return next(filter(self._can_run, paths), "")

    def _searched(self) -> list[str]:
        return list(filter(self.is_safe, search_path({"PATH": os.defpath, **self.environ})))

    def ask(self, program: str, *arguments: str, **variables: str) -> str:
        """A tool's answer; empty if there is no such tool, or it fails."""
        if not (path := self.program(program)):
            return ""
        searched = os.pathsep.join(map(system_path, self._searched()))
        home = system_path(self.folders.home)
        env = {"PATH": searched, HOME_VARIABLE: home, **runtime.interpreter_env()}
        try:
            return subprocess.run(
                [system_path(path), *arguments],
                cwd=system_path(root_of(path)),  # tools look for settings in the folders above
                env=env | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PATIENCE_SECONDS,
                check=True,
            ).stdout.decode(errors="replace")
        except (OSError, subprocess.SubprocessError):
            return ""

    def _can_run(self, path: str) -> bool:
        return fs.path.isfile(path) and fs.access(path, os.X_OK) and self.is_safe(path)
