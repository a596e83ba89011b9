"""Starting a Ray node that talks to nobody but its own cluster.

Left to itself, Ray reaches out in four ways:
- it reports usage statistics;
- its API server asks three clouds' metadata services where it is, even with the statistics and the
  dashboard off, so that server is not started;
- it asks Google's metadata service about a TPU, so no accelerator is looked for;
- it learns its own address by connecting a socket to a public resolver, so it is told instead.
"""

import os
import secrets
from collections.abc import MutableMapping
from typing import Any, cast

from cerco.cluster.errors import ClusterError
from cerco.cluster.scratch import Scratch
from cerco.cluster.tenants import labels_for, served_here
from cerco.core.host.files import Descriptor, write_all
from cerco.core.host.folders import Host

LOOPBACK = "127.0.0.1"
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too, where its one effect is to skip the resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would upload the current folder
}
_SYSTEM = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,  # only the dashboard reads them
    "worker_niceness": 0,  # jobs would inherit it
}
_MOST_STORE = 2 << 30


def quieten(environ: MutableMapping[str, str]) -> None:
    """Ray reads these when it is imported."""
    environ.update(_QUIET)
    environ.setdefault("RAY_AUTH_MODE", "token")


def use_own_token(scratch: Scratch) -> None:
    """For a Ray that lasts one run, and so owes nothing to the account's settings."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ["RAY_AUTH_TOKEN_PATH"] = path = f"{scratch.path}/token"
    with Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
        write_all(fd, secrets.token_hex(32).encode())


class Node:
    """Start it on the main thread: its processes end with the thread that started them."""

    def __init__(
        self, scratch: Scratch, address: str, workers: int | None, *, port: int, head: str | None
    ) -> None:
        """`address` is this machine's own. It joins `head`, or else is the head, on `port`."""
        self.tenant = served_here(Host.current())
        quieten(os.environ)
        if os.environ["RAY_AUTH_MODE"] != "token":
            raise ClusterError(
                "without a token, Ray runs code for anyone who reaches it. Unset RAY_AUTH_MODE."
            )
        from ray._common.utils import get_system_memory
        from ray._private import accelerators, node, parameter
        from ray._private.authentication import authentication_token_setup as tokens
        from ray._private.resource_isolation_config import ResourceIsolationConfig

        if not hasattr(node.Node, "start_api_server"):
            raise ClusterError("cannot keep this Ray from the metadata services. Install Ray 2.61.")

        class WithoutApiServer(node.Node):
            def start_api_server(self, **_: Any) -> None:
                pass

        tokens.ensure_token_if_auth_enabled(None, create_token_if_missing=head is None)
        unsought = accelerators.get_all_accelerator_resource_names() - {"GPU"}
        settings = parameter.RayParams(
            node_ip_address=address,
            gcs_address=head,
            gcs_server_port=None if head else port,
            num_cpus=workers,
            num_gpus=0,
            resources=dict.fromkeys(unsought, 0),
            labels=labels_for(self.tenant),
            object_store_memory=min(_MOST_STORE, get_system_memory() // 5),
            temp_dir=scratch.path,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            dashboard_agent_listen_port=0,
            resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
            _system_config=None if head else dict(_SYSTEM),  # type: ignore[arg-type]
        )
        self._node = cast(Any, WithoutApiServer(settings, head=not head, shutdown_at_exit=False))
        self.head: str = self._node.gcs_address
        self.workers = int(self._node.get_resource_and_label_spec().num_cpus)

    def is_alive(self) -> bool:
        return not self._node.dead_processes()

    def stop(self, *, gently: bool) -> None:
        """`gently` lets it tell the head that it is leaving."""
        self._node.kill_all_processes(check_alive=False, allow_graceful=gently, wait=True)


def not_a_node(head: str) -> str:
    return (
        f"this machine is no node of the cluster at {head}. Join it first: "
        f"cerco cluster node --join {head} --listen OWN_ADDRESS --workers 0"
    )


def explained(error: Exception, head: str | None) -> str:
    """Why Ray did not start, or could not be joined."""
    if isinstance(error, ClusterError):
        return str(error)
    if "Authentication" in type(error).__name__ or "InvalidAuthToken" in str(error):
        return (
            f"the cluster at {head} needs its token. Copy ~/.ray/auth_token from its head, or "
            "name a copy in RAY_AUTH_TOKEN_PATH."
        )
    if "No node info found" in str(error.__cause__):
        return not_a_node(str(head))
    cause = " ".join(str(error).split())[:400]
    return f"cannot use the cluster at {head}: {cause}" if head else f"Ray did not start: {cause}"
