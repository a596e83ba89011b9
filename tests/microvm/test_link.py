"""The host's end of the link, with the test in the place of a guest that lies."""

import os
import queue
import random
import socket
import threading

import pytest

from cerco.backends.microvm import network
from cerco.backends.microvm.command import GuestCommand
from cerco.backends.microvm.guest import link
from cerco.backends.microvm.host_link import HostLink
from cerco.backends.remote import frames
from cerco.backends.remote.frames import FIRST_OF_GUEST, frame
from cerco.core.backend import SpawnRequest
from cerco.core.host.waiting import is_ready
from cerco.core.linux.command import LinuxCommand
from cerco.errors import SandboxError
from desk import PATIENCE, wait_until
from proxy.rig import end, to_the_end

COMMAND, STDIN, STDOUT = 1, 2, 3  # as the host numbers its first command and that one's streams


class Host:
    """It has one command running, whose output nobody reads yet."""

    def __init__(self):
        self._ours, self.guest = socket.socketpair()
        self.guest.settimeout(PATIENCE)
        self._ends, self.sockets_asked_for = queue.SimpleQueue(), 0
        self.board = HostLink(self._ours.fileno(), lambda: True, self._end)
        self.bridge = network.Bridge(self.board, self._make_socket, lambda: False)
        self.board.start()
        (stdin, self.feed), (self.output, stdout) = os.pipe(), os.pipe()
        guest_command = GuestCommand(
            self.board, SpawnRequest([b"true"], {}, b"/", [stdin, stdout, stdout]), None
        )
        self.input = stdin
        os.close(stdout)
        self.board.soon(guest_command.begin)
        self.command = LinuxCommand(
            guest_command.channel, b"/", lambda _: (), lambda: SandboxError("no")
        )
        assert self.guest.recv(4096)

    def _end(self, cause):
        self._ours.shutdown(socket.SHUT_RD)
        self._ends.put(cause)

    def _make_socket(self, family, kind):
        """Here it would be in the host's own network, so it is one that can dial nothing."""
        self.sockets_asked_for += 1
        raise OSError("there is no network")

    def say(self, data):
        try:
            self.guest.sendall(data)
        except OSError:
            return

    def await_hearing(self, data):
        heard = b""
        while data not in heard:
            heard += self.guest.recv(4096)

    def why_ended(self):
        return self._ends.get(timeout=PATIENCE)

    def close(self):
        self.board.close()
        self.command.close()
        for fd in (self._ours.detach(), self.guest.detach(), self.input, self.feed, self.output):
            os.close(fd)


@pytest.fixture
def host():
    before = len(os.listdir("/proc/self/fd"))
    made = Host()
    yield made
    made.close()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_end_is_told_after_all_the_output_has_been_written(host):
    host.say(frame(frames.DATA, STDOUT, b"x" * 60_000) * 3)
    host.say(frame(link.ANSWER, COMMAND, b"exited 3 0 0 0 0") + frame(frames.END, STDOUT))
    assert not is_ready(host.command.fileno(), 0.05)
    with open(host.output, "rb", closefd=False) as output:
        assert output.read() == b"x" * 180_000
    assert host.command.next_event()[:2] == ("exited", 3)


@pytest.mark.parametrize("how", ["reset", "clean"])
def test_connection_arrives_whole_and_ends_as_it_was_ended(how):
    wires, data, peers, is_over = socket.socketpair(), os.urandom(1 << 20), [], threading.Event()
    ends = [link.VirtioLink(wire.fileno(), lambda *_: None, 1 << 20) for wire in wires]
    with wires[0], wires[1], socket.create_server(("127.0.0.1", 0)) as listener:
        for each in ends:
            peers.append(socket.create_connection(listener.getsockname(), PATIENCE))
            link.LinkStream(each, 1, listener.accept()[0].detach(), "socket")

        def turn():
            while not is_over.is_set():
                for each in ends:
                    each.turn(0.001)

        (turning := threading.Thread(target=turn)).start()
        threading.Thread(target=lambda: (peers[0].sendall(data), end(peers[0], how))).start()
        try:
            with peers[1]:
                assert to_the_end(peers[1]) == (data, how)
            assert wait_until(lambda: not any(each.streams for each in ends))
        finally:
            is_over.set()
            turning.join()


def test_stalled_reader_does_not_hold_up_a_kill(host):
    host.say(frame(frames.DATA, STDOUT, b"x" * 60_000) * 3)
    host.command.kill()
    host.say(frame(link.ANSWER, COMMAND, b"exited -9 0 0 0 0"))
    assert host.command.next_event()[:2] == ("exited", -9)


def test_flood_of_events_is_dropped_and_the_end_still_arrives(host):
    host.say(frame(link.ANSWER, COMMAND, b"stopped 19") * 3000)
    host.say(frame(link.ANSWER, COMMAND, b"exited 0 0 0 0 0"))
    assert wait_until(lambda: not host.board.answers)
    kinds = list(iter(lambda: host.command.next_event().kind, "exited"))
    assert 0 < len(kinds) < 3000


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (frame(frames.DATA, STDOUT)[:5] + b"\xff" * 4, "too long"),
        (frame(200, 0), "no known form"),
        (frame(link.ORDER, 0, b"N"), "no known form"),
        (frame(link.ANSWER, COMMAND), "no known form"),
        (frame(link.ANSWER, COMMAND, b"x" * 201), "no known form"),
        (frame(frames.ROOM, STDOUT, b"\x01"), "never sent"),
        (frame(frames.DATA, STDOUT, bytes(frames.PIECE)) * 20, "past its window"),
        (frame(link.CONNECTION, FIRST_OF_GUEST, b"short"), "no known form"),
        (frame(link.CONNECTION, STDOUT, bytes(6)), "no known form"),
        (frame(link.DATAGRAM, 0, b"nobody listens"), "no known form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_message_ends_the_machine(host, data, words):
    host.say(data)
    assert words in host.why_ended()
    with pytest.raises(SandboxError):
        host.command.next_event()


@pytest.mark.parametrize("answer", [b"exited", b"exited 999 0 0 0 0", b"\xff\x1b[2J", b"failed x"])
def test_malformed_answer_is_an_error_and_not_a_status(host, answer):
    host.say(frame(link.ANSWER, COMMAND, answer))
    with pytest.raises(SandboxError):
        host.command.next_event()


@pytest.mark.parametrize(("descriptors", "sockets"), [(4, 0), (1024, 1)])
def test_guest_cannot_use_up_the_hosts_descriptors(host, monkeypatch, descriptors, sockets):
    with socket.socket(type=socket.SOCK_DGRAM) as responder:
        host.bridge.listen(responder)
    monkeypatch.setattr(network.resource, "getrlimit", lambda _: (descriptors, descriptors))
    host.say(frame(link.CONNECTION, FIRST_OF_GUEST, bytes(6)))
    host.await_hearing(frame(frames.ENOUGH, FIRST_OF_GUEST))
    assert host.sockets_asked_for == sockets


def test_connection_is_refused_where_there_is_no_proxy(host):
    host.say(frame(link.CONNECTION, FIRST_OF_GUEST, bytes(6)))
    host.await_hearing(frame(frames.ENOUGH, FIRST_OF_GUEST))
    assert FIRST_OF_GUEST not in host.board.link.streams


@pytest.mark.parametrize(
    ("claim", "left"), [(b"3", b"ered"), (b"9" * 200, b""), (b"-1", b"offered")]
)
def test_guest_takes_no_more_input_than_it_was_offered(host, claim, left):
    os.write(host.feed, b"offered")
    host.await_hearing(b"offered")
    host.say(frame(link.ANSWER, STDIN, claim))
    assert wait_until(lambda: STDIN not in host.board.answers)
    assert (os.read(host.input, 99) if is_ready(host.input, 0) else b"") == left


def test_guest_that_never_reads_cannot_fill_the_hosts_memory(host, monkeypatch):
    monkeypatch.setattr(link, "_MOST_UNSENT", 1000)
    host.say(frame(link.CONNECTION, FIRST_OF_GUEST, bytes(6)) * 30_000)
    assert "does not read" in host.why_ended()


@pytest.mark.parametrize("seed", range(20))
def test_random_frames_cause_nothing_but_a_refusal(host, seed):
    chance = random.Random(seed)
    for _ in range(50):
        kind = chance.choice([*range(link.ORDER), link.ALIVE, link.ANSWER] * 8 + [*range(12)])
        number = chance.choice([0, COMMAND, STDIN, STDOUT, FIRST_OF_GUEST])
        host.say(frame(kind, number, chance.randbytes(chance.choice([0, 1, 6, 18, 100]))))
    host.guest.shutdown(socket.SHUT_WR)
    assert host.why_ended().startswith(("QEMU ended", "the guest broke the protocol"))
