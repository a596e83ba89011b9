"""The jobs file: what it ships, and what it refuses before any work starts."""

import json
import os

import pytest

from cerco import Policy, UsageError
from cerco.cluster.batch import Batch
from cerco.cluster.job import Defaults, JobParser
from cerco.cluster.jobs import JobsFile, from_iterable

GOOD = '{"id": "a", "command": ["ls"]}'


def read(folder, content, policy=None, tenant=None):
    path = folder / "jobs.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(
        JobsFile(str(path), JobParser(Defaults(policy or {}, tenant, "enforce"), str(folder)))
    )


def line(**keys):
    return json.dumps({"id": "b", "command": "true"} | keys)


def test_every_form_of_input_is_shipped(tmp_path):
    (tmp_path / "repo/empty").mkdir(parents=True)
    (tmp_path / "repo/run").write_bytes(b"\xff\0")
    (tmp_path / "repo/run").chmod(0o4755)
    (tmp_path / "repo/link").symlink_to("/etc/passwd")
    files = {".": {"path": "repo"}, "./a//t": "é", "b": {"base64": "AAE=", "mode": "600"}}
    [job] = read(tmp_path, line(id=7, files=files, stdin={"path": "repo/run"}, env={"A": "1"}))
    assert [(each.name, each.type, each.mode, each.content) for each in job.files] == [
        (b"a/t", "file", 0o644, "é".encode()),
        (b"b", "file", 0o600, b"\0\1"),
        (b"empty", "folder", 0o755, b""),
        (b"link", "link", 0o777, b"/etc/passwd"),
        (b"run", "file", 0o755, b"\xff\0"),
    ]
    assert (job.id, job.stdin, job.env) == ("7", b"\xff\0", {"A": "1"})
    assert job.command == ["/bin/sh", "-c", "true"]


def test_shipped_folder_leaves_out_the_runs_own_files_and_credentials(here):
    here.write(here.home / ".ssh/key")
    here.write("jobs.out/results.jsonl", "")
    here.write("jobs.jsonl", line(files={".": {"path": "~"}}))
    limits = {"mode": "enforce", "max_output": 1, "max_files": 1}
    batch = Batch("jobs.jsonl", output="jobs.out", policy=None, tenant=None, timeout=None, **limits)
    [job] = batch._jobs
    shipped = [each.name for each in job.files if each.type == "file"]
    assert shipped == [b"code/other/notes.txt", b"code/project/README"]


@pytest.mark.parametrize("path", ["key", "store/key", "store", "environ"])
def test_link_among_the_inputs_cannot_bring_a_secret(here, path):
    key = here.write(here.home / ".ssh/key")
    links = {"key": key, "store": key.parent, "environ": "/proc/self/environ", "ok": here.sibling}
    for name, target in links.items():
        (here.ws / name).symlink_to(target)
    with pytest.raises(UsageError, match="which is kept from jobs"):
        read(here.ws, line(files={"a": {"path": path}}))
    [job] = read(here.ws, line(files={"a": {"path": str(key)}, "b": {"path": "ok/notes.txt"}}))
    assert [each.content for each in job.files] == [here.canary.encode(), b"keep\n"]


def test_shared_folder_counts_in_the_check_of_every_job(tmp_path):
    (tmp_path / "repo").mkdir()
    with open(tmp_path / "repo/large", "wb") as file:
        file.truncate(200 << 20)
    repo = {".": {"path": "repo"}}
    extras = [{}, {"large": ""}, {"again": {"path": "repo/large"}}, {"small": ""}]
    lines = [line(id=number, files=repo | extra) for number, extra in enumerate(extras)]
    with pytest.raises(UsageError) as caught:
        read(tmp_path, "\n".join(lines))
    twice, large, _ = str(caught.value).splitlines()
    assert "line 2" in twice and "given twice" in twice and "line 3" in large and "256" in large


def test_jobs_policy_is_laid_over_the_runs(tmp_path):
    (tmp_path / "p.toml").write_text('[files]\ndeny = ["b"]\n[process]\nmemory = "1GiB"')
    shared = Policy(files={"deny": ["a"]}, process={"memory": "2GiB", "timeout": 9}).to_dict()
    [job] = read(tmp_path, line(policy="p.toml", timeout="1m"), shared)
    assert job.policy["files"] == {"deny": ["a", "b"]}
    assert job.policy["process"] == {"memory": "1GiB", "timeout": 60}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_may_be_saved_as_windows_does(tmp_path, encoding):
    text = f'{GOOD}\r\n\r\n  {{"id": "é", "command": "x"}}'
    assert [job.id for job in read(tmp_path, text.encode(encoding))] == ["a", "é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_that_each_have_a_byte_order_mark_may_be_joined(tmp_path, encoding):
    text = f"\ufeff{GOOD}\r\n\ufeff{line()}\r\n"
    assert [job.id for job in read(tmp_path, text.encode(encoding))] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (GOOD, 'the id "a" is on line 1 too'),
        (GOOD + ",", "this is not JSON"),
        ("[1]", "a job is an object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"id": 1, "id": 2}', 'the key "id" appears twice'),
        (line(comand=1), 'Did you mean "command"?'),
        (line(id=None), 'needs an "id"'),
        (line(id=True), 'needs an "id"'),
        (line(id="\x1b[2J"), "must be printable"),
        (line(command=[]), 'needs a "command"'),
        (line(command=["a", 1]), "must be text"),
        (line(command=["a\0"]), "cannot hold a NUL"),
        (line(command=["\ud800"]), "surrogate"),
        (line(env={"A=B": ""}), "cannot be a variable's name"),
        (line(env={"A": 1}), '"A" in "env" must be text'),
        (line(timeout=True), "write a duration"),
        (line(timeout=float("nan")), "write a duration"),
        (line(tenant="a b"), '"tenant" must be a name'),
        (line(mode="permissive"), '"mode" must be'),
        (line(version=2), "upgrade Cerco"),
        (line(policy={"files": {"wrte": []}}), 'Did you mean "write"?'),
        (line(policy={"self": 1}), 'unknown key "self"'),
        (line(policy="gone.toml"), "does not exist"),
        (line(files=["a"]), '"files" must map'),
        (line(files={"../a": ""}), "inside the workspace"),
        (line(files={"a/../../b": ""}), "inside the workspace"),
        (line(files={"/etc/a": ""}), "inside the workspace"),
        (line(files={"a\0": ""}), "inside the workspace"),
        (line(files={".": "text"}), "only a folder"),
        (line(files={"a": "", "./a": ""}), "given twice"),
        (line(files={"a": "", "a/b": ""}), "both a file and a folder"),
        (line(files={"a": {"path": "gone"}}), "No such file"),
        (line(files={"a": {"path": "fifo"}}), "not a file, a folder or a link"),
        (line(files={"a": {"path": "huge"}}), "256"),
        (line(files={"a": {"base64": "!"}}), "not valid base64"),
        (line(files={"a": {"text": "", "path": "x"}}), "exactly one"),
        (line(files={"a": {"text": "", "mode": 755}}), "octal digits in quotes"),
        (line(stdin={"path": "."}), "cannot be a folder"),
    ],
    ids=lambda value: value[:40],
)
def test_mistake_is_reported_with_its_line(tmp_path, text, complaint):
    os.mkfifo(tmp_path / "fifo")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(UsageError, match=r"jobs\.jsonl, line 3: ") as caught:
        read(tmp_path, f"{GOOD}\n\n{text}\n")
    assert complaint in str(caught.value)


def test_job_cannot_leave_the_runs_tenant(tmp_path):
    assert read(tmp_path, GOOD, tenant="acme")[0].tenant == "acme"
    with pytest.raises(UsageError, match="differs from this run's"):
        read(tmp_path, line(tenant="other"), tenant="acme")


def test_generator_is_checked_as_it_is_taken(tmp_path):
    written = ({"id": name, "command": "true", "files": {"a": b"\xff"}} for name in "aba")
    jobs = from_iterable(written, JobParser(Defaults({}, None, "enforce"), str(tmp_path)))
    assert [next(jobs).files[0].content, next(jobs).id] == [b"\xff", "b"]
    with pytest.raises(UsageError, match='job number 3: an earlier job has the id "a"'):
        next(jobs)


def test_command_lists_mistakes_and_starts_nothing(desk):
    desk.write("jobs.jsonl", b'{"id": 1}\n{"id": "\xe9", "command": "true"}\n')
    result = desk.cerco("cluster", "run", "jobs.jsonl")
    assert result.returncode == 125
    assert "line 1: it needs a" in result.stderr and "line 2: this is not UTF-8" in result.stderr
    assert not (desk.ws / "jobs.out").exists()


@pytest.mark.parametrize("path", ["/dev/stdin", "/proc/self/fd/0"])
def test_jobs_from_a_pipe_need_an_output_folder(desk, path):
    assert "need --output" in desk.cerco("cluster", "run", path, input=GOOD).stderr
