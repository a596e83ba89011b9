"""`flock`, from LockFileEx. The system lets go of a lock when its process dies."""

import ctypes
import errno
import msvcrt
import struct
import sys

from cerco.windows_host import nt

if sys.platform != "win32":
    raise ImportError("this module needs Windows")

LOCK_SH, LOCK_EX, LOCK_NB, LOCK_UN = 1, 2, 4, 8

_LOCKFILE_FAIL_IMMEDIATELY, _LOCKFILE_EXCLUSIVE_LOCK = 1, 2
_ERROR_LOCK_VIOLATION = 33
# A lock also keeps others from reading its bytes, so it is on one that no file reaches.
_OVERLAPPED = struct.pack("@PPIIP", 0, 0, 0, 1 << 30, 0)


def flock(fd: int, operation: int) -> None:
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(fd))
    place = ctypes.create_string_buffer(_OVERLAPPED)
    if operation & LOCK_UN:
        nt.kernel32.UnlockFileEx(handle, 0, 1, 0, place)  # as with flock, it need not be held
        return
    flags = _LOCKFILE_EXCLUSIVE_LOCK if operation & LOCK_EX else 0
    flags |= _LOCKFILE_FAIL_IMMEDIATELY if operation & LOCK_NB else 0
    if not nt.kernel32.LockFileEx(handle, flags, 0, 1, 0, place):
        if ctypes.get_last_error() == _ERROR_LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, "It is locked")
        raise nt.failure()
