"""The process that runs `ray start`, and then stays as the parent of what that started.

Left to itself, `ray start` reaches out in four ways, and its flags turn off only the first:
- it reports usage statistics;
- on a head it starts an API server, which asks three clouds' metadata services where it is and
  sends a report, even with the statistics and the dashboard off;
- it asks Google's metadata service about a TPU;
- it learns its own address by connecting a socket to a public resolver.

So the command runs inside this process, under an audit hook that knows nothing of Ray's code. The
hook refuses every connection that Python code makes, and every further Python program. What is
left are the head's store and the raylet, which are compiled, and what the raylet starts. If some
version of Ray cannot do without what is refused, it does not start.

The node holds the other end of this process's stdin, and reads one line from its stdout: an empty
one if Ray is running, or else the reason why it is not.
"""

import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from cerco.cluster import ports, processes
from cerco.cluster.errors import ClusterError
from cerco.cluster.node import LOOPBACK, MULTI_NODE, explained

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

# It ends the whole process group once the node is gone, even if this process was killed too.
_JANITOR = "trap '' TERM; read _; kill -s KILL 0"
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def _restrain() -> None:
    """Installs the hook, which cannot be removed and which no child inherits."""
    own_names = (None, "", "localhost", LOOPBACK, "::1", socket.gethostname())

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Loopback is refused as well, because an HTTP proxy there would pass the request on.
        if event in _SENDS and arguments[0].family != socket.AF_UNIX:
            raise PermissionError(f"Cerco does not let `ray start` connect to {arguments[1]}")
        if event in _LOOKUPS and arguments[0] not in own_names:
            raise PermissionError(f"Cerco does not let `ray start` look up {arguments[0]}")
        if event == "subprocess.Popen" and _is_python(arguments[0]):
            raise PermissionError("Cerco does not let `ray start` run other Python programs")

    sys.addaudithook(hook)


def _is_python(program: str) -> bool:
    name = os.path.basename(os.fsdecode(program))
    return program == sys.executable or re.fullmatch(r"python[0-9.]*", name) is not None


def _run_ray(arguments: Sequence[str]) -> None:
    """Calls what the `ray` command calls, which returns once the node has registered."""
    [command] = metadata.distribution("ray").entry_points.select(name="ray")
    sys.argv = ["ray", *arguments]
    try:
        command.load()()
    except SystemExit as end:
        if isinstance(end.code, str):
            raise RuntimeError(end.code) from None
        if end.code:
            raise


def _join(arguments: Sequence[str]) -> None:
    """Here alone Cerco relies on more than Ray's documented behaviour.

    The one setting that keeps Ray from the public resolver also makes `ray start` refuse to join a
    cluster. Without that setting, the command asks the resolver even when it is told its address,
    from compiled code that the hook cannot see, and puts the answer in place of 127.0.0.1. So the
    setting is lifted for this process only, and the function that would ask is replaced by one
    that answers as the setting would have had it.
    """
    os.environ[MULTI_NODE] = "1"
    import ray.util

    os.environ[MULTI_NODE] = "0"
    was_asked = False

    def get_node_ip_address(*_: object, **__: object) -> str:
        nonlocal was_asked
        was_asked = True
        return LOOPBACK

    for module in (sys.modules[ray.util.get_node_ip_address.__module__], ray.util):
        vars(module)["get_node_ip_address"] = get_node_ip_address
    _run_ray(arguments)
    if not was_asked:
        raise _unusable("finds its own address in a way that may involve a public resolver")


def _start(address: str, head: str | None, arguments: Sequence[str]) -> None:
    _restrain()
    # Wherever this package can be imported, a head starts a server for remote clients, and no flag
    # turns that off. Ray's own traffic does not need the package.
    sys.modules["grpc"] = None  # type: ignore[assignment, unused-ignore]
    if head:
        _join(arguments)
    else:
        _run_ray(arguments)
    if not any(each.name == b"raylet" for each in _children_in_group()):
        raise _unusable("runs its raylet where Cerco could not stop it")
    if address == LOOPBACK:
        opened = ports.beyond_loopback(processes.descendants(os.getpid()))
        if opened:
            raise _unusable(f"listens beyond loopback, on port {min(opened)}")


def _unusable(reason: str) -> ClusterError:
    return ClusterError(
        f"Ray {metadata.version('ray')} {reason}, so it was stopped. Install a version that "
        "docs/cluster.md lists as tested."
    )


def _children_in_group() -> list[processes.ProcessStat]:
    return [each for each in processes.living() if each.parent == each.group == os.getpid()]


def _pass_on(number: int, _: object) -> None:
    """Signals only the children, since a job that got it would seem to have failed by itself."""
    for child in _children_in_group():
        os.kill(child.pid, number)


def main() -> None:
    address, head, *arguments = sys.argv[1:]
    subprocess.Popen(["/bin/sh", "-c", _JANITOR], stdout=subprocess.DEVNULL)
    with open(os.dup(1), "w", encoding="utf-8", errors="replace") as report:
        os.dup2(2, 1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        try:
            _start(address, head or None, arguments)
        except Exception as error:
            print(explained(error, head or None), file=report)
            return
        signal.signal(signal.SIGTERM, _pass_on)
        print(file=report)
    # The node needs every one of the children, so the first to end ends this process.
    os.wait()


if __name__ == "__main__":
    main()
