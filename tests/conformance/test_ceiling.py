"""The ceiling, and the floor of permissive mode, in real sandboxes."""

import json
from pathlib import Path

import pytest

from desk import Desk
from servers import serving

LAUNCHER = """
import functools, os, runpy
main = runpy.run_path({launcher!r})
from cerco.core.policy.loader import ceiling, resolve, sources
sources.CEILING_FILE, ceiling.ADMINISTRATOR = {file!r}, os.getuid()
if {floor!r}:
    real = resolve.load_perimeter
    resolve.load_perimeter = lambda *args, **options: real(*args, **options | dict(permissive=True))
from cerco.cli import main
main()
"""


@pytest.fixture
def capped(accounts, backend):
    """`capped(text)` gives a desk whose Cerco finds that ceiling."""
    account = accounts("user")
    with Desk(account, backend) as desk:

        def install(text, *, floor=False):
            file = desk.root / "etc/ceiling.toml"
            desk.write(file, text).chmod(0o644)
            file.parent.chmod(0o755)
            code = LAUNCHER.format(launcher=account.launcher, file=str(file), floor=floor)
            launcher = desk.write(desk.root / "launch.py", code)
            desk.account = account._replace(launcher=str(launcher))
            return desk

        yield install


def test_run_goes_on_with_the_intersection(capped):
    desk = capped('[files]\nwrite = [".", "~/code/other/out"]')
    (desk.sibling / "out").mkdir()
    desk.sh("touch a ../other/out/b ../other/c", "--write", "../other")
    assert (desk.ws / "a").exists() and (desk.sibling / "out/b").exists()
    assert not (desk.sibling / "c").exists()


def test_deny_holds_whatever_is_granted_or_accepted(capped):
    desk = capped('[files]\ndeny = ["vault", "sub/*.pem"]')
    desk.write("vault/key"), desk.write("sub/a.pem")
    flags = ("--deny", "vault", "--read", "vault/key", "--accept-weaker", "files.deny,files.globs")
    assert desk.sh("cat vault/key sub/a.pem README", *flags).stdout == "hello\n"


def test_strict_ceiling_starts_and_hides_the_home_folder(capped):
    desk = capped('extends = ["strict"]')
    assert desk.sh("touch a; cat ../other/notes.txt README").stdout == "hello\n"
    assert (desk.ws / "a").exists()


@pytest.mark.parametrize("mode", ["enforce", "permissive"])
@pytest.mark.parametrize("backend", ["landlock"], indirect=True)
def test_without_namespaces_the_ceiling_limits_hosts_in_every_mode(capped, need, mode):
    with serving() as allowed, serving() as other:
        desk = capped(f'[network]\nallow = ["localhost:{allowed.port}"]')
        urls = " ".join(f"http://localhost:{each.port}" for each in (allowed, other))
        flags = [f"--allow-host=localhost:{each.port}" for each in (allowed, other)]
        result = desk.sh(f"{need('curl')} -s {urls}", "--mode", mode, *flags)
    assert (result.stdout, other.seen) == ("hello", [])


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_host_beyond_the_ceiling_is_not_reached(capped, need):
    with serving() as allowed, serving() as other:
        hosts = [f"localhost:{each.port}" for each in (allowed, other)]
        desk = capped(f'[network]\nallow = ["{hosts[0]}"]')
        curl = f"{need('curl')} -so /dev/null -w '%{{http_code}} ' http://"
        flags = [f"--allow-host={host}" for host in hosts]
        script = "; ".join(curl + host for host in hosts) + "; true"
        codes = desk.sh(script, *flags).stdout.split()
    assert codes[0] == "200" and codes[1] in ("000", "403")


@pytest.mark.parametrize("backend", ["landlock"], indirect=True)
def test_explain_names_it_and_a_loose_file_stops_the_run(capped):
    desk = capped('[files]\nwrite = ["."]')
    answer = json.loads(desk.cerco("explain", "write", "../other", "--json").stdout)
    assert (answer["rule"], answer["suggestion"]) == ("ceiling", None)
    assert answer["source"] in desk.cerco("policy", "show", "--write", "../other").stdout
    Path(answer["source"]).chmod(0o666)
    assert desk.cerco("run", "--", "true").returncode == 125


def test_floor_allows_all_but_the_protections_and_the_ceiling(capped):
    desk = capped('[files]\ndeny = ["~/private"]', floor=True)
    desk.write(desk.home / ".ssh/key"), desk.write(desk.home / "private/diary")
    script = "touch ../other/a; echo x > .mcp.json; cat ~/.ssh/key ~/private/diary README"
    assert desk.sh(script, "--deny", "README").stdout == "hello\n"
    assert (desk.sibling / "a").exists() and not (desk.ws / ".mcp.json").exists()
