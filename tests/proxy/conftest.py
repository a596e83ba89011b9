import contextlib
import json

import pytest

from cerco.core.linux import landlock
from proxy.rig import Rig
from servers import company_ca, serving


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(serving(*args, **options))


@pytest.fixture
def rig(tmp_path):
    """`rig(server, allow=[...])` starts a proxy in this process."""
    (tmp_path / "ca.pem").write_bytes(company_ca().pem)
    with contextlib.ExitStack() as stack:

        def start(server=None, *, env=(), **options):
            environ = {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), **dict(env)}
            return stack.enter_context(contextlib.closing(Rig(server, environ, **options)))

        yield start


@pytest.fixture
def policy():
    """`policy(desk, allow=[...])` gives the flags for it. Every name in `fixed` is 127.0.0.1."""

    def flags(desk, *, fixed=("svc.test", "other.test"), credentials=(), **network):
        network.setdefault("hosts", dict.fromkeys(fixed, "127.0.0.1"))
        content = json.dumps({"network": network, "credentials": credentials})
        desk.env["SSL_CERT_FILE"] = str(desk.write(desk.root / "ca.pem", company_ca().pem))
        for name in ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT"):
            desk.env[name] = desk.env["SSL_CERT_FILE"]
        is_weaker = desk.backend == "landlock" and not landlock.confines_to_proxy()
        weaker = ["--accept-weaker", "network"] if is_weaker else []
        return ["--policy", str(desk.write(desk.root / "policy.json", content)), *weaker]

    return flags
