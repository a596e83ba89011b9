"""`peers`: what scripts/test-peers installed. `offline`: a desk with only loopback."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from agents.models import Model
from agents.vendors import ANY_HOST, Subscription, answer_as_any_host
from desk import PATIENCE
from servers import company_ca, serving

AGENT_PATIENCE = 300
OFFLINE = Path(__file__).parents[2] / "scripts/offline"
# Gives the test the namespace's port 443, and becomes the command.
HAND_OVER = """
import os, socket, sys
with socket.socket(fileno=int(sys.argv[1])) as test:
    with socket.create_server(("127.0.0.1", 443)) as listener:
        socket.send_fds(test, [b"!"], [listener.fileno()])
os.execvp(sys.argv[2], sys.argv[2:])
"""


@pytest.fixture(scope="session")
def peers():
    cache = os.environ.get("CERCO_PEERS_CACHE")
    if not cache:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("scripts/test-peers runs this")
    return Path(cache)


class Offline:
    """Presets allow the vendors' hosts, so their agents run only where no packet can leave."""

    def __init__(self, desk):
        self.desk = desk
        answer_as_any_host()
        self._script = desk.write(desk.root / "offline", OFFLINE.read_bytes())  # for any account
        desk.env["SSL_CERT_FILE"] = str(desk.write(desk.root / "ca.pem", company_ca().pem))

    @contextlib.contextmanager
    def start(self, argv, *, host="model.test", commands=(), vendor=None, **options):
        """The process, and the model that answers as `host` at its 127.0.0.1:443.

        With a `vendor`, that answers first, and as any host.
        """
        ours, theirs = socket.socketpair()
        with ours, theirs:
            wrapper = ["/usr/bin/python3", "-I", "-c", HAND_OVER, str(theirs.fileno())]
            process = self.desk.start(
                ["sh", self._script, *wrapper, *argv], pass_fds=[theirs.fileno()], **options
            )
            theirs.close()
            ours.settimeout(PATIENCE)
            descriptors = socket.recv_fds(ours, 1, 1)[1]
        assert descriptors, process.communicate()[1]
        handler, listener = Subscription if vendor else Model, socket.socket(fileno=descriptors[0])
        with serving(handler, tls=ANY_HOST if vendor else host, listener=listener) as model:
            model.vendor = vendor
            model.commands = list(commands)
            yield process, model

    def run(self, argv, **options):
        with self.start(argv, **options) as (process, model):
            stdout, stderr = process.communicate("", AGENT_PATIENCE)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr), model.seen


@pytest.fixture
def offline():
    """`offline(desk)` runs commands there."""
    return Offline


@pytest.fixture
def own_desk(desk, need):
    """This user, and the backend that the presets need."""
    need("bwrap")
    desk.backend = "bubblewrap"
    return desk
