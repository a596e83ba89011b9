"""HTTP passes through unharmed."""

import http.client
import queue
import random
import socket
import threading

import pytest

from proxy.rig import answer, ask, read_all, read_exactly, read_head, request
from servers import Greeter, scripted

LARGE = random.Random(0).randbytes(6 << 20)
URL = "http://svc.test/"
CHUNKED = {"Transfer-Encoding": "chunked"}


def chunks(data, size=70_000):
    parts = [data[at : at + size] for at in range(0, len(data), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


def replying(data):
    return scripted(lambda connection: (read_head(connection), connection.sendall(data)))


def test_large_and_chunked_bodies_pass_both_ways_on_one_connection(rig, serve):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    routes = {"/": lambda r: r.send(r.body), "/c": lambda r: r.wfile.write(head + chunks(r.body))}
    proxy = rig(serve(routes=routes))
    client = proxy.client()
    for url in (URL, URL + "c"):
        assert ask(client, url, "PUT", body=LARGE).body == LARGE
        client.sendall(request(url, "PUT", headers=CHUNKED) + chunks(LARGE))
        assert answer(client).body == LARGE
    assert len(proxy.dialled) == 1


def test_answers_without_a_body_keep_the_connection_in_step(rig, serve):
    routes = {
        "/204": lambda r: r.wfile.write(b"HTTP/1.1 204 No\r\n\r\n"),
        "/304": lambda r: r.wfile.write(b"HTTP/1.1 304 Same\r\nContent-Length: 5\r\n\r\n"),
        "/103": lambda r: (r.wfile.write(b"HTTP/1.1 103 Hints\r\n\r\n"), r.send(b"")),
    }
    client = rig(serve(routes=routes)).client()
    assert ask(client, URL, "HEAD").headers["Content-Length"] == "5"
    assert [ask(client, URL + path[1:]).status for path in routes] == [204, 304, 200]
    assert ask(client, URL).body == b"hello"


def test_client_that_expects_100_continue_gets_it_only_when_allowed(rig, serve):
    server, headers = serve(), {"Expect": "100-continue", "Content-Length": 2}
    proxy = rig(server)
    client = proxy.client()
    client.sendall(request(URL, "PUT", headers=headers))
    assert read_head(client).startswith(b"HTTP/1.1 100")
    client.sendall(b"hi")
    assert (answer(client).status, server.seen[0][3]) == (200, b"hi")
    client.sendall(request("http://other.test/", "PUT", headers=headers))
    assert read_head(client).startswith(b"HTTP/1.1 403")


def test_http_1_0_client_gets_no_chunks(rig, serve):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    client = rig(serve(replying(head + chunks(b"hello", 2)))).client()
    client.sendall(b"GET http://svc.test/ HTTP/1.0\r\n\r\n")
    assert read_all(client).endswith(b"\r\n\r\nhello")


def test_body_that_ends_with_the_connection_arrives_whole(rig, serve):
    assert rig(serve(replying(b"HTTP/1.0 200 OK\r\n\r\n" + LARGE))).get().body == LARGE


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"]
)
def test_answer_that_is_cut_short_looks_cut_short(rig, serve, rest):
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        rig(serve(replying(b"HTTP/1.1 200 OK\r\n" + rest))).get()


@pytest.mark.parametrize("data", [b"", b"nonsense\r\n\r\n", b"HTTP/1.1 101 Unasked\r\n\r\n"])
def test_server_that_gives_no_valid_answer_is_a_502(rig, serve, data):
    assert rig(serve(replying(data))).get().status == 502


def test_headers_for_the_proxy_stop_there(rig, serve):
    headers = {"Proxy-Authorization": "x", "Connection": "X-Hop", "X-Hop": "1", "X-End": "2"}
    rig(server := serve()).get(headers=headers)
    assert server.seen[0][2].keys() == ["Host", "X-End"]


def test_websocket_upgrade_becomes_a_tunnel(rig, serve):
    def switch(handler):
        head = b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        handler.wfile.write(head + b"first ")
        handler.wfile.write(handler.rfile.read(10))

    client = rig(serve(routes={"/": switch})).client()
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    client.sendall(request(URL, headers=upgrade) + b"early")
    assert b"Upgrade: websocket" in read_head(client)
    client.sendall(b" late")
    assert read_exactly(client, 16) == b"first early late"


def test_upgrade_to_http_2_is_not_offered(rig, serve):
    rig(server := serve()).get(headers={"Connection": "Upgrade", "Upgrade": "h2c"})
    assert server.seen[0][2]["Upgrade"] is None


def test_tunnel_carries_bulk_both_ways_and_then_a_half_close(rig, serve):
    client = rig(serve(Greeter), allow=["svc.test:7"]).tunnel("svc.test:7")
    assert read_exactly(client, 8) == b"welcome\n"
    threading.Thread(target=lambda: (client.sendall(LARGE), client.shutdown(1))).start()
    assert read_all(client) == LARGE


def test_client_that_half_closes_gets_every_answer(rig, serve):
    client = rig(serve()).client()
    client.sendall(request(URL) * 3)
    client.shutdown(socket.SHUT_WR)
    assert read_all(client).count(b"hello") == 3


@pytest.mark.parametrize("body", [b"", b"question"])
def test_server_learns_that_a_waiting_client_has_gone(rig, serve, body):
    events = queue.Queue()
    server = serve(scripted(lambda s: (events.put(read_head(s)), events.put(read_all(s)))))
    client = rig(server).client()
    client.sendall(request(URL, "POST", body=body))
    events.get(timeout=20)
    client.close()
    assert events.get(timeout=20) == body


def test_server_may_answer_while_it_reads_the_body(rig, serve):
    def echo(connection):
        read_head(connection)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n")
        for _ in range(2):
            connection.sendall(read_exactly(connection, 2))

    client = rig(serve(scripted(echo))).client()
    client.sendall(request(URL, "PUT", headers={"Content-Length": 4}))
    read_head(client)
    for part in (b"ab", b"cd"):
        client.sendall(part)
        assert read_exactly(client, 2) == part


@pytest.mark.lengthy
def test_early_refusal_of_an_upload_reaches_the_client(rig, serve):
    server = serve(replying(b"HTTP/1.1 413 Big\r\nContent-Length: 0\r\n\r\n"))
    client = rig(server).client()
    client.sendall(request(URL, "PUT", headers={"Content-Length": 1 << 30}))
    assert read_all(client).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("waits_for_request", [False, True])
def test_server_that_drops_an_idle_connection_causes_a_plain_hang_up(rig, serve, waits_for_request):
    def once(connection):
        read_head(connection)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        if waits_for_request:
            read_head(connection)

    client = rig(serve(scripted(once))).client()
    assert ask(client, URL).status == 200
    if waits_for_request:
        client.sendall(request(URL))
    assert read_all(client) == b""
