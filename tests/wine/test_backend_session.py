"""The token backend behind `Sandbox`. Wine fails the proof, so this process goes without it."""

import contextlib
import socket
import sys

import pytest

import cerco
from cerco.api import first_use_proof

PYTHON = [sys.executable, "-I", "-S", "-c"]
WEAKER = ["files.write", "credentials", "network"]


@pytest.fixture
def options(inside, monkeypatch):
    monkeypatch.setattr(first_use_proof, "require", lambda *_: None)
    return {"backend": "windows-token", "accept_weaker": WEAKER}


def test_it_needs_its_gaps_accepted(options):
    with pytest.raises(cerco.CercoError, match=r"--accept-weaker files\.write,credentials,network"):
        cerco.Sandbox(backend="windows-token")


@pytest.mark.parametrize("mode", ["learn", "permissive"])
def test_a_mode_that_it_lacks_is_refused(options, mode):
    with pytest.raises(cerco.CercoError, match="--mode enforce"):
        cerco.Sandbox(mode=mode, **options)


def test_timeout_ends_a_daemon_too_and_the_sandbox_goes_on(options):
    with socket.create_server(("127.0.0.1", 0)) as server, cerco.Sandbox(**options) as box:
        server.settimeout(120)
        hold = f"import socket; socket.create_connection({server.getsockname()}).recv(1)"
        parent = f"import subprocess; subprocess.run({[*PYTHON, hold]!r}, creationflags=8)"
        process = box.popen([*PYTHON, parent], timeout=6)
        with server.accept()[0] as line:
            assert (process.wait(120), process.limit_hit) == (124, "timeout")
            line.settimeout(120)
            with contextlib.suppress(ConnectionResetError):
                assert line.recv(1) == b""
        assert box.run("exit 3", shell=True).returncode == 3


def test_private_display_needs_no_x_server(options):
    policy = cerco.Policy(ui={"display": "private"})
    assert cerco.run("exit 3", shell=True, policy=policy, **options).returncode == 3
