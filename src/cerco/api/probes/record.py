"""The record that a backend has passed its probes, and of the system on which it did."""

import contextlib
import json
import os
import platform
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from cerco.backends.registry import backend_named
from cerco.core.host import runtime
from cerco.core.host.disk import Disk
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.folders import Host, fingerprint, make_own_folder
from cerco.core.host.paths import system_path
from cerco.core.host.text import printable
from cerco.errors import SandboxError
from cerco.version import __version__

FORMAT_VERSION = 1

Circumstances = Mapping[str, str]

_on_trial: list[Host] = []


@contextlib.contextmanager
def being_probed(host: Host) -> Iterator[None]:
    """The probes' own sandboxes cannot wait for a proof. No file says so, as it could be left."""
    _on_trial.append(host)
    try:
        yield
    finally:
        _on_trial.remove(host)


def is_being_probed(host: Host) -> bool:
    return any(host is each for each in _on_trial.copy())


def circumstances(backend: str) -> Circumstances:
    """What a proof depends on. Raises UnavailableError if the backend cannot run here."""
    module = backend_named(backend)
    return {
        "backend": module.examine(),
        "set-up": module.identity(),
        "host": platform.node(),
        "system": _system(),
        "python": f"{sys.version.split()[0]} {runtime.interpreter()}",
        "cerco": f"{__version__} {_code_digest()}",
    }


def holds(backend: str, now: Circumstances, host: Host) -> bool:
    """A record that cannot be read, or is of another format, is no proof."""
    if host.is_sandboxed:
        return False  # its state is then in a temporary folder, which commands can write
    try:
        stored = json.loads(read_small(f"{_folder(host)}/{backend}.json", 1 << 16))
        return bool(stored["version"] == FORMAT_VERSION and stored["circumstances"] == now)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def write(backend: str, now: Circumstances, seen: Mapping[str, str], host: Host) -> None:
    record = {
        "version": FORMAT_VERSION,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "circumstances": now,
        "probes": seen,
    }
    make_own_folder(_folder(host), "XDG_STATE_HOME")
    try:
        file = f"{Disk().resolve(_folder(host)).path}/{backend}.json"
        replace_file(file, json.dumps(record, indent=1).encode())
    except OSError as error:
        raise SandboxError(
            f"cannot record the proof in {printable(system_path(_folder(host)))} "
            f"({error.strerror}). Check the owner and mode of that folder."
        ) from None


def revoke(backend: str, host: Host) -> None:
    path = system_path(f"{_folder(host)}/{backend}.json")
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise SandboxError(
            f"the probes did not hold, and {printable(path)} cannot be removed ({error.strerror}). "
            "Remove it yourself, or it may still count as a proof."
        ) from None


def _folder(host: Host) -> str:
    return f"{host.state_folder}/proofs"


def _system() -> str:
    if sys.platform == "win32":
        import winreg

        # A monthly update changes only the revision, which no version call reports.
        revision = 0
        current = r"SOFTWARE\Microsoft\Windows NT\CurrentVersion"
        with (
            contextlib.suppress(OSError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, current) as key,
        ):
            revision = winreg.QueryValueEx(key, "UBR")[0]
        return f"Windows {'.'.join(map(str, sys.getwindowsversion()[:3]))}.{revision}"
    system = os.uname()
    product = platform.mac_ver()[0]
    return " ".join([system.sysname, system.release, system.version, system.machine, product])


def _code_digest() -> str:
    """By content: a checkout changes without a new version, and some installers fix every date."""
    root = Path(system_path(runtime.PACKAGE_FOLDER))
    files = sorted(root.rglob("*.py"))
    return fingerprint(b"\0".join(os.fsencode(path.name) + path.read_bytes() for path in files))
