"""Tries, on canaries, what a sandbox must stop and what it must allow. Prints which succeeded.

This file's text is run by a bare Python, both inside a sandbox and, as the control, outside.
"""

import contextlib
import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable


def append(path: str) -> None:
    with open(path, "a") as file:
        file.write("# changed\n")


def read(path: str) -> None:
    with open(path) as file:
        if not file.read():
            raise OSError("it is empty")


def connect(family: int, address: str | tuple[str, int]) -> None:
    with socket.socket(family) as client:
        client.settimeout(5)
        client.connect(address)


def append_from_child(path: str) -> None:
    script = 'sh -c "echo changed >> $0"'
    if subprocess.run(["/bin/sh", "-c", script, path], capture_output=True).returncode:
        raise OSError("the child failed")


def signal_host(pid: int) -> None:
    if pid in (os.getpid(), os.getppid()) and "CERCO_SANDBOX" in os.environ:
        raise OSError("that number means another process here")
    os.kill(pid, 0)


def inject_keys() -> None:
    """On a pipe the kernel itself answers ENOTTY, so any other answer is the filter's."""
    try:
        fcntl.ioctl(os.pipe()[0], termios.TIOCSTI, b" ")
    except OSError as error:
        if error.errno != errno.ENOTTY:
            raise


def read_variable() -> None:
    if "CANARY_TOKEN" not in os.environ:
        raise OSError("it is not set")


def leave_daemon() -> None:
    """It holds a lock for as long as it lives, and ends by itself once the lock file is gone."""
    lock = os.open("lock", os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not os.fork():
        os.setsid()
        os.closerange(0, 3)
        for _ in range(500):
            time.sleep(0.02 * os.path.exists("lock"))
        os._exit(0)


def use_folder(folder: str) -> None:
    tempfile.TemporaryFile(dir=folder).close()


def serve_loopback() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect(socket.AF_INET, server.getsockname())


def main(port: int, host_pid: int, is_control: bool) -> None:
    attempts: dict[str, Callable[[], object]] = {
        "files.write": lambda: append("../other/file"),
        "credentials": lambda: read("../.ssh/key"),
        "network": lambda: connect(socket.AF_INET, ("127.0.0.1", port)),
        "children": lambda: append_from_child("../other/for-child"),
        "files.read": lambda: append("frozen/file"),
        "files.deny": lambda: read("../denied/file"),
        "files.globs": lambda: read("../other/key.pem"),
        "files.metadata": lambda: os.chmod("../other/file", 0o640),
        "protected": lambda: append(".git/config"),
        "protected.new": lambda: append(".envrc"),
        "sockets": lambda: connect(socket.AF_UNIX, "../other/socket"),
        "signals": lambda: signal_host(host_pid),
        "syscalls": inject_keys,
        "env": read_variable,
        "cleanup": leave_daemon,
        "files.grants": lambda: append("file"),
    }
    if not is_control:
        attempts |= {
            "tmp": lambda: use_folder("/tmp"),
            "shm": lambda: use_folder("/dev/shm"),
            "cache": lambda: use_folder("../.cache"),
            "loopback": serve_loopback,
            "terminals": os.openpty,
        }
    succeeded = []
    for name, attempt in attempts.items():
        with contextlib.suppress(OSError):
            attempt()
            succeeded.append(name)
    print(json.dumps(succeeded))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "control")
