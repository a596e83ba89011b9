"""The messages have the forms that public reports from Macs show; none was captured here."""

import json
import os
import queue

import pytest

from cerco.backends.macos.lines import LineReader
from cerco.backends.macos.system_log import LoggedDenial, judge, parse
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter

TAG = "cerco.5f"


def line(message, tag=TAG):
    return json.dumps({"processID": 0, "eventMessage": f"{message}\n{tag}"}).encode()


@pytest.mark.parametrize(
    ("message", "report"),
    [
        (
            "Sandbox: cat(9854) deny(1) file-read-data /private/etc/hosts",
            ("cat", "file-read-data", "/private/etc/hosts", 1),
        ),
        (
            "5 duplicate reports for Sandbox: ls(41398) deny(1) file-read-metadata /var",
            ("ls", "file-read-metadata", "/var", 5),
        ),
        (
            "1 duplicate report for Sandbox: nc(81) deny(1) network-outbound remote:*:9",
            ("nc", "network-outbound", "remote:*:9", 1),
        ),
        (
            "Sandbox: Helper (GPU)(9) deny(1) file-write-create /a b\nx(1) deny(1) y",
            ("Helper (GPU)", "file-write-create", "/a b\nx(1) deny(1) y", 1),
        ),
        ("Sandbox: sh(4) deny(1) process-fork", ("sh", "process-fork", "", 1)),
    ],
)
def test_denial_is_read(message, report):
    assert parse(line(message), TAG) == report


@pytest.mark.parametrize(
    "text",
    [
        b'Filtering the log data using "sender == \\"Sandbox\\""',
        b'{"count":3,"finished":1}',
        b'{"eventMessage":null}',
        b"[" * 5000,
        b"\xff",
        line("Sandbox: app(7) allow mach-lookup com.apple.x"),
        line("System Policy: mds(76) deny(1) file-read-data /x"),
        line("Sandbox: cat(1) deny(1) file-read-data /x", "cerco.other"),
        line(f"Sandbox: cat(1) deny(1) file-read-data /x\n{TAG}", "cerco.other"),
    ],
    ids=range(9),
)
def test_anything_else_is_passed_over(text):
    assert parse(text, TAG) is None


def test_denial_gets_the_policys_rule_and_the_smallest_grant(desk):
    policy = load_perimeter(str(desk.ws), None, None, Host.current(desk.env), Disk())

    def judged(operation, target):
        denial = judge(LoggedDenial("tool", operation, str(target), 3), policy)
        assert denial is None or (denial.blocked, denial.count, denial.program) == (True, 3, "tool")
        return denial and (denial.kind, denial.operation, denial.rule, denial.suggestion)

    key, other = desk.home / ".ssh/key", "--write ~/code/other"
    assert judged("file-read-data", key) == ("file", "read", "credentials", "--read ~/.ssh/key")
    assert judged("file-write-create", desk.sibling / "new") == ("file", "create", "default", other)
    assert judged("file-write-mode", desk.sibling / "x") == (
        "file",
        "write",
        "default",
        f"{other}/x",
    )
    assert judged("file-write-create", desk.ws / ".vscode") == ("file", "create", "protected", None)
    assert "on the host" in judged("file-write-create", desk.home / "new")[3]
    assert judged("network-outbound", "/var/run/docker.sock")[:3] == (
        "socket",
        "connect",
        "sockets",
    )
    for target in ("remote:*:443", "/private/var/run/mDNSResponder"):
        assert judged("network-outbound", target)[:3] == ("network", "socket", "network")
    assert "publish" in judged("network-bind", "local:*:3000")[3]
    assert judged("mach-lookup", "com.apple.logd") is None
    assert judged("file-write-data", "/dev/dtracehelper") is None


def test_reader_joins_pieces_and_drops_a_line_that_is_too_long():
    lines, (pipe, writer) = queue.SimpleQueue(), os.pipe()
    reader = LineReader(pipe, 8, lines.put)
    os.write(writer, b"one\n" + b"x" * 20)
    assert lines.get(timeout=30) == b"one"
    os.write(writer, b"x\ntwo\nunfinished")
    reader.close()
    os.close(writer)
    assert (lines.get_nowait(), lines.empty()) == (b"two", True)
