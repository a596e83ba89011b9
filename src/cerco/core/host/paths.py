"""Arithmetic on absolute, normalised paths. Nothing here touches the disk."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping

IGNORES_CASE = sys.platform in ("win32", "darwin")

if sys.platform == "win32":
    from cerco.windows_host import winpaths

    typed, as_written, root_of = winpaths.internal, winpaths.written, winpaths.root_of

    def system_path(path: str) -> str:
        return winpaths.native(path) if winpaths.is_internal(path) else path

else:

    def typed(path: str) -> str:
        """Cerco's form of a path from a person or the system. ValueError if it names no file."""
        return path

    def system_path(path: str) -> str:
        """The form that other programs and libraries take."""
        return path

    def as_written(path: str) -> str:
        """The form that a person reads, and writes in a policy."""
        return path

    def root_of(path: str) -> str:
        """The highest folder above it that can be opened."""
        return "/"


def named_by(value: str) -> str:
    """The path in a variable's value, which may be anything; empty unless it is absolute."""
    try:
        path = typed(value)
    except ValueError:
        return ""
    return path if path.startswith("/") else ""


def search_path(environ: Mapping[str, str]) -> list[str]:
    """The absolute folders on PATH."""
    listed = environ.get("PATH", "").split(";" if sys.platform == "win32" else ":")
    return list(filter(None, map(named_by, listed)))


def program_files(name: str, environ: Mapping[str, str]) -> list[str]:
    """The names of the files that a shell would take for this command."""
    if sys.platform != "win32":
        return [name]
    endings = environ.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";")
    return [*(name + ending for ending in endings if ending), name]


def caseless(text: str) -> str:
    """The same for any two names that Windows or macOS would take for one."""
    if text.isascii():
        return text.lower()
    import unicodedata

    return unicodedata.normalize("NFC", text.upper().casefold())


def parent_of(path: str) -> str:
    return path[: path.rfind("/")] or "/"


def name_of(path: str) -> str:
    return path[path.rfind("/") + 1 :]


def child_of(folder: str, name: str) -> str:
    return f"/{name}" if folder == "/" else f"{folder}/{name}"


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies beneath it."""
    if IGNORES_CASE:
        path, folder = caseless(path), caseless(folder)
    return path == folder or folder == "/" or path.startswith(folder + "/")


def ancestors(path: str) -> Iterator[str]:
    """The folders above `path`, nearest first."""
    while path != "/":
        path = path[: path.rfind("/")] or "/"
        yield path


def top_down(path: str) -> str:
    """A sort key that puts a folder right before everything in it."""
    return path.replace("/", "\0")


def abbreviate(path: str, workspace: str, home: str) -> str:
    """The path as a person would write it in a policy."""
    if path == workspace:
        return "."
    if is_within(path, workspace):
        relative = path[len(workspace) + 1 :]
        return f"./{relative}" if relative.startswith(("~", "-")) else relative
    if home != "/" and is_within(path, home):
        return "~" + path[len(home) :]
    return as_written(path)
