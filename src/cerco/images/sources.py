"""What the `image` argument names, and the error for one that cannot be used."""

import os
import re
from typing import Literal, NamedTuple

from cerco.core.host.text import printable, quoted
from cerco.errors import SandboxError, UsageError

# A tag or a digest is required, or a mistyped folder would fetch a stranger's image of that name.
_REFERENCE = re.compile(
    r"([\w.-]+(:\d+)?/|\[::1\]:\d+/)?[a-z0-9][a-z0-9._/-]*(?=[:@])"
    r"(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LONGEST_REFERENCE = 500


class ImageSource(NamedTuple):
    kind: Literal["root", "layout", "archive", "registry"]
    name: str  # a real path, or a reference
    stamp: str = ""  # differs once the file or layout does


class ImageError(SandboxError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"cannot use the image {printable(name)}: {problem}")


def source_of(given: object) -> ImageSource:
    name = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(name, str) or not name or "\0" in name:
        raise UsageError(f"image must be a path or a registry reference, not {given!r}.")
    path = os.path.realpath(os.path.expanduser(name))
    if os.path.isfile(f"{path}/oci-layout") and os.path.isfile(f"{path}/index.json"):
        return ImageSource("layout", path, _stamp(f"{path}/index.json"))
    if os.path.isdir(path):
        return ImageSource("root", path)
    if os.path.isfile(path):
        return ImageSource("archive", path, _stamp(path))
    is_archive = name.endswith((".tar", ".gz", ".tgz"))
    is_text = isinstance(given, str) and len(name) <= _LONGEST_REFERENCE
    if is_text and not is_archive and _REFERENCE.fullmatch(name):
        return ImageSource("registry", name)
    raise UsageError(
        f"there is no image at {quoted(name)}. Name a root folder, an OCI layout, a saved archive, "
        'or a registry reference with its tag, such as "debian:12".'
    )


def _stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"
