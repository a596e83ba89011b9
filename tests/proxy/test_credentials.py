"""The real value goes to its host, in allowed requests, and does not come back."""

import base64
import gzip
import ssl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.errors import PolicyError
from cerco.proxy.vault import Mask, Vault
from proxy.rig import WAYS, ask, credential, read_all, request

SECRET = "canary-0123456789"


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


@pytest.fixture
def guarded(rig, serve):
    """The rig, a client under its TLS, and the server."""

    def start(routes=None, way="connect", tls="svc.test", env=(), **options):
        server = serve(tls=tls, routes=routes)
        proxy = rig(server, env={"TOKEN": SECRET, **dict(env)}, credentials=[credential(**options)])
        return proxy, proxy.tls(way=way, terminated=True), server

    return start


@pytest.mark.parametrize(
    ("options", "sent", "name", "value"),
    [
        ({}, {}, "Authorization", f"Bearer {SECRET}"),
        ({}, {"Authorization": "Bearer theirs"}, "Authorization", f"Bearer {SECRET}"),
        ({}, {"Authorization": "token @"}, "Authorization", f"token {SECRET}"),
        ({}, {"Connection": "authorization"}, "Authorization", f"Bearer {SECRET}"),
        ({}, {"X-Api-Key": "@"}, "X-Api-Key", SECRET),
        ({"username": "dev"}, {}, "Authorization", basic(f"dev:{SECRET}")),
        ({"header": "X-Key"}, {"X-Key": "theirs"}, "X-Key", SECRET),
    ],
)
def test_secret_is_put_in_its_header(guarded, options, sent, name, value):
    proxy, client, server = guarded(**options)
    placeholder = proxy.services.vault.placeholders["TOKEN"]
    ask(client, headers={key: text.replace("@", placeholder) for key, text in sent.items()})
    assert server.seen[0][2].get_all(name) == [value]


def test_placeholder_is_filled_in_a_login_and_nowhere_else(guarded):
    proxy, client, server = guarded()
    mark = proxy.services.vault.placeholders["TOKEN"]
    headers = {"Authorization": basic(f"git:{mark}"), "X-Note": mark}
    ask(client, f"/{mark}", "POST", headers=headers, body=mark.encode())
    _, path, seen, body = server.seen[0]
    assert seen["Authorization"] == basic(f"git:{SECRET}")
    assert (path, seen["X-Note"], body) == (f"/{mark}", mark, mark.encode())


def test_methods_and_paths_are_judged_after_normalising(guarded):
    proxy, client, server = guarded(allow=["GET /repos/**"])
    assert ask(client, "/x/..//%72epos/./a?q=/../b").status == 200
    for method, path in [
        ("DELETE", "/repos/a"),
        ("GET", "/repos/../admin"),
        ("GET", "/repos/%2e%2e/admin"),
        ("GET", "/repos/..%2fadmin"),
        ("GET", "/repos/..;/admin"),
        ("GET", "/repos/a#/../../admin"),
        ("GET", "/repos/a?_method=DELETE"),
        ("GET", "https://svc.test/admin"),
    ]:
        response = ask(proxy.tls(terminated=True), path, method)
        assert (response.status, proxy.refused()) == (403, ["credentials.allow"]), path
        assert SECRET.encode() not in response.body
    assert [each[1] for each in server.seen] == ["/repos/a?q=/../b"]


def test_headers_that_override_the_method_are_dropped(guarded):
    _, client, server = guarded(allow=["GET /**"])
    ask(client, headers={"X-HTTP-Method-Override": "DELETE", "X_HTTP_Method_Override": "DELETE"})
    assert "DELETE" not in str(server.seen[0][2])


@pytest.mark.parametrize("way", WAYS)
def test_every_request_of_a_kept_alive_connection_is_judged(guarded, way):
    proxy, client, server = guarded(way=way, allow=["GET /a"])
    assert [ask(client, path).status for path in ("/a", "/a", "/b")] == [200, 200, 403]
    assert [each[2]["Authorization"] for each in server.seen] == [f"Bearer {SECRET}"] * 2
    assert len(proxy.dialled) == 1


def test_pipelined_requests_are_judged_one_by_one(guarded):
    _, client, server = guarded(allow=["* /a"])
    client.sendall(
        request("/a", "POST", body=request("/b")) + request("/a") + request("/b") + request("/a")
    )
    data = read_all(client)
    assert (data.count(b"HTTP/1.1 200"), data.count(b"HTTP/1.1 403")) == (2, 1)
    assert [each[:2] for each in server.seen] == [("POST", "/a"), ("GET", "/a")]


def test_host_header_cannot_take_the_secret_elsewhere(guarded):
    _, client, server = guarded()
    assert (ask(client, host="other.test").status, server.seen) == (403, [])


def test_plain_http_carries_a_secret_only_to_loopback(rig, serve):
    server, options = serve(), {"env": {"TOKEN": SECRET}, "credentials": [credential()]}
    for proxy in (rig(server, **options), rig(server, hosts={"svc.test": "10.0.0.1"}, **options)):
        assert (proxy.get().status, ask(proxy.tunnel()).status) == (403, 403)
        assert (set(proxy.refused()), server.seen) == ({"credentials.tls"}, [])
    assert rig(server, hosts={"svc.test": "127.0.0.1"}, **options).get().status == 200
    assert server.seen[0][2]["Authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize("options", [{"tls": "other.test"}, {"env": {"SSL_CERT_FILE": ""}}])
def test_server_without_a_valid_certificate_gets_nothing(guarded, options, capfd):
    _, client, server = guarded(**options)
    response = ask(client)
    assert (response.status, server.seen) == (502, [])
    assert SECRET not in response.body.decode() + capfd.readouterr().err


def test_tls_is_terminated_only_for_the_credentials_host(rig, serve):
    server = serve(tls="other.test")
    proxy = rig(server, allow=["other.test"], env={"TOKEN": SECRET}, credentials=[credential()])
    assert ask(proxy.tls("other.test", "other.test"), host="other.test").status == 200
    assert "Authorization" not in server.seen[0][2]
    with pytest.raises(ssl.SSLCertVerificationError):
        proxy.tls()


@pytest.mark.parametrize("options", [{}, {"username": "dev"}])
def test_echoed_secret_is_masked_in_the_head_and_across_chunks(guarded, options):
    def echo(handler):
        value = handler.headers["Authorization"].encode()
        head = b"HTTP/1.1 200 %s\r\nX-Echo: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
        handler.wfile.write(head % (value, value))
        for byte in value + b" canary":
            handler.wfile.write(b"1\r\n%c\r\n" % byte)
        handler.wfile.write(b"0\r\nX-Trailer: %s\r\n\r\n" % value)

    _, client, server = guarded({"/": echo}, **options)
    response = ask(client)
    scheme, token = server.seen[0][2]["Authorization"].split()
    masked = f"{scheme} {'*' * len(token)}"
    assert (response.reason, response.headers["X-Echo"]) == (masked, masked)
    assert response.body.decode() == f"{masked} canary"
    client.sendall(request(headers={"Connection": "close"}))
    assert token.encode() not in read_all(client)


def test_secret_of_an_earlier_request_is_masked_too(rig, serve):
    credentials = [credential(allow=["GET /a"]), credential("OTHER", allow=["GET /log"])]
    server = serve(tls="svc.test", routes={"/log": SECRET.encode()})
    proxy = rig(server, env={"TOKEN": SECRET, "OTHER": "another-one"}, credentials=credentials)
    assert ask(proxy.tls(terminated=True), "/log").body == b"*" * len(SECRET)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([SECRET, SECRET[:6], SECRET[6:], "c", "."])), st.integers(1, 40))
def test_masking_does_not_depend_on_where_chunks_end(parts, size):
    data, mask = "".join(parts).encode(), Mask([SECRET.encode()])
    fed = b"".join(mask.feed(data[at : at + size]) for at in range(0, len(data), size))
    assert fed + mask.finish() == data.replace(SECRET.encode(), b"*" * len(SECRET))


def test_trace_range_and_compression_do_not_bring_a_secret_back(guarded):
    packed = gzip.compress(SECRET.encode())
    routes = {"/packed": lambda r: r.send(packed, **{"Content-Encoding": "gzip"})}
    proxy, client, server = guarded(routes)
    ask(client, headers={"Range": "bytes=0-3", "Accept-Encoding": "gzip", "TE": "gzip"})
    seen = server.seen[0][2]
    assert (seen["Range"], seen["TE"], seen["Accept-Encoding"]) == (None, None, "identity")
    assert (ask(client, method="TRACE").status, len(server.seen)) == (403, 1)
    assert ask(proxy.tls(terminated=True), "/packed").status == 502


def test_large_bodies_pass_both_ways_under_terminated_tls(guarded):
    body = bytes(range(256)) * 20_000
    _, client, _ = guarded({"/": lambda r: r.send(r.body)})
    assert [ask(client, method="PUT", body=body).body == body for _ in range(2)] == [True, True]


def test_secret_that_no_header_can_carry_is_refused_and_not_shown():
    with pytest.raises(PolicyError) as caught:
        Vault([credential()], {"TOKEN": f"{SECRET}\r\nX: y"})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("user", ["a", "me", "dev"])
def test_secret_that_an_earlier_basic_login_brought_is_masked(guarded, user):
    login = basic(f"{user}:{SECRET}")
    _, client, _ = guarded({"/log": login.encode()})
    client.sendall(request("/log", headers={"Connection": "close"}))
    answer = read_all(client)
    assert b"Basic " in answer
    assert answer.count(b"*") >= 20
