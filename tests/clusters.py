"""Running `cerco cluster` on a desk, and real nodes for it."""

import contextlib
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from desk import Desk, matches, wait_until

SLOW_START = 120


def require_no_network():
    """Ray's defaults dial out, so a mistake in turning them off must reach nothing."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail(
            "Ray starts only where there is nothing but loopback. Use scripts/test-cluster."
        )


def write_jobs(desk, jobs):
    return desk.write("jobs.jsonl", "".join(f"{json.dumps(job)}\n" for job in jobs))


def start_run(desk, jobs, *flags, **options):
    require_no_network()
    write_jobs(desk, jobs)
    return desk.start(desk.command("cluster", "run", "jobs.jsonl", *flags), **options)


def finish(process):
    stderr = process.communicate(timeout=SLOW_START)[1]
    assert "Traceback" not in stderr, stderr
    return process.returncode, stderr


def run(desk, jobs, *flags):
    """The exit status, Cerco's words, and the results by id."""
    return *finish(start_run(desk, jobs, *flags)), results_of(desk)


def lines_of(desk):
    path = desk.ws / "jobs.out/results.jsonl"
    return path.read_text().split("\n")[:-1] if path.exists() else []


def results_of(desk):
    results = {record["id"]: record for record in map(json.loads, lines_of(desk))}
    assert len(results) == len(lines_of(desk)), "a job has two results"
    return results


def held(desk, first="true"):
    """The keys of a job that marks its workspace, and lasts until `release`."""
    wait = f"until [ -e {desk.sibling}/gate ]; do sleep 0.05; done"
    return {
        "command": f"{first}; echo > {desk.canary}; {wait}; echo passed",
        "policy": {"files": {"read": [str(desk.sibling)]}},
    }


def release(desk):
    (desk.sibling / "gate").touch()


def marks(desk):
    """One in the workspace of each job that is `held`."""
    return matches(f"/tmp/cerco-cluster-{desk.account.uid}", f"*/*/{desk.canary}")


def setting(pid, name):
    """An argument of the raylet that descends from this process."""
    raylet = named(pid, r"\S*/raylet ")[0]
    return re.search(rf"--{name}=(\S+)", command_line(raylet))[1]


def family(pid):
    """It, and all that descend from it."""
    children = []
    for path in matches(f"/proc/{pid}/task", "*/children"):
        with contextlib.suppress(OSError):
            children += map(int, path.read_text().split())
    return [pid, *(each for child in children for each in family(child))]


def command_line(pid):
    """Empty once it has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode()
    except OSError:
        return ""


def named(pid, pattern):
    return [each for each in family(pid) if re.match(pattern, command_line(each))]


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def listening():
    """Each listening address and port in this network namespace, which is the tests' own."""
    found = []
    for table in ("tcp", "tcp6"):
        for fields in map(str.split, Path(f"/proc/net/{table}").read_text().splitlines()):
            if fields[3] == "0A":
                address, port = fields[1].split(":")
                found.append((address, int(port, 16)))
    return found


def tracing(strace, path):
    """Goes before a command. With -D the command keeps its place as the child."""
    calls = "connect,sendto,sendmmsg,execve"
    return [strace, "-Dfqq", "--seccomp-bpf", "-e", calls, "-s", "200", "-o", path]


def assert_only_loopback(calls):
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls and "dashboard/dashboard.py" not in calls


class Node:
    """A real Ray node, with a home of its own as another machine would have."""

    def __init__(
        self, account, token, *, head=None, tenant=None, workers=1, env=None, ip=None, under=()
    ):
        require_no_network()
        self.desk = desk = Desk(account)
        desk.env |= {"RAY_AUTH_TOKEN_PATH": str(desk.write(desk.root / "token", token))}
        desk.env |= env or {}
        if tenant:
            desk.write(desk.state / "tenant", f"{tenant}\n")
        role = ["--join", head.address] if head else ["--port", "0"]
        role += ["--listen", ip] if ip else []
        command = desk.command("cluster", "node", "--workers", str(workers), *role)
        self.process = desk.start([*under, *command])

    def __enter__(self):
        self.greeting = self.process.stderr.readline()
        assert " in the cluster at " in self.greeting, self.greeting
        self.address = self.greeting.split()[-1]
        return self

    def __exit__(self, *_):
        members = family(self.process.pid) if self.process.poll() is None else []
        self.process.terminate()
        try:
            assert wait_until(lambda: not any(map(command_line, members)), SLOW_START)
        finally:
            self.desk.__exit__()
