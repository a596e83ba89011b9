"""Where requests are kept, all beneath the state folder, which no sandbox can reach."""

from cerco.core.host.folders import Host, digest


def folder(host: Host) -> str:
    return f"{host.state_folder}/requests"


def database(host: Host) -> str:
    return f"{folder(host)}/requests.sqlite3"


def marker(host: Host, workspace: str) -> str:
    """Exists while an approval may be waiting for this workspace's next run."""
    return f"{folder(host)}/{digest(workspace)}.next"


def presence(host: Host, run: str) -> str:
    """Locked for as long as this run listens for answers."""
    return f"{folder(host)}/{digest(run)}.live"
