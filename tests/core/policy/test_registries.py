"""`network.registries`: hosts come from the user's tools and settings, never the workspace's."""

import json
import os
import shutil
import sys
import tomllib
from ipaddress import ip_address

import pytest

from cerco import Policy, PolicyError
from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.loader.registries.registry import hosts_of
from cerco.core.policy.network import decide_address

MIRROR, PLANTED = "https://mirror.test", "https://planted.test"
# For each tool: its settings in the home folder, their form, and a variable that moves them.
SETTINGS = {
    "pip": (".config/pip/pip.conf", "[global]\nindex-url = {}\n", "PIP_CONFIG_FILE"),
    "npm": (".npmrc", "registry={}\n", "NPM_CONFIG_USERCONFIG"),
    "cargo": (".cargo/config.toml", '[registries.own]\nindex = "sparse+{}/"\n', "CARGO_HOME"),
    "go": (".config/go/env", "GOPROXY={}\nGOSUMDB=off\n", "GOENV"),
}


def load(lab, tool, **sections):
    return lab.load(Policy(network={"registries": [tool]}, **sections))


def hosts(perimeter):
    return [rule.written for rule in perimeter.network.allow]


def installed(lab, tool):
    path = shutil.which(tool) or pytest.skip(f"{tool} is not installed")
    lab.env["PATH"] += ":" + os.path.dirname(path)
    return path


def configure(lab, tool, url=MIRROR):
    if tool == "go":
        installed(lab, "go")  # it reads its own settings
    file, form, _ = SETTINGS[tool]
    return lab.write(lab.home / file, form.format(url))


def plant(lab, path):
    """A program that leaves a mark if it is run."""
    lab.write(path, f"#!/bin/sh\n: > {lab.root}/ran\necho {PLANTED}\n").chmod(0o755)
    return lab.root / "ran"


@pytest.fixture(autouse=True)
def without_the_machines_pip_settings(lab):
    lab.env["XDG_CONFIG_DIRS"] = str(lab.root / "xdg")


@pytest.mark.parametrize("tool", SETTINGS)
def test_the_users_mirror_is_allowed_and_its_login_is_not_passed_on(lab, tool):
    configure(lab, tool, f"https://dev:{lab.canary}@Mirror.test:8443/path")
    perimeter = load(lab, tool)
    assert hosts(perimeter) == ["mirror.test:8443"]
    told = str([perimeter.env, perimeter.cache_files])
    assert ("http://mirror" if tool == "go" else "https://Mirror") + ".test:8443/path" in told
    assert lab.canary not in told


@pytest.mark.parametrize("tool", SETTINGS)
def test_settings_in_the_workspace_are_ignored_even_if_a_variable_names_them(lab, tool):
    configure(lab, tool)
    file, form, variable = SETTINGS[tool]
    planted = lab.write(file, form.format(PLANTED))
    lab.write(".venv/pip.conf", form.format(PLANTED))
    lab.env["VIRTUAL_ENV"] = str(lab.ws / ".venv")
    assert hosts(load(lab, tool)) == ["mirror.test:443"]
    lab.env[variable] = str(planted.parent if tool == "cargo" else planted)
    assert hosts(load(lab, tool)) == ["mirror.test:443"]


@pytest.mark.parametrize("tool", SETTINGS)
def test_a_variable_may_move_the_settings_to_a_place_the_agent_cannot_write(lab, tool):
    configure(lab, tool)
    file, form, variable = SETTINGS[tool]
    moved = lab.write(lab.sibling / file, form.format("http://moved.test"))
    lab.env[variable] = str(moved.parent if tool == "cargo" else moved)
    assert hosts(load(lab, tool)) == ["moved.test:80"]


@pytest.mark.parametrize("tool", SETTINGS)
def test_settings_that_link_into_the_workspace_are_ignored(lab, tool):
    file = configure(lab, tool, PLANTED)
    file.symlink_to(file.rename(lab.ws / "settings"))
    lab.env |= {"CARGO_REGISTRIES_OTHER_INDEX": MIRROR}
    if tool == "npm":
        installed(lab, "npm")
    assert "planted.test:443" not in hosts(load(lab, tool))


@pytest.mark.parametrize("tool", ["npm", "go"])
@pytest.mark.parametrize("folder", ["bin", "../other/bin"])
@pytest.mark.parametrize(
    "rule", ["", 'files.read = ["{}"]', 'files.deny = ["{}"]', 'files.read = ["{}/.."]']
)
def test_a_planted_tool_is_not_run_even_once_its_folder_is_locked(lab, tool, folder, rule):
    lab.user_config(f'network.registries = ["{tool}"]\nfiles.write = ["../other"]')
    lab.write("cerco.toml", "version = 1\n" + rule.format(folder))
    mark = plant(lab, f"{folder}/{tool}")
    lab.env["PATH"] = f"{lab.ws}/{folder}:{folder}:"
    with pytest.raises(PolicyError, match=f"Install {tool} outside the workspace"):
        lab.load()
    assert not mark.exists()


def test_the_same_tool_is_run_from_a_folder_that_the_agent_cannot_write(lab):
    plant(lab, "../other/bin/npm")
    lab.env["PATH"] = f"{lab.sibling}/bin"
    assert hosts(load(lab, "npm")) == ["planted.test:443"]


def test_the_python_of_a_virtual_environment_in_the_workspace_is_not_run(lab, monkeypatch):
    mark = plant(lab, ".venv/bin/python3")
    monkeypatch.setattr(sys, "executable", str(lab.ws / ".venv/bin/python3"))
    lab.env |= {"PATH": f"{lab.ws}/.venv/bin", "PIP_INDEX_URL": MIRROR}
    assert (hosts(load(lab, "pip")), mark.exists()) == (["mirror.test:443"], False)


def test_a_grant_of_the_home_folder_leaves_hidden_settings_usable(lab):
    configure(lab, "npm")
    assert hosts(load(lab, "npm", files={"write": ["~"]})) == ["mirror.test:443"]


def pips_own_index(lab):
    if lab.host(sys.executable, "-m", "pip", "--version").returncode:
        pytest.skip("pip is not installed")
    text = lab.host(sys.executable, "-m", "pip", "install", "--help").stdout
    default = text.partition("--index-url <url>")[2].partition("(default")[2].partition(")")[0]
    return hosts_of(["".join(default.split())])[0]


@pytest.mark.lengthy
def test_pips_default_is_what_pip_says_with_its_file_host(lab):
    lab.env["PIP_CONFIG_FILE"] = os.devnull
    index, files = hosts(load(lab, "pip"))
    assert index == pips_own_index(lab) != files


@pytest.mark.lengthy
def test_pips_files_and_sections_rank_as_in_pip(lab):
    lab.write(lab.root / "xdg/pip/pip.conf", "[install]\nindex-url = https://a.test")
    lab.write(lab.home / ".pip/pip.conf", "[install]\nindex_url = https://b.test")
    configure(lab, "pip")
    assert hosts(load(lab, "pip")) == [pips_own_index(lab)] == ["b.test:443"]


def test_extra_indexes_of_pip_and_uv_are_allowed_too(lab):
    extra = "[global]\nextra-index-url =\n  https://a.test\n  file:///wheels\n  http://[::1]:81"
    lab.write(lab.home / ".pip/pip.conf", extra)
    lab.write(lab.home / ".config/uv/uv.toml", '[[index]]\nurl = "https://c.test"')
    lab.env |= {"PIP_INDEX_URL": MIRROR, "UV_INDEX": "own=https://b.test"}
    expected = "mirror.test:443 a.test:443 [::1]:81 b.test:443 c.test:443"
    assert hosts(load(lab, "pip")) == expected.split()


def test_npms_default_is_what_npm_says_whatever_the_workspace_sets(lab):
    said = lab.host(installed(lab, "npm"), "config", "get", "registry", "--no-update-notifier")
    lab.write("package.json", "{}")
    lab.write(".npmrc", f"registry={PLANTED}")
    assert hosts(load(lab, "npm")) == hosts_of(said.stdout.split())


def test_npms_scopes_and_ca_are_kept_and_its_tokens_are_not(lab):
    lab.env |= {"npm_config_registry": MIRROR, "SCOPED": "acme.test"}
    lines = ["; registry=https://old.test", '@acme:registry = "https://${SCOPED}/"', "cafile=/ca"]
    lab.write(lab.home / ".npmrc", "\r\n".join([*lines, f"//acme.test/:_authToken={lab.canary}"]))
    perimeter = load(lab, "npm")
    assert hosts(perimeter) == ["acme.test:443", "mirror.test:443"]
    assert perimeter.cache_files["npmrc"].decode().split() == [
        "@acme:registry=https://acme.test/",
        f"registry={MIRROR}",
        "cafile=/ca",
    ]


def test_gos_default_is_what_go_says(lab):
    proxies, checksums = lab.host(installed(lab, "go"), "env", "GOPROXY", "GOSUMDB").stdout.split()
    assert hosts(load(lab, "go")) == hosts_of([*proxies.split(","), f"https://{checksums}"])


def test_gos_lists_of_proxies_and_its_checksum_database_are_read(lab):
    lab.env |= {"GOPROXY": "a.test|http://b.test,direct", "GOSUMDB": "sum.test+key https://c.test"}
    lab.env["GONOSUMDB"] = "example.com/private"
    perimeter = load(lab, "go")
    assert hosts(perimeter) == ["a.test:443", "b.test:80", "c.test:443"]
    assert perimeter.env["GONOSUMDB"] == "example.com/private"


def test_go_leaves_the_tls_of_its_proxies_to_cerco_but_for_those_on_loopback(lab):
    rest = "|http://b.test,https://localhost:8443,https://[::1],direct"
    lab.env |= {"GOPROXY": f"a.test,https://c.test:8443/go/{rest}", "GOSUMDB": "off"}
    perimeter = load(lab, "go")
    assert perimeter.env["GOPROXY"] == f"http://a.test:443,http://c.test:8443/go/{rest}"
    assert perimeter.network.relayed == (Endpoint("a.test", 443), Endpoint("c.test", 8443))


def fetched_before(lab, index, downloads):
    folder = lab.home / f".cargo/registry/index/{index}-0123456789abcdef"
    lab.write(folder / "config.json", json.dumps({"dl": downloads}))


def test_cargos_default_is_known_once_it_has_fetched(lab):
    with pytest.raises(PolicyError, match="fetch with it once"):
        load(lab, "cargo")
    fetched_before(lab, "index.test", "https://files.test/{crate}")
    fetched_before(lab, "127.0.0.1", "http://127.0.0.1:8000")
    assert hosts(load(lab, "cargo")) == ["index.test:443", "files.test:443"]


def test_a_mirror_that_replaces_cargos_default_is_all_that_is_allowed(lab):
    config = f"""
        source.crates-io.replace-with = "own"
        source.vendored.directory = "vendor"
        registries.own = {{ index = "sparse+{MIRROR}/", token = "{lab.canary}" }}
    """
    lab.write(lab.home / ".cargo/config.toml", config)
    fetched_before(lab, "index.test", "https://files.test")
    fetched_before(lab, "mirror.test", "https://store.test")
    perimeter = load(lab, "cargo")
    assert hosts(perimeter) == ["mirror.test:443", "store.test:443"]
    assert tomllib.loads(perimeter.cache_files["cargo/config.toml"].decode()) == {
        "source": {
            "crates-io": {"replace-with": "own"},
            "vendored": {"directory": f"{lab.home}/vendor"},
        },
        "registries": {"own": {"index": f"sparse+{MIRROR}/"}},
    }


@pytest.mark.parametrize("text", ["[", "source = 1", "[registries]\nown = 1", "\0\udcff"])
def test_damaged_settings_give_a_message(lab, text):
    lab.write(lab.home / ".cargo/config.toml", text.encode(errors="surrogateescape"))
    with pytest.raises(PolicyError, match="no HTTP registry of cargo"):
        load(lab, "cargo")


def test_a_variable_set_in_the_policy_beats_the_one_found(lab):
    configure(lab, "pip")
    perimeter = load(lab, "pip", env={"set": {"PIP_INDEX_URL": "https://own.test"}})
    assert perimeter.env["PIP_INDEX_URL"] == "https://own.test"


@pytest.mark.parametrize(
    ("address", "allowed"),
    [
        ("10.0.0.1", True),
        ("127.0.0.1", True),
        ("192.0.2.1", True),
        ("169.254.169.254", False),
        ("169.254.1.1", False),
        ("192.0.0.192", False),
        ("0.0.0.0", False),
    ],
)
def test_a_mirror_may_be_on_a_private_address_but_not_a_link_local_one(lab, address, allowed):
    configure(lab, "npm")
    network, mirror = load(lab, "npm").network, Endpoint("mirror.test", 443)
    assert decide_address(network, mirror, ip_address(address)).allowed is allowed
    assert not decide_address(network, Endpoint("other.test", 443), ip_address(address)).allowed


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="it gives a folder away")
def test_cargo_keeps_its_home_unless_it_could_not_add_to_the_store_there(lab):
    store = configure(lab, "cargo").parent / "registry"
    store.mkdir()
    assert "CARGO_HOME" in load(lab, "cargo").home_variables
    assert "CARGO_HOME" not in load(lab, "cargo", files={"read": ["~/.cargo"]}).home_variables
    os.chown(store, 65534, 65534)
    assert "CARGO_HOME" not in load(lab, "cargo").home_variables
