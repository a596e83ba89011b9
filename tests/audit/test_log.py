"""The audit log's writer, judged by its reader."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from cerco.audit import log as audit
from cerco.audit.entry_format import seal
from cerco.audit.log import AuditLog
from cerco.audit.reader import take_snapshot, verify
from cerco.errors import CercoError

WRITER = """
import os, sys
from cerco.audit import log as audit
audit.SEGMENT_BYTES, audit.MOST_SEGMENTS = 20_000, 10_000
log = audit.AuditLog(sys.argv[1])
for number in range(10**9):
    log.append("run", agent=sys.argv[2], number=number)
    os.write(1, b"%d\\n" % number)
"""


def entries(state):
    return [line.entry() for line in take_snapshot(str(state)).lines()]


def problems(state):
    return "\n".join(verify(take_snapshot(str(state))).problems)


def segments(state):
    return sorted((state / "log").glob("*.jsonl"))


def fill(log, count):
    for number in range(count):
        log.append("run", number=number)


@pytest.fixture
def log(tmp_path):
    log = AuditLog(str(tmp_path))
    yield log
    log.close()


def test_entries_are_attributed_chained_and_private(log, tmp_path):
    log.append("run", agent="a", argv=["ls", b"\xff\n"], more={"x": (1.5, None, True)})
    log.append("exit", status=0)
    first, second = entries(tmp_path)
    assert (first["version"], first["seq"], second["seq"]) == (1, 1, 2)
    assert first["user"] and first["time"].endswith("Z")
    assert (first["argv"], first["more"]) == (["ls", "\udcff\n"], {"x": [1.5, None, True]})
    assert second["prev"] == first["hash"]
    assert segments(tmp_path)[0].stat().st_mode & 0o077 == 0


def test_oversized_fields_are_cut_and_named(log, tmp_path):
    log.append("run", why="x" * 10**6, argv=["word"] * 10**4, agent="a")
    (entry,) = entries(tmp_path)
    assert entry["cut"] == ["why", "argv"]
    assert len(json.dumps(entry)) < 10_000


def test_a_field_cannot_replace_the_logs_own(log):
    with pytest.raises(CercoError, match='"user"'):
        log.append("run", user="somebody")


def test_writer_imports_nothing_heavy():
    code = "import sys; before = {*sys.modules}; import cerco.audit.log; "
    code += "print(*({*sys.modules} - before))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"hashlib", "datetime", "sqlite3", "pathlib", "json"}.isdisjoint(loaded)


def test_threads_lose_nothing(log, tmp_path):
    threads = [threading.Thread(target=fill, args=(log, 100)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(entries(tmp_path)), problems(tmp_path)) == (400, "")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_does_not_share_the_lock(log, tmp_path):
    fill(log, 1)
    if not (child := os.fork()):
        try:
            fill(log, 300)
        finally:
            os._exit(0)
    fill(log, 300)
    os.waitpid(child, 0)
    assert (len(entries(tmp_path)), problems(tmp_path)) == (601, "")


def test_killed_writers_lose_nothing_that_was_acknowledged(log, tmp_path):
    writers = {
        name: subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path, name], stdout=subprocess.PIPE
        )
        for name in "abc"
    }
    acknowledged = set()
    for name, writer in writers.items():
        lines = [writer.stdout.readline() for _ in range(100)]
        writer.kill()
        with writer:
            acknowledged |= {(name, int(line)) for line in [*lines, *writer.stdout]}
    assert problems(tmp_path) == ""
    assert acknowledged <= {(each["agent"], each["number"]) for each in entries(tmp_path)}


@pytest.mark.parametrize(("length", "count"), [(30, 3), (None, 4)], ids=["torn", "whole"])
def test_line_left_by_a_kill_is_not_tampering(log, tmp_path, length, count):
    fill(log, 2)
    line, _ = seal(3, "", '"event":"run"', entries(tmp_path)[-1]["hash"])
    with segments(tmp_path)[0].open("ab") as file:
        file.write(line[:length])
    assert problems(tmp_path) == ""
    fill(log, 1)
    assert (len(entries(tmp_path)), problems(tmp_path)) == (count, "")


def forged(line):
    entry = json.loads(line)
    return seal(entry["seq"], entry["time"], '"event":"exit"', entry["prev"])[0]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda a: [a[0], a[1].replace(b"run", b"ran"), *a[2:]], "line 2: altered"),
        (lambda a: [*a[:4], a[4].replace(b"run", b"running")], "line 5: altered"),
        (lambda a: [a[0], forged(a[1]), *a[2:]], "line 3: entry 3 does not follow"),
        (lambda a: [*a[:4], forged(a[4])], "entry 5"),
        (lambda a: [a[0], *a[2:]], "line 2: entry 2 was removed"),
        (lambda a: a[2:], "entries 1 to 2 were removed from the start"),
        (lambda a: a[:4], "entry 5 was removed"),
        (lambda a: [], "entries 1 to 5 were removed"),
        (lambda a: [*a[:4], a[4][:40]], "line 5: altered"),
        (lambda a: [a[0], a[2], a[1], *a[3:]], "line 2: entry 3 is out of order"),
        (lambda a: [*a[:2], a[1], *a[2:]], "line 3: entry 2 is out of order or inserted"),
        (lambda a: [*a, b"{}\n"], "line 6: altered or inserted"),
    ],
)
def test_tampering_is_placed_and_outlasts_later_writes(log, tmp_path, change, expected):
    fill(log, 5)
    (file,) = segments(tmp_path)
    file.write_bytes(b"".join(change(file.read_bytes().splitlines(True))))
    assert expected in problems(tmp_path)
    fill(log, 2)
    assert expected in problems(tmp_path)
    assert entries(tmp_path)[-1]["seq"] == 7


def test_lost_head_goes_on_record(log, tmp_path):
    fill(log, 2)
    (tmp_path / "log/head").unlink()
    assert "head is missing" in problems(tmp_path)
    fill(log, 1)
    assert "line 3: the head was lost" in problems(tmp_path)


def test_retention_is_bounded_and_differs_from_removal(log, tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "SEGMENT_BYTES", 1000)
    monkeypatch.setattr(audit, "MOST_SEGMENTS", 3)
    fill(log, 100)
    assert (len(segments(tmp_path)), problems(tmp_path)) == (3, "")
    segments(tmp_path)[0].unlink()
    assert "not by retention" in problems(tmp_path)


def test_open_log_follows_a_folder_that_was_moved_away(log, tmp_path):
    fill(log, 2)
    shutil.move(tmp_path / "log", tmp_path / "archive")
    fill(log, 1)
    assert (len(entries(tmp_path)), problems(tmp_path)) == (1, "")


def test_unwritable_log_is_an_error_with_a_fix(log, tmp_path):
    (tmp_path / "log/head").mkdir(parents=True)
    with pytest.raises(CercoError, match=r"cannot write the audit log.*XDG_STATE_HOME"):
        fill(log, 1)
