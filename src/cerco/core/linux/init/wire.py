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
_MOST_DESCRIPTORS = 64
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


def hang_up(channel: _socket.socket) -> None:
    """Closing alone would not reach the other side while a fork of this process has the socket."""
    channel.shutdown(_socket.SHUT_RDWR)
    channel.close()


def send(channel: _socket.socket, message: bytes, fds: list[int] | None = None) -> bool:
    """Returns False if the other side has gone."""
    try:
        if fds:
            packed = b"".join([fd.to_bytes(4, "little") for fd in fds])
            rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)]
            channel.sendmsg([message], rights, _socket.MSG_NOSIGNAL)
        else:
            channel.send(message, _socket.MSG_NOSIGNAL)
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
        fds: list[int] = []
        for _, kind, data in ancillary:
            if kind == _socket.SCM_RIGHTS:
                fds += memoryview(data).cast("i")
        return message, fds


def pack(value: object) -> int:
    fd = kernel.memfd_create(b"cerco")
    posix.write(fd, marshal.dumps(value))  # type: ignore[arg-type, unused-ignore]
    return fd


def unpack(fd: int) -> object:
    """The host never calls this, since `marshal` is not safe for what a sandbox has sent."""
    try:
        return marshal.loads(posix.pread(fd, posix.fstat(fd).st_size, 0))
    finally:
        posix.close(fd)
