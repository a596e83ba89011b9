"""`cerco cluster run` and `Cluster`, on the Ray that they start."""

import os
import pty
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

import clusters
from cerco import UsageError
from cerco.cluster import Cluster
from cerco.cluster.batch import JOBS_PER_WORKER
from clusters import (
    SLOW_START,
    command_line,
    family,
    finish,
    held,
    marks,
    named,
    release,
    run,
    start_run,
)
from desk import wait_until

pytestmark = pytest.mark.cluster

EXAMPLE = Path(__file__).parents[2] / "examples/cluster"
LOOPBACKS = {"0100007F", "0" * 24 + "01000000", "0" * 16 + "FFFF00000100007F"}


@pytest.fixture(autouse=True)
def no_network():
    clusters.require_no_network()


def test_jobs_run_and_resume(ray_desk):
    desk = ray_desk
    desk.write("data.bin", b"\xff\0")
    tool = {"text": "#!/bin/sh\ncat - data; echo $A >&2; mkdir d; cp data d/copy", "mode": "755"}
    files = {"tool": tool, "data": {"path": "data.bin"}}
    jobs = [
        {"id": "a/1", "command": ["./tool"], "files": files, "stdin": "in", "env": {"A": "é"}},
        {"id": "fails", "command": "touch f; chmod 0 f .; exit 3"},
        {"id": "slow", "command": "sleep 600", "timeout": 0.2},
        {"id": "learns", "command": "touch ~/code/new", "mode": "learn"},
        {"id": "missing", "command": ["no-such-program"]},
    ]
    status, words, first = run(desk, jobs, "--workers", "2")
    assert status == 1 and "5 of 5 jobs" in words and "1 succeeded, 4 failed" in words, words
    assert "\x1b" not in words and "\r" not in words
    assert [first[job["id"]]["exit_code"] for job in jobs] == [0, 3, 124, 1, 127]
    assert (first["a/1"]["stdout_base64"], first["a/1"]["stderr"]) == ("aW7/AA==", "é\n")
    assert (desk.ws / "jobs.out" / first["a/1"]["files"] / "d/copy").read_bytes() == b"\xff\0"
    assert [change["path"] for change in first["fails"]["changes"]] == ["f"]
    assert first["slow"]["limit_hit"] == "timeout"
    assert first["learns"]["denials"][0]["target"] == f"{desk.home}/code/new"

    _, words, second = run(desk, jobs)
    assert second == first and "5 from an earlier run" in words

    desk.write("data.bin", "changed")
    _, words, third = run(desk, jobs, "--workers", "1")
    assert "1 ran again" in words and third.pop("a/1")["stdout"] == "inchanged"
    assert third == {name: first[name] for name in first if name != "a/1"}


def test_accents_survive_an_ascii_locale(desk):
    desk.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    desk.write("é.txt", "é")
    desk.write("é.toml", '[env]\nset = { B = "é" }')
    job = {"id": "é" * 100, "command": "cat é > éé; echo $A$B", "env": {"A": "é"}}
    job |= {"files": {"é": {"path": "é.txt"}}, "policy": "é.toml"}
    clusters.write_jobs(desk, [job])
    # The desk's usual -I would ignore those variables.
    argv = [word for word in desk.command("cluster", "run", "jobs.jsonl") if word != "-I"]
    status, words = finish(desk.start([*argv, "--workers", "1"]))
    assert status == 0, words
    result = clusters.results_of(desk)[job["id"]]
    assert result["stdout"] == "éé\n"
    assert (desk.ws / "jobs.out" / result["files"] / "éé").read_text() == "é"


def test_ray_dials_nothing_but_itself(desk, need):
    desk.env |= {"RAY_USAGE_STATS_ENABLED": "1", "RAY_ADDRESS": "127.0.0.1:1"}
    clusters.write_jobs(desk, [{"id": 1, "command": "sleep 3"}])
    trace = clusters.tracing(need("strace"), desk.root / "trace")
    assert finish(desk.start([*trace, *desk.command("cluster", "run", "jobs.jsonl")]))[0] == 0
    clusters.assert_only_loopback(calls := (desk.root / "trace").read_text())
    assert "/gcs_server" in calls and "htons(1)" not in calls


def test_ray_listens_on_loopback_and_wants_its_token(desk):
    desk.env["RAY_AUTH_MODE"] = "disabled"
    process = start_run(desk, [{"id": 1, **held(desk)}], "--workers", "1")
    assert wait_until(lambda: marks(desk), SLOW_START)
    assert {address for address, _ in clusters.listening()} <= LOOPBACKS
    address, folder = (clusters.setting(process.pid, key) for key in ("gcs-address", "temp_dir"))
    ask = f"import ray; ray.init({address!r})"
    quiet = desk.env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": f"{folder}/token"}
    assert "Authentication" in desk.host(sys.executable, "-c", ask, env=quiet).stderr
    assert desk.host(sys.executable, "-c", ask, env=quiet | token).returncode == 0
    release(desk)
    assert finish(process)[0] == 0 and not (desk.home / ".ray").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopped_run_leaves_nothing_and_resumes(desk, number):
    quick = {"command": "echo $CERCO_SANDBOX"}
    jobs = [{"id": n, **(quick if n < 3 else held(desk))} for n in range(6)]
    process = start_run(desk, jobs, "--workers", "2")
    assert wait_until(lambda: marks(desk) and clusters.lines_of(desk), SLOW_START)
    assert "another run" in desk.cerco("cluster", "run", "jobs.jsonl").stderr
    members = family(process.pid)
    folders = [Path(clusters.setting(process.pid, "temp_dir"))]
    folders += [path.parents[1] for path in marks(desk)]
    os.killpg(process.pid, number)
    status, words = finish(process)
    if number != signal.SIGKILL:
        assert status == 128 + number and "Run the same command to go on" in words
    assert wait_until(lambda: not any(map(command_line, members)))
    assert wait_until(lambda: not any(folder.exists() for folder in folders))
    assert not [*desk.home.glob(".local/state/cerco/homes/*"), *desk.state.glob("runs/*")]
    assert not list(desk.state.glob("homes/*"))
    before = clusters.results_of(desk)
    release(desk)
    status, _, after = run(desk, jobs, "--workers", "2")
    assert status == 0 and len(after) == 6 and all(after[name] == before[name] for name in before)


def test_killed_worker_is_retried_a_bounded_number_of_times(ray_desk):
    desk = ray_desk
    jobs = [{"id": "a", **held(desk)}]

    def kill_worker(process):
        assert wait_until(lambda: marks(desk), SLOW_START)
        [marker] = marks(desk)
        clusters.kill(named(process.pid, "ray::run_on_ray"))
        assert wait_until(lambda: not marker.parents[1].exists())

    process = start_run(desk, jobs, "--workers", "1", "--retries", "1")
    kill_worker(process)
    kill_worker(process)
    status, words = finish(process)
    lost = clusters.results_of(desk)["a"]
    assert (status, lost["error"]["code"], lost["attempts"]) == (125, "lost", 2), words
    assert not [*desk.home.glob(".local/state/cerco/homes/*"), *desk.state.glob("runs/*")]
    assert not list(desk.state.glob("homes/*"))

    process = start_run(desk, jobs, "--workers", "1")
    kill_worker(process)
    release(desk)
    assert finish(process)[0] == 0
    again = clusters.results_of(desk)["a"]
    assert (again["stdout"], again["attempts"]) == ("passed\n", 2)


def test_terminal_gets_a_bar_without_colour(desk):
    screen, terminal = pty.openpty()
    process = start_run(desk, [{"id": 1, "command": "true"}], "--workers", "1", stderr=terminal)
    assert process.wait(SLOW_START) == 0
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert re.search(r"\rcerco: \[ +\] 0/1 jobs", shown) and "1 of 1 jobs" in shown
    assert set(re.findall("\x1b.{2}", shown)) == {"\x1b[K"}


def test_library_takes_jobs_only_as_fast_as_they_finish(here):
    taken = 0

    def endless():
        nonlocal taken
        while True:
            taken += 1
            yield {"id": taken, "command": "cat in > out", "files": {"in": b"\xff" * 200_000}}

    with Cluster(workers=2) as cluster:
        results = cluster.run(endless())
        for done in range(1, 41):
            assert next(results).changes[0].content == b"\xff" * 200_000
            assert taken - done < 2 * JOBS_PER_WORKER
        with pytest.raises(UsageError, match="under way"):
            next(cluster.run([]))
        results.close()

        # A closed run's jobs give up their workers, and no later run gets their results.
        # Ray keeps to no order, so each run leaves a worker for its quick job.
        for _ in range(3):
            results = cluster.run([{"id": 0, "command": "sleep 600"}, {"id": 1, "command": "true"}])
            assert next(results).id == "1"
            results.close()
        job = {"id": "x", "command": "echo x > f"}
        [ran], [resumed] = (list(cluster.run([job], output="out")) for _ in range(2))
        assert (ran.resumed, resumed.resumed, resumed.changes) == (False, True, ran.changes)

        results = cluster.run([job, {"id": "bad"}])
        assert next(results).returncode == 0
        with pytest.raises(UsageError, match="job number 2"):
            next(results)
    assert "ray" not in sys.modules
    with pytest.raises(UsageError, match="closed"):
        next(cluster.run([job]))


def test_examples_run(desk):
    shutil.copytree(EXAMPLE, desk.ws, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.out"))
    printed = desk.start([sys.executable, "evaluate.py"]).communicate(timeout=SLOW_START)[0]
    careless, *others = sorted(printed.splitlines())
    assert re.fullmatch(r"careless was refused: \w+ \.mcp\.json", careless)
    assert others == [
        "endless ran into its timeout",
        "right scored 3/3",
        "wrong scored 2/3",
    ]
    _, words = finish(desk.start(desk.command("cluster", "run", "jobs.jsonl", "--mode", "learn")))
    assert "1 succeeded, 3 failed, 1 with denials" in words
    assert (desk.ws / "jobs.out/files/right/score.txt").read_text() == "3/3\n"


HARNESS = """
import json, os, threading
import cerco
from cerco.cluster import Cluster

def solve(box, number):
    box.files.write("answer", str(number))
    seen = box.run("cat README /marker; pwd", shell=True, text=True).stdout.split()
    return {"seen": seen, "copy": os.stat(box.workspace).st_ino}

async def solve_async(box):
    return (await box.run(["id", "-u"], text=True)).stdout

def give_up(box):
    box.files.write("README", "half\\n")
    raise KeyError("no idea")

shared = {"function": solve, "repository": "repo", "image": "root"}
jobs = [
    *({"id": n, "args": [n], **shared} for n in range(4)),
    {"id": "async", "function": solve_async, "user": "root"},
    {"id": "raises", "function": give_up, "repository": "repo"},
    {"id": "command", "command": "echo more >> README; ls /tmp", "repository": "repo"},
    {"id": "peeks", "function": solve, "args": [0], "policy": {"files": {"read": ["/dev/shm"]}}},
]
with Cluster(workers=2) as cluster:
    first = {each.id: each for each in cluster.run(jobs, output="out")}
    again = {each.id: each for each in cluster.run(jobs[:-1], output="out")}
    try:
        list(cluster.run([{"id": 1, "function": solve, "args": [threading.Lock()]}]))
    except cerco.UsageError as error:
        assert "cannot be sent" in str(error)
    else:
        raise AssertionError
for n in range(4):
    assert first[str(n)].value["seen"] == ["hello", "image", "/workspace"], first[str(n)]
    assert first[str(n)].patch.endswith(b"+%d\\n\\\\ No newline at end of file\\n" % n)
assert len({first[str(n)].value["copy"] for n in range(4)}) == 1
assert first["async"].value == "0\\n", first["async"]
raised = first["raises"]
assert (raised.returncode, b"+half" in raised.patch) == (1, True) and b"no idea" in raised.stderr
assert first["command"].patch.endswith(b" hello\\n+more\\n") and not first["command"].stdout
assert first["peeks"].error.code == "refused", first["peeks"]
for name, each in again.items():
    assert (each.resumed, each.value, each.patch) == (True, first[name].value, first[name].patch)
"""


def test_a_function_drives_its_own_sandbox_on_a_repository_that_is_sent_once(ray_desk, need):
    desk = ray_desk
    desk.write("repo/README", "hello\n")
    desk.write("root/marker", "image\n")
    shutil.copy(need("busybox"), desk.write("root/bin/busybox", "")).chmod(0o755)
    for name in ("sh", "cat"):
        (desk.ws / "root/bin" / name).symlink_to("busybox")
    desk.write("harness.py", HARNESS)
    process = desk.start([sys.executable, "harness.py"])
    stderr = process.communicate(timeout=3 * SLOW_START)[1]
    assert process.returncode == 0, stderr
    assert sorted(os.listdir(desk.ws / "repo")) == ["README"]
