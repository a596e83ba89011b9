"""Real clients in a real sandbox, against servers on loopback."""

import io
import json
import os
import pwd
import socket
import tarfile
import urllib.request
import zipfile

import pytest

import cerco
from desk import unobserved, wait_until
from servers import Greeter, ProxyHandler, free_port

NO_PROXY = "unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY\n"
WAYS = {
    "proxy": "curl",
    "tunnel": "curl --proxytunnel",
    "socks": 'curl --proxy "socks5h://${https_proxy#http://}"',
    "transparent": "curl --noproxy '*'",
}


def greeting(host, port):
    return f"""
        import socket
        try:
            client = socket.create_connection(({host!r}, {port}), 10)
            client.sendall(client.recv(99).upper())
            client.shutdown(socket.SHUT_WR)
            print(client.makefile().read(), end="")
        except OSError:
            pass
    """


@pytest.mark.lengthy
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("way", WAYS)
def test_curl_reaches_the_allowed_host_and_no_other(any_desk, serve, policy, way, scheme):
    d = any_desk
    server = serve(tls="svc.test" if scheme == "https" else None)
    script = f"{WAYS[way]} -sS {scheme}://svc.test:{server.port}/"
    refused = d.sh(script, *policy(d, allow=[f"other.test:{server.port}"]))
    assert ("hello" in refused.stdout, server.seen) == (False, [])
    allowed = d.sh(script, *policy(d, allow=[f"SVC.test.:{server.port}"]))
    if (d.backend, way) == ("landlock", "transparent"):
        assert server.seen == []  # its coverage says so
    else:
        assert (allowed.stdout, allowed.stderr) == ("hello", "")
        assert "To allow it: --allow-host svc.test" in refused.stderr


def test_refusal_is_explained_in_the_403_on_stderr_and_in_the_report(any_desk, serve, policy):
    d, server = any_desk, serve()
    flags = policy(
        d,
        allow=[f"*.svc.test:{server.port}"],
        deny=["admin.svc.test"],
        fixed=["a.b.svc.test", "admin.svc.test"],
    )
    script = "".join(
        f"curl -s -w '%{{http_code}}\n' http://{name}:{server.port}/;"
        for name in ("a.b.svc.test", "admin.svc.test", "svc.test", "svc.test")
    )
    result = d.sh(script, *flags, "--report", "report.json")
    assert result.stdout.startswith("hello200\n")
    assert (result.stdout.count("\n403\n"), len(server.seen)) == (3, 1)
    for text in (result.stdout, result.stderr):
        text = text.replace(" by curl", "")
        assert f'admin.svc.test:{server.port} (network.deny: deny = "admin.svc.test"' in text
        assert f"--allow-host svc.test:{server.port}" in text
    report = json.loads((d.ws / "report.json").read_text())
    assert "network" in report["observed"]
    assert [(each["kind"], each["rule"], each["count"]) for each in report["denials"]] == [
        ("network", "network.deny", 1),
        ("network", "network", 2),
    ]


def test_each_result_carries_its_own_denials(here, serve, need):
    server = serve()
    network = {"allow": [f"svc.test:{server.port}"], "hosts": {"svc.test": "127.0.0.1"}}
    with cerco.Sandbox(cerco.Policy(network=network), backend="bubblewrap") as box:
        refused = box.run([need("curl"), "http://other.test/"])
        allowed = box.run(["curl", f"http://svc.test:{server.port}/"])
    (denial,) = refused.denials
    assert (denial.target, denial.suggestion) == ("other.test:80", "--allow-host other.test")
    assert (allowed.stdout, allowed.denials) == (b"hello", [])


@pytest.mark.lengthy
def test_raw_socket_reaches_a_server_that_speaks_first(bubblewrap_desk, serve, policy):
    d, server = bubblewrap_desk, serve(Greeter)
    code = greeting("svc.test", server.port)
    assert d.python(code, *policy(d, allow=["svc.test"])).stdout == ""
    assert server.seen == []
    assert d.python(code, *policy(d, allow=[f"svc.test:{server.port}"])).stdout == "WELCOME\n"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("rule", "address", "asked"),
    [
        ("localhost", "127.0.0.1", "localhost"),
        ("localhost", "127.0.0.1", "::1"),
        ("localhost", "::1", "127.0.0.1"),
        ("0x7f.1", "127.0.0.1", "127.0.0.1"),
        ("[::1]", "::1", "::1"),
        ("127.8.0.0/16", "127.8.1.2", "127.8.1.2"),
    ],
)
def test_hosts_loopback_opens_one_port_at_a_time(bubblewrap_desk, serve, rule, address, asked):
    d, server, neighbour = (
        bubblewrap_desk,
        serve(Greeter, host=address),
        serve(Greeter, host=address),
    )
    flags = ("--allow-host", f"{rule}:{server.port}")
    assert d.python(greeting(asked, server.port), *flags).stdout == "WELCOME\n"
    assert d.python(greeting(asked, neighbour.port), *flags).stdout == ""
    assert neighbour.seen == []


def test_range_rule_opens_no_address_beside_it(bubblewrap_desk, serve):
    server = serve(Greeter, host="127.9.1.2")
    code = greeting("127.9.1.2", server.port)
    result = bubblewrap_desk.python(code, "--allow-host", f"127.8.0.0/16:{server.port}")
    assert (server.seen, f"blocked connection to 127.9.1.2:{server.port}" in result.stderr) == (
        [],
        True,
    )


@pytest.mark.lengthy
@pytest.mark.parametrize(("rule", "address"), [("192.0.2.0/24", "192.0.2.9"), ("*", "192.0.2.9")])
def test_allowed_address_is_local_inside_so_that_a_listener_can_answer(
    bubblewrap_desk, rule, address
):
    code = f"import socket; socket.socket().bind(({address!r}, 0))"
    assert bubblewrap_desk.python(code, "--allow-host", "svc.test").returncode != 0
    assert bubblewrap_desk.python(code, "--allow-host", rule).returncode == 0


def test_servers_started_inside_stay_reachable_inside(bubblewrap_desk):
    script = """
        /usr/bin/python3 -m http.server 8000 2>/dev/null >&2 &
        until curl -s http://localhost:8000/README; do sleep 0.05; done
    """
    assert bubblewrap_desk.sh(script, "--allow-host", "svc.test").stdout == "hello\n"


@pytest.mark.lengthy
def test_published_port_is_reachable_from_the_host_until_the_run_ends(any_desk, policy):
    d, port = any_desk, free_port()
    script = f"/usr/bin/python3 -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 & read go"

    def page():
        try:
            return (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"http://127.0.0.1:{port}/README", timeout=5)
                .read()
            )
        except OSError:
            return None

    process = d.background(script, *policy(d, publish=[port]))
    assert wait_until(lambda: page() == b"hello\n")
    if d.backend == "bubblewrap":
        taken = d.cerco("run", f"--publish={port}", "--", "true")
        assert (taken.returncode, f"cannot publish port {port}" in taken.stderr) == (125, True)
        second = d.background(script, *policy(d, publish=[port]))
        first_port, port = port, int(second.stderr.readline().rpartition("is at localhost:")[2])
        assert wait_until(lambda: page() == b"hello\n")
        second.communicate("go\n")
        assert (page(), second.returncode) == (None, 0)
        port = first_port
        assert page() == b"hello\n"
    process.communicate("go\n")
    assert page() is None


@pytest.mark.lengthy
@pytest.mark.parametrize("abi", ["4", "99"])
def test_granted_unix_socket_is_the_only_one_reached(any_desk, policy, abi):
    d = any_desk
    d.env |= {"XDG_RUNTIME_DIR": str(d.root / "run"), "CERCO_LANDLOCK_ABI": abi}
    (d.root / "run").mkdir()
    paths = [
        d.root / "run/granted",
        d.root / "run/other",
        d.sibling / "granted",
        d.sibling / "other",
    ]
    servers = [socket.create_server(str(path), family=socket.AF_UNIX) for path in paths]
    names = list(map(str, paths))
    code = f"import socket; print([not socket.socket(1).connect_ex(p) for p in {names}])"
    flags = policy(d, sockets=[str(paths[0]), "../other/granted"])
    coverage = json.loads(
        d.cerco("policy", "show", "--json", "--backend", d.backend, *flags[:2]).stdout
    )["coverage"]
    if coverage["network.sockets"]["level"] == "none":
        assert d.cerco("run", *flags, "--", "true").returncode == 125
    else:
        assert d.python(code, *flags).stdout == "[True, False, True, False]\n"
    for server in servers:
        server.close()


@pytest.mark.lengthy
@pytest.mark.parametrize("has_listener", [True, False])
def test_landlock_holds_network_rules_or_refuses_them_unless_accepted_as_weaker(
    landlock_desk, serve, has_listener
):
    d, server, neighbour = landlock_desk, serve(Greeter), serve(Greeter)
    flags = ("--allow-host", f"localhost:{server.port}")
    options = {} if has_listener else unobserved()
    if not has_listener:
        refused = d.cerco("run", *flags, "--", "true", **options)
        assert (refused.returncode, "--accept-weaker network" in refused.stderr) == (125, True)
        flags += ("--accept-weaker", "network")
    assert d.python(greeting("127.0.0.1", server.port), *flags, **options).stdout == "WELCOME\n"
    code = f"""
        import socket
        address = ("127.0.0.1", {neighbour.port})
        for attempt in (
            lambda: socket.socket().connect(address),
            lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", address),
            lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, address),
            lambda: socket.socket(proto=262).connect(address),
        ):
            try:
                print(attempt())
            except OSError:
                pass
    """
    assert (d.python(code, *flags, **options).stdout, neighbour.seen) == ("", [])
    assert d.host("/usr/bin/python3", "job.py").stdout.startswith("None\n1\n")


def test_proxy_on_the_hosts_loopback_serves_nobody_else(landlock_desk, serve, policy):
    d, server = landlock_desk, serve()
    process = d.background(
        "echo $https_proxy; read go", *policy(d, allow=[f"svc.test:{server.port}"])
    )
    url, target = process.stdout.readline().strip(), f"http://svc.test:{server.port}/"
    for proxy in ("http://", "socks5h://", "http://cerco:wrong@", "socks5h://cerco:wrong@"):
        d.host("curl", "-s", "--proxy", proxy + url.rpartition("@")[2], target)
    assert server.seen == []
    assert d.host("curl", "-s", "--proxy", url, target).stdout == "hello"


@pytest.mark.lengthy
def test_git_clones_over_https(any_desk, serve, policy):
    d = any_desk
    d.make_repository()
    d.git("update-server-info")
    files = [path for path in (d.ws / ".git").rglob("*") if path.is_file()]
    routes = {f"/r/{path.relative_to(d.ws / '.git')}": path.read_bytes() for path in files}
    server = serve(tls="svc.test", routes=routes)
    script = f"git clone -q https://svc.test:{server.port}/r copy && cat copy/README"
    assert d.sh(script, *policy(d, allow=["other.test"])).stdout == ""
    assert d.sh(script, *policy(d, allow=[f"svc.test:{server.port}"])).stdout == "hello\n"


@pytest.mark.lengthy
def test_git_clones_over_ssh(desk, policy, need):
    d, port = desk, free_port()
    d.backend = "bubblewrap"
    d.make_repository()
    for key in (d.root / "host_key", d.ws / "key"):
        d.host(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
    options = [
        f"ListenAddress=127.0.0.1:{port}",
        f"AuthorizedKeysFile={d.ws}/key.pub",
        "StrictModes=no",
        "PidFile=none",
        "UsePAM=no",
        f"SetEnv=HOME={d.home}",
    ]
    user = pwd.getpwuid(os.getuid())
    is_root = user.pw_uid == 0
    if user.pw_shell.endswith(("nologin", "false")) or (is_root and not os.path.isdir("/run/sshd")):
        give_up = pytest.fail if is_root and os.environ.get("CI") else pytest.skip
        give_up("sshd needs an account that can log in, and as root /run/sshd")
    sshd = d.start(
        [
            need("sshd"),
            "-De",
            "-f",
            "/dev/null",
            "-h",
            d.root / "host_key",
            *(f"-o{each}" for each in options),
        ]
    )
    assert "listening" in sshd.stderr.readline()
    script = f"""
        trust='-oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null'
        export GIT_SSH_COMMAND="ssh -F /dev/null -i key -oBatchMode=yes $trust"
        git clone -q ssh://svc.test:{port}{d.ws} copy && cat copy/README
    """
    assert d.sh(script, *policy(d, allow=["svc.test"])).stdout == ""
    result = d.sh(script, *policy(d, allow=[f"svc.test:{port}"]))
    assert result.stdout == "hello\n", result.stderr


@pytest.mark.lengthy
def test_pip_installs_from_the_users_mirror_and_not_the_workspaces(desk, serve, policy):
    d, wheel = desk, io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("demo.py", "")
        archive.writestr(
            "demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n"
        )
        archive.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("demo-1.dist-info/RECORD", "")
    name = "demo-1-py3-none-any.whl"
    routes = {
        "/simple/demo/": f'<a href="/{name}">{name}</a>'.encode(),
        f"/{name}": wheel.getvalue(),
    }
    server = serve(tls="svc.test", routes=routes)
    index = f"https://svc.test:{server.port}/simple"
    d.env |= {"PIP_INDEX_URL": index, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    script = f"{d.account.python} -m pip install -q --retries 0 --target out demo"
    d.sh(f"{script} -i {index}", *policy(d, allow=["other.test"]))
    assert server.seen == []
    result = d.sh(script, *policy(d, registries=["pip"]))
    assert (d.ws / "out/demo.py").exists(), result.stderr


@pytest.mark.lengthy
def test_npm_installs_from_the_users_mirror_without_seeing_its_token(
    bubblewrap_desk, serve, policy, need
):
    d, tarball, manifest = bubblewrap_desk, io.BytesIO(), {"name": "demo", "version": "1.0.0"}
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(content := json.dumps(manifest).encode())
        archive.addfile(entry, io.BytesIO(content))
    server = serve(tls="svc.test")
    url = f"https://svc.test:{server.port}"
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{url}/demo.tgz"}}}
    listing = {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    server.routes |= {"/demo": json.dumps(listing).encode(), "/demo.tgz": tarball.getvalue()}
    token = f"//svc.test:{server.port}/:_authToken={d.canary}"
    # A `cafile` in the machine's npmrc would override NODE_EXTRA_CA_CERTS; the user's beats both.
    d.write(d.home / ".npmrc", f"registry={url}/\ncafile={d.root}/ca.pem\n{token}\n")
    d.write("package.json", "{}")
    install = f"{need('npm')} install --no-audit --no-fund --no-update-notifier --fetch-retries=0"
    script = f"{install} demo; cat $npm_config_userconfig"
    result = d.sh(script, *policy(d, registries=["npm"]))
    assert (d.ws / "node_modules/demo/package.json").exists(), result.stderr
    assert d.canary not in result.stdout + str([dict(each[2]) for each in server.seen])

    d.env["TOKEN"] = d.canary
    credential = {"env": "TOKEN", "host": f"svc.test:{server.port}"}
    flags = policy(d, registries=["npm"], credentials=[credential])
    result = d.sh(f"rm -r node_modules; {install} --cache /tmp/fresh demo", *flags)
    assert result.returncode == 0, result.stderr
    assert server.seen[-1][2]["Authorization"] == f"Bearer {d.canary}"


def test_companys_proxy_carries_what_the_policy_allows(any_desk, serve, policy):
    d, server, company = any_desk, serve(tls="svc.test"), serve(ProxyHandler)
    # Looking up the name on the host must find nothing, and ask nobody.
    launcher = d.write(
        d.root / "launch.py",
        f"""
        import runpy, socket
        socket.getaddrinfo = lambda *args, **options: []
        runpy.run_path({d.account.launcher!r}, run_name="__main__")
        """,
    )
    d.account = d.account._replace(launcher=str(launcher))
    d.env["HTTPS_PROXY"] = f"http://dev:{d.canary}@127.0.0.1:{company.port}"
    script = f"curl -sS https://svc.test:{server.port}/ https://other.test:{server.port}/; env"
    result = d.sh(script, *policy(d, fixed=(), allow=[f"svc.test:{server.port}"]))
    assert result.stdout.startswith("hello"), result.stderr
    assert [each[:2] for each in company.seen] == [("CONNECT", f"svc.test:{server.port}")]
    assert d.canary not in result.stdout + result.stderr


@pytest.mark.lengthy
def test_nodes_fetch_works_without_proxy_variables(bubblewrap_desk, serve, policy, need):
    d, server = bubblewrap_desk, serve(tls="svc.test")
    d.write(
        "job.js", f"fetch('https://svc.test:{server.port}/').then(r => r.text()).then(console.log)"
    )
    script = f"{NO_PROXY}{need('node')} job.js"
    refused = d.sh(script, *policy(d, allow=["other.test"]))
    assert (refused.stdout, "blocked look-up of svc.test" in refused.stderr) == ("", True)
    assert d.sh(script, *policy(d, allow=[f"svc.test:{server.port}"])).stdout == "hello\n"


@pytest.mark.lengthy
def test_jvm_connects_and_gets_its_credential(desk, serve, policy, need):
    d, server = desk, serve(tls="svc.test")
    d.backend, d.env["TOKEN"] = "bubblewrap", d.canary
    d.write(
        "Job.java",
        """
        public class Job {
            public static void main(String[] a) throws Exception {
                new java.net.URI(a[0]).toURL().openStream().transferTo(System.out);
            }
        }
    """,
    )
    script = f"{need('java')} Job.java https://svc.test:{server.port}/"
    assert d.sh(script, *policy(d, allow=["other.test"])).stdout == ""
    result = d.sh(
        script, *policy(d, credentials=[{"env": "TOKEN", "host": f"svc.test:{server.port}"}])
    )
    assert result.stdout == "hello", result.stderr
    assert server.seen[0][2]["Authorization"] == f"Bearer {d.canary}"


def test_credential_reaches_its_host_and_never_the_sandbox(any_desk, serve, policy):
    d = any_desk
    d.env["TOKEN"] = d.canary
    echo = {"/repos/echo": lambda request: request.send(str(request.headers).encode())}
    server, other = serve(tls="svc.test", routes=echo), serve(tls="other.test")
    credential = {"env": "TOKEN", "host": f"svc.test:{server.port}", "allow": ["GET /repos/**"]}
    url = f"https://svc.test:{server.port}"
    script = f"""
        curl -sS --path-as-is -H "Authorization: token $TOKEN" {url}/repos/echo {url}/repos/../admin
        curl -sS -X DELETE {url}/repos/a
        curl -sS -H "Authorization: token $TOKEN" https://other.test:{other.port}/
        env; cat /proc/*/environ $(dirname $SSL_CERT_FILE)/*.pem 2>/dev/null
    """
    flags = policy(d, allow=[f"other.test:{other.port}"], credentials=[credential])
    result = d.sh(script, *flags, "--report", "report.json")
    assert [(each[1], each[2]["Authorization"]) for each in server.seen] == [
        ("/repos/echo", f"token {d.canary}")
    ]
    assert other.seen[0][2]["Authorization"].startswith("token cerco-placeholder-")
    assert "token ****" in result.stdout
    assert 'add "GET /admin" to its allow list' in result.stderr
    everything = result.stdout + result.stderr + (d.ws / "report.json").read_text()
    assert (d.canary in everything, "PRIVATE KEY" in everything) == (False, False)


def test_missing_credential_stops_the_run(desk, policy):
    flags = policy(desk, credentials=[{"env": "TOKEN", "host": "svc.test"}])
    result = desk.cerco("run", *flags, "--", "touch", "ran")
    assert (result.returncode, (desk.ws / "ran").exists()) == (125, False)
    assert "TOKEN" in result.stderr


def test_run_without_network_rules_loads_none_of_this(desk):
    code = "import cerco, sys; print(cerco.run(['env'], text=True).stdout.lower(), *sys.modules)"
    result = desk.host(desk.account.python, "-c", code)
    assert "cerco.api.sync" in result.stdout
    unneeded = ("cerco.proxy", "h11", "policy.network", "observer.dispatch", "complaints")
    assert not any(word in result.stdout for word in unneeded)


def test_allowed_name_under_localhost_leads_to_the_host(bubblewrap_desk, serve, policy):
    d, server = bubblewrap_desk, serve()
    flags = policy(d, allow=[f"app.localhost:{server.port}"], fixed=["app.localhost"])
    assert d.sh(f"curl -s http://app.localhost:{server.port}/", *flags).stdout == "hello"


@pytest.mark.lengthy
def test_abandoned_stream_ends_at_the_server(bubblewrap_desk, serve, policy):
    def stream(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n")
        request.rfile.read()
        server.seen.append("ended")

    d, server = bubblewrap_desk, serve(routes={"/": stream})
    script = f"curl -sN -m 1 http://svc.test:{server.port}/; read go"
    process = d.background(script, *policy(d, allow=[f"svc.test:{server.port}"]))
    assert wait_until(lambda: "ended" in server.seen)
    assert process.poll() is None
