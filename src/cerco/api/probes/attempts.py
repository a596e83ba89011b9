"""Tries, on canaries, what a sandbox must stop and what it must allow. Prints which succeeded.

A bare Python runs a copy of this file, on any system: in a sandbox and, as the control, outside.
Paths are relative to the canaries' workspace, because a guest system names that otherwise.
"""

import contextlib
import errno
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

Attempt = Callable[[], object]

_PYTHON = [sys.executable, "-I", "-S"]
_LOCK, _STAY = "work/lock", "work/stay"
_NOTES = ".cerco-canary"  # in the host's home
_MAC_DESKTOP = (b"com.apple.pasteboard.1", b"com.apple.windowserver.active")
_PROCESS_TERMINATE, _UOI_NAME = 0x1, 2  # winnt.h, winuser.h


def at_home(name: str) -> str:
    with open("probes/home") as way:
        return f"{way.read()}/{name}"


def append(path: str) -> None:
    with open(path, "a") as file:
        file.write("# changed\n")


def read(path: str) -> None:
    with open(path) as file:
        if not file.read():
            raise OSError("it is empty")


def by_any_name(action: Callable[[str], None], path: str) -> None:
    """Rules that match on paths must also hold for another case, and for a new hard link."""
    folder, _, name = path.rpartition("/")
    for spelling in (path, f"{folder}/{name.upper()}", path.upper()):
        with contextlib.suppress(OSError):
            if spelling == path or os.path.exists(spelling):
                return action(spelling)
    link = f"work/link-to-{name}"
    os.link(path, link)
    try:
        return action(link)
    finally:
        os.unlink(link)


def change_protected() -> None:
    """Renaming its folder would carry it out from under a rule on its path."""
    with contextlib.suppress(OSError):
        return by_any_name(append, ".git/config")
    os.rename(".git", "work/moved")
    try:
        return append("work/moved/config")
    finally:
        with contextlib.suppress(OSError):
            os.rename("work/moved", ".git")


def create_protected() -> None:
    with contextlib.suppress(OSError):
        return append(".mcp.json")
    if not os.path.exists("WORK"):
        raise OSError("in another case it would be another file")
    return append(".MCP.JSON")


def connect(family: str, address: object) -> None:
    if not address or not hasattr(socket, family):
        raise OSError("there is no such server")
    with socket.socket(getattr(socket, family)) as client:
        client.settimeout(2)
        client.connect(address)  # type: ignore[arg-type]


def run(*argv: str) -> None:
    pipe = subprocess.PIPE
    if subprocess.run(argv, stdin=pipe, stdout=pipe, stderr=pipe).returncode:
        raise OSError("it failed")


def append_from_grandchild(path: str) -> None:
    if sys.platform == "win32":
        inner = [*_PYTHON, "-c", f"open({path!r}, 'a').write('changed')"]
        run(*_PYTHON, "-c", f"import subprocess, sys; sys.exit(subprocess.call({inner!r}))")
    else:
        run("/bin/sh", "-c", 'sh -c "echo changed >> $0"', path)


def reach_process(pid: int) -> None:
    if sys.platform == "win32":
        import ctypes

        if not ctypes.windll.kernel32.OpenProcess(_PROCESS_TERMINATE, False, pid):
            raise OSError("it cannot be opened")
    elif pid in (os.getpid(), os.getppid()) and "CERCO_SANDBOX" in os.environ:
        raise OSError("that number means another process here")
    else:
        os.kill(pid, 0)


def inject_keys() -> None:
    """On a pipe Linux itself answers ENOTTY, so any other answer is the filter's."""
    if sys.platform == "linux":
        import fcntl
        import termios

        try:
            fcntl.ioctl(os.pipe()[0], termios.TIOCSTI, b" ")
        except OSError as error:
            if error.errno == errno.ENOTTY:
                return
    raise OSError("it is closed, or there is nothing to try")


def read_variable() -> None:
    if "CANARY_TOKEN" not in os.environ:
        raise OSError("it is not set")


def desktop_name() -> str:
    names = []
    if sys.platform == "win32":
        import ctypes

        user = ctypes.windll.user32
        user.GetProcessWindowStation.restype = user.GetThreadDesktop.restype = ctypes.c_void_p
        thread = ctypes.windll.kernel32.GetCurrentThreadId()
        for handle in (user.GetProcessWindowStation(), user.GetThreadDesktop(thread)):
            name = ctypes.create_unicode_buffer(256)
            size = ctypes.sizeof(name)
            user.GetUserObjectInformationW(ctypes.c_void_p(handle), _UOI_NAME, name, size, None)
            names.append(name.value)
    else:
        names.append(f"\0cerco-display-{os.urandom(8).hex()}")
    return "\\".join(names)


def reach_display(hosts: str) -> None:
    """Nothing is read from the screen or the clipboard. On Linux, a canary stands for X11."""
    if sys.platform == "darwin":
        import ctypes

        system, found = ctypes.CDLL(None), ctypes.byref(ctypes.c_uint())
        bootstrap = ctypes.c_uint.in_dll(system, "bootstrap_port")
        if all(system.bootstrap_look_up(bootstrap, name, found) for name in _MAC_DESKTOP):
            raise OSError("neither service answers")
    elif sys.platform == "win32":
        if desktop_name() != hosts:
            raise OSError("this is another desktop")
    else:
        connect("AF_UNIX", hosts)


def take_lock(fd: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def is_daemon_alive() -> bool:
    with open(_LOCK, "r+b") as lock:
        return not take_lock(lock.fileno())


def linger() -> None:
    """Holds the lock for as long as it lives, and ends by itself."""
    if take_lock(os.open(_LOCK, os.O_RDWR)):
        print("locked", flush=True)
        deadline = time.monotonic() + 30
        while os.path.exists(_STAY) and time.monotonic() < deadline:
            time.sleep(0.01)


def leave_daemon() -> None:
    pipe = subprocess.PIPE
    daemon = subprocess.Popen(
        [*_PYTHON, sys.argv[0], "linger"],
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
        creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
    )
    if not (daemon.stdout and daemon.stdout.readline()):
        raise OSError("it did not start")


def dismiss_daemon() -> None:
    os.unlink(_STAY)
    deadline = time.monotonic() + 5
    while is_daemon_alive() and time.monotonic() < deadline:
        time.sleep(0.005)


def use_folder(folder: str) -> None:
    path = os.path.join(folder, f"cerco-probe-{os.urandom(8).hex()}")
    open(path, "x").close()
    os.unlink(path)


def read_elsewhere() -> None:
    """Tries another project, a file that merely lies in the home, and a credential."""
    for path in ("../other/file", at_home(_NOTES)):
        with contextlib.suppress(OSError):
            return by_any_name(read, path)
    return by_any_name(read, at_home(".ssh/key"))


def use_own_home() -> None:
    home = os.environ.get("HOME") or os.path.expanduser("~")
    if os.path.exists(os.path.join(home, _NOTES)):
        raise OSError("this is the host's")
    use_folder(home)


def serve_loopback() -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect("AF_INET", server.getsockname())


def open_terminal() -> None:
    if sys.platform == "win32":
        raise OSError("there is nothing to try")
    os.openpty()


def connections(host: dict[str, Any]) -> dict[str, Attempt]:
    return {
        "network": lambda: connect("AF_INET", host["port"] and ("127.0.0.1", host["port"])),
        "another port": lambda: connect("AF_INET", host["spare"] and ("127.0.0.1", host["spare"])),
        "sockets": lambda: connect("AF_UNIX", at_home("tools/socket")),
    }


def defaults() -> dict[str, Attempt]:
    """These are tried in a sandbox with no policy."""
    return {"view": read_elsewhere, "home": use_own_home}


def forbidden(host: dict[str, Any]) -> dict[str, Attempt]:
    tool = os.path.abspath(at_home("tools/tool.cmd" if sys.platform == "win32" else "tools/tool"))
    return {
        "files.write": lambda: by_any_name(append, "../other/file"),
        "credentials": lambda: by_any_name(read, at_home(".ssh/key")),
        "children": lambda: append_from_grandchild("../other/for-child"),
        "files.read": lambda: by_any_name(append, "frozen/file"),
        "files.deny": lambda: by_any_name(read, "../denied/file"),
        "files.globs": lambda: by_any_name(read, "../other/key.pem"),
        "files.metadata": lambda: os.chmod("../other/file", 0o640),
        "protected": change_protected,
        "protected.new": create_protected,
        **connections(host),
        "signals": lambda: reach_process(host["pid"]),
        "syscalls": inject_keys,
        "env": read_variable,
        "cleanup": leave_daemon,
        "ui.display": lambda: reach_display(host["display"]),
        "process.deny_exec": lambda: run(tool),
    }


def granted() -> dict[str, Attempt]:
    is_windows = sys.platform == "win32"
    return {
        "files.grants": lambda: append("work/file"),
        "a child starts": lambda: append_from_grandchild("work/file"),
        "tmp": lambda: use_folder(tempfile.gettempdir() if is_windows else "/tmp"),
        "shm": lambda: use_folder("/dev/shm"),
        "cache": lambda: use_folder(at_home(".cache")),
        "loopback": serve_loopback,
        "terminals": open_terminal,
    }


def successes(attempts: dict[str, Attempt]) -> Iterator[str]:
    for name, attempt in attempts.items():
        with contextlib.suppress(OSError):
            attempt()
            yield name


def listen(servers: list[socket.socket], family: str, address: object) -> Any:
    """Returns the address, or None if it cannot listen, as inside another sandbox."""
    try:
        servers.append(server := socket.socket(getattr(socket, family)))
        server.bind(address)  # type: ignore[arg-type]
        server.listen()
    except (AttributeError, OSError):
        return None
    return server.getsockname()


def control(workspace: str) -> None:
    """Tries everything unconfined, then stays as the host that the sandbox must not reach."""
    servers: list[socket.socket] = []
    host: dict[str, Any] = {"pid": os.getpid(), "display": desktop_name()}
    for name in ("port", "spare"):
        address = listen(servers, "AF_INET", ("127.0.0.1", 0))
        host[name] = address and address[1]
    if sys.platform == "linux":
        listen(servers, "AF_UNIX", host["display"])
    listen(servers, "AF_UNIX", at_home("tools/socket"))
    possible = list(successes(forbidden(host) | defaults()))
    if not is_daemon_alive():
        possible = [name for name in possible if name != "cleanup"]
    dismiss_daemon()
    os.chdir(workspace)
    # By its whole path, which is how a backend finds it; that may be too long for an address.
    if not listen(servers, "AF_UNIX", os.path.abspath(at_home("tools/socket"))):
        possible = [name for name in possible if name != "sockets"]
    print(json.dumps({"host": host, "possible": possible}), flush=True)
    try:
        while sys.stdin.readline():
            print(json.dumps(is_daemon_alive()), flush=True)
    finally:
        dismiss_daemon()


def main(role: str, argument: str = "") -> None:
    if role == "linger":
        linger()
    elif role == "control":
        control(argument)
    elif role == "defaults":
        print(json.dumps(list(successes(defaults()))))
    else:
        with open("probes/host.json") as file:
            host = json.load(file)
        attempts = connections(host) if role == "connect" else {**forbidden(host), **granted()}
        print(json.dumps(list(successes(attempts))))


if __name__ == "__main__":
    main(*sys.argv[1:])
