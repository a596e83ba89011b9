"""Writing the example data folder."""

import contextlib
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from cerco import UsageError
from cerco.core.host.text import printable, quoted
from cerco.gateway.config import values
from cerco.gateway.config.folder import check_place
from cerco.gateway.config.settings import SETTINGS_FILE
from cerco.gateway.database import Database
from cerco.gateway.layers.tenant import claim_folder


def write_example(folder: Path, tenant: str) -> None:
    try:
        values.name(tenant)
    except ValueError:
        raise UsageError(
            f"--tenant {quoted(tenant)}: write up to 64 letters, digits, - and _, such as acme."
        ) from None
    check_place(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{printable(str(folder))} is not an empty folder. Name a new one.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _copy(resources.files("cerco.gateway") / "example", folder)
    settings = folder / SETTINGS_FILE
    settings.write_text(settings.read_text().replace("TENANT", tenant))
    (folder / "secrets").mkdir(0o700)
    (folder / ".gitignore").write_text("/secrets/\n/state/\n")
    with contextlib.closing(Database(folder)) as database:
        claim_folder(database, tenant)


def _copy(source: Traversable, folder: Path) -> None:
    """Copies contents but no modes, since an installed package's files may be read-only."""
    for entry in source.iterdir():
        if entry.is_dir():
            (folder / entry.name).mkdir()
            _copy(entry, folder / entry.name)
        else:
            (folder / entry.name).write_bytes(entry.read_bytes())
