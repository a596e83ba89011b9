"""Stands where the host would, at the other end of the init's socket.

The host's requests and the init's answers pass unchanged. Descriptors cannot cross, so each has
a twin here, joined to it by a stream.
"""

import _socket
import marshal
import posix
import sys
import time

from cerco.backends.microvm.guest.link import (
    ALIVE,
    ANSWER,
    FILES_SIZE,
    PAGE,
    READY,
    LinkStream,
    VirtioLink,
)
from cerco.backends.microvm.guest.ports import GuestPorts
from cerco.backends.remote.frames import PIECE
from cerco.core.linux.init import meter, wire
from cerco.core.linux.init.kernel import libc

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


REQUESTS_STREAM = 0
TCGETS, TCSETS, TIOCGWINSZ, TIOCSWINSZ = 0x5401, 0x5402, 0x5413, 0x5414  # asm-generic/ioctls.h
_FIONREAD, _F_SETPIPE_SZ = 0x541B, 1031
_BEAT_SECONDS = 2
_SENDING_SECONDS = 2

# For each descriptor of a request: its stream, the stream's shape here, and a terminal's settings.
Twins = list[tuple[int, str, bytes]]


class Relay:
    def __init__(
        self, port: int, control: _socket.socket, user: int, requests: int, private: list[str]
    ) -> None:
        self._control, self._user, self._private = control, user, private
        self._link = link = VirtioLink(port, self._obey, 1 << 30)
        self._ports = GuestPorts(link)
        self._channels: dict[int, _socket.socket] = {}
        self._last_words: list[tuple[float, int, bytes]] = []
        LinkStream(link, REQUESTS_STREAM, requests, "source")
        link.watched[control.fileno()] = lambda: sys.exit("cerco: the init has ended")

    def serve(self) -> None:
        self._link.send(READY)
        beat = time.monotonic()
        while True:
            waiting, self._last_words = self._last_words, []
            self._link.turn(0.002 if waiting else _BEAT_SECONDS)
            now = time.monotonic()
            for deadline, number, message in waiting:
                if now < deadline and self._ports.is_sending():
                    self._last_words.append((deadline, number, message))
                else:
                    self._link.send(ANSWER, number, message)
            if now - beat >= _BEAT_SECONDS:
                beat = now
                self._link.send(ALIVE)

    def _obey(self, _: int, number: int, data: bytes) -> None:
        verb, *details = marshal.loads(data)
        if verb == "request":
            self._request(number, *details)
        elif verb == "tell":
            self._tell(number, *details)
        elif verb == "offer":
            self._offer(number, *details)
        elif verb == "resize":
            if stream := self._link.streams.get(number):
                libc("ioctl", stream.fd, TIOCSWINSZ, *details)
        elif verb == "clock":
            time.clock_settime(time.CLOCK_REALTIME, *details)
        else:
            getattr(self._ports, verb)(*details)

    def _request(self, number: int, packet: bytes, twins: Twins, bulk: object) -> None:
        ours, theirs = wire.pair()
        made: dict[int, int] = {}
        try:
            for stream, shape, settings in twins:
                if stream not in made:
                    made[stream] = self._make_twin(stream, shape, settings)
            fds = [theirs.fileno(), *(made[stream] for stream, _, _ in twins)]
            if bulk:
                made[-1] = wire.pack(bulk)
                fds.append(made[-1])
            wire.send(self._control, packet, fds)
        except OSError as error:
            wire.send(theirs, b"failed %d" % (error.errno or 0))
        for fd in (theirs.detach(), *made.values()):
            posix.close(fd)
        streams = [stream for stream, _, _ in twins]
        self._channels[number] = ours
        self._link.watched[ours.fileno()] = lambda: self._pass_on(number, streams)

    def _make_twin(self, stream: int, shape: str, settings: bytes) -> int:
        """Returns the command's end."""
        if shape == "terminal":
            ours, theirs = posix.openpty()
            libc("ioctl", theirs, TIOCSWINSZ, settings[:8])
            libc("ioctl", theirs, TCSETS, settings[8:])
        else:
            read_end, write_end = posix.pipe()
            ours, theirs = (read_end, write_end) if shape == "source" else (write_end, read_end)
        posix.fchown(theirs, self._user, -1)  # or it could not open /dev/stdout
        LinkStream(self._link, stream, ours, shape)
        return theirs

    def _offer(self, number: int, data: bytes) -> None:
        """Gives a command the preview of its input, and reports how much of that it reads.

        The pipe is shrunk to one page, so that it has room again only when all has been read.
        """
        if (stream := self._link.streams.get(number)) is None:
            return

        def report() -> None:
            left = bytearray(8)
            libc("ioctl", stream.fd, _FIONREAD, left)
            self._link.send(ANSWER, number, b"%d" % (len(data) - int.from_bytes(left, "little")))
            try:
                libc("fcntl", stream.fd, _F_SETPIPE_SZ, PIECE)
            except OSError:
                return  # the command has filled its own input

        try:
            libc("fcntl", stream.fd, _F_SETPIPE_SZ, PAGE)
            posix.write(stream.fd, data)
        except OSError:
            self._link.send(ANSWER, number, b"0")
        else:
            stream.on_room = report

    def _tell(self, number: int, message: bytes) -> None:
        channel = self._channels.get(number)
        if channel and message:
            wire.send(channel, message)
        elif channel:
            channel.shutdown(_socket.SHUT_WR)

    def _pass_on(self, number: int, streams: list[int]) -> None:
        channel = self._channels[number]
        message, fds = wire.receive(channel)
        for fd in fds:
            posix.close(fd)
        for stream in streams if message != b"started" else ():
            if twin := self._link.streams.get(stream):
                twin.empty_out()
                if message.startswith(b"exited"):
                    twin.report_room()
        if message.startswith((b"exited", b"failed")):
            channel.shutdown(_socket.SHUT_WR)  # or the init would keep it for a next command
        if message not in (b"", b"started"):
            # The host may now stop the machine, and cannot then ask what /tmp takes of its memory.
            size = sum(meter.mounted_use(folder)[0] for folder in self._private)
            self._link.send(FILES_SIZE, 0, size.to_bytes(8, "little"))
        if not message:
            del self._link.watched[channel.fileno()], self._channels[number]
            channel.close()
        elif message.startswith(b"exited") and message.split()[2] == b"0":
            # The host stops an empty machine, so what is still in a socket must leave first.
            self._last_words.append((time.monotonic() + _SENDING_SECONDS, number, message))
        else:
            self._link.send(ANSWER, number, message)
