"""What a worker does with one job, in a real sandbox but with no Ray."""

import os
import socket
import sys
from pathlib import Path

import pytest

from cerco.cluster import scratch, workspace
from cerco.cluster.confinement import Ray
from cerco.cluster.job import Defaults, JobParser
from cerco.cluster.ports import closed_to_jobs
from cerco.cluster.result import packed
from cerco.cluster.returns import accepted
from cerco.cluster.wire import BatchSettings
from cerco.cluster.worker import run_job
from cerco.core.policy.addresses import parse_endpoint

pytestmark = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


@pytest.fixture
def work(here, backend):
    def work(command, *, max_output=1000, max_files=1000, **keys):
        written = {"id": "a", "command": command, **keys}
        job = JobParser(Defaults({}, None, "enforce"), str(here.ws)).parse(written)
        terms = BatchSettings(max_output, max_files, [])
        return accepted(packed(run_job(job, terms, Ray([str(here.sibling)], list))), terms)

    return work


def listed(result):
    return {each.path: (each.status, each.kind, each.content) for each in result.changes}


def test_changes_are_found_without_following_links(work, here):
    secret = here.write(here.root / "secret")
    script = f"""
        echo 2 > edited; chmod +x mode; rm gone; touch same; mkfifo fifo
        mkdir shut; echo in > shut/f; chmod 0 shut/f shut
        rm -r swapped; ln -s {here.root} swapped; ln -sf {secret} linked
    """
    names = ("edited", "mode", "gone", "same", "swapped/secret", "linked")
    result = work(script, files=dict.fromkeys(names, "1\n"))
    assert listed(result) == {
        "edited": ("modified", "file", b"2\n"),
        "fifo": ("added", "other", None),
        "gone": ("deleted", "file", None),
        "linked": ("modified", "link", None),
        "mode": ("modified", "file", b"1\n"),
        "shut/f": ("added", "file", b"in\n"),
        "swapped": ("added", "link", None),
        "swapped/secret": ("deleted", "file", None),
    }
    assert not result.changes_truncated and result.changes[3].target == str(secret)


def test_output_and_files_are_bounded(work, monkeypatch):
    result = work("head -c 5000 /dev/zero; truncate -s 1T sparse; echo x > z")
    assert (len(result.stdout), result.truncated, result.changes_truncated) == (1000, True, True)
    assert [(each.size, each.content) for each in result.changes] == [(1 << 40, None), (2, b"x\n")]
    monkeypatch.setattr(workspace, "MOST_CHANGES", 3)
    result = work("touch a b c d")
    assert (len(result.changes), result.changes_truncated) == (3, True)
    deep = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\nopen('f', 'w')"
    result = work(["/usr/bin/python3", "-c", deep])
    assert (result.returncode, result.changes, result.changes_truncated) == (0, (), True)


def test_limits_of_zero_keep_nothing(work):
    missing = work(["no-such-program"], max_output=0)
    assert (missing.returncode, missing.stderr) == (127, b"")
    result = work("echo x | tee f; touch empty", max_output=0, max_files=0)
    assert (result.stdout, result.truncated, result.changes_truncated) == (b"", True, True)
    assert [each.content for each in result.changes] == [b"", None]


@pytest.mark.parametrize("mode", ["enforce", "learn"])
def test_write_beside_the_workspace_is_refused_and_reported(work, mode):
    result = work("echo x > ../x", mode=mode)
    assert result.returncode == 2
    assert [(each.operation, each.target[-2:]) for each in result.denials] == [("create", "/x")]


def test_job_starts_fresh_and_leaves_nothing(work, here):
    here.write(here.home / ".cargo/registry/old")
    made = "w /tmp/t ~/.cache/c ~/.state ~/.cargo/registry/new"
    script = f"ls -d {made}; pwd >&2; touch {made} .mcp.json && echo wrote"
    first, second = work(script), work(script)
    assert first.stdout == second.stdout == b"wrote\n"
    assert [denial.target for denial in first.denials] == [".mcp.json"]
    assert not list(Path(first.stderr.decode().split()[-1]).parent.iterdir())
    assert not list(here.state.glob("*/*/*"))


def test_data_on_the_node_is_hidden_until_a_policy_grants_it(work, here):
    data = here.write(here.root / "data/set")
    assert work(f"echo ran; cat {data}").stdout == b"ran\n"
    for granted in (str(data.parent), "/"):
        result = work(["cat", str(data)], policy={"files": {"read": [granted]}})
        assert result.stdout.decode() == here.canary
    here.write(here.home / ".config/cerco/cerco.toml", f'[files]\nread = ["{data.parent}"]')
    assert work(["cat", str(data)]).stdout.decode() == here.canary


def test_job_can_use_the_python_that_runs_its_node(work):
    assert work([sys.executable, "-c", "import msgspec"]).returncode == 0


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        ({"files": {"write": ["~/code"]}}, "outside the job's workspace"),
        ({"files": {"write": ["/tmp"]}}, "outside the job's workspace"),
        ({"files": {"read": ["~/code/other/notes.txt"]}}, "would open Ray's files"),
        ({"files": {"read": [f"{scratch.root()}/another"]}}, "would open Ray's files"),
        ({"files": {"read": [".."]}}, "would open Ray's files"),
        ({"files": {"read": ["/dev/shm"]}}, "would open Ray's files"),
        ({"network": {"sockets": ["~/code/other/raylet"]}}, "would open Ray's files"),
        ({"process": {"devices": ["/dev/zero"]}}, "A job's devices may be"),
        ({"network": {"publish": [3000]}}, "open the job to others"),
    ],
)
def test_policy_that_leads_out_is_refused(work, policy, complaint):
    result = work("echo ran", policy=policy)
    assert (result.error.code, result.stdout, result.returncode) == ("refused", b"", None)
    assert complaint in result.error.message


def test_job_may_ask_for_a_gpu(work):
    assert work("echo ran", policy={"process": {"devices": ["gpu"]}}).stdout == b"ran\n"


def test_job_may_use_an_agents_preset(work, here):
    os.environ["ANTHROPIC_API_KEY"] = here.canary
    result = work("echo $ANTHROPIC_API_KEY", policy={"extends": ["claude-code"]})
    assert result.returncode == 0, result.error
    assert result.stdout.strip() and here.canary.encode() not in result.stdout


def test_jobs_request_is_rejected_at_once(work, here):
    result = work("cerco request write ~/code --why x --wait 30s")
    assert result.returncode == 1 and b"rejected" in result.stdout, result


def test_nodes_own_policy_is_judged_too(work, here):
    here.write(here.home / ".config/cerco/cerco.toml", '[files]\nwrite = ["~/code"]')
    assert work("true").error.code == "refused"


def test_worker_checks_the_tenant_for_each_job(work, here):
    assert work("true", tenant="acme").error.code == "wrong_tenant"
    here.write(here.state / "tenant", "acme\n")
    assert work("true", tenant="acme").returncode == 0
    assert [work("true", tenant=name).error.code for name in ("other", None)] == [
        "wrong_tenant"
    ] * 2
    here.write(here.state / "tenant", "")
    assert "must hold one tenant's name" in work("true").error.message


def test_no_job_falls_back_to_landlock(work, here):
    os.environ["CERCO_BWRAP"] = str(here.root / "missing")
    result = work("echo ran")
    assert (result.error.code, result.stdout) == ("refused", b"")


def test_port_stays_open_only_while_another_program_listens(backend):
    nodes = [parse_endpoint("node.test:6379", 0), parse_endpoint("127.0.0.1:6379", 0)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert closed_to_jobs([port], nodes) == ["node.test"]
        known = [parse_endpoint(f"127.0.0.1:{port}", 0)]
        assert f"127.0.0.0/8:{port}" in closed_to_jobs([port], known)
    assert {f"127.0.0.0/8:{port}", f"[::1]:{port}"} < set(closed_to_jobs([port], nodes))
