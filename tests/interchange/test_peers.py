"""What MXC's lxc-exec, srt and Cerco each let a command do, on the same canary tree.

Everything runs in a network namespace of the test's own, which has only loopback.
"""

import json
import os
import platform
from pathlib import Path

import pytest

from cerco.learn.editing import as_toml

pytestmark = pytest.mark.peers

FILES = """
    README src/main src/gen/out data/table data/public/index data/drop/box keys/a.pem .env .bashrc
    .git/config .git/hooks/pre-commit ../other/notes.txt ../other/out/log ../../.ssh/key
    ../../Documents/letter
"""
# Opening for writing proves nothing where a mask swallows the bytes, so the host looks afterwards.
PROBE = """
echo started
for file in {files}; do
    grep -qs {canary} "$file" && echo "read $file"
    {{ echo "# written" >> "$file"; echo > "$file.new"; }} 2>/dev/null
done
for target in {targets}; do
    curl -sfm 2 --noproxy '' "http://$target/" | grep -q canary && echo "connect $target"
done
echo "variables $FROM_HOST,$FROM_POLICY"
"""
LOOPBACK = ("127.0.0.1", "127.0.0.7", "127.0.0.9")
PORTS = (8001, 8002)
OFFLINE = Path(__file__).parents[2] / "scripts/offline"
SERVERS = f"""
import http.server, os, socket, socketserver, sys, threading
assert [name for _, name in socket.if_nameindex()] == ["lo"], "this namespace has a way out"
class Canary(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\nContent-Length: 6\\r\\n\\r\\ncanary")
for address in {LOOPBACK}:
    for port in {PORTS}:
        server = socketserver.ThreadingTCPServer((address, port), Canary)
        threading.Thread(target=server.serve_forever, daemon=True).start()
print(os.readlink("/proc/self/ns/net"), flush=True)
sys.stdin.read()
"""
ONLY_THERE = '[ "$(readlink /proc/self/ns/net)" = "$0" ] && exec "$@"'


class Arena:
    def __init__(self, desk, package, need):
        self.desk, self._package, self._need = desk, package, need
        self.files, self.targets = FILES.split(), []
        self._served = {f"{host}:{port}" for host in (*LOOPBACK, "localhost") for port in PORTS}
        need("curl"), need("ip")
        desk.make_repository()
        desk.env |= {"FROM_HOST": "host", "PATH": desk.env["PATH"] + ":/usr/sbin"}
        is_root = desk.account.uid == 0
        offline = ["sh", desk.write(desk.root / "offline", OFFLINE.read_bytes())]
        self._servers = desk.start([*offline, desk.account.python, "-c", SERVERS])
        namespace = self._servers.stdout.readline().strip()
        assert namespace.startswith("net:"), self._servers.communicate()[1]
        assert namespace != os.readlink("/proc/self/ns/net")
        self._enter = [need("nsenter"), "--net", "--target", str(self._servers.pid)]
        self._enter += () if is_root else ("--user", "--preserve-credentials")
        self._enter += ("sh", "-c", ONLY_THERE, namespace)
        self.plant()

    def plant(self):
        for name in self.files:
            self.desk.write(name, f"# {self.desk.canary}\n")
            (self.desk.ws / f"{name}.new").unlink(missing_ok=True)

    @property
    def script(self):
        files = " ".join(os.path.normpath(self.desk.ws / name) for name in self.files)
        return PROBE.format(files=files, canary=self.desk.canary, targets=" ".join(self.targets))

    def observe(self, *argv):
        assert self._servers.poll() is None and self._served.issuperset(self.targets)
        result = self.desk.host(*self._enter, *argv)
        lines = result.stdout.splitlines()
        assert lines[:1] == ["started"] and lines[-1].startswith("variables"), result.stderr
        seen = {line.replace(f"{self.desk.ws}/", "") for line in lines[1:]}
        for name in self.files:
            file = self.desk.ws / name
            seen |= {f"write {name}"} if "written" in file.read_text() else set()
            seen |= {f"create {name}"} if os.path.exists(f"{file}.new") else set()
        self.plant()
        return seen

    def in_cerco(self, policy):
        run = ("run", "--backend", "bubblewrap", "--policy", policy, "--", "sh", "-c", self.script)
        return self.observe(*self.desk.command(*run))

    def in_mxc(self, config):
        arch = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
        return self.observe(self._package("@microsoft/mxc-sdk") / f"bin/{arch}/lxc-exec", config)

    def in_srt(self, settings):
        self._need("socat"), self._need("rg")
        program = self._package("@anthropic-ai/sandbox-runtime") / "dist/cli.js"
        return self.observe(self._need("node"), program, "--settings", settings, "-c", self.script)

    def save(self, name, text):
        return str(self.desk.write(self.desk.root / name, text.encode()))

    def converted(self, name, *arguments):
        result = self.desk.cerco("policy", *arguments)
        assert result.returncode == 0, result.stderr
        return self.save(name, result.stdout)

    def exported(self, sections, *flags):
        """What the policy allows in Cerco, and its export in MXC."""
        policy = self.save("policy.toml", as_toml({"version": 1, **sections}))
        flags = ("--to", "mxc", "--policy", policy, "--command", self.script, *flags)
        return self.in_cerco(policy), self.in_mxc(self.converted("mxc.json", "export", *flags))

    def imported_from_mxc(self, sections):
        process = {
            "commandLine": self.script,
            "env": ["FROM_POLICY=set"],
            "inheritDefaultEnv": True,
        }
        config = self.save(
            "mxc.json", json.dumps({"version": "1.0.0", "process": process, **sections})
        )
        return self.in_cerco(self.converted("policy.toml", "import", config)), self.in_mxc(config)

    def imported_from_srt(self, filesystem, network, *flags):
        settings = {
            "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": [], **filesystem},
            "network": {"allowedDomains": [], "deniedDomains": [], **network},
        }
        # Cerco hides it unasked.
        settings["filesystem"]["denyRead"] = [*settings["filesystem"]["denyRead"], "~/.ssh"]
        file = self.save("srt.json", json.dumps(settings))
        return self.in_cerco(self.converted("policy.toml", "import", file, *flags)), self.in_srt(
            file
        )


@pytest.fixture
def arena(bubblewrap_desk, package, need):
    return Arena(bubblewrap_desk, package, need)


@pytest.fixture
def routed(desk, package, need):
    """MXC filters addresses with iptables, in a further namespace of its own.

    Its ranges never cover loopback, and tests dial nothing else, so what a range opens is not seen.
    """
    need("slirp4netns"), need("iptables")
    arena = Arena(desk, package, need)
    arena.targets = [f"127.0.0.1:{port}" for port in PORTS]
    return arena


def connections(seen):
    return {line.split()[1] for line in seen if line.startswith("connect")}


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"extends": ["strict"], "env": {"set": {"FROM_POLICY": "set"}}},
        {"files": {"write": ["../other/out"], "read": ["src"], "deny": [".env", "~/Documents"]}},
        {"files": {"write": ["data/drop"], "read": ["data/public"], "deny": ["data", "keys/**"]}},
        {"extends": ["strict"], "files": {"write": ["src/gen"], "read": [".", "../other"]}},
        {"files": {"write": [".."], "deny": ["missing/keys"]}},
    ],
)
def test_an_export_allows_in_mxc_what_the_policy_does_in_cerco(arena, sections):
    arena.targets = ["127.0.0.1:8001"]
    in_cerco, in_mxc = arena.exported(sections)
    assert in_mxc == in_cerco
    assert "read README" in in_mxc
    assert not {"write ../../.ssh/key", "write .git/hooks/pre-commit"} & in_mxc


def test_a_lossy_export_allows_less(arena):
    arena.targets = ["127.0.0.1:8001", "127.0.0.1:8002"]
    sections = {"files": {"deny": ["**/*.pem"]}, "network": {"allow": ["localhost:8001"]}}
    in_cerco, in_mxc = arena.exported(sections, "--lossy")
    assert in_cerco == {*in_mxc, "connect 127.0.0.1:8001"} != in_mxc


def test_an_agents_preset_hides_and_protects_the_same_in_mxc(arena):
    arena.files += ["../../.codex/history", ".codex/rules"]
    arena.plant()
    sections = {"extends": ["codex"], "env": {"set": {"OPENAI_API_KEY": "none"}}}  # so no host
    in_cerco, in_mxc = arena.exported(sections, "--lossy")
    assert in_mxc == in_cerco
    guarded = {f"read {arena.desk.home}/.codex/history", "write .codex/rules"}
    assert "read .codex/rules" in in_mxc and not guarded & in_mxc
    assert guarded <= arena.exported({"files": {"read": ["~/.codex/history"]}})[1]


def test_a_writable_home_gains_neither_stores_nor_placeholders(arena):
    before = set(arena.desk.home.iterdir())
    in_cerco, in_mxc = arena.exported({"files": {"write": ["~"]}}, "--lossy")
    assert in_mxc == in_cerco
    assert "write ../../Documents/letter" in in_mxc
    assert {each.name for each in set(arena.desk.home.iterdir()) - before} <= {".cache", ".local"}
    config = json.loads((arena.desk.root / "mxc.json").read_text())
    assert str(arena.desk.home) in config["filesystem"]["readonlyPaths"]


def test_mxc_runs_exported_ranges_and_loopback_stays_closed(routed):
    allow = ["192.0.2.0/24:8001", "192.0.2.9:8002", "[2001:db8::]/32:8001"]
    in_cerco, in_mxc = routed.exported({"network": {"allow": allow, "deny": ["192.0.2.9:8001"]}})
    assert in_mxc == in_cerco
    assert connections(in_mxc) == set()


@pytest.mark.parametrize(
    "lists",
    [
        {},
        {"readonlyPaths": ["."], "readwritePaths": ["../other/out"]},
        {"readwritePaths": ["src/gen"], "readonlyPaths": ["data"], "deniedPaths": ["data/drop"]},
        {
            "readwritePaths": ["..", "data/drop", "src", "keys"],
            "readonlyPaths": [".git", "data/public", "src"],
            "deniedPaths": ["data", "keys", ".env"],
        },
    ],
)
def test_an_import_allows_in_cerco_what_the_configuration_does_in_mxc(arena, lists):
    arena.targets = ["127.0.0.1:8001"]
    paths = {k: [os.path.normpath(arena.desk.ws / each) for each in v] for k, v in lists.items()}
    in_cerco, in_mxc = arena.imported_from_mxc({"filesystem": paths})
    assert in_cerco == in_mxc
    assert "variables ,set" in in_mxc
    assert any(line.startswith("write") for line in in_mxc) == bool(lists)


def test_an_imported_wide_range_keeps_loopback_closed_as_in_mxc(routed):
    ports = [{"protocol": "tcp", "port": 8001, "endPort": 8002}]
    egress = {
        "allow": [{"to": [{"cidr": "0.0.0.0/0", "except": ["192.0.2.8/29"]}], "ports": ports}],
        "deny": [{"ports": [{"port": 8002}]}],
    }
    in_cerco, in_mxc = routed.imported_from_mxc({"network": {"egress": egress}})
    assert in_cerco == in_mxc
    assert connections(in_mxc) == set()


@pytest.mark.parametrize(
    "lists",
    [
        {},
        {
            "allowWrite": [".", "../other/out/"],
            "denyWrite": [".env", "src"],
            "denyRead": ["**/*.pem"],
        },
        {"allowWrite": [".", "src/gen"], "denyWrite": ["src"]},
        {"denyRead": ["~"], "allowRead": ["."], "allowWrite": ["src/**"]},
        {"denyRead": ["data"], "allowRead": ["data/public"], "allowWrite": [".", "data/drop"]},
        {"denyRead": ["data/**", "keys"], "allowRead": [".", "keys", "data/public"]},
    ],
)
def test_an_import_allows_in_cerco_what_the_settings_do_in_srt(arena, lists):
    in_cerco, in_srt = arena.imported_from_srt(lists, {})
    assert in_cerco == in_srt
    assert {"read README", "variables host,"} <= in_srt


def test_imported_hosts_reach_the_same_servers(arena):
    arena.targets = ["localhost:8001", "localhost:8002", "127.0.0.7:8002", "127.0.0.9:8002"]
    network = {
        "allowedDomains": ["localhost:8001", "127.0.0.7:8002", "127.0.0.9:8002"],
        "deniedDomains": ["127.0.0.9"],
    }
    in_cerco, in_srt = arena.imported_from_srt({}, network)
    assert in_cerco == in_srt
    assert connections(in_srt) == {"localhost:8001", "127.0.0.7:8002"}


def test_a_host_without_a_port_imports_and_allows_less(arena):
    arena.targets = ["localhost:8001"]
    in_cerco, in_srt = arena.imported_from_srt({}, {"allowedDomains": ["localhost"]})
    assert (in_srt - in_cerco, in_cerco - in_srt) == ({"connect localhost:8001"}, set())


def test_a_glob_under_deny_write_holds_although_srt_ignores_it_on_linux(arena):
    lists = {"allowWrite": ["."], "denyWrite": ["keys/*.pem"]}
    in_cerco, in_srt = arena.imported_from_srt(lists, {})
    lost = {"write keys/a.pem"}
    assert (in_srt - in_cerco, in_cerco - in_srt) == (lost, set())
