"""Where the user's folders are, and where Cerco keeps its own."""

import os
from _blake2 import blake2b  # hashlib would load OpenSSL, which costs 5 ms
from collections.abc import Mapping
from typing import NamedTuple

from cerco.errors import SandboxError
from cerco.host.text import printable

INSIDE_VARIABLE = "CERCO_SANDBOX"


class Folders(NamedTuple):
    """A home folder and its XDG base folders."""

    home: str
    config: str
    data: str
    state: str
    cache: str

    @classmethod
    def of(cls, home: str, environ: Mapping[str, str]) -> "Folders":
        def base(variable: str, default: str) -> str:
            value = environ.get(variable, "")
            # The XDG specification says to ignore relative paths.
            return os.path.normpath(value if value.startswith("/") else f"{home}/{default}")

        return cls(
            home,
            base("XDG_CONFIG_HOME", ".config"),
            base("XDG_DATA_HOME", ".local/share"),
            base("XDG_STATE_HOME", ".local/state"),
            base("XDG_CACHE_HOME", ".cache"),
        )


class Host(NamedTuple):
    """The user's environment at one moment."""

    environ: Mapping[str, str]
    folders: Folders
    # $HOME and the XDG variables may point away from the places that hold the real secrets.
    all_folders: tuple[Folders, ...]

    @classmethod
    def current(cls, environ: Mapping[str, str] | None = None) -> "Host":
        environ = dict(os.environ if environ is None else environ)
        account = _account_home()
        named = environ.get("HOME", "")
        home = os.path.normpath(named) if named.startswith("/") else account or "/nonexistent"
        folders = Folders.of(home, environ)
        defaults = (Folders.of(each, {}) for each in (home, account) if each)
        return cls(environ, folders, tuple(dict.fromkeys((folders, *defaults))))

    @property
    def is_sandboxed(self) -> bool:
        return bool(self.environ.get(INSIDE_VARIABLE))

    @property
    def state_folder(self) -> str:
        """Trust records, journals and quarantine. No sandbox can reach it."""
        if self.is_sandboxed:
            named = self.environ.get("TMPDIR", "")
            return f"{named if named.startswith('/') else '/tmp'}/cerco-state"
        return f"{self.folders.state}/cerco"

    def private_cache(self, workspace: str) -> str:
        return f"{self.folders.cache}/cerco/{digest(workspace)}"

    @property
    def config_folder(self) -> str:
        return f"{self.folders.config}/cerco"


def _account_home() -> str | None:
    import pwd

    try:
        home = pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return None
    return os.path.normpath(home) if home.startswith("/") else None


def digest(*parts: str) -> str:
    """A short file name that stands for these strings."""
    return blake2b(os.fsencode("\0".join(parts)), digest_size=16).hexdigest()


def fingerprint(content: bytes) -> str:
    """Long enough that nobody can prepare two contents with the same one."""
    return blake2b(content, digest_size=32).hexdigest()


def make_own_folder(path: str, variable: str) -> None:
    """Create a folder of Cerco's, private to the user. `variable` is how to move it."""
    try:
        if not os.path.isdir(path):
            make_own_folder(os.path.dirname(path), variable)
            os.mkdir(path, 0o700)
    except OSError as error:
        if not os.path.isdir(path):
            raise SandboxError(
                f"cannot create {printable(path)} ({error.strerror}). "
                f"Set {variable} to a folder that you can write."
            ) from None
