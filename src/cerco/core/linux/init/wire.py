"""Packets with descriptors attached, between the host and the init.

The host's messages are marshalled, into a memfd if they are bulky. The init's are a few ASCII
words, because the host does not trust it.
"""

import _socket
import marshal
import posix
import sys

from cerco.core.linux.init import kernel

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


LONGEST_PACKET = 1 << 14
_MOST_DESCRIPTORS = 8
_ANCILLARY_SIZE = _socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)


def pair() -> tuple[_socket.socket, _socket.socket]:
    return _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def adopt(fd: int) -> _socket.socket:
    return _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, fd)


def spare() -> _socket.socket:
    """A socket that leads nowhere, for `adopt_into`. A filter may refuse `socket`, but not this."""
    kept, unused = pair()
    unused.close()
    return kept


def adopt_into(channel: _socket.socket, fd: int) -> _socket.socket:
    """As `adopt`, under a spare's number and without Python's call of `getsockname`. Where TCP is
    emulated that call waits for the host's listener, which may itself be waiting for the init."""
    posix.dup2(fd, channel.fileno(), inheritable=False)
    posix.close(fd)
    return channel


def send(channel: _socket.socket, message: bytes, fds: list[int] | None = None) -> bool:
    """False if the other side has gone."""
    packed = b"".join([fd.to_bytes(4, "little") for fd in fds or ()])
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if fds else []
    try:
        channel.sendmsg([message], rights, _socket.MSG_NOSIGNAL)
    except (BrokenPipeError, ConnectionResetError):
        return False
    return True


def receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    """An empty message means that the other side has gone."""
    while True:
        try:
            message, ancillary, _, _ = channel.recvmsg(
                LONGEST_PACKET, _ANCILLARY_SIZE, _socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionResetError:
            continue  # it left a message of ours unread; its own last words are still queued
        return message, [
            int.from_bytes(data[at : at + 4], "little")
            for _, kind, data in ancillary
            if kind == _socket.SCM_RIGHTS
            for at in range(0, len(data) - 3, 4)
        ]


def pack(value: object) -> int:
    fd = kernel.memfd_create(b"cerco")
    posix.write(fd, marshal.dumps(value))  # type: ignore[arg-type, unused-ignore]
    return fd


def unpack(fd: int) -> object:
    """Only ever called in the init."""
    try:
        return marshal.loads(posix.pread(fd, posix.fstat(fd).st_size, 0))
    finally:
        posix.close(fd)
