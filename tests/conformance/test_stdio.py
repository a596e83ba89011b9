"""What passes between the caller and the command: arguments, streams, statuses and the report."""

import json
import os
import shlex
import socket
import subprocess

import pytest

from desk import Desk
from kept import ExecDesk


@pytest.fixture(params=[Desk, pytest.param(ExecDesk, marks=pytest.mark.slow)], ids=["run", "exec"])
def d(request, desk, backend):
    with request.param(desk.account, backend) as on_backend:
        yield on_backend


def outer(d, script):
    """Run a script on the host, in which `run` stands for `cerco run --`."""
    return d.host("bash", "-c", f'run() {{ {shlex.join(d.command("run", "--"))} "$@"; }}\n{script}')


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_arguments_arrive_byte_for_byte(d, locale):
    words = ["", "--", "--help", " a  b ", "$HOME;*'\"", "ñ\udcff\n", "x" * 100_000]
    result = d.cerco("run", "--", "printf", "%s\\0", *words, env=d.env | {"LC_ALL": locale})
    assert result.stdout.split("\0")[:-1] == words


@pytest.mark.lengthy
def test_exit_statuses_are_those_of_env(d):
    script = "run sh -c 'exit 3'; echo $?; run ./README; echo $?; run missing; echo $?"
    assert outer(d, script).stdout.split() == ["3", "126", "127"]
    assert d.sh("kill -KILL $$").returncode == 137
    assert d.cerco("run", "--").returncode == 125


def test_binary_data_passes_both_ways(d):
    d.write("data", os.urandom(3 << 20))
    script = "cat data | run cat | cmp - data && run cat < data > copy && cmp copy data"
    assert outer(d, script).returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("shape", ["{} < lines", "cat lines | {}"])
def test_command_takes_only_the_input_that_it_reads(d, shape):
    d.write("lines", "a\nb\nc\nd\n")
    loop = "while read l; do echo $l; run true; run sh -c 'read l; echo in-$l'; done"
    assert outer(d, shape.format(loop)).stdout.split() == ["a", "in-b", "c", "in-d"]


def test_unread_input_stays_in_a_socket(d):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"a\nb\n")
        ours.shutdown(socket.SHUT_WR)
        assert d.sh("read line; echo $line", stdin=theirs).stdout == "a\n"
        assert theirs.recv(9) == b"b\n"


def test_silent_input_does_not_hold_up_the_exit(d):
    assert d.start(d.command("run", "--", "true")).wait(30) == 0


def test_closed_destination_ends_the_command_quietly(d):
    result = outer(d, "run yes | head -1; echo ${PIPESTATUS[0]}")
    assert (result.stdout, result.stderr) == ("y\n141\n", "")


def test_full_destination_is_an_error(d):
    result = outer(d, "run echo x > /dev/full")
    assert (result.returncode, "No space left" in result.stderr) == (125, True)


def test_slow_reader_gets_everything(d):
    script = "run sh -c 'head -c 100000 /dev/zero; touch written' | "
    script += "{ until [ -e written ]; do sleep 0.2; done; wc -c; }"
    assert outer(d, script).stdout == "100000\n"


def test_merged_streams_keep_their_order(d):
    result = d.sh("for i in $(seq 300); do echo $i; echo $i >&2; done", stderr=subprocess.STDOUT)
    assert result.stdout.split() == [str(n) for n in range(1, 301) for _ in range(2)]


def test_streams_can_be_opened_by_name(d):
    script = "run sh -c 'cat /dev/stdin > /dev/stdout' < README >> ../other/notes.txt"
    assert outer(d, script).returncode == 0
    assert (d.sibling / "notes.txt").read_text() == "keep\nhello\n"


def test_closed_streams_act_as_dev_null(d):
    assert outer(d, "run sh -c 'cat; echo read' <&-").stdout == "read\n"
    assert outer(d, "run sh -c 'echo x && echo y >&2 && exit 3' >&- 2>&-").returncode == 3


def test_other_descriptors_stay_outside(d):
    assert outer(d, "run sh -c 'echo oops >&7' 7>> ../other/notes.txt").returncode != 0
    assert (d.sibling / "notes.txt").read_text() == "keep\n"


def test_streams_can_be_a_socket(d):
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as answers:
        with theirs:
            process = d.start(d.command("run", "--", "cat"), stdin=theirs, stdout=theirs)
        ours.settimeout(30)
        ours.sendall(b"ping\n")
        assert answers.readline() == b"ping\n"
        ours.shutdown(socket.SHUT_WR)
        assert (answers.read(), process.wait(30)) == (b"", 0)


def test_report_gives_the_outcome_and_the_denials(d):
    d.sh("echo x > .mcp.json; exit 3", "--report", "report.json")
    report = json.loads((d.ws / "report.json").read_text())
    assert report.pop("run")
    assert report.pop("policy")
    assert report.pop("coverage")["protected"]["level"] in ("enforced", "partial")
    [denial] = report.pop("denials")
    assert (denial["target"], denial["blocked"]) == (str(d.ws / ".mcp.json"), True)
    assert " ".join(denial) == "kind operation target rule blocked count program suggestion reason"
    assert "protected" in report.pop("observed")
    assert report == {
        "version": 1,
        "backend": d.backend,
        "mode": "enforce",
        "exit_code": 3,
        "limit_hit": None,
        "cpu_time": report["cpu_time"],
        "peak_memory": report["peak_memory"],
    }


def test_report_names_the_limit(d):
    d.cerco("run", "--timeout", "50ms", "--report", "report.json", "--", "sleep", "60")
    report = json.loads((d.ws / "report.json").read_text())
    assert (report["exit_code"], report["limit_hit"]) == (124, "timeout")


def test_report_replaces_a_link_instead_of_following_it(d):
    d.sh("ln -s ../other/notes.txt report.json", "--report", "report.json")
    assert (d.sibling / "notes.txt").read_text() == "keep\n"
    assert not (d.ws / "report.json").is_symlink()


def test_report_that_cannot_be_written_stops_the_run_beforehand(desk):
    assert desk.cerco("run", "--report", "no/report.json", "--", "touch", "ran").returncode == 125
    assert not (desk.ws / "ran").exists()
