"""Arithmetic on absolute, normalised paths. Nothing here touches the disk."""

from collections.abc import Iterator


def parent_of(path: str) -> str:
    return path[: path.rfind("/")] or "/"


def name_of(path: str) -> str:
    return path[path.rfind("/") + 1 :]


def child_of(folder: str, name: str) -> str:
    return f"/{name}" if folder == "/" else f"{folder}/{name}"


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies beneath it."""
    return path == folder or folder == "/" or path.startswith(folder + "/")


def ancestors(path: str) -> Iterator[str]:
    """The folders above `path`, nearest first."""
    while path != "/":
        path = path[: path.rfind("/")] or "/"
        yield path


def top_down(path: str) -> list[str]:
    """A sort key that puts a folder right before everything in it."""
    return path.split("/")


def abbreviate(path: str, workspace: str, home: str) -> str:
    """The path as a person would write it in a policy."""
    if path == workspace:
        return "."
    if is_within(path, workspace):
        relative = path[len(workspace) + 1 :]
        return f"./{relative}" if relative.startswith(("~", "-")) else relative
    if home != "/" and is_within(path, home):
        return "~" + path[len(home) :]
    return path
