"""Making allowed addresses local to the sandbox, so that a listener there can answer for them.

The structures and constants are those of linux/netlink.h and linux/rtnetlink.h.
"""

import errno
import os
import socket
import struct

from cerco.core.policy.network import Block
from cerco.proxy.dialler import family_of

RTM_NEWROUTE = 24
NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 0x1, 0x4, 0x400
RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL = 255, 3, 254, 2
RTA_DST, RTA_OIF = 1, 4
_LOOPBACK_INDEX = 1


def add_local_route(netlink: socket.socket, block: Block) -> None:
    """`ip route add local BLOCK dev lo`, in the network namespace of the socket."""
    address = block.network_address.packed
    # This is a `struct rtmsg` with no source, type of service or flags, and then two attributes.
    body = struct.pack("=BBxx", family_of(block.network_address), block.prefixlen)
    body += struct.pack("=BBBB4x", RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL)
    body += struct.pack("=HH", 4 + len(address), RTA_DST) + address
    body += struct.pack("=HHI", 8, RTA_OIF, _LOOPBACK_INDEX)
    flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE
    # With an explicit destination the kernel judges the sender, which owns the namespace, rather
    # than the init, which made the socket.
    netlink.sendto(struct.pack("=IHHII", 16 + len(body), RTM_NEWROUTE, flags, 1, 0) + body, (0, 0))
    error = -struct.unpack_from("=i", netlink.recv(4096), 16)[0]
    if error and error != errno.EEXIST:
        raise OSError(error, os.strerror(error))
