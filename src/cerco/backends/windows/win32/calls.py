"""Calling a function of `prototypes`, with its failure as an OSError."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32.prototypes import PROTOTYPES

_windows: Any = ctypes  # for the names that it has only there

THIS_PROCESS = INVALID_HANDLE = ctypes.c_void_p(-1).value or 0

_SEARCH_SYSTEM32 = 0x800  # so that no library is taken from the workspace
_ARGUMENTS: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "s": ctypes.c_wchar_p,
    "i": ctypes.c_uint32,
    "z": ctypes.c_size_t,
}
_FAILURES = {"bool": (0,), "count": (0,), "handle": (0, INVALID_HANDLE), "state": (0xFFFFFFFF,)}


class Win32Error(OSError):
    def __init__(self, function: str, code: int) -> None:
        self.function = function
        # An HRESULT may only wrap an ordinary error.
        self.code = code & 0xFFFF if code >> 16 == 0x8007 else code
        text = _windows.FormatError(ctypes.c_int32(self.code).value).strip().rstrip(".")
        super().__init__(0, f"{function} failed with error {self.code:#x}: {text}")


@functools.cache
def function(name: str) -> tuple[Any, str]:
    library = next(library for library, names in PROTOTYPES.items() if name in names)
    result, _, arguments = PROTOTYPES[library][name].partition(" ")
    try:
        found = _windows.WinDLL(library, use_last_error=True, winmode=_SEARCH_SYSTEM32)[name]
    except (OSError, AttributeError):
        raise OSError(0, f"this system has no {name}") from None
    found.argtypes = [_ARGUMENTS[letter] for letter in arguments]
    found.restype = ctypes.c_void_p if result == "handle" else ctypes.c_uint32
    return found, result


def call(name: str, *arguments: object, unless: tuple[int, ...] = ()) -> int:
    """`unless` lists the errors that are no failure."""
    found, result = function(name)
    value: int = found(*arguments) or 0
    if result == "code" and value:
        error = Win32Error(name, value)
    elif value in _FAILURES.get(result, ()):
        error = Win32Error(name, _windows.get_last_error() & 0xFFFFFFFF)
    else:
        return value
    if error.code not in unless:
        raise error
    return value


def close(handle: int) -> None:
    call("CloseHandle", handle)


@contextmanager
def closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        close(handle)


def duplicate(
    handle: int, source: int, target: int, *, inherit: bool = False, move: bool = False
) -> int:
    """`source` and `target` are processes."""
    copy = ctypes.c_void_p()
    options = c.DUPLICATE_SAME_ACCESS | (c.DUPLICATE_CLOSE_SOURCE if move else 0)
    call("DuplicateHandle", source, handle, target, ctypes.byref(copy), 0, inherit, options)
    return copy.value or 0


def buffer_of(data: bytes) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(data, len(data))


def with_size(value: Any) -> tuple[object, int]:
    """Returns a pointer to the value and its size, which many functions take side by side."""
    return ctypes.byref(value), ctypes.sizeof(value)


def sized(name: str, *arguments: object) -> "ctypes.Array[ctypes.c_char]":
    """Calls a function whose last arguments are a buffer, its size, and the size that it needs."""
    size = ctypes.c_uint32()
    call(name, *arguments, None, 0, ctypes.byref(size), unless=(c.ERROR_INSUFFICIENT_BUFFER,))
    buffer = ctypes.create_string_buffer(size.value)
    call(name, *arguments, buffer, len(buffer), ctypes.byref(size))
    return buffer


def known_folder(which: int) -> str:
    path = ctypes.create_unicode_buffer(260)
    call("SHGetFolderPathW", None, which, None, 0, path)
    return path.value
