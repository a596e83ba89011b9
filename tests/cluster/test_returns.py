"""What the caller makes of a worker's answer."""

import msgspec
import pytest
from msgspec.structs import replace

from cerco import Denial
from cerco.cluster import FileChange, JobFault, JobResult
from cerco.cluster.result import packed
from cerco.cluster.returns import accepted
from cerco.cluster.wire import BatchSettings

TERMS = BatchSettings(4, 4, [])
FILE = FileChange("d/\udcff", "added", "file", 4, 0o644, None, b"1234")
GOOD = JobResult("a", 0, stdout=b"\xff\x1b[m", changes=(FILE,))


def changed(**fields):
    return packed(replace(GOOD, **fields))


def with_file(**fields):
    return changed(changes=(replace(FILE, **fields),))


def with_field(**fields):
    return msgspec.msgpack.encode(msgspec.msgpack.decode(packed(GOOD)) | fields)


def test_honest_answer_is_kept_byte_for_byte():
    assert accepted(packed(GOOD), TERMS) == GOOD
    assert accepted(with_field(resumed=True), TERMS) == GOOD


BAD = {
    "empty": b"",
    "cut short": packed(GOOD)[:-5],
    "a list": msgspec.msgpack.encode([1]),
    "wrong type": with_field(changes=[1]),
    "no ending": changed(returncode=None),
    "two endings": changed(error=JobFault("lost", "")),
    "not a time": changed(seconds=float("nan")),
    "long output": changed(stderr=b"12345"),
    "large files": changed(changes=(FILE, replace(FILE, path="b"))),
    "many files": changed(changes=(FileChange("a", "deleted", "file"),) * 10_001),
    "false size": with_file(size=1),
    "link with content": with_file(kind="link"),
    "upwards": with_file(path="a/../../b"),
    "absolute": with_file(path="/b", content=None),
    "NUL": with_file(path="a\0"),
}


@pytest.mark.parametrize("name", BAD)
def test_impossible_answer_fails_its_job_and_brings_nothing(name):
    result = accepted(BAD[name], TERMS)
    assert result.error.code == "failed" and result.error.message.isprintable()
    assert (result.returncode, result.stdout, result.changes) == (None, b"", ())


def test_nodes_words_cannot_control_a_terminal():
    text, shown = "\x1b[2J\ncerco: fine", "\\x1b[2J\\ncerco: fine"

    def saying(words):
        denial = Denial(words, words, words, words, True, 1, words, words, words)
        fields = {"limit_hit": words, "node": words, "warnings": (words,), "denials": (denial,)}
        return JobResult("a", error=JobFault("failed", words), **fields)

    assert accepted(packed(saying(text)), TERMS) == saying(shown)
