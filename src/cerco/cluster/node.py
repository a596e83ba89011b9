"""Starting a Ray node that talks to nobody but its own cluster.

This module chooses the settings of `ray start`, and owns the process group in which it runs.
`launcher` runs the command, and enforces what no setting can.
"""

import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, MutableMapping
from importlib import metadata
from pathlib import Path

from cerco.cluster import processes
from cerco.cluster.errors import ClusterError
from cerco.cluster.scratch import Scratch
from cerco.cluster.tenants import labels_for, served_here
from cerco.core.host.files import Descriptor, write_all
from cerco.core.host.folders import Host
from cerco.core.host.text import printable

LOOPBACK = "127.0.0.1"
# Despite its name this holds on Linux too. At 0, Ray does not ask a resolver for its own address.
MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_OLDEST_RAY = (2, 55)
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    MULTI_NODE: "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # it would upload the current folder
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",  # only the dashboard reads them
    "RAY_worker_niceness": "0",  # jobs would inherit it
}
_HEAD_FLAGS = ("--head", "--include-dashboard=false", "--disable-usage-stats", "--no-monitor")
_NODE_FLAGS = (
    "--num-gpus=0",
    '--resources={"TPU": 0}',  # or Ray would try Google's metadata service
    "--include-log-monitor=false",
    # Ray's default ports are fixed, so two nodes on one machine would compete for them.
    "--dashboard-agent-listen-port=0",
    "--min-worker-port=0",
    "--max-worker-port=0",
)
_MOST_STORE = 2 << 30
_STOP_SECONDS = 3
_LAST_WORDS = 400


def quieten(environ: MutableMapping[str, str]) -> None:
    """Turns off Ray's reports and uploads. Call it before Ray is imported."""
    environ.update(_QUIET)
    environ.setdefault("RAY_AUTH_MODE", "token")


def check_version() -> None:
    """Another package can downgrade Ray, and an old one ignores the token without a word."""
    version = metadata.version("ray")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_RAY:
        oldest = ".".join(map(str, _OLDEST_RAY))
        raise ClusterError(f"Ray {version} is too old. Install Ray {oldest} or later.")


def use_own_token(scratch: Scratch) -> None:
    """Gives a private Ray a new token, and drops the account's settings for Ray."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ["RAY_AUTH_TOKEN_PATH"] = path = f"{scratch.path}/token"
    _write_token(path)


def _ensure_token() -> None:
    """Gives a head a token in Ray's usual place, unless the account has one there or elsewhere."""
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return
    path = Path.home() / ".ray/auth_token"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        _write_token(str(path))


def _write_token(path: str) -> None:
    with Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
        write_all(fd, secrets.token_hex(32).encode())


class Node:
    """Ray's processes on this machine, which end with the process that made this."""

    head: str
    tenant: str | None
    workers: int

    def __init__(
        self, scratch: Scratch, address: str, workers: int | None, *, port: int, head: str | None
    ) -> None:
        """`address` is this machine's own. It joins `head`, or else is the head, on `port`."""
        if sys.platform != "linux":
            raise ClusterError("a cluster's node needs Linux.")
        from cerco.core.host import capacity

        self.tenant = served_here(Host.current())
        self.workers = _within_quota(capacity.cores()) if workers is None else workers
        check_version()
        quieten(os.environ)
        if os.environ["RAY_AUTH_MODE"] != "token":
            raise ClusterError(
                "without a token, Ray runs code for anyone who reaches it. Unset RAY_AUTH_MODE."
            )
        if address == "::1":
            address = LOOPBACK  # Ray puts the one in place of the other
        flags = [
            *_NODE_FLAGS,
            f"--node-ip-address={address}",
            f"--num-cpus={self.workers}",
            f"--object-store-memory={min(_MOST_STORE, capacity.memory() // 5)}",
            f"--temp-dir={scratch.path}",
        ]
        if labels := labels_for(self.tenant):
            flags.append("--labels=" + ",".join(map("=".join, labels.items())))
        if head:
            self.head = head
            self._launch(address, head, [*flags, f"--address={head}"])
            return
        _ensure_token()
        with _reserved(address, port) as port:
            self.head = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
            self._launch(address, None, [*flags, *_HEAD_FLAGS, f"--port={port}"])

    def _launch(self, address: str, head: str | None, flags: list[str]) -> None:
        launcher = [sys.executable, "-Pu", "-m", "cerco.cluster.launcher", address, head or ""]
        with tempfile.TemporaryFile() as log:
            # In a session of its own, Ctrl-C reaches only this process, which stops Ray in order.
            self._launcher = subprocess.Popen(
                [*launcher, "start", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
            try:
                assert self._launcher.stdout is not None
                report = self._launcher.stdout.readline()
                if not report:
                    log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_WORDS))
                    words = log.read().decode(errors="replace")
                    raise ClusterError(printable(explained(RuntimeError(words), head)))
                if problem := report.decode().strip():
                    raise ClusterError(printable(problem))
            except BaseException:
                self.stop(gently=False)
                raise

    def is_alive(self) -> bool:
        """The launcher is left unreaped, so that no other process group can take its number."""
        if sys.platform != "linux":
            raise NotImplementedError
        options = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self._launcher.pid, options) is None

    def stop(self, *, gently: bool) -> None:
        """`gently` lets it tell the head that it is leaving."""
        if sys.platform != "linux":
            raise NotImplementedError
        group = self._launcher.pid
        if gently:
            os.kill(group, signal.SIGTERM)
            _wait_while(self.is_alive)
        os.killpg(group, signal.SIGKILL)
        _wait_while(lambda: any(each.group == group for each in processes.living()))
        self._launcher.communicate()


def _wait_while(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while condition() and time.monotonic() < deadline:
        time.sleep(0.02)


@contextlib.contextmanager
def _reserved(address: str, port: int) -> Iterator[int]:
    """Chooses a port in place of 0, since `ray start` tells its own choice only in prose.

    While this socket is bound, the kernel gives the port to nobody who asks for a free one. As it
    does not listen, Ray can still bind there.
    """
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, port))
        yield holder.getsockname()[1]


def _within_quota(cores: int) -> int:
    """A container sees all of its host's cores, however little of their time it may use."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores, max(1, quota // period))
    return cores


def not_a_node(head: str) -> str:
    return (
        f"this machine is no node of the cluster at {head}. Join it first: "
        f"cerco cluster node --join {head} --listen OWN_ADDRESS --workers 0"
    )


def explained(error: Exception, head: str | None) -> str:
    """Why Ray did not start, or could not be joined."""
    if isinstance(error, ClusterError):
        return str(error)
    # Which of Ray's errors wraps which differs between its versions.
    chain = "".join(traceback.format_exception(error, limit=0))
    if "AuthenticationError" in chain or "InvalidAuthToken" in chain:
        return (
            f"the cluster at {head} needs its token. Copy ~/.ray/auth_token from its head, or "
            "name a copy in RAY_AUTH_TOKEN_PATH."
        )
    if "No node info found" in chain:
        return not_a_node(str(head))
    cause = " ".join(str(error).split())[:400]
    return f"cannot use the cluster at {head}: {cause}" if head else f"Ray did not start: {cause}"
