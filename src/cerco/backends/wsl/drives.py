"""Where Windows paths lie in a distribution, and what leads from it back to Windows."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from cerco.core.host.paths import is_within, parent_of
from cerco.windows_host import winpaths

# The sockets and the program by which Linux starts Windows programs; what all distributions
# share; and the desktop's sockets.
INTEROP = ("/run/WSL", "/init", "/mnt/wsl", "/mnt/wslg")

_WINDOWS_TYPES = ("drvfs", "9p", "virtiofs", "plan9", "virtio-plan9")
_GPU_DRIVERS = "/usr/lib/wsl"
_OWN_SERVERS = ("wsl.localhost", "wsl$")
_ABSOLUTE = re.compile(r"(?:[A-Za-z]:[\\/]|\\\\)[^;\n]*")


class Drives(NamedTuple):
    places: Mapping[str, str]  # by Windows folder, in Cerco's form
    mounts: tuple[str, ...]  # of anything from Windows, recognised or not
    distribution: str | None  # None stands for whichever a path names

    def translate(self, path: str) -> str | None:
        """Returns the path within the distribution, or None if that cannot reach it."""
        if not winpaths.is_internal(path):
            return path
        if is_in_a_distribution(path):
            _, _, _, name, *rest = path.split("/")
            is_ours = self.distribution is None or name.lower() == self.distribution.lower()
            return "/" + "/".join(rest) if is_ours else None
        for top in sorted(self.places, key=len, reverse=True):
            if is_within(path[: len(top)].lower() + path[len(top) :], top.lower()):
                return self.places[top] + path[len(top) :]
        return None

    def translate_word(self, word: str) -> str | None:
        """Returns None unless the whole word is an absolute Windows path that can be reached."""
        try:
            return self.translate(winpaths.internal(word)) if is_windows_path(word) else None
        except ValueError:
            return None

    def hidden(self) -> list[str]:
        """The folder above the drives is hidden too, in case one is plugged in later."""
        above = {parent_of(place) for top, place in self.places.items() if top.endswith(":")}
        return sorted({*INTEROP, *self.mounts, *above} - {"/"})


def is_windows_path(word: str) -> bool:
    return _ABSOLUTE.fullmatch(word) is not None


def is_in_a_distribution(path: str) -> bool:
    parts = path.split("/")
    return winpaths.is_share(path) and len(parts) > 3 and parts[2].lower() in _OWN_SERVERS


def usual() -> Drives:
    """Assumes WSL's default mounts, so that a plan can be shown without starting a distribution."""
    return Drives({f"/{chr(n)}:": f"/mnt/{chr(n).lower()}" for n in range(65, 91)}, (), None)


def from_mounts(table: str, distribution: str) -> Drives:
    """`table` is the text of /proc/mounts."""
    places: dict[str, str] = {}
    mounts = []
    for line in table.split("\n"):
        source, place, kind, options = [*map(_unescaped, line.split(" ")), "", "", ""][:4]
        if kind in _WINDOWS_TYPES and not is_within(place, _GPU_DRIVERS):
            mounts.append(place)
            if top := _windows_side(source, place, options):
                places.setdefault(top, place)
    return Drives(places, tuple(mounts), distribution)


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda found: chr(int(found[1], 8)), field)


def _windows_side(source: str, place: str, options: str) -> str | None:
    option = re.search(r"[;,]path=([^;,]+)", options)
    named = re.sub(r"^UNC(?=\\)", r"\\", option[1]) if option else source
    try:
        if winpaths.is_internal(top := winpaths.internal(named)):
            return top
    except ValueError:
        return None
    # A virtiofs mount has only a tag for its source.
    letter = re.search(r"/([a-z])$", place)
    return f"/{letter[1].upper()}:" if letter else None
