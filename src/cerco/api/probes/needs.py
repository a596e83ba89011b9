"""Does one thing that everyday programs need of the system, and exits with 0 if that worked.

A bare Python runs a copy of this file: in a sandbox and, as the control, outside. Each need has a
process to itself, since a system library may end its caller when it is refused something.
"""

import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_PATIENCE = 20
_POINTER = ctypes.c_void_p
_UTF8, _SINCE_NOW = 0x08000100, 2**64 - 1  # kCFStringEncodingUTF8, kFSEventStreamEventIdSinceNow
_SECPKG_CRED_OUTBOUND = 2


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise OSError(complaint)


def pool_processes() -> None:
    with ProcessPoolExecutor(1) as pool:
        require(pool.submit(abs, -1).result(_PATIENCE) == 1, "the worker gave a wrong answer")


def list_interfaces() -> None:
    require(socket.if_nameindex(), "there is no interface")


def use_private_folder() -> None:
    with tempfile.TemporaryDirectory() as folder:
        open(os.path.join(folder, "file"), "x").close()


def make_repository() -> None:
    """What `git init` does first, for a machine that may have no git."""
    os.mkdir(".git")
    open(".git/config", "x").close()


def use_repository() -> None:
    """Git refuses a repository that another account owns, unless it is told to trust it."""
    subprocess.run(["git", "-C", "work", "rev-parse"], stdin=subprocess.DEVNULL, check=True)


def read_go_settings() -> None:
    with open(os.path.join(os.environ["HOME"], "Library/Application Support/go/env")) as file:
        require("GOFLAGS" in file.read(), "the settings are missing")


def framework(name: str, function: str, result: Any, *arguments: Any) -> Any:
    found = ctypes.CDLL(f"/System/Library/Frameworks/{name}.framework/{name}")[function]
    found.restype, found.argtypes = result, arguments
    return found


def mac_string(text: str) -> Any:
    types = (_POINTER, ctypes.c_char_p, ctypes.c_uint32)
    create = framework("CoreFoundation", "CFStringCreateWithCString", _POINTER, *types)
    return create(None, os.fsencode(text), _UTF8)


def watch_files() -> None:
    """Through FSEvents, as Node, watchman and Rust's notify do."""
    types: tuple[Any, ...] = (_POINTER, _POINTER, ctypes.c_long, _POINTER)
    array = framework("CoreFoundation", "CFArrayCreate", _POINTER, *types)
    paths = array(None, (_POINTER * 1)(mac_string(os.path.realpath("work"))), 1, None)
    changed = threading.Event()
    on_change = ctypes.CFUNCTYPE(None, *[_POINTER] * 6)(lambda *_: changed.set())
    types = (*[_POINTER] * 4, ctypes.c_uint64, ctypes.c_double, ctypes.c_uint32)
    create = framework("CoreServices", "FSEventStreamCreate", _POINTER, *types)
    stream = create(None, on_change, None, paths, _SINCE_NOW, 0.01, 0)
    require(stream, "no stream can be made")
    new_queue = ctypes.CDLL(None).dispatch_queue_create
    new_queue.restype = _POINTER
    deliver = framework("CoreServices", "FSEventStreamSetDispatchQueue", None, _POINTER, _POINTER)
    deliver(stream, new_queue(None, None))
    start = framework("CoreServices", "FSEventStreamStart", ctypes.c_bool, _POINTER)
    require(start(stream), "the stream does not start")
    open("work/watched", "w").close()
    has_changed = changed.wait(_PATIENCE)
    framework("CoreServices", "FSEventStreamStop", None, _POINTER)(stream)
    require(has_changed, "no change was reported")


def open_network_settings() -> None:
    create = framework("SystemConfiguration", "SCDynamicStoreCreate", _POINTER, *[_POINTER] * 4)
    require(create(None, mac_string("cerco"), None, None), "configd does not answer")


def start_as_chromium() -> None:
    """The two calls on which it gives up at its start. No browser is run."""
    system, port = ctypes.CDLL(None), ctypes.byref(ctypes.c_uint())
    bootstrap = ctypes.c_uint.in_dll(system, "bootstrap_port")
    name = b"org.chromium.Chromium.MachPortRendezvousServer.%d" % os.getpid()
    require(not system.bootstrap_check_in(bootstrap, name, port), "its port cannot be registered")
    require(not system.bootstrap_look_up(bootstrap, name, port), "its port cannot be found")
    register = framework("IOKit", "IORegisterForSystemPower", ctypes.c_uint, *[_POINTER] * 4)
    on_sleep = ctypes.CFUNCTYPE(None, *[_POINTER] * 4)(lambda *_: None)
    connection = register(None, ctypes.byref(_POINTER()), on_sleep, port)
    require(connection, "the power manager cannot be opened")


def use_named_pipe() -> None:
    """With the default ACL, as libuv makes one for each piped stream of a child."""
    if sys.platform != "win32":
        raise OSError("this needs Windows")
    import _winapi

    name = rf"\\.\pipe\cerco-probe-{os.urandom(8).hex()}"
    _winapi.CreateNamedPipe(name, _winapi.PIPE_ACCESS_DUPLEX, 0, 1, 64, 64, 0, _winapi.NULL)
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    _winapi.CreateFile(name, access, 0, _winapi.NULL, _winapi.OPEN_EXISTING, 0, _winapi.NULL)


def acquire_schannel() -> None:
    """The first step of every connection through Schannel. None is made."""
    if sys.platform != "win32":
        raise OSError("this needs Windows")
    provider, handle = "Microsoft Unified Security Protocol Provider", (_POINTER * 2)()
    status = ctypes.WinDLL("secur32").AcquireCredentialsHandleW(
        None, provider, _SECPKG_CRED_OUTBOUND, None, None, None, None, handle, None
    )
    require(not status, f"it failed with {status & 0xFFFFFFFF:#x}")


def load_user32() -> None:
    """It connects to the window station and desktop, and most programs load it as they start."""
    if sys.platform != "win32":
        raise OSError("this needs Windows")
    require(ctypes.WinDLL("user32").GetProcessWindowStation(), "there is no window station")


def start_with_new_console() -> None:
    if sys.platform != "win32":
        raise OSError("this needs Windows")
    argv = [sys.executable, "-I", "-S", "-c", ""]
    subprocess.run(argv, creationflags=subprocess.CREATE_NO_WINDOW, check=True)


NEEDS: dict[str, Callable[[], None]] = {
    "process pools": pool_processes,
    "interfaces": list_interfaces,
    "private folders": use_private_folder,
    "git init": make_repository,
    "git": use_repository,
    "Go's settings": read_go_settings,
    "file watching": watch_files,
    "network settings": open_network_settings,
    "Chromium": start_as_chromium,
    "named pipes": use_named_pipe,
    "Schannel": acquire_schannel,
    "user32": load_user32,
    "new consoles": start_with_new_console,
}

if __name__ == "__main__":
    NEEDS[sys.argv[1]]()
