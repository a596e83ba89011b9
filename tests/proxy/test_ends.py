"""A connection's end is passed on as what it was, so that cut data never looks whole."""

import contextlib
import os
import queue
import socket
import threading

import pytest

from cerco.proxy import stream
from cerco.proxy.published import PublishedConnection
from desk import wait_until
from proxy.rig import WAYS, credential, end, read_all, read_exactly, read_head, request, to_the_end
from servers import company_ca, free_port, scripted

# The larger one goes through `splice`, and is more than the sockets' buffers hold.
SIZES = (5, 3 << 20)
UNFRAMED = b"HTTP/1.1 200 OK\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"
SWITCHED = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


@pytest.fixture(params=["at once", "on closing"], autouse=True)
def way_of_resetting(request, monkeypatch):
    """Only Linux can reset a connection that is still open."""
    if request.param == "on closing":
        monkeypatch.setattr(stream, "_disconnect", lambda _: False)


def saying(data, how, after=lambda _: None):
    def script(connection):
        after(connection)
        connection.sendall(data)
        end(connection, how)

    return scripted(script)


def opened(proxy, way, server):
    if way != "published":
        return proxy.tunnel("svc.test:7", way)
    listener = socket.create_server(("127.0.0.1", 0))
    proxy.listeners.accept(
        listener, lambda each: PublishedConnection(each, server.port, socket.socket)
    )
    return proxy.client(listener.getsockname())


@pytest.mark.parametrize("how", ["reset", "clean"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("way", [*WAYS, "published"])
def test_tunnel_passes_on_the_servers_data_and_then_its_end(rig, serve, way, size, how):
    data = os.urandom(size)
    server = serve(saying(data, how, after=lambda connection: connection.recv(1)))
    client = opened(rig(server, allow=["svc.test:7"]), way, server)
    client.sendall(b"\0")
    assert to_the_end(client) == (data, how)


@pytest.mark.parametrize("how", ["reset", "clean"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("way", [*WAYS, "published"])
def test_tunnel_passes_on_the_clients_data_and_then_its_end(rig, serve, way, size, how):
    data, heard = bytes(size), queue.Queue()
    server = serve(scripted(lambda connection: heard.put(to_the_end(connection))))
    client = opened(rig(server, allow=["svc.test:7"]), way, server)
    client.sendall(data)
    end(client, how)
    assert heard.get(timeout=30) == (data, how)


def test_reset_that_a_sender_met_first_is_not_lost_on_the_receiver():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer, ours = socket.create_connection(listener.getsockname()), listener.accept()[0]
    peer.sendall(b"half")
    end(peer, "reset")
    with ours:
        assert wait_until(lambda: ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\7")
        connection = stream.Stream(ours)
        with pytest.raises(ConnectionResetError):
            connection.send(b"more")
        assert connection.receive() == b"half"
        with pytest.raises(ConnectionResetError):
            connection.receive()


@pytest.mark.parametrize("how", ["reset", "clean"])
@pytest.mark.parametrize("head", [UNFRAMED, SWITCHED], ids=["unframed", "upgraded"])
def test_http_answer_without_a_length_ends_as_the_server_ended_it(rig, serve, head, how):
    client = rig(serve(saying(head + b"half", how, after=read_head))).client()
    client.sendall(b"GET http://svc.test/ HTTP/1.0\r\nUpgrade: websocket\r\n\r\n")
    data, ending = to_the_end(client)
    assert (data[-8:], ending) == (b"\r\n\r\nhalf", how)


@pytest.mark.parametrize("how", ["reset", "clean"])
def test_chunks_that_stop_short_do_not_look_whole_to_a_client_without_chunks(rig, serve, how):
    client = rig(serve(saying(CHUNKED, how, after=read_head))).client()
    client.sendall(b"GET http://svc.test/ HTTP/1.0\r\n\r\n")
    data, ending = to_the_end(client)
    assert (data[-4:], ending) == (b"half", "reset")


def test_upload_that_the_client_breaks_off_is_reset_for_the_server(rig, serve):
    heard, has_begun = queue.Queue(), threading.Event()

    def listen(connection):
        read_head(connection), read_exactly(connection, 4), has_begun.set()
        heard.put(to_the_end(connection)[1])

    client = rig(serve(scripted(listen))).client()
    client.sendall(request("http://svc.test/", "PUT", headers={"Content-Length": 9}) + b"half")
    assert has_begun.wait(30)
    end(client, "reset")
    assert heard.get(timeout=30) == "reset"


@pytest.mark.lengthy
@pytest.mark.parametrize("how", ["reset", "no alert", "clean"])
@pytest.mark.parametrize("head", [UNFRAMED, SWITCHED], ids=["unframed", "upgraded"])
def test_inspected_tls_ends_as_the_server_ended_it(rig, serve, head, how):
    def answer(connection):
        secure = company_ca().server_context("svc.test").wrap_socket(connection, True)
        read_head(secure)
        secure.sendall(head + b"half")
        if how == "clean":
            with contextlib.suppress(OSError):
                secure.unwrap()
        end(secure, how)

    proxy = rig(serve(scripted(answer)), credentials=[credential()], env={"TOKEN": "s3cret-value"})
    client = proxy.tls(terminated=True)
    client.sendall(request(headers={"Upgrade": "websocket"}))
    assert read_head(client).startswith(head[:12])
    assert read_exactly(client, 4) == b"half"
    # Beneath TLS, since Python's versions differ in what they make of a bad end.
    with socket.socket(fileno=os.dup(client.fileno())) as raw:
        raw.settimeout(30)
        alert, ending = to_the_end(raw)
    assert (bool(alert), ending) == (how == "clean", "reset" if how == "reset" else "clean")


def test_closing_the_proxy_resets_what_is_still_under_way(rig, serve):
    heard = queue.Queue()

    def listen(connection):
        connection.sendall(b"half")
        heard.put(to_the_end(connection))

    proxy = rig(serve(scripted(listen)), allow=["svc.test:7"])
    busy, done = proxy.tunnel("svc.test:7"), proxy.tunnel("svc.test:7")
    assert read_exactly(busy, 4) == read_exactly(done, 4) == b"half"
    done.sendall(b"whole")
    done.close()
    proxy.listeners.close()
    proxy._is_closed = True
    assert to_the_end(busy) == (b"", "reset")
    assert {heard.get(timeout=30), heard.get(timeout=30)} == {(b"", "reset"), (b"whole", "clean")}


@pytest.mark.parametrize("way", ["direct", "published"])
def test_server_that_cannot_be_reached_is_not_an_empty_answer(rig, way):
    nobody = type("Server", (), {"port": free_port()})
    with pytest.raises(ConnectionResetError):
        read_all(opened(rig(allow=["svc.test:7"]), way, nobody))
