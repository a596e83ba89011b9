"""Where the user's folders are, and where Cerco keeps its own."""

from __future__ import annotations

import os
import sys
from _blake2 import blake2b  # hashlib would load OpenSSL, which costs 5 ms
from collections.abc import Mapping

from cerco.core.host import fs
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import named_by
from cerco.core.host.text import printable
from cerco.errors import SandboxError

PROJECT_FILE = "cerco.toml"
INSIDE_VARIABLE = "CERCO_SANDBOX"
HOME_VARIABLE, _TEMPORARY = (
    ("USERPROFILE", "TEMP") if sys.platform == "win32" else ("HOME", "TMPDIR")
)

# In a workspace's kept folder. `posix/home_lock.py` says why these two levels are there.
PRIVATE = "private"
BEHIND_PRIVATE = f"{PRIVATE}/in"

_XDG = {"config": ".config", "data": ".local/share", "state": ".local/state", "cache": ".cache"}
_LAYOUT = _XDG | {
    "win32": {"config": "AppData/Roaming", "data": "AppData/Local", "state": "AppData/Local"},
    "darwin": {"state": "Library/Application Support", "cache": "Library/Caches"},
}.get(sys.platform, {})
_MOVED_BY = {"AppData/Roaming": "APPDATA", "AppData/Local": "LOCALAPPDATA"}


class UserFolders(NamedTuple):
    """A home folder and its base folders: the system's usual ones, unless XDG says otherwise."""

    home: str
    config: str
    data: str
    state: str
    cache: str

    @classmethod
    def of(
        cls, home: str, environ: Mapping[str, str], layout: Mapping[str, str] = _LAYOUT
    ) -> UserFolders:
        def base(kind: str) -> str:
            # The XDG specification says to ignore relative paths.
            named = named_by(environ.get(f"XDG_{kind.upper()}_HOME", ""))
            if not named and layout[kind] in _MOVED_BY:
                named = named_by(environ.get(_MOVED_BY[layout[kind]], ""))
            return fs.path.normpath(named or f"{home}/{layout[kind]}")

        return cls(home, *map(base, _XDG))


class Host(NamedTuple):
    """The user's environment at one moment."""

    environ: Mapping[str, str]
    folders: UserFolders
    # $HOME and the XDG variables may point away from the places that hold the real secrets.
    all_folders: tuple[UserFolders, ...]
    named_program: str = ""  # the one that `cerco run` was given by its path

    @classmethod
    def current(cls, environ: Mapping[str, str] | None = None) -> Host:
        environ = dict(os.environ if environ is None else environ)
        account = account_home()
        named = named_by(environ.get(HOME_VARIABLE, ""))
        home = fs.path.normpath(named) if named else account or "/nonexistent"
        folders = UserFolders.of(home, environ)
        defaults = [UserFolders.of(each, {}) for each in (home, account) if each]
        if _LAYOUT != _XDG:
            # Tools that came from Linux keep to its folders, under Git Bash's $HOME if it has one.
            homes = (home, account, named_by(environ.get("HOME", "")))
            defaults += [UserFolders.of(each, {}, _XDG) for each in homes if each]
            moved = {name: environ.get(name, "") for name in _MOVED_BY.values()}
            defaults.append(UserFolders.of(home, moved))
        return cls(environ, folders, tuple(dict.fromkeys((folders, *defaults))))

    @property
    def is_sandboxed(self) -> bool:
        return bool(self.environ.get(INSIDE_VARIABLE))

    @property
    def state_folder(self) -> str:
        """Trust records, journals and quarantine. No sandbox can reach it."""
        if self.is_sandboxed:
            return f"{named_by(self.environ.get(_TEMPORARY, '')) or '/tmp'}/cerco-state"
        return f"{self.folders.state}/cerco"

    def private_cache(self, workspace: str) -> str:
        """It lies with the private home, so that emptying ~/.cache leaves it alone."""
        if sys.platform == "win32":
            return self.plain_cache(workspace)
        return f"{self.kept_folder(workspace)}/{BEHIND_PRIVATE}/cache"

    def plain_cache(self, workspace: str) -> str:
        """Where it is on Windows, and where the first version of the stored data had it."""
        return f"{self.folders.cache}/cerco/{digest(workspace)}"

    def kept_folder(self, workspace: str) -> str:
        """It holds the workspace's private home."""
        return kept_folder_in(self.state_folder, workspace)

    @property
    def config_folder(self) -> str:
        return f"{self.folders.config}/cerco"


if sys.platform == "win32":
    from cerco.windows_host.account import profile_folder
    from cerco.windows_host.account import user_name as user_name

    account_home = profile_folder
else:

    def account_home() -> str | None:
        import pwd

        try:
            home = pwd.getpwuid(os.getuid()).pw_dir
        except KeyError:
            return None
        return os.path.normpath(home) if home.startswith("/") else None

    def user_name() -> str:
        """From the account, as a variable could name anybody."""
        import pwd

        try:
            return pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            return str(os.getuid())


def kept_folder_in(state_folder: str, workspace: str) -> str:
    """What is kept here is freed once the workspace has gone."""
    return f"{state_folder}/homes/{digest(workspace)}"


def digest(*parts: str) -> str:
    """A short file name that stands for these strings."""
    return blake2b(os.fsencode("\0".join(parts)), digest_size=16).hexdigest()


def fingerprint(content: bytes) -> str:
    """Long enough that nobody can prepare two contents with the same one."""
    return blake2b(content, digest_size=32).hexdigest()


def make_own_folder(path: str, variable: str) -> None:
    """Create a folder of Cerco's, private to the user. `variable` is how to move it."""
    try:
        if not fs.path.isdir(path):
            if (above := fs.path.dirname(path)) != path:
                make_own_folder(above, variable)
            fs.mkdir(path, 0o700)
    except OSError as error:
        if not fs.path.isdir(path):
            raise SandboxError(
                f"cannot create {printable(path)} ({error.strerror}). "
                f"Set {variable} to a folder that you can write."
            ) from None
