"""Finding what must be shown for the programs on PATH to run, and no more.

A program needs its installation, but what lies beside it may be anything: a project's `.env`, or
the rest of the home folder. So an installation is shown by the parts that installations have, and
a folder that people keep their own things in shows only its programs.

Nothing that an agent could have written is believed, or it could choose what the next run sees.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator

from cerco.core.host.disk import Disk
from cerco.core.host.files import open_regular, read_small
from cerco.core.host.folders import Host
from cerco.core.host.paths import ancestors, child_of, is_within, name_of, parent_of, search_path
from cerco.core.policy.rules import RuleTable

_PROGRAM_FOLDERS = ("bin", "sbin", "shims", "condabin", "libexec")
_PARTS = "bin sbin lib lib32 lib64 libexec include share"
# A name by which a kind of installation is known, and its further parts.
_PARTS_BY_MARKER = {
    "pyvenv.cfg": "pyvenv.cfg etc man",
    "release": "release conf jmods jre legal",  # a JDK
    "boot": "boot conf/logging",  # Maven
    "Cellar": "Cellar opt",  # Homebrew
    "go.env": "go.env VERSION api misc pkg src",
    "shims": "shims versions version installs plugins completions",  # a version manager
}
# What a tool that runs from its own repository needs besides.
_PARTS_OF_CLONES = "version VERSION versions package.json node_modules"
# The rest of a conda environment may have any name. These hold others, and channels' tokens.
_NOT_OF_CONDA = ("envs", "pkgs", "condarc", "conda-bld")
_LIBRARY_VARIABLES = """
    LD_LIBRARY_PATH LIBRARY_PATH CPATH PKG_CONFIG_PATH NODE_PATH CLASSPATH SSL_CERT_DIR TERMINFO
"""
_LIBRARY_NAMES = ("lib", "include", "pkgconfig", "node_modules", "certs", "terminfo", ".terminfo")
_VERSION_FILES = """
    .tool-versions .python-version .nvmrc .node-version .java-version .ruby-version rust-toolchain
    rust-toolchain.toml
"""
# The package manager's own, whose hundreds of links all stay within the system.
_PACKAGED = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_MOST_ENTRIES = 5000
_LARGEST_PATH_FILE = 1 << 16
_LARGEST_SCRIPT = 1 << 18


class Toolchains:
    """Collects the paths and links to show besides what `table` shows. It changes no rule."""

    def __init__(self, table: RuleTable, host: Host, disk: Disk) -> None:
        # Both are ordered sets. The paths are resolved.
        self.paths: dict[str, None] = {}
        self.links: dict[str, None] = {}
        self._table, self._host, self._disk = table, host, disk
        self._is_writable = table.is_writable
        bases = {disk.resolve(path).path for folders in host.all_folders for path in folders}
        above = {folder for base in bases for folder in ancestors(base)}
        self._personal = {*bases, *above, "/tmp", "/var/tmp"}  # these are never shown whole
        self._seen: set[str] = set()

    def add_search_path(self) -> None:
        environ = self._host.environ
        if self._host.named_program:
            self.add_program(self._host.named_program)
        for folder in search_path(environ):
            # Under WSL these are Windows' own: slow to list, and none of them can run inside.
            if not ("WSL_DISTRO_NAME" in environ and folder.startswith("/mnt/")):
                self.add_programs_in(folder)
        for name in _LIBRARY_VARIABLES.split():
            for path in environ.get(name, "").split(":"):
                if name_of(path.rstrip("/")).startswith(_LIBRARY_NAMES) or path.endswith(".jar"):
                    self.show(path)
        for path in environ.get("PYTHONPATH", "").split(":"):
            self._add_modules_in(path)

    def add_programs_in(self, written: str) -> None:
        folder = self._follow(written)
        if not folder or folder in _PACKAGED or self._disk.entry(folder).kind != "folder":
            return
        if self._is_writable(folder) or not self._is_new(folder):
            return
        is_whole = self._is_shown(folder) or self._add_installation_of(folder)
        names = _links_in(folder) if is_whole else self._disk.names(folder)
        for name in names[:_MOST_ENTRIES]:
            path = child_of(folder, name)
            if not is_whole or "/" in self._disk.entry(path).target:
                self.add_program(path)

    def add_hooks_in(self, written: str) -> None:
        """Also adds the folders, such as `pre-commit.d`, whose programs a hook runs in turn."""
        self.add_programs_in(written)
        if (folder := self._follow(written)) and not self._is_writable(folder):
            for name in self._disk.names(folder):
                if name.endswith(".d"):
                    self.add_programs_in(child_of(folder, name))

    def add_version_files_above(self, workspace: str) -> None:
        """Without them a version manager would quietly choose another version. Those in the home
        folder come as copies."""
        for folder in ancestors(workspace):
            if folder in self._personal:
                continue
            for name in _VERSION_FILES.split():
                if self._disk.entry(child_of(folder, name)).kind == "file":
                    self.show(child_of(folder, name))

    def add_whole_folder(self, written: str) -> None:
        """For Windows, where a program keeps its libraries beside it."""
        if (folder := self._follow(written)) and not self._is_shown(folder):
            self._add_installation_of(folder)
            self.show(folder)

    def add_environment(self, written: str) -> None:
        """Adds a Python's or conda's prefix, and what is installed in it as editable."""
        if (prefix := self._follow(written)) and not self._is_writable(prefix):
            self._add_prefix(prefix)
            self.add_program(f"{prefix}/bin/python")
            for path in editable_paths(prefix, self._disk):
                self._add_modules_in(path)

    def add_base_python(self, environment: str) -> None:
        """An agent can write the project's environment, so its link must lead to a real Python."""
        path, links = self._disk.resolve(f"{environment}/bin/python")
        prefix = parent_of(parent_of(path))
        if not name_of(path).startswith(("python", "pypy")) or self._is_writable(path):
            return
        libraries = (f"{prefix}/lib/{name}/os.py" for name in self._disk.names(f"{prefix}/lib"))
        if not self._is_shown(path) and any(self._disk.entry(each).exists for each in libraries):
            self.links |= dict.fromkeys(link for link in links if not self._is_writable(link))
            self.add_program(path)

    def add_program(self, written: str) -> None:
        path, links = self._disk.resolve(written)
        if any(map(self._is_writable, links)):
            return
        first_line = _first_line_of_program(path)
        if first_line is None:
            return
        self.links |= dict.fromkeys(links)
        if self._is_writable(path) or not self._is_new(path):
            return
        is_script = first_line.startswith(b"#!")
        if not self._is_shown(path):
            self.paths[path] = None
            if not self._add_installation_of(parent_of(path)) and is_script:
                self._add_needs_of(path, is_python=b"python" in first_line)
        words = first_line[2:].split() if is_script else []
        if words and words[0].startswith(b"/"):
            interpreter = os.fsdecode(words[0])
            self.add_program(interpreter)
            # A virtual environment's Python is a link, and finds its libraries beside that link.
            if (folder := self._follow(parent_of(interpreter))) and not self._is_shown(folder):
                self._add_installation_of(folder)

    def _add_needs_of(self, script: str, *, is_python: bool) -> None:
        """Adds the modules beside a Python script that it imports, or what a wrapper runs."""
        from cerco.core.policy.loader import installations

        try:
            text = os.fsdecode(read_small(script, _LARGEST_SCRIPT))
        except OSError:
            return
        if is_python:
            for module in installations.imported_by(text, parent_of(script)):
                self._add_imported(module)
            return
        for program, runner in installations.wrapped_by(text, self._host.folders.home):
            self.add_program(program)
            path = self._follow(program) if runner else None
            if path and self._disk.entry(path).kind == "file" and self._is_new(path):
                self.show(path)
                self._add_needs_of(path, is_python=runner.startswith("python"))

    def _add_imported(self, module: str) -> None:
        if self._disk.entry(module).kind != "file" or not self._is_new(module):
            return
        if name_of(module) == "__init__.py":
            self._add_code_in(parent_of(module))
        elif self.show(module):
            self._add_needs_of(module, is_python=True)

    def _add_code_in(self, written: str) -> None:
        from cerco.core.policy.loader.installations import software_in

        if (folder := self._follow(written)) and self._disk.entry(folder).kind == "folder":
            for path in software_in(folder, self._disk):
                if self._disk.entry(path).kind != "link":
                    self.show(path)
                else:
                    self.links[path] = None

    def _add_installation_of(self, folder: str) -> bool:
        """Adds what surrounds a folder of programs. Returns whether it is then shown whole."""
        if folder in self._personal or self._is_writable(folder):
            return False
        packages, found, _ = f"{folder}/".partition("/node_modules/")
        if found:
            return self.show(f"{packages}/node_modules")
        if name_of(folder) in _PROGRAM_FOLDERS:
            return self._add_prefix(parent_of(folder)) and self.show(folder)
        return self._is_release(folder) and self.show(folder)

    def _add_prefix(self, prefix: str) -> bool:
        """Adds the parts of a prefix, such as bin and lib. Returns whether each is shown whole."""
        if prefix in self._personal:
            return False
        if self._is_shown(prefix):
            return True
        if self._is_release(prefix):
            return self.show(prefix)
        names, is_new = self._disk.names(prefix), self._is_new(f"{prefix}/")
        has_marker = not {"conda-meta", *_PARTS_BY_MARKER}.isdisjoint(names)
        is_project = not has_marker and self._is_in_project(prefix)
        if is_new and is_project:
            self._add_parts_of_project(prefix)
        elif is_new:
            self._add_whole_parts(prefix, names)
        return not is_project

    def _add_parts_of_project(self, prefix: str) -> None:
        for part in _PARTS.split():
            if self._disk.entry(f"{prefix}/{part}").kind == "folder":
                self._add_code_in(f"{prefix}/{part}")
        for part in _PARTS_OF_CLONES.split():
            if self._disk.entry(f"{prefix}/{part}").kind in ("file", "folder"):
                self.show(f"{prefix}/{part}")

    def _add_whole_parts(self, prefix: str, names: list[str]) -> None:
        if "conda-meta" in names:
            parts = [name for name in names if name[0] != "." and name not in _NOT_OF_CONDA]
        else:
            more = (parts for marker, parts in _PARTS_BY_MARKER.items() if marker in names)
            parts = " ".join([_PARTS, *more]).split()
        for part in parts:
            path, links = self._disk.resolve(f"{prefix}/{part}")
            if is_within(path, prefix) and self.show(path):
                self.links |= dict.fromkeys(links)

    def _is_in_project(self, folder: str) -> bool:
        around = (each for each in (folder, *ancestors(folder)) if each not in self._personal)
        signs = (f"{folder}/.env", *(f"{each}/.git" for each in around))
        return any(self._disk.entry(sign).exists for sign in signs)

    def _is_release(self, folder: str) -> bool:
        """Whether it is named like an unpacked version of something, and is nobody's project."""
        name = name_of(folder)
        shape = "".join("0" if char.isdigit() else char for char in name)
        is_versioned = "0.0" in shape or (shape.rstrip("0") == "v" and name != "v")
        names = self._disk.names(folder) if is_versioned else ()
        is_software = any(map(_is_of_software, names))
        return is_software and {".git", ".env", "conda-meta"}.isdisjoint(names)

    def _add_modules_in(self, written: str) -> None:
        """Shows only the Python code in a folder, since that is often a project's root."""
        if (folder := self._follow(written)) and not self._is_shown(folder):
            names = self._disk.names(folder)[:_MOST_ENTRIES]
            modules = [name for name in names if self._is_module(child_of(folder, name))]
            others = (name for name in names if not name.endswith(("__pycache__", ".egg-info")))
            if "__init__.py" in names or (modules and set(others) <= set(modules)):
                self.show(folder)
            for name in modules:
                self.show(child_of(folder, name))

    def _is_module(self, path: str) -> bool:
        if self._disk.entry(path).kind == "folder":
            return self._disk.entry(f"{path}/__init__.py").exists
        return self._disk.entry(path).kind == "file" and path.endswith(".py")

    def show(self, written: str) -> bool:
        path = self._follow(written)
        if not path or path in self._personal or not self._disk.entry(path).exists:
            return False
        self.paths[path] = None
        return True

    def _follow(self, written: str) -> str | None:
        """The real path, with its links shown; None if an agent could have aimed one of them."""
        if not written.startswith("/"):
            return None
        path, links = self._disk.resolve(written)
        if any(map(self._is_writable, links)):
            return None
        self.links |= dict.fromkeys(links)
        return path

    def _is_shown(self, path: str) -> bool:
        return self._table.governing(path).is_readable

    def _is_new(self, key: str) -> bool:
        """True only the first time that it is asked about a key."""
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _is_of_software(name: str) -> bool:
    """Whether an entry tells that its folder is an unpacked release."""
    is_notice = name.lower().startswith(("license", "licence", "copying", "readme"))
    is_library = ".so." in name or name.endswith((".so", ".jar", ".pak"))
    return is_notice or is_library or name in _PARTS.split()


def _links_in(folder: str) -> list[str]:
    """A listing tells which entries are links, so the hundreds of others need no look."""
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if entry.is_symlink())
    except OSError:
        return []


def _first_line_of_program(path: str) -> bytes | None:
    """None unless it is an executable file. Some disks mark every file as one, so a file that
    everybody may also write must look like a program too."""
    try:
        with open_regular(path) as fd:
            mode, start = os.fstat(fd).st_mode, os.read(fd, 256)
    except OSError:
        return None
    looks_like_one = start.startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"))
    is_program = mode & stat.S_IXUSR and (looks_like_one or not mode & stat.S_IWOTH)
    return start.partition(b"\n")[0] if is_program else None


def editable_paths(prefix: str, disk: Disk) -> Iterator[str]:
    """Where the packages that are installed as editable in a Python environment really are."""
    for version in disk.names(f"{prefix}/lib"):
        if not version.startswith(("python", "pypy")):
            continue
        site = f"{prefix}/lib/{version}/site-packages"
        for name in disk.names(site):
            is_finder = name.startswith("__editable__") and name.endswith("_finder.py")
            if is_finder or name.endswith(".pth"):
                yield from _paths_in(f"{site}/{name}", is_finder)


def _paths_in(file: str, is_finder: bool) -> Iterable[str]:
    try:
        lines = os.fsdecode(read_small(file, _LARGEST_PATH_FILE)).splitlines()
    except OSError:
        return ()
    if is_finder:  # setuptools writes a line such as MAPPING = {'name': '/its/folder'}
        lines = [word for line in lines if line.startswith("MAPPING") for word in line.split("'")]
    return [line.rstrip() for line in lines if line.startswith("/") and "\0" not in line]
