"""Bad input is refused within bounds, and nothing outlives the proxy."""

import os
import socket
import threading

import pytest

from cerco.core.denials import MOST_TARGETS
from cerco.proxy import listeners
from cerco.proxy.services import ClientTimeouts
from desk import wait_until
from proxy.rig import BROKEN_OFF, answer, ask, read_all, read_exactly, request, to_the_end
from servers import Greeter, scripted

URL = "http://svc.test/"
BAD = {
    "garbage": (b"\x00\xff\r\n\r\n", 400),
    "no URL": (request("/"), 400),
    "scheme": (request("ftp://svc.test/"), 400),
    "port": (request("http://svc.test:99999/"), 400),
    "bracket": (request("http://[::1/"), 400),
    "target": (request("svc.test:x", "CONNECT"), 400),
    "no host": (b"GET http://svc.test/ HTTP/1.1\r\n\r\n", 400),
    "length": (request(URL, headers={"Content-Length": "-1"}), 400),
    "two lengths": (request(URL, headers={"Transfer-Encoding": "chunked"}, body=b"0\r\n\r\n"), 400),
    "coding": (request(URL, headers={"Transfer-Encoding": "gzip"}), 501),
    "chunk": (request(URL, "PUT", headers={"Transfer-Encoding": "chunked"}) + b"zz\r\n", 400),
    "huge": (request(URL, headers={"X": "x" * 300_000}), 431),
}


@pytest.mark.parametrize("case", BAD)
def test_malformed_request_is_refused_and_disturbs_nobody(rig, serve, case, capfd):
    proxy, (data, status) = rig(serve()), BAD[case]
    neighbour, client = proxy.tunnel("svc.test:80"), proxy.client()
    client.sendall(data)
    refusal = read_all(client)
    assert (int(refusal.split()[1]), len(refusal) < 1000) == (status, True)
    assert (ask(neighbour).body, capfd.readouterr().err) == (b"hello", "")


def test_a_bad_chunk_is_refused_however_soon_it_is_found(rig, serve):
    """The body is read in a thread, which may have ended before the wait for an answer begins."""
    proxy, (data, _) = rig(serve(scripted(to_the_end))), BAD["chunk"]
    for _ in range(30):
        with proxy.client() as client:
            client.sendall(data)
            assert read_all(client).startswith(b"HTTP/1.1 400")


def test_stalled_clients_are_dropped(rig, serve):
    proxy = rig(serve(scripted(read_all)), timeouts=ClientTimeouts(head=0.5, idle=0.5))
    stalled_body = request(URL, "PUT", headers={"Content-Length": 9}) + b"half"
    cases = [
        (proxy.client(), b"", b"HTTP/1.1 408"),
        (proxy.client(), b"GET http://svc.test/ HT", b"HTTP/1.1 408"),
        (proxy.client(), stalled_body, b"HTTP/1.1 408"),
        (proxy.client(), b"\5\1\0\5", b"\5\0\5\1"),
        (proxy.tunnel(way="direct"), b"\x16\x03\x01\x01\x00", b"\x15\x03"),
    ]
    silent = proxy.tunnel(way="direct")
    for client, sent, _ in cases:
        client.sendall(sent)
    for client, _, expected in cases:
        assert read_all(client).startswith(expected)
    assert to_the_end(silent)[1] in BROKEN_OFF


def test_stalled_clients_hold_up_nobody(rig, serve):
    proxy = rig(serve())
    for _ in range(100):
        proxy.client().sendall(b"GET http://")
    assert proxy.get().body == b"hello"


def test_connections_past_the_limit_wait_their_turn(rig, serve, monkeypatch):
    monkeypatch.setattr(listeners, "_make_room", lambda: 2)
    proxy = rig(serve())
    clients = [proxy.client() for _ in range(6)]
    for client in clients:
        client.sendall(request(URL))
    for client in clients:
        assert answer(client).body == b"hello"
        client.close()


def test_network_is_closed_if_the_proxy_dies(rig, serve, capfd):
    proxy = rig(serve(Greeter), allow=["svc.test:7"])
    client = proxy.tunnel("svc.test:7")
    assert read_exactly(client, 8) == b"welcome\n"
    ours, theirs = socket.socketpair()
    with ours:
        proxy.listeners.watch(theirs, lambda: 1 / 0)
        ours.send(b".")
        assert to_the_end(client)[1] in BROKEN_OFF
    with pytest.raises(ConnectionRefusedError):
        proxy.client()
    assert "the network is now closed" in capfd.readouterr().err


def test_close_leaves_no_thread_or_descriptor(rig, serve):
    def holdings():
        threads = {each for each in threading.enumerate() if each.name == "cerco-egress"}
        return threads, len(os.listdir("/proc/self/fd"))

    silent, greeter = serve(scripted(read_all)), serve(Greeter)
    bulk = serve(routes={"/": bytes(32 << 20)})
    threads, descriptors = holdings()
    proxy = rig(silent, allow=["svc.test", "svc.test:7", "svc.test:8"])
    proxy.ports = {7: greeter, 8: bulk}
    proxy.client()
    proxy.tunnel()
    proxy.client().sendall(request(URL))
    proxy.client().sendall(request(URL, "PUT", headers={"Content-Length": 9}))
    read_exactly(proxy.tunnel("svc.test:7"), 8)
    (download := proxy.client()).sendall(request("http://svc.test:8/"))
    read_exactly(download, 1 << 20)
    proxy.close()
    assert wait_until(lambda: holdings()[0] <= threads and holdings()[1] <= descriptors)


@pytest.mark.lengthy
def test_denials_take_bounded_room_and_are_all_counted(rig):
    proxy, total = rig(), MOST_TARGETS + 50
    for number in range(total):
        with proxy.client() as client:
            client.sendall(request(f"http://n{number}.test/"))
            read_all(client)
    denials = proxy.ledger.rest()
    assert (len(denials), sum(each.count for each in denials)) == (MOST_TARGETS + 1, total)
