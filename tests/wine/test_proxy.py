"""The proxy's own tests, on Windows sockets, and what only Windows needs."""

import socket

import pytest

from cerco.errors import SandboxError
from cerco.proxy.certificates import Roots
from cerco.proxy.proxy import Proxy
from proxy.conftest import rig, serve  # noqa: F401
from proxy.rig import credential, network
from proxy.test_company import *  # noqa: F403
from proxy.test_credentials import *  # noqa: F403
from proxy.test_detours import *  # noqa: F403
from proxy.test_http import *  # noqa: F403
from proxy.test_robustness import *  # noqa: F403

# It makes thousands of connections, and nothing in it depends on the system.
del test_denials_take_bounded_room_and_are_all_counted  # noqa: F821


def test_proxy_takes_the_first_free_port_and_shares_it_with_nobody():
    first, second = (Proxy(network(), {}, print) for _ in range(2))
    taken = first.listen_on_host()
    with pytest.raises(SandboxError, match="no free port"):
        second.listen_on_host([taken])
    assert second.listen_on_host([taken, 0]) != taken
    first.close()
    second.close()
    socket.create_server(("127.0.0.1", taken)).close()


def test_roots_come_from_the_systems_store_and_are_named_by_windows_paths():
    assert Roots({}).certificates()
    proxy = Proxy(network(credentials=[credential()]), {"TOKEN": "a-made-up-secret"}, print)
    assert proxy.variables("/C:/a b")["SSL_CERT_FILE"] == "C:\\a b\\ca-bundle.pem"
    proxy.close()
