"""The output folder: what survives a crash, and what a job's names cannot do to it."""

import json
from contextlib import closing

import pytest
from msgspec.structs import replace

from cerco import Denial
from cerco.cluster import ClusterError, FileChange, JobResult
from cerco.cluster.output import OutputFolder, folder_name


def with_file(job, path, content=b"x"):
    return JobResult(job, 0, changes=(FileChange(path, "added", "file", 1, 0o4755, None, content),))


def store(folder, *results, definition="d"):
    with closing(OutputFolder(str(folder))) as output:
        for result in results:
            output.add(result, definition)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_result_comes_back_byte_for_byte(tmp_path):
    denial = Denial("network", "connect", "a.test:443", "network", True, 2, None, "fix", "why")
    result = replace(with_file("a", "d/\udcff"), stdout=b"\xff\n", denials=(denial,))
    store(tmp_path, result)
    with closing(OutputFolder(str(tmp_path))) as output:
        earlier, definition = output.earlier("a")
        assert (output.with_content(earlier), definition) == (replace(result, resumed=True), "d")
    assert (tmp_path / "files/a/d/\udcff").stat().st_mode & 0o7111 == 0
    assert records(tmp_path / "results.jsonl")[0]["version"] == 1


def test_line_torn_anywhere_is_dropped(tmp_path):
    store(tmp_path, JobResult("a", 0), JobResult("b", 0))
    path = tmp_path / "results.jsonl"
    whole = path.read_bytes()
    for cut in (2, 50, len(whole) // 2 - 5, len(whole) // 2 - 1):
        path.write_bytes(whole[:-cut])
        with closing(OutputFolder(str(tmp_path))) as output:
            assert output.earlier("a") and not output.earlier("b")
            output.add(JobResult("b", 0), "d")
        assert path.read_bytes() == whole


def test_zeros_from_a_power_cut_are_dropped(tmp_path):
    store(tmp_path, JobResult("a", 0))
    path = tmp_path / "results.jsonl"
    whole = path.read_bytes()
    for kept in (0, 5, 50):
        path.write_bytes(whole + whole[:kept] + bytes(100))
        store(tmp_path)
        assert path.read_bytes() == whole


@pytest.mark.parametrize("edit", [bytes.rstrip, lambda text: text.replace(b"\n", b"\r\n\r\n")])
def test_results_survive_an_editor(tmp_path, edit):
    store(tmp_path, JobResult("a", 0), JobResult("b", 0))
    path = tmp_path / "results.jsonl"
    path.write_bytes(edit(path.read_bytes()))
    store(tmp_path, JobResult("c", 0))
    assert [each["id"] for each in records(path)] == ["a", "b", "c"]


def test_earlier_results_are_read_while_new_ones_are_added(tmp_path):
    names = [str(number) for number in range(200)]
    store(tmp_path, *(JobResult(name, 0) for name in names[::2]))
    with closing(OutputFolder(str(tmp_path))) as output:
        for old, new in zip(names[::2], names[1::2], strict=True):
            assert output.earlier(old)[0].id == old and not output.earlier(new)
            output.add(JobResult(new, 0), "d")
    assert sorted(each["id"] for each in records(tmp_path / "results.jsonl")) == sorted(names)


def test_second_result_replaces_the_first_even_after_a_crash(tmp_path):
    store(tmp_path, with_file("a", "old"), JobResult("b", 0))
    with closing(OutputFolder(str(tmp_path))) as output:
        output.add(with_file("a", "new"), "e")
        at_the_crash = (tmp_path / "results.jsonl").read_bytes()
    assert [each["definition"] for each in records(tmp_path / "replaced.jsonl")] == ["d"]
    assert [path.name for path in (tmp_path / "files/a").iterdir()] == ["new"]
    (tmp_path / "results.jsonl").write_bytes(at_the_crash)
    with closing(OutputFolder(str(tmp_path))) as output:
        assert (output.earlier("a")[1], output.earlier("b")[0].id) == ("e", "b")
    assert [each["id"] for each in records(tmp_path / "results.jsonl")] == ["b", "a"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("oops", "line 2: this is not"),
        ("{}", "line 2"),
        ("[]", "line 2"),
        ('{"version": 2}', "newer"),
    ],
)
def test_foreign_line_is_refused_and_kept(tmp_path, text, complaint):
    store(tmp_path, JobResult("a", 0))
    path = tmp_path / "results.jsonl"
    path.write_text(content := f"{path.read_text()}{text}\n")
    with pytest.raises(ClusterError, match=complaint):
        OutputFolder(str(tmp_path))
    assert path.read_text() == content


@pytest.mark.parametrize("text", ['{"score": 1}', '{"version": 1, "score": 1}', "notes"])
def test_another_programs_results_are_not_taken_for_a_torn_line(tmp_path, text):
    (path := tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(ClusterError, match="line 1: this is not"):
        OutputFolder(str(tmp_path))
    assert path.read_text() == text


def test_name_that_the_disk_refuses_costs_only_that_file(tmp_path):
    """Where case is ignored, "A" and "a" meet as these do."""
    changes = tuple(with_file("a", path).changes[0] for path in ("f", "f", "f/g", "h"))
    store(tmp_path, JobResult("a", 0, changes=changes))
    [record] = records(tmp_path / "results.jsonl")
    assert [each["saved"] for each in record["changes"]] == [True, False, False, True]
    assert record["changes_truncated"] and record["files"] == "files/a"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with closing(OutputFolder(str(tmp_path))), pytest.raises(ClusterError, match="another run"):
        OutputFolder(str(tmp_path))
    OutputFolder(str(tmp_path)).close()


def test_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "files").mkdir()
    with pytest.raises(ClusterError, match="holds other files"):
        OutputFolder(str(tmp_path))


def test_nothing_is_written_outside(tmp_path):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    elsewhere.mkdir()
    ids = ["..", ".", "../elsewhere", "/abs", "a/b", "a%2Fb", "é" * 200, "é" * 199, "linked"]
    assert len(set(map(folder_name, ids))) == len(ids)
    store(out, JobResult("first", 0))
    (out / "files/linked").symlink_to(elsewhere)
    store(out, *(with_file(job, "f") for job in ids))
    for path in ("../../../elsewhere/f", f"{elsewhere}/f"):
        store(out, with_file("bad", path))
        assert records(out / "results.jsonl")[-1]["files"] is None
    assert len(list(out.glob("files/*/f"))) == len(ids)
    assert sorted(tmp_path.iterdir()) == [elsewhere, out] and not list(elsewhere.iterdir())
