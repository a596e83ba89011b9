"""The records that say which tenant a machine serves."""

from cerco.core.host.files import read_small
from cerco.core.host.folders import Host

NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
# Written by `gateway deploy`'s cloud-init file. It binds every account on the host.
HOST_RECORD = "/etc/cerco/tenant"


def account_record(host: Host) -> str:
    return f"{host.state_folder}/tenant"


def tenant_in(record: str) -> str | None:
    """None if there is no such record. Raises OSError if it cannot be read."""
    try:
        return read_small(record, 4096).decode(errors="replace").strip()
    except FileNotFoundError:
        return None
