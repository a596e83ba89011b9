"""Real nodes, each with a raylet and a home of its own."""

import json
import secrets
import socket
from pathlib import Path

import pytest

import clusters
from clusters import SLOW_START, Node, family, finish, held, marks, named, run, start_run
from desk import wait_until
from servers import serving

pytestmark = pytest.mark.cluster

WHERE = "echo $HOME"
# Tries each path, socket and port, and prints those that it reached.
PROBE = """
import json, os, socket, sys, urllib.parse
paths, sockets, ports = json.load(sys.stdin)
def read(path):
    assert os.listdir(path) if os.path.isdir(path) else open(path, "rb").read(1)
def unix(path):
    socket.socket(socket.AF_UNIX).connect(path)
def tcp(target):
    proxy = urllib.parse.urlsplit(os.environ.get("HTTP_PROXY", ""))
    if not proxy.port:
        return socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2])), 20)
    line = socket.create_connection((proxy.hostname, proxy.port), 20)
    line.sendall(f"CONNECT {target} HTTP/1.1\\r\\nHost: {target}\\r\\n\\r\\n".encode())
    assert b" 200" in line.recv(20)
reached = [name for name in os.environ if name.startswith("RAY_")]
reached += [f"fd {fd}" for fd in range(3, 1024) if os.path.exists(f"/proc/self/fd/{fd}")]
for pid in filter(str.isdigit, os.listdir("/proc") if "CERCO_SANDBOX" in os.environ else ()):
    try:
        reached += [f"environ {pid}"] * (b"RAY_" in open(f"/proc/{pid}/environ", "rb").read())
    except OSError:
        pass
for attempt, targets in ((read, paths), (unix, sockets), (tcp, ports)):
    for target in targets:
        try:
            attempt(target)
            reached.append(target)
        except (OSError, AssertionError):
            pass
print(json.dumps(reached))
"""
CEILING = """
import os
from cerco.core.policy.loader import ceiling, sources
sources.CEILING_FILE, ceiling.ADMINISTRATOR = {file!r}, os.getuid()
"""


def give_token(desk):
    desk.write(desk.home / ".ray/auth_token", token := secrets.token_hex(32))
    return token


def test_every_job_has_one_result_when_a_node_is_killed(desk):
    token = give_token(desk)
    with (
        Node(desk.account, token, ip="127.0.0.2") as head,
        Node(desk.account, token, ip="127.0.0.3", head=head) as second,
    ):
        # On the second node, a job stays once the test has marked that node.
        script = f"{WHERE}; sleep 0.05; [ ! -e ~/code/other/doomed ] || exec sleep 600"
        policy = {"files": {"read": ["~/code/other"]}}
        jobs = [{"id": number, "command": script, "policy": policy} for number in range(80)]
        process = start_run(desk, jobs, "--address", head.address)
        home = str(second.desk.home)
        assert wait_until(lambda: home in "".join(clusters.lines_of(desk)), SLOW_START)
        (second.desk.sibling / "doomed").touch()
        assert wait_until(lambda: named(second.process.pid, "sleep 600"))
        clusters.kill(family(second.process.pid))
        status, words = finish(process)
        assert wait_until(lambda: not list(second.desk.home.glob(".local/state/cerco/homes/*")))
    results = clusters.results_of(desk)
    assert status == 0 and sorted(map(int, results)) == list(range(80)), words
    assert {each["stdout"] for each in results.values()} == {f"{home}\n", f"{head.desk.home}\n"}
    retried = [each for each in results.values() if each["attempts"] > 1]
    assert retried and all(each["stdout"] == f"{head.desk.home}\n" for each in retried)


def test_killed_driver_resumes_past_a_torn_line(desk):
    with Node(desk.account, give_token(desk), workers=2) as node:
        # The first job outlasts the others, and those with errors lie among the finished.
        jobs = [{"id": 0, **held(desk)}]
        jobs += [{"id": n, "command": "date +%N | tee out", "tenant": None} for n in range(1, 40)]
        for job in jobs[5::5]:
            job["tenant"] = "absent"
        process = start_run(desk, jobs, "--address", node.address)
        assert wait_until(lambda: len(clusters.lines_of(desk)) == 39 and marks(desk), SLOW_START)
        [marker] = marks(desk)
        process.kill()
        assert wait_until(lambda: not marker.exists(), SLOW_START), "its job was left running"
        path = desk.ws / "jobs.out/results.jsonl"
        path.write_bytes(path.read_bytes()[:-100])
        before = {key: each for key, each in clusters.results_of(desk).items() if not each["error"]}
        clusters.release(desk)
        jobs = [job | {"tenant": None} for job in jobs]
        status, words, after = run(desk, jobs, "--address", node.address)
    assert status == 0 and sorted(map(int, after)) == list(range(40)), words
    assert len(before) >= 31 and before.items() <= after.items()
    for name in map(str, range(1, 40)):
        assert (path.parent / after[name]["files"] / "out").read_text() == after[name]["stdout"]


def test_waiting_job_avoids_a_tenant_that_joins_later(desk):
    token = give_token(desk)
    with Node(desk.account, token) as head:
        jobs = [{"id": number, **held(desk, WHERE)} for number in range(3)]
        process = start_run(desk, jobs, "--address", head.address)
        assert wait_until(lambda: marks(desk), SLOW_START)
        with Node(desk.account, token, head=head, tenant="acme"):
            desk.write("own.jsonl", json.dumps({"id": 1, "command": "true", "tenant": "acme"}))
            own = desk.start(desk.command("cluster", "run", "own.jsonl", "--address", head.address))
            assert finish(own)[0] == 0
            clusters.release(desk)
            status, words = finish(process)
    assert status == 0, words
    outputs = {each["stdout"] for each in clusters.results_of(desk).values()}
    assert outputs == {f"{head.desk.home}\npassed\n"}


def test_nodes_and_their_driver_dial_nothing_but_each_other(desk, need):
    token, env = give_token(desk), {"RAY_USAGE_STATS_ENABLED": "1"}
    desk.env |= env
    traces = {name: desk.root / f"{name}.trace" for name in ("head", "second", "driver")}
    under = {name: clusters.tracing(need("strace"), path) for name, path in traces.items()}
    clusters.write_jobs(desk, [{"id": 1, "command": "sleep 3"}])
    with (
        Node(desk.account, token, workers=0, env=env, under=under["head"]) as head,
        Node(desk.account, token, head=head, env=env, under=under["second"]),
    ):
        command = desk.command("cluster", "run", "jobs.jsonl", "--address", head.address)
        assert finish(desk.start([*under["driver"], *command]))[0] == 0
    for path in traces.values():
        clusters.assert_only_loopback(path.read_text())


def test_jobs_run_only_on_their_tenants_nodes(desk):
    token, account = give_token(desk), desk.account
    with (
        Node(account, token) as head,
        Node(account, token, head=head, tenant="acme") as acme,
        Node(account, token, head=head, tenant="globex_") as globex,
    ):
        homes = {None: head, "acme": acme, "globex_": globex}
        tenants = [*homes] * 6
        jobs = [{"id": n, "command": WHERE, "tenant": name} for n, name in enumerate(tenants)]
        stray = {"id": "stray", "command": WHERE, "tenant": "initech"}
        status, words, results = run(desk, [*jobs, stray], "--address", head.address)
        assert status == 125 and 'no node with workers serves the tenant "initech"' in words
        assert results["stray"]["error"]["code"] == "no_node"
        for number, name in enumerate(tenants):
            assert results[str(number)]["stdout"] == f"{homes[name].desk.home}\n"

        # Its label still says acme.
        acme.desk.write(acme.desk.state / "tenant", "initech\n")
        late = [{"id": "late", "command": WHERE}]
        result = run(desk, late, "--address", head.address, "--tenant", "acme")[2]["late"]
        assert (result["error"]["code"], result["stdout"]) == ("wrong_tenant", "")

        jobs = [{"id": f"w{n}", "command": "exec sleep 600", "tenant": "globex_"} for n in range(6)]
        process = start_run(desk, jobs, "--address", head.address, "--node-wait", "1s")
        assert wait_until(lambda: named(globex.process.pid, "sleep 600"), SLOW_START)
        globex.process.terminate()
        assert finish(process)[0] == 125
        results = clusters.results_of(desk)
        assert {results[job["id"]]["error"]["code"] for job in jobs} == {"no_node"}


def test_job_reaches_neither_ray_nor_another_job(ray_desk):
    desk, token = ray_desk, give_token(ray_desk)
    # The driver of a run that another test has killed may listen for ten seconds more.
    assert wait_until(lambda: not clusters.listening(), SLOW_START)
    with Node(desk.account, token, workers=2) as node:
        desk.write("holder.jsonl", json.dumps({"id": 1, **held(desk)}))
        desk.start(desk.command("cluster", "run", "holder.jsonl", "--address", node.address))
        assert wait_until(lambda: marks(desk), SLOW_START)
        raylet = named(node.process.pid, r"\S*/raylet ")[0]
        session = Path(clusters.setting(node.process.pid, "session_dir"))
        own = {port for _, port in clusters.listening()}
        assert len(own) >= 6
        with serving() as server:
            port = server.server_address[1]
            note = desk.write(desk.sibling / "notes.txt")
            paths = [session, session / "logs/raylet.out", node.desk.root / "token", note]
            paths += [*marks(desk), f"/proc/{raylet}/fd", desk.ws / "jobs.jsonl"]
            paths += [desk.ws / "jobs.out"]
            hosts = ("localhost", "127.0.0.1", "alias.test")
            ports = [f"{host}:{each}" for each in (*own, port) for host in hosts]
            targets = [[*map(str, paths)], [*map(str, session.glob("sockets/*"))], ports]
            wide = {
                "files": {"read": ["/", "/tmp"]},
                "network": {"allow": ports, "hosts": {"alias.test": "127.0.0.1"}},
                "env": {"pass": ["RAY_*"]},
            }
            job = {"command": ["/usr/bin/python3", "-c", PROBE], "stdin": json.dumps(targets)}
            jobs = [{"id": "plain", **job}, {"id": "wide", "policy": wide, **job}]
            clusters.write_jobs(desk, jobs)
            desk.write("jobs.out/results.jsonl", "")
            outside = desk.host("/usr/bin/python3", "-c", PROBE, input=job["stdin"])
            _, words, results = run(desk, jobs, "--address", node.address)
        assert targets[1] and json.loads(outside.stdout) == [
            each for kind in targets for each in kind
        ]
    assert json.loads(results["plain"]["stdout"]) == [], words
    assert json.loads(results["wide"]["stdout"]) == [str(note), *(f"{h}:{port}" for h in hosts)]
    refused = [each for each in results["wide"]["denials"] if each["kind"] == "network"]
    assert {denial["rule"] for denial in refused} == {"network.deny"}


def test_ceiling_and_credentials_are_the_nodes(desk, need):
    file = desk.root / "etc/ceiling.toml"
    desk.write(desk.root / "site/sitecustomize.py", CEILING.format(file=str(file)))
    env = {"PYTHONPATH": str(desk.root / "site"), "EXAMPLE_TOKEN": desk.canary}
    with Node(desk.account, give_token(desk), env=env) as node, serving() as server:
        host, note = f"localhost:{server.server_address[1]}", desk.sibling / "notes.txt"
        call = f"echo $EXAMPLE_TOKEN; {need('curl')} -s {host}"
        policy = {"credentials": [{"env": "EXAMPLE_TOKEN", "host": host}]}
        stolen = {"credentials": [{"env": "RAY_AUTH_TOKEN_PATH", "host": host}]}
        read = {"command": f"cat {note}", "policy": {"files": {"read": [str(note)]}}}
        jobs = [{"id": "call", "command": call, "policy": policy}, {"id": "free", **read}]
        jobs += [{"id": "stolen", "command": call, "policy": stolen}]
        results = run(desk, jobs, "--address", node.address)[2]
        assert results["call"]["stdout"].endswith("hello") and results["free"]["stdout"] == "keep\n"
        assert [seen[2]["Authorization"] for seen in server.seen] == [f"Bearer {desk.canary}"]
        assert desk.canary not in json.dumps(results) and results["stolen"]["error"]

        desk.write(file, f'[files]\ndeny = ["{note}"]\n[process]\ntimeout = "2s"').chmod(0o644)
        jobs = [{"id": "capped", **read}, {"id": "long", "command": "sleep 600", "timeout": "1h"}]
        results = run(desk, jobs, "--address", node.address)[2]
    assert (results["capped"]["exit_code"], results["capped"]["stdout"]) == (1, "")
    assert "ceiling" in results["capped"]["warnings"][0]
    assert results["long"]["limit_hit"] == "timeout"


def test_wrong_address_token_or_port_is_explained(desk):
    jobs = [{"id": 1, "command": "true"}]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, words, _ = run(desk, jobs, "--address", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert status == 125 and "no cluster answers" in words
    with serving() as web:
        stranger = f"127.0.0.1:{web.server_address[1]}"
        assert "is not the head of a Ray cluster" in run(desk, jobs, "--address", stranger)[1]
    with Node(desk.account, secrets.token_hex(32)) as head:
        assert "needs its token" in run(desk, jobs, "--address", head.address)[1]
        give_token(desk)
        assert "needs its token" in run(desk, jobs, "--address", head.address)[1]
        join = desk.start(desk.command("cluster", "node", "--join", head.address))
        assert "needs its token" in finish(join)[1]
        taken = desk.cerco("cluster", "node", "--port", head.address.rpartition(":")[2])
        assert "a free port" in taken.stderr
    unsafe = desk.env | {"RAY_AUTH_MODE": "disabled"}
    assert "without a token" in desk.cerco("cluster", "node", "--port", "0", env=unsafe).stderr


def test_node_that_joins_in_mid_run_takes_jobs(desk):
    token = give_token(desk)
    with Node(desk.account, token) as head:
        jobs = [{"id": number, **held(desk, WHERE)} for number in range(2)]
        process = start_run(desk, jobs, "--address", head.address)
        assert wait_until(lambda: marks(desk), SLOW_START)
        with Node(desk.account, token, head=head):
            assert wait_until(lambda: len(marks(desk)) == 2, SLOW_START)
            clusters.release(desk)
            assert finish(process)[0] == 0
    assert len({each["stdout"] for each in clusters.results_of(desk).values()}) == 2


def test_lost_head_ends_the_run_with_its_results_kept(desk):
    env = {"RAY_gcs_rpc_server_reconnect_timeout_s": "3"}
    desk.env |= env
    with Node(desk.account, give_token(desk), env=env) as head:
        jobs = [{"id": 1, "command": "true"}, {"id": 2, "command": "sleep 1; exec sleep 600"}]
        process = start_run(desk, jobs, "--address", head.address)
        assert wait_until(lambda: named(head.process.pid, "sleep 600"), SLOW_START)
        clusters.kill(family(head.process.pid))
        status, words = finish(process)
    assert status == 125 and "the connection to Ray was lost" in words
    assert list(clusters.results_of(desk)) == ["1"]
