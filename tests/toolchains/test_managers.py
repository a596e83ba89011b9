"""What real version managers and installers put on PATH runs inside, and is the same program."""

import pytest

from toolchains import packages

pytestmark = pytest.mark.toolchains


def stand_in_for_node(desk, prefix, version):
    """It needs a file of its installation."""
    desk.write(prefix / "lib/version", f"{version}\n")
    script = '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/../lib/version"\n'
    desk.write(prefix / "bin/node", script).chmod(0o755)


def take_environment(shop, script):
    lines = shop.on_host(f"{{ {script}\n}} >&2; env -0").split("\0")[:-1]
    shop.desk.env |= dict(line.split("=", 1) for line in lines)


@pytest.mark.parametrize("folder", ["home/.local/share/fnm", "fnm"])
def test_fnm(shop, folder):
    d = shop.desk
    shop.need("fnm")
    d.env |= {"FNM_DIR": str(d.root / folder), "XDG_RUNTIME_DIR": str(d.root / "run")}
    for version in ("v8.0.0", "v9.0.0"):
        stand_in_for_node(d, d.root / folder / f"node-versions/{version}/installation", version)
    take_environment(shop, 'eval "$(fnm env --shell bash)"; fnm use 9')
    assert shop.inside("node") == "v9.0.0\n"


@pytest.mark.parametrize("way", ["activate bash --shims", "env --shell bash"])
def test_mise(shop, way):
    d = shop.desk
    shop.need("mise")
    d.env["MISE_OFFLINE"] = "1"
    for version in ("8.0.0", "9.0.0"):
        stand_in_for_node(d, d.home / f".local/share/mise/installs/node/{version}", version)
    d.write(d.home / ".config/mise/config.toml", f'tools.node = "8.0.0"\nenv.A = "{d.canary}"')
    take_environment(shop, f'mise reshim; eval "$(mise {way})"')
    assert shop.inside("node; mise exec -- printenv A || true") == "8.0.0\n"
    d.write(d.ws.parent / ".tool-versions", "node 9.0.0\n")
    assert shop.inside("mise exec -- node") == "9.0.0\n"


@pytest.mark.parametrize(
    "install", ["uv tool install --offline", "pipx install --pip-args=--no-index"]
)
def test_a_tool_in_an_environment_of_its_own(shop, install):
    d = shop.desk
    shop.need(install.split()[0])
    wheel = d.write(d.root / "old-1-py3-none-any.whl", packages.wheel("old"))
    d.env |= {"PATH": f"{d.home}/.local/bin:{d.env['PATH']}", "PIP_NO_INDEX": "1"}
    shop.on_host(f"{install} {wheel}")
    assert shop.inside("old") == "old ran\n"
