"""A sandbox with no network rule names the hosts that it refuses, and can be given one."""

import threading

import pytest

import cerco
from servers import serving

POLICY = 'version = 1\n[network.hosts]\n"svc.test" = "127.0.0.1"\n'
WAYS = {"by the proxy": "", "by DNS": "--noproxy '*'"}


@pytest.mark.lengthy
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_refused_host_is_named_and_an_approval_needs_no_restart(here, need, way):
    here.write("cerco.toml", POLICY)
    assert here.cerco("trust", "--yes").returncode == 0
    with serving() as server, cerco.Sandbox(backend="bubblewrap") as box:
        fetch = f"{need('curl')} -sf {way} http://svc.test:{server.port}/"
        refused = box.run(fetch, shell=True, timeout=20)
        assert (refused.returncode in (6, 22), server.seen) == (True, [])
        assert {each.target.partition(":")[0] for each in refused.denials} == {"svc.test"}
        asked = box.run(
            f"cerco request connect svc.test:{server.port} --why a --wait 0", shell=True
        )
        identifier = asked.stdout.decode().split("request ")[1].split(",")[0]
        assert here.cerco("approve", identifier, "--sandbox").returncode == 0
        assert box.run(fetch, shell=True, timeout=20).stdout == b"hello"


def test_own_server_is_reached_under_each_of_its_names(bubblewrap_desk):
    code = """
        import http.server, threading, urllib.request
        server = http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("localhost", "127.0.0.1", "0.0.0.0"):
            print(urllib.request.urlopen(f"http://{name}:{server.server_port}/README").status)
    """
    assert bubblewrap_desk.python(code).stdout.split() == ["200"] * 3


def test_proxy_does_not_start_until_it_is_needed(here):
    earlier = set(threading.enumerate())
    with cerco.Sandbox(backend="bubblewrap") as box:
        box.run(["true"], check=True)
        assert "cerco-egress" not in [each.name for each in set(threading.enumerate()) - earlier]
