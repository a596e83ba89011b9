"""What holds whichever Ray is installed, shown with stand-ins for versions that behave worse."""

import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

import clusters
from cerco.cluster import ClusterError, node
from clusters import command_line, family, finish, named
from desk import wait_until
from servers import serving

STAND_IN = """
import contextlib, socket, subprocess, sys, urllib.request
def main():
    {body}
"""
RAYLET = "subprocess.Popen(['./raylet', '600'])"


def install_stand_in(desk, *lines):
    """A package named ray, whose command runs these lines."""
    site = desk.root / "site"
    desk.write(site / "ray/__init__.py", STAND_IN.format(body="\n    ".join(lines)))
    desk.write(site / "ray/util.py", "def get_node_ip_address(): pass")
    desk.write(site / "ray-2.999.dist-info/METADATA", "Name: ray\nVersion: 2.999\n")
    desk.write(site / "ray-2.999.dist-info/entry_points.txt", "[console_scripts]\nray = ray:main\n")
    shutil.copy(shutil.which("sleep"), desk.ws / "raylet")
    desk.env["PYTHONPATH"] = str(site)


def start_node(desk, *flags):
    clusters.require_no_network()
    return desk.start(desk.command("cluster", "node", *(flags or ["--port", "0"])))


@pytest.mark.cluster
def test_ray_start_can_neither_connect_nor_run_python(desk):
    with serving() as server:
        url = f"http://127.0.0.1:{server.server_address[1]}"
        install_stand_in(
            desk,
            f"with contextlib.suppress(OSError): urllib.request.urlopen({url!r})",
            "program = [sys.executable, '-c', 'open(\"ran\", \"w\")']",
            "with contextlib.suppress(OSError): subprocess.run(program)",
            f"if 'start' in sys.argv: {RAYLET}",
        )
        assert " in the cluster at " in start_node(desk).stderr.readline()
        assert not server.seen and not (desk.ws / "ran").exists()
        desk.host(sys.executable, "-c", "import ray; ray.main()")
        assert server.seen and (desk.ws / "ran").exists()


@pytest.mark.cluster
@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_ray_that_listens_beyond_loopback_is_stopped(desk, address):
    install_stand_in(
        desk,
        f"server = socket.create_server(({address!r}, 0))",
        "subprocess.Popen(['./raylet', '600'], pass_fds=[server.fileno()])",
    )
    process = start_node(desk)
    if address == "127.0.0.1":
        assert " in the cluster at " in process.stderr.readline()
    else:
        assert "Ray 2.999 listens beyond loopback" in finish(process)[1]
        assert "00000000" not in dict(clusters.listening())


@pytest.mark.cluster
def test_ray_that_finds_its_address_in_another_way_does_not_join(desk):
    with clusters.Node(desk.account, "0" * 64) as head:
        install_stand_in(desk, RAYLET)
        assert "a public resolver" in finish(start_node(desk, "--join", head.address))[1]


@pytest.mark.cluster
def test_ray_start_does_not_find_the_package_that_enables_its_client_server(desk):
    install_stand_in(desk, "import grpc")
    desk.write(desk.root / "site/grpc.py", "")
    assert "import of grpc halted" in finish(start_node(desk))[1]
    assert desk.host(sys.executable, "-c", "import ray; ray.main()").returncode == 0


@pytest.mark.cluster
def test_command_that_fails_is_quoted(desk):
    install_stand_in(desk, "sys.exit('No such option')")
    assert "Ray did not start: No such option" in finish(start_node(desk))[1]


@pytest.mark.cluster
@pytest.mark.parametrize("victims", ["node", "node and launcher", "launcher", "raylet"])
def test_nothing_outlives_a_killed_part_of_a_node(desk, victims):
    process = start_node(desk)
    assert " in the cluster at " in process.stderr.readline()
    members = family(process.pid)
    parts = {
        "node": [process.pid],
        "launcher": named(process.pid, r".* cerco\.cluster\.launcher "),
        "raylet": named(process.pid, r"\S*/raylet "),
    }
    clusters.kill(parts[name][0] for name in victims.split(" and "))
    assert finish(process)[0] == (-signal.SIGKILL if "node" in victims else 125)
    assert wait_until(lambda: not any(map(command_line, members)), clusters.SLOW_START)


@pytest.mark.cluster
def test_head_writes_a_private_token_and_its_jobs_keep_their_priority(desk):
    address = start_node(desk).stderr.readline().split()[-1]
    assert (desk.home / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
    results = clusters.run(desk, [{"id": 1, "command": "nice"}], "--address", address)[2]
    assert results["1"]["stdout"] == desk.host("nice").stdout


def test_ray_from_before_the_oldest_supported_is_refused(monkeypatch):
    node.check_version()
    monkeypatch.setattr(node.metadata, "version", lambda _: "2.9.3")
    with pytest.raises(ClusterError, match="too old"):
        node.check_version()


def test_no_private_name_of_ray_is_imported():
    for path in Path(node.__file__).parent.glob("*.py"):
        assert not re.search(r"\bray\._[a-z]", path.read_text()), path
