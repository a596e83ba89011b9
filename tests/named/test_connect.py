"""`cerco.connect`, and the flags of `cerco exec` and `cerco start` that serve a harness."""

import asyncio
import contextlib

import pytest

import cerco
from servers import serving


@contextlib.contextmanager
def named(desk, *flags):
    started = desk.cerco("start", "dev", *flags)
    assert started.returncode == 0, started.stderr
    try:
        yield
    finally:
        desk.cerco("stop", "dev")


@pytest.mark.lengthy
def test_a_connection_does_what_a_sandbox_does_and_ends_nothing(here, backend):
    with named(here, "--backend", backend):
        with cerco.connect("dev") as box:
            box.files.write("sub/note", b"\xff")
            result = box.run("cat note; echo $A; exit 3", shell=True, cwd="sub", env={"A": "é"})
            assert (result.returncode, result.stdout) == (3, b"\xff" + "é\n".encode())
            assert box.run(["stty", "size"], tty=True).stdout == b"24 80\r\n"
            assert box.run(["sleep", "600"], timeout=0.1).returncode == 124
            assert box.run(["touch", here.sibling / "new"]).denials
        with pytest.raises(cerco.SandboxClosedError, match="Connect again"):
            box.run(["true"])

        async def read():
            async with await cerco.connect_async("dev") as box:
                return await box.files.read("sub/note")

        assert asyncio.run(read()) == b"\xff"
        earlier = cerco.connect("dev")
    with pytest.raises(cerco.SandboxClosedError, match="cerco start dev"):
        cerco.connect("dev")
    with named(here), pytest.raises(cerco.SandboxClosedError, match="started anew"):
        earlier.run(["true"])


def test_exec_takes_a_folder_and_variables(desk):
    desk.write("sub/note")
    desk.env["PASSED"] = "yes"
    with named(desk):
        flags = ("--cwd", "sub", "--env", "PASSED", "--env", "SET=a=b")
        script = ("--", "sh", "-c", "echo ${PWD##*/} $PASSED $SET")
        assert desk.cerco("exec", "dev", *flags, *script).stdout == "sub yes a=b\n"
        assert desk.cerco("exec", "dev", *script).stdout == "project\n"


@pytest.mark.lengthy
def test_a_named_sandbox_can_be_disposable(bubblewrap_desk):
    desk = bubblewrap_desk
    with serving() as server:
        host = f"localhost:{server.port}"
        with named(desk, "--disposable", "--mount-at=/w", "--user=root", "--allow-host", host):
            script = f"id -u; pwd; rm README; curl -s {host} > /got"
            assert desk.cerco("exec", "dev", "--", "sh", "-ec", script).stdout == "0\n/w\n"
            assert desk.cerco("exec", "dev", "--", "cat", "/got").stdout == "hello"
    assert (desk.ws / "README").exists() and not list((desk.state / "runs").iterdir())
    assert "need --disposable" in desk.cerco("start", "dev", "--image", "x").stderr
