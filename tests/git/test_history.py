"""Telling the person's commits from the agent's, by reading real repositories without git."""

import shutil

import pytest

from cerco.core.git.objects import GitObjects
from cerco.core.git.refs import tips_of
from cerco.core.judge import git_history
from cerco.core.judge.verdict import Version

FILE = "a/b.json"


class History:
    def __init__(self, desk):
        self.desk, self.data = desk, f"{desk.ws}/.git"

    def commit(self, text):
        self.desk.write(FILE, content(text))
        self.desk.git("add", "-A")
        self.desk.git("commit", "-qm", text, "--allow-empty")

    def note(self, *, is_agents):
        git_history.note_tips(str(self.desk.state), self.data, is_agents=is_agents)

    def persons(self, *texts):
        state = str(self.desk.state)
        versions = {text: Version("file", content(text)) for text in texts}
        return [
            t
            for t, v in versions.items()
            if git_history.is_committed(state, self.data, FILE, v, 30)
        ]


def content(text):
    return b"".join(b"line %d\n" % n for n in range(200)) + text.encode()  # long enough for deltas


@pytest.fixture(params=["sha1 files", "sha256 files", "sha1 reftable", "sha256 reftable"])
def history(request, desk, with_git):
    hashes, references = request.param.split()
    with_git(desk).env |= {"GIT_DEFAULT_HASH": hashes, "GIT_DEFAULT_REF_FORMAT": references}
    desk.make_repository()
    if references == "reftable" and not (desk.ws / ".git/reftable").exists():
        pytest.skip("this git has no reftable")
    return History(desk)


@pytest.mark.lengthy
@pytest.mark.parametrize("packing", ["status", "gc", "-c repack.useDeltaBaseOffset=false gc"])
def test_objects_and_references_are_read_as_git_reads_them(history, packing):
    d = history.desk
    for text in "abc":
        history.commit(text)
        d.git("tag", "-am", text, text)
    head = d.git("rev-parse", "HEAD~")
    d.git("update-ref", "--stdin", input="".join(f"create refs/x/{n} {head}\n" for n in range(300)))
    d.git(*packing.split())
    tips = d.git("for-each-ref", "--format=%(objectname)").encode().split()
    assert tips_of(history.data) >= set(tips)
    objects = GitObjects(history.data)
    for line in d.git("cat-file", "--batch-all-objects", "--batch-check").splitlines():
        name, kind, size = line.split()
        found = objects.read(bytes.fromhex(name))
        assert (found[0].decode(), len(found[1])) == (kind, int(size))


def test_the_agents_commits_never_become_the_persons(history):
    history.commit("old")
    history.commit("new")
    history.note(is_agents=False)
    history.commit("hidden")
    history.commit("bad")
    history.desk.git("branch", "older", "HEAD~3")
    history.note(is_agents=True)
    history.commit("bad")  # the person's next commit inherits it
    history.commit("later")
    history.note(is_agents=False)
    assert history.persons("old", "new", "hidden", "bad", "later", "other") == [
        "old",
        "new",
        "later",
    ]


def test_a_forged_object_vouches_for_nothing(desk):
    desk.make_repository()
    history = History(desk)
    history.commit("mine")
    history.note(is_agents=False)
    history.commit("bad")
    history.note(is_agents=True)
    names = [desk.git("rev-parse", f"{commit}:a") for commit in ("HEAD", "HEAD~")]
    theirs, mine = (desk.ws / ".git/objects" / name[:2] / name[2:] for name in names)
    mine.unlink()
    shutil.copy(theirs, mine)
    assert history.persons("bad") == []
