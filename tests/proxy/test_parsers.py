"""Seeded property tests of what the proxy parses: SOCKS, TLS hellos and DNS packets."""

import contextlib
import ssl

import dns.message
import dns.rcode
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.proxy import socks
from cerco.proxy.client_hello import peek_server_name
from cerco.proxy.dns import DnsResponder
from cerco.proxy.refusal import RefusedError
from cerco.proxy.stream import Stream
from proxy.rig import network

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
names = st.lists(st.text("abc019", min_size=1, max_size=20), min_size=1, max_size=4).map(
    lambda labels: ".".join([*labels, "test"])
)
sizes = st.integers(1, 600)
damage = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), max_size=5)


class Recording(Stream):
    """Gives its bytes `size` at a time."""

    def __init__(self, data, size=1 << 16):
        super().__init__(None)
        self.parts, self.sent = iter(cut(data, size)), b""

    def _receive(self, deadline):
        return next(self.parts, b"")

    def send(self, data):
        self.sent += data


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def damaged(data, changes):
    data = bytearray(data)
    for at, byte in changes:
        data[at % len(data)] = byte
    return bytes(data)


def socks_request(address, port=443, greeting=b"\5\1\0", command=1):
    if isinstance(address, str):
        written = bytes([3, len(address)]) + address.encode()
    else:
        written = bytes([1 if address.version == 4 else 4]) + address.packed
    return greeting + bytes([5, command, 0]) + written + port.to_bytes(2, "big")


@seeded
@given(names | st.ip_addresses(), st.integers(1, 65535), sizes, st.binary(max_size=9))
def test_socks_request_is_read_however_it_is_cut(host, port, size, rest):
    client = Recording(socks_request(host, port) + rest, size)
    assert socks.read_request(client, None, 0) == (getattr(host, "ipv4_mapped", 0) or host, port)
    assert client.peek(99, 0) == rest


@seeded
@given(names, damage, st.integers(0, 99))
def test_damaged_socks_request_is_refused_or_names_an_endpoint(name, changes, length):
    client = Recording(damaged(socks_request(name), changes)[:length])
    with contextlib.suppress(EOFError, RefusedError):
        assert 0 < socks.read_request(client, None, 0).port < 65536
    assert len(client.sent) <= 2


@seeded
@given(st.binary(max_size=20) | st.just(b"right"))
def test_socks_accepts_only_its_password(password):
    greeting = b"\5\1\2\1\1u" + bytes([len(password)]) + password
    with contextlib.nullcontext() if password == b"right" else pytest.raises(EOFError):
        socks.read_request(Recording(socks_request("svc.test", 1, greeting)), "right", 0)


@pytest.mark.parametrize("command", [2, 3])
def test_socks_offers_neither_bind_nor_udp(command):
    with pytest.raises(RefusedError, match="only TCP"):
        socks.read_request(Recording(socks_request("svc.test", command=command)), None, 0)


def real_hello(name, version=ssl.TLSVersion.TLSv1_3):
    """The handshake message, without its record's header."""
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname, context.maximum_version = False, version
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()[5:]


def records(message, size=1 << 14):
    return b"".join(b"\x16\3\1" + len(p).to_bytes(2, "big") + p for p in cut(message, size))


@seeded
@given(names | st.none(), st.sampled_from(list(ssl.TLSVersion)[-3:-1]), sizes, sizes)
def test_server_name_is_found_however_the_hello_is_cut(name, version, record_size, packet_size):
    data = records(real_hello(name, version), record_size)
    client = Recording(data, packet_size)
    assert (peek_server_name(client, 0), client.unread) == (name, data)


@seeded
@given(damage, st.integers(0, 2000))
def test_damaged_hello_raises_nothing_but_value_error(changes, length):
    with contextlib.suppress(ValueError):
        peek_server_name(Recording(damaged(records(real_hello("svc.test")), changes)[:length]), 0)


def test_hello_with_two_names_or_without_end_is_refused():
    def vector(width, data):
        return len(data).to_bytes(width, "big") + data

    def hello(count):
        extension = b"\0\0" + vector(2, vector(2, b"\0" + vector(2, b"svc.test")))
        return records(b"\1" + vector(3, bytes(34 + 4) + vector(2, extension * count)))

    assert peek_server_name(Recording(hello(1)), 0) == "svc.test"
    for data in (hello(2), records(b"\1\xff\xff\xff" + bytes(1 << 17))):
        with pytest.raises(ValueError):
            peek_server_name(Recording(data), 0)


def responder():
    listening, denials = [], []
    rules = network(allow=["*.svc.test:8443"], deny=["admin.svc.test"])
    return (
        DnsResponder(rules, lambda *place: listening.append(place), denials.append),
        listening,
        denials,
    )


def look_up(responder, name, kind="A"):
    return dns.message.from_wire(responder.answer(dns.message.make_query(name, kind).to_wire()))


@pytest.mark.lengthy
@seeded
@given(st.lists(names, max_size=5, unique=True))
def test_each_allowed_name_keeps_an_address_of_its_own(prefixes):
    answering, listening, _ = responder()
    for name in [f"{prefix}.svc.test" for prefix in prefixes] * 2:
        given_address = look_up(answering, name.upper()).answer[0][0].address
        address, port = listening[-1]
        assert (str(address), port, answering.name_at(address)) == (given_address, 8443, name)
        assert address.is_loopback
    assert len(set(listening)) == len(prefixes)


def test_other_names_do_not_exist_and_other_records_are_empty():
    answering, listening, denials = responder()
    for name in ("other.test", "admin.svc.test"):
        assert look_up(answering, name).rcode() == dns.rcode.NXDOMAIN
    assert ([each.rule for each in denials], listening) == (["network", "network.deny"], [])
    for kind in ("AAAA", "TXT"):
        response = look_up(answering, "a.svc.test", kind)
        assert (response.rcode(), response.answer) == (dns.rcode.NOERROR, [])


QUERY = dns.message.make_query("a.svc.test", "A", use_edns=True, id=1).to_wire()


@seeded
@given(st.binary(max_size=80) | damage.map(lambda changes: damaged(QUERY, changes)))
def test_any_packet_gets_a_small_answer_or_none(packet):
    reply = responder()[0].answer(packet)
    assert reply is None or (reply[:2] == packet[:2] and len(reply) <= 512)


def test_no_header_byte_and_no_number_of_questions_breaks_the_responder():
    answering = responder()[0]
    for at in range(2, 13):
        for byte in range(256):
            answering.answer(damaged(QUERY, [(at, byte)]))
    questions = b"".join(b"\4%04d\0\0\1\0\1" % number for number in range(400))
    reply = answering.answer(QUERY[:4] + (400).to_bytes(2, "big") + bytes(6) + questions)
    assert reply is None or len(reply) <= 512
