"""The machine's TCP sockets. See sock_diag(7), and proc_net(5) for a kernel without it."""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY = 4, 20
NLM_F_REQUEST, NLM_F_DUMP = 0x1, 0x300
NLMSG_ERROR, NLMSG_DONE = 2, 3
# Sets of TCP's states, as bits.
LISTENING = 1 << 10
CONNECTED = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # established, or shut down on one side

_REQUEST = struct.Struct("=IHH8xBB2xI48x")  # nlmsghdr and inet_diag_req_v2
_HEADER = struct.Struct("=IH10x")
_ENTRY = struct.Struct("=4x2s2x16s44xI")  # of inet_diag_msg: the local port and address, the inode


class TcpSocket(NamedTuple):
    address: bytes  # the local one, packed: 4 bytes or 16
    port: int
    inode: int


def entries(states: int) -> list[TcpSocket]:
    found = []
    for family, size, table in ((socket.AF_INET, 4, "tcp"), (socket.AF_INET6, 16, "tcp6")):
        try:
            found += list(_from_netlink(family, size, states))
        except OSError:
            found += _from_proc(table, states)
    return found


def _from_netlink(family: int, size: int, states: int) -> Iterator[TcpSocket]:
    header = (_REQUEST.size, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, states))
        while True:
            data, at = netlink.recv(1 << 15), 0
            while at < len(data):
                length, kind = _HEADER.unpack_from(data, at)
                if kind in (NLMSG_ERROR, NLMSG_DONE):
                    if error := -struct.unpack_from("=i", data, at + _HEADER.size)[0]:
                        raise OSError(error, os.strerror(error))
                    return
                port, address, inode = _ENTRY.unpack_from(data, at + _HEADER.size)
                yield TcpSocket(address[:size], int.from_bytes(port, "big"), inode)
                at += length + -length % 4


def _from_proc(table: str, states: int) -> Iterator[TcpSocket]:
    """It takes milliseconds, since the kernel goes through every connection's slot."""
    try:
        with open(f"/proc/self/net/{table}") as file:
            rows = [row.split() for row in file][1:]
    except FileNotFoundError:
        return  # there is no IPv6
    for row in rows:
        if 1 << int(row[3], 16) & states:
            written, port = row[1].split(":")
            words = (bytes.fromhex(written[at : at + 8]) for at in range(0, len(written), 8))
            yield TcpSocket(b"".join(word[::-1] for word in words), int(port, 16), int(row[9]))
