"""An allowed name leads only where it should. Nothing here leaves loopback."""

import ssl

import pytest

from proxy.rig import BROKEN_OFF, PUBLIC, WAYS, ask, read_all, read_exactly, request, to_the_end
from servers import Greeter, scripted

INNER = """127.0.0.1 127.9.9.9 ::1 0.0.0.0 :: 10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 fd00::1
    169.254.0.1 fe80::1 169.254.169.254 fd00:ec2::254 ::ffff:127.0.0.1 ::ffff:169.254.169.254
    64:ff9b::a00:1 2002:7f00:1::""".split()  # noqa: SIM905


@pytest.mark.parametrize("way", WAYS)
def test_name_is_resolved_once_and_the_checked_address_is_dialled(rig, serve, way):
    proxy = rig(serve(routes={"/": lambda r: (r.send(b"hi"), r.connection.close())}))
    client = proxy.tunnel("svc.test:80", way)
    assert ask(client, "/first").body == b"hello"
    proxy.answers = ["127.0.0.1"]
    assert ask(client).body == b"hi"
    assert (proxy.looked_up, proxy.dialled) == (["svc.test"], [(PUBLIC, 80)])
    assert proxy.get().status == 403


def test_name_that_leads_inward_is_refused_even_under_a_star(rig):
    proxy = rig(allow=["svc.test", "*"])
    for address in INNER:
        proxy.answers = [address]
        literal = f"[{address}]" if ":" in address else address
        statuses = proxy.get().status, proxy.get(f"http://{literal}/").status
        assert statuses == (403, 403), address
        assert set(proxy.refused()) == {"network.addresses"}
    assert proxy.dialled == []


@pytest.mark.parametrize("address", ["127.0.0.1", "10.0.0.1", "169.254.0.1"])
def test_inner_address_is_dialled_once_granted_or_fixed(rig, serve, address):
    granted = rig(serve(), allow=["svc.test", address], answers=[address])
    fixed = rig(serve(), hosts={"svc.test": address})
    for proxy in (granted, fixed):
        assert (proxy.get().body, proxy.dialled) == (b"hello", [(address, 80)])
    assert fixed.looked_up == []


def test_only_the_allowed_addresses_of_a_mixed_answer_are_tried(rig):
    proxy = rig(deny=["1.2.3.5"], answers=["10.0.0.1", PUBLIC, "1.2.3.5", "1.2.3.6", "::1"])
    assert proxy.get().status == 502
    assert proxy.dialled == [(PUBLIC, 80), ("1.2.3.6", 80)]


def test_name_that_is_not_allowed_is_never_looked_up(rig):
    proxy = rig(allow=["*.svc.test"], deny=["admin.svc.test"])
    for target in ("other.test:80", "admin.svc.test:80", "a.svc.test:81"):
        assert proxy.get(f"http://{target}/").status == 403
        assert ask(proxy.client(), target, "CONNECT", target).status == 403
        assert b"hello" not in to_the_end(proxy.tunnel(target, "direct"))[0]
    client = proxy.client()
    client.sendall(b"\5\1\0\5\1\0\3\x0aother.test\0\x50")
    assert read_all(client)[:4] == b"\5\0\5\2"
    assert (proxy.looked_up, proxy.dialled) == ([], [])


def test_unknown_name_is_a_failure_and_not_a_denial(rig):
    proxy = rig(answers=[])
    assert (proxy.get().status, proxy.refused()) == (502, [])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("port", [80, 443, 8443])
def test_tls_server_name_must_be_the_allowed_one(rig, serve, way, port):
    target = f"svc.test:{port}"
    proxy = rig(serve(tls="svc.test"), allow=[target, "other.test"])
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        proxy.tls(target, "other.test", way)
    assert proxy.refused() == ["network.names"]
    assert ask(proxy.tls(target, "SVC.test", way)).body == b"hello"


def test_tls_without_a_server_name_is_refused_only_on_web_ports(rig, serve):
    proxy = rig(serve(tls="svc.test"), allow=["svc.test", "svc.test:8443"])
    with pytest.raises(ssl.SSLError):
        proxy.tls(name=None)
    assert ask(proxy.tls("svc.test:8443", None)).body == b"hello"


def test_address_may_be_asked_for_any_name_but_a_denied_one(rig, serve):
    proxy = rig(serve(tls="svc.test"), allow=[PUBLIC], deny=["admin.test"])
    assert ask(proxy.tls(PUBLIC)).body == b"hello"
    with pytest.raises(ssl.SSLError):
        proxy.tls(PUBLIC, "admin.test")
    assert proxy.refused() == ["network.deny"]


@pytest.mark.parametrize("way", [*WAYS, "proxy"])
@pytest.mark.parametrize("port", [80, 443, 8080])
def test_host_header_is_checked_on_every_request(rig, serve, way, port):
    target, server = f"svc.test:{port}", serve()
    proxy = rig(server, allow=[target])
    client = proxy.client() if way == "proxy" else proxy.tunnel(target, way)
    path = f"http://{target}/" if way == "proxy" else "/"
    statuses = [ask(client, path, host=host).status for host in (target, "SVC.test.", "other.test")]
    assert (statuses, len(server.seen)) == ([200, 200, 403], 2)
    assert proxy.refused() == ["network.names"]


@pytest.mark.parametrize(
    "data",
    [
        request("http://other.test/"),
        request(host="sv\xadc.test"),
        request(host="svc.test@other.test"),
        request(headers={"host": "other.test"}),
        request("other.test:443", "CONNECT"),
        b"\r\n" + request(host="other.test"),
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    ],
)
def test_other_ways_to_name_another_host_are_refused(rig, serve, data):
    server = serve()
    client = rig(server).tunnel("svc.test:80")
    client.sendall(data)
    assert (read_all(client)[:10], server.seen) == (b"HTTP/1.1 4", [])


def test_each_url_of_a_kept_alive_proxy_connection_is_judged(rig, serve):
    proxy = rig(serve(), allow=["svc.test", "other.test"])
    client, hosts = proxy.client(), ("svc.test", "svc.test", "other.test", "third.test")
    assert [ask(client, f"http://{h}/", host=h).status for h in hosts] == [200, 200, 200, 403]
    assert (proxy.looked_up, len(proxy.dialled)) == (["svc.test", "other.test"], 2)


def test_ssh_on_a_web_port_passes_only_to_an_ssh_server(rig, serve):
    ssh = serve(scripted(lambda s: (s.sendall(b"SSH-2.0-b\r\n"), s.sendall(s.recv(99)))))
    client = rig(ssh).tunnel()
    client.sendall(b"SSH-2.0-a\r\n")
    assert read_exactly(client, 22) == b"SSH-2.0-b\r\nSSH-2.0-a\r\n"
    proxy = rig(serve(Greeter))
    client = proxy.tunnel()
    client.sendall(b"SSH-2.0-a")
    assert to_the_end(client) in [(b"", end) for end in BROKEN_OFF]
    assert proxy.refused() == ["network.names"]
