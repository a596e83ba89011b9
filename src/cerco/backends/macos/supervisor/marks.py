"""Asking the kernel which sandbox a process is in.

macOS has no cgroups and no subreapers, and a daemon leaves its parent and its session behind. But
it cannot leave its profile, so each profile allows one look-up that no other does: its mark.
"""

import ctypes
import functools
from collections.abc import Callable

# Apple ships the function without a header. WebKit declares it, in SandboxSPI.h.
SANDBOX_FILTER_NONE, SANDBOX_FILTER_GLOBAL_NAME, SANDBOX_CHECK_NO_REPORT = 0, 2, 0x40000000
_ALLOWED, _DENIED = 0, 1


@functools.cache
def _sandbox_check() -> Callable[..., int]:
    function = ctypes.CDLL("/usr/lib/libSystem.B.dylib").sandbox_check
    # Only the fixed arguments: that is how ctypes knows where arm64 wants the variadic one.
    function.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int)
    return function


def is_sandboxed(pid: int) -> bool:
    return _sandbox_check()(pid, None, SANDBOX_FILTER_NONE) == _DENIED


def has_mark(pid: int, mark: str) -> bool:
    """An unconfined process may look up the mark too, so another name must also be denied."""
    kind = SANDBOX_FILTER_GLOBAL_NAME | SANDBOX_CHECK_NO_REPORT

    def verdict(name: str) -> int:
        return _sandbox_check()(pid, b"mach-lookup", kind, name.encode())

    return verdict(f"{mark}.not") == _DENIED and verdict(mark) == _ALLOWED
