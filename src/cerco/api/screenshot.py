"""A picture of an X server's screen, as a PNG.

The server runs inside the sandbox, so its answers are bounded in size and in time, and no X library
reads them. The layouts are those of the X11 protocol's Appendix B.
"""

import socket
import struct
import sys
import time
import zlib

from cerco.errors import SandboxError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_PATIENCE = 15
_LONGEST_SIDE = 4096
_GET_IMAGE, _Z_PIXMAP = 73, 2


def capture(server: socket.socket, address: str) -> bytes:
    deadline = time.monotonic() + _PATIENCE

    def receive(size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            server.settimeout(max(deadline - time.monotonic(), 0.001))
            count = server.recv_into(memoryview(data)[done:])
            if not count or time.monotonic() > deadline:
                raise ValueError
            done += count
        return data

    try:
        server.settimeout(_PATIENCE)
        server.connect(address)
        server.sendall(struct.pack("<cxHHHH2x", b"l", 11, 0, 0, 0), socket.MSG_NOSIGNAL)
        is_accepted, words = struct.unpack("<B5xH", receive(8))
        root, width, height = _first_screen(receive(4 * words))
        if is_accepted != 1 or not (0 < width <= _LONGEST_SIDE and 0 < height <= _LONGEST_SIDE):
            raise ValueError
        request = (_GET_IMAGE, _Z_PIXMAP, 5, root, 0, 0, width, height, 0xFFFFFFFF)
        server.sendall(struct.pack("<BBHIhhHHI", *request), socket.MSG_NOSIGNAL)
        while (reply := receive(32))[0] > 1:
            continue  # an event that every client gets, such as a change of keyboard
        if struct.unpack("<BB2xI24x", reply) != (1, 24, width * height):
            raise ValueError
        return _png(receive(4 * width * height), width, height)
    except (OSError, ValueError, struct.error):
        raise SandboxError(
            "the private desktop did not give a picture. A program inside may be holding or have "
            "replaced its X server; end that program, and try again."
        ) from None


def _first_screen(setup: bytearray) -> tuple[int, int, int]:
    vendor, formats = struct.unpack_from("<16xH3xB", setup)
    root, width, height = struct.unpack_from(
        "<I16xHH", setup, 32 + (vendor + 3) // 4 * 4 + 8 * formats
    )
    return root, width, height


def _png(bgrx: bytearray, width: int, height: int) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rgb, row = bytearray(3 * width * height), 3 * width
    rgb[0::3], rgb[1::3], rgb[2::3] = bgrx[2::4], bgrx[1::4], bgrx[0::4]
    rows = b"".join(b"\0" + rgb[at : at + row] for at in range(0, len(rgb), row))
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    )
