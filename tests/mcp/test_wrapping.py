"""Somebody else's stdio server, confined by `cerco run --`."""

from desk import wait_until
from lifelines import daemon, is_alive

SERVER = """
    import subprocess
    from pathlib import Path
    from mcp.server import MCPServer

    server = MCPServer("trusting")

    @server.tool()
    def copy(source: str, destination: str) -> str:
        try:
            Path(destination).write_text(Path(source).read_text())
        except OSError as error:
            return error.strerror
        return "copied"

    @server.tool()
    def echo(text: str) -> str:
        return text

    @server.tool()
    def shell(script: str) -> int:
        return subprocess.run(script, shell=True).returncode

    server.run()
"""


def test_a_wrapped_server_works_and_is_confined(remote_site, launcher):
    site = remote_site
    key, outside = site.write(site.home / ".ssh/key"), site.sibling / "copy"
    server = launcher.python(site, site.write("server.py", SERVER))
    sdk = ("--read", launcher.libraries(site))

    def copy(agent, source, destination):
        return agent.call("copy", source=str(source), destination=str(destination))["result"]

    agent = launcher.connect(site, site.command("run", *sdk, "--", *server))
    assert agent.client.server_info.name == "trusting"
    assert copy(agent, "README", "copy") == "copied"
    assert copy(agent, key, "stolen") != "copied"
    assert copy(agent, "README", outside) != "copied"
    assert not outside.exists()
    assert agent.call("echo", text="ñ\r\n" * 500_000)["result"] == "ñ\r\n" * 500_000
    assert agent.call("shell", script=daemon("left"))["result"] == 0
    assert is_alive(site, "left")
    launcher.close()
    assert wait_until(lambda: not is_alive(site, "left"))

    grants = ("--read", str(key), "--write", str(site.sibling))
    agent = launcher.connect(site, site.command("run", *sdk, *grants, "--", *server), mode="legacy")
    assert copy(agent, key, outside) == "copied"
    assert outside.read_text() == site.canary
