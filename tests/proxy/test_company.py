"""Chaining to the proxy that the host itself must use."""

import base64
import ssl

import pytest

from cerco.core.policy.addresses import parse_endpoint
from cerco.errors import UsageError
from cerco.proxy.company import CompanyProxies
from proxy.rig import PUBLIC, WAYS, ask, credential, read_all, read_exactly
from servers import Greeter, ProxyHandler

URL = "http://proxy.test:3128"
LOGIN = "Basic " + base64.b64encode(b"dev:p@ss-word").decode()


@pytest.fixture
def chained(rig, serve):
    """The rig, the company's proxy, and the name by which that finds `server`."""

    def start(server, scheme="http", **options):
        company = serve(ProxyHandler, tls="proxy.test" if scheme == "https" else None)
        target = f"svc.test:{server.port}"
        env = {"HTTPS_PROXY": f"{scheme}://dev:p%40ss-word@proxy.test:3128"}
        env |= options.pop("env", {})
        return rig(company, allow=[target, "svc.test"], env=env, **options), company, target

    return start


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_tunnel_goes_through_it_with_its_login(chained, serve, scheme, way):
    server = serve(tls="svc.test")
    proxy, company, target = chained(server, scheme)
    assert ask(proxy.tls(target, way=way)).body == b"hello"
    ((method, path, headers, _),) = company.seen
    assert (method, path, headers["Proxy-Authorization"]) == ("CONNECT", target, LOGIN)
    assert proxy.dialled == [(PUBLIC, 3128)]
    assert "Proxy-Authorization" not in server.seen[0][2]
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        proxy.tls(target, "other.test", way)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_server_first_protocol_and_half_close_survive_it(chained, serve, scheme):
    proxy, _, target = chained(serve(Greeter), scheme)
    client = proxy.tunnel(target)
    assert read_exactly(client, 8) == b"welcome\n"
    client.sendall(b"bye")
    client.shutdown(1)
    assert read_all(client) == b"bye"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_plain_http_goes_to_it_as_full_urls(chained, serve, scheme):
    proxy, company, _ = chained(serve(), scheme)
    client = proxy.tunnel("svc.test:80", "direct")
    assert [ask(client, "/a?b").status, ask(client, "/c").status] == [200, 200]
    assert [(each[1], each[2]["Proxy-Authorization"]) for each in company.seen] == [
        ("http://svc.test:80/a?b", LOGIN),
        ("http://svc.test:80/c", LOGIN),
    ]
    assert (ask(client, method="TRACE").status, len(company.seen)) == (405, 2)


def test_policy_is_applied_first(chained, serve):
    proxy, company, _ = chained(serve())
    assert (proxy.get("http://other.test/").status, proxy.looked_up) == (403, [])
    proxy.answers = [PUBLIC, "10.0.0.1"]
    assert (proxy.get().status, company.seen, proxy.dialled) == (403, [], [])


def test_https_proxy_needs_a_trusted_ca_which_any_ca_variable_gives(chained, serve, tmp_path):
    proxy, company, _ = chained(serve(), "https", env={"SSL_CERT_FILE": ""})
    response = proxy.get()
    assert (response.status, company.seen) == (502, [])
    assert b"SSL_CERT_FILE" in response.body and b"ss-word" not in response.body
    env = {"SSL_CERT_FILE": "", "NODE_EXTRA_CA_CERTS": str(tmp_path / "ca.pem")}
    assert chained(serve(), "https", env=env)[0].get().status == 200


def test_credential_passes_it_only_under_tls(chained, serve):
    server = serve(tls="svc.test")
    credentials = [credential(host=f"svc.test:{server.port}")]
    proxy, company, target = chained(server, env={"TOKEN": "canary-1"}, credentials=credentials)
    assert ask(proxy.tls(target, terminated=True)).status == 200
    assert server.seen[0][2]["Authorization"] == "Bearer canary-1"
    assert (proxy.get(f"http://{target}/").status, len(company.seen)) == (403, 1)


def test_its_refusal_is_passed_on_as_a_failure(rig, serve):
    proxy = rig(serve(), env={"HTTPS_PROXY": URL})
    response = ask(proxy.client(), "svc.test:443", "CONNECT")
    assert (response.status, b"proxy.test:3128 refused a tunnel" in response.body) == (502, True)


def test_exempt_loopback_and_fixed_hosts_are_dialled_directly(rig, serve):
    env = {"HTTP_PROXY": URL, "NO_PROXY": "svc.test"}
    proxy = rig(serve(), allow=["*.test", "localhost"], hosts={"db.test": "10.0.0.1"}, env=env)
    for host in ("svc.test", "localhost", "db.test", "other.test"):
        assert proxy.get(f"http://{host}/").status == 200
    assert [port for _, port in proxy.dialled] == [80, 80, 80, 3128]


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("svc.test", "a.svc.test", "asvc.test"),
        ("x.test, .svc.test", "svc.test", "other.test"),
        ("*.svc.test", "a.svc.test", "test"),
        ("svc.test:8443", "svc.test:8443", "svc.test"),
        ("192.0.2.0/24,???", "192.0.2.9", "192.0.3.9"),
        ("*", "svc.test", None),
    ],
)
def test_no_proxy_is_read_as_other_tools_read_it(no_proxy, exempt, proxied):
    proxies = CompanyProxies({"https_proxy": URL, "no_proxy": no_proxy})
    assert proxies.choose(parse_endpoint(exempt, 443), is_plain_http=False) is None
    assert not proxied or proxies.choose(parse_endpoint(proxied, 443), is_plain_http=False)


def test_each_kind_of_traffic_has_its_variable():
    proxies = CompanyProxies({"HTTP_PROXY": "plain.test:1", "HTTPS_PROXY": "secure.test:2"})
    endpoint = parse_endpoint("svc.test", 80)
    chosen = [proxies.choose(endpoint, is_plain_http=each) for each in (True, False)]
    assert [str(each.endpoint) for each in chosen] == ["plain.test:1", "secure.test:2"]


def test_unusable_variable_stops_the_run_without_showing_its_password():
    with pytest.raises(UsageError, match="HTTPS_PROXY") as caught:
        CompanyProxies({"HTTPS_PROXY": "socks5://dev:canary@proxy.test:1080"})
    assert "canary" not in str(caught.value)
