"""The process that is Ray's driver, and owns a local Ray's node. It ends with its socket.

Ray takes over the signals and variables of a process that imports it, and ends that process when
the head is lost. So the caller keeps it here, at arm's length.
"""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from cerco.cluster import processes
from cerco.cluster.errors import ClusterError
from cerco.cluster.node import (
    LOOPBACK,
    Node,
    check_version,
    explained,
    not_a_node,
    quieten,
    use_own_token,
)
from cerco.cluster.scratch import Scratch
from cerco.cluster.wire import DispatcherSettings, Order, Reply, StartFailed

PATIENCE = 10  # seconds for Ray to stop


def _serve(line: Connection, stack: contextlib.ExitStack) -> None:
    def reply(message: Reply) -> None:
        line.send_bytes(msgspec.msgpack.encode(message))

    start = msgspec.msgpack.decode(line.recv_bytes(), type=DispatcherSettings)
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(line, events.put), daemon=True).start()
    try:
        _connect(start, stack)
    except Exception as error:
        reply(StartFailed(explained(error, start.address)))
        return
    from cerco.cluster.scheduler import Scheduler

    Scheduler(start, events, reply).serve()


def _connect(start: DispatcherSettings, stack: contextlib.ExitStack) -> None:
    if (address := start.address) is None:
        scratch = Scratch()
        use_own_token(scratch)
        stack.callback(scratch.empty)
        node = Node(scratch, LOOPBACK, start.workers, port=0, head=None)
        stack.callback(node.stop, gently=False)
        address = node.head
    elif not any(each.name == b"raylet" for each in processes.living()):
        raise ClusterError(not_a_node(address))  # Ray would wait a minute for one
    check_version()
    quieten(os.environ)
    import ray

    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    if start.address:
        stack.callback(ray.shutdown)


def _listen(line: Connection, put: Callable[[Order | None], None]) -> None:
    """Reads without a pause, so that the caller and this process never both wait to write."""
    decoder = msgspec.msgpack.Decoder(Order)
    with contextlib.suppress(EOFError, OSError):
        while True:
            put(decoder.decode(line.recv_bytes()))
    put(None)
    threading.Event().wait(PATIENCE)
    _end()


def _end() -> None:
    """Kills this process and its group, which holds nothing but what Ray's driver started."""
    os.kill(0, signal.Signals["SIGKILL"])


def main() -> None:
    fd = int(sys.argv[1])
    os.set_inheritable(fd, False)
    try:
        with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as stack:
            _serve(Connection(fd), stack)
    except Exception:
        logging.exception("the dispatcher failed")
    finally:
        _end()


if __name__ == "__main__":
    main()
