"""A Go module proxy's redirect is followed by Cerco, and the host that it names stays closed."""

import http.client

import pytest

from cerco.core.policy.network import Network, parse_host_rule
from proxy.rig import credential

ARCHIVE = "/example.com/!big/@v/v1.0.0.zip"
SIGNED = "/bucket/big.zip?Signature=a%2Fb"
STORE = f"https://store.test:8443{SIGNED}"


class Registry:
    """It is svc.test. Every path of it redirects to `location`."""

    def __init__(self, rig, serve, location=STORE, **rules):
        def redirect(handler):
            handler.send(b"moved", 302, Location=location)

        self.proxy = serve(tls="svc.test", routes=dict.fromkeys((ARCHIVE, "/out"), redirect))
        self.store = serve(tls="store.test", routes={"/bucket/big.zip": b"archive"})
        self.rig = rig(self.proxy, **{"relayed": ["svc.test"], **rules})
        self.rig.ports[8443] = self.store
        self.client = http.client.HTTPConnection(*self.rig.address, timeout=60)

    def ask(self, url=f"http://svc.test:443{ARCHIVE}", method="GET", **options):
        self.client.request(method, url, **options)
        with self.client.getresponse() as answer:
            return answer.status, answer.read()


@pytest.fixture
def registry(rig, serve):
    made = []
    yield lambda *given, **rules: made.append(Registry(rig, serve, *given, **rules)) or made[-1]
    for each in made:
        each.client.close()


def test_the_archive_arrives_and_nothing_of_the_request_reaches_the_store(registry):
    go = registry()
    assert go.ask(headers={"X-Loot": "secret", "Cookie": "a=b"}) == (200, b"archive")
    ((method, path, headers, body),) = go.store.seen
    assert (method, path, dict(headers), body) == ("GET", SIGNED, {"Host": "store.test:8443"}, b"")
    assert go.rig.refused() == []


def test_the_store_stays_closed_even_to_the_same_client_and_url(registry):
    go = registry()
    assert go.ask()[0] == 200
    assert go.client.sock is None  # so the link to the store cannot be used again
    assert go.ask(STORE)[0] == 403
    assert (len(go.store.seen), go.rig.refused()) == (1, ["network"])


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/out", {}),
        (f"{ARCHIVE}?to=elsewhere", {}),
        (ARCHIVE, {"method": "POST"}),
        (ARCHIVE, {"body": b"data"}),
    ],
)
def test_only_a_plain_download_of_a_modules_file_is_followed(registry, path, options):
    go = registry()
    assert go.ask(f"http://svc.test:443{path}", **options) == (302, b"moved")
    assert go.store.seen == []


def test_no_other_host_has_its_redirects_followed(registry):
    assert registry(relayed=[]).ask(f"https://svc.test{ARCHIVE}") == (302, b"moved")


@pytest.mark.parametrize(
    ("location", "rules", "status"),
    [
        (STORE, {"deny": ["store.test"]}, 403),
        ("https://127.0.0.1:8443/bucket/big.zip", {}, 403),
        ("https://localhost:8443/bucket/big.zip", {}, 403),
        ("https://store.localhost:8443/bucket/big.zip", {}, 403),
        ("http://store.test:8443/bucket/big.zip", {}, 302),
        ("https://other.test:8443/bucket/big.zip", {}, 502),  # the certificate is another's
        ("https://*:8443/", {}, 502),
        ("https://[store/", {}, 502),
        (f"https://svc.test{ARCHIVE}", {}, 502),  # for ever
    ],
)
def test_a_redirect_is_held_to_denies_address_classes_and_tls(registry, location, rules, status):
    go = registry(location, **rules)
    assert (go.ask()[0], go.store.seen) == (status, [])


def test_a_ceiling_must_allow_the_store_too(registry):
    go = registry()
    dialler = go.rig.services.dialler
    for allowed, status in ((["svc.test"], 403), (["svc.test", "store.test:8443"], 200)):
        ceiling = Network(allow=tuple(map(parse_host_rule, allowed)), source="ceiling.toml")
        dialler.network = dialler.network._replace(ceiling=ceiling)
        assert go.ask()[0] == status


def test_a_mirrors_credential_goes_to_it_under_tls_and_not_to_the_store(registry):
    go = registry(credentials=[credential()], env={"TOKEN": "a-long-secret"})
    assert go.ask() == (200, b"archive")
    assert go.proxy.seen[0][2]["Authorization"] == "Bearer a-long-secret"
    assert "Authorization" not in go.store.seen[0][2]
