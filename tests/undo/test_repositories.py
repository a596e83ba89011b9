"""Apply and undo leave a repository sound, whatever the person did in it meanwhile."""

import pytest

from cerco.undo.errors import ConflictError
from cerco.undo.git_index import paths_in, staged_in
from undo.trees import picture

COMMIT = "git add .; git -c user.name=a -c user.email=a@b commit -qm"
START = f"git init -q --template=; echo one > a; {COMMIT} first"
AGENT = f"echo two > a; {COMMIT} agent"
REFRESH = "touch -d yesterday a; git status"


@pytest.fixture
def repository(own_site):
    own_site.sh(START)
    return own_site


@pytest.mark.slow
def test_a_commit_that_nothing_was_built_on_leaves_no_trace(repository):
    original = picture(repository.ws)
    changes = repository.run(f"{AGENT}; git gc -q")
    repository.sh(REFRESH)
    assert changes.undo().remarks == ()
    assert picture(repository.ws) == original


def test_objects_stay_for_a_branch_made_since(site):
    site.sh(START)
    changes = site.run(AGENT)
    site.sh("git branch keep")
    assert "kept git's objects" in changes.undo().remarks[0]
    assert site.sh("git fsck; git log --format=%s; git show keep:a") == "first\ntwo\n"


@pytest.mark.slow
@pytest.mark.parametrize("place", ["nested/.git", "bare.git"])
def test_so_they_do_in_any_repository_of_the_workspace(repository, place):
    repository.sh(f"git clone -q --bare --template= . {place}")
    changes = repository.run(f"{AGENT}; git push -q {place} HEAD")
    repository.sh(f"git --git-dir {place} tag keep")
    changes.undo()
    repository.sh(f"git --git-dir {place} fsck")


def test_objects_stay_when_only_a_part_of_the_git_folder_is_undone(repository):
    repository.run(AGENT).undo(".git/objects")
    repository.sh("git fsck")


@pytest.mark.parametrize(
    ("conflicts", "log"), [("skip", "mine agent first"), ("overwrite", "first")]
)
def test_a_git_folder_with_a_conflict_is_never_half_undone(repository, conflicts, log):
    changes = repository.run(AGENT)
    repository.sh(f"echo mine > b; {COMMIT} mine")
    changes.undo(conflicts=conflicts)
    assert (repository.ws / "a").read_text() == "one\n"
    assert repository.sh("git fsck --no-dangling; git log --format=%s").split() == log.split()


def test_git_status_is_no_conflict_but_git_add_is(repository):
    changes = repository.run(AGENT)
    repository.sh(REFRESH)
    refreshed = picture(repository.ws)
    changes.undo().undo()
    assert picture(repository.ws) == refreshed
    repository.sh("touch b; git add b")
    with pytest.raises(ConflictError) as raised:
        changes.undo()
    assert raised.value.paths == (".git/index",)


def test_the_agents_git_status_does_not_undo_what_the_person_staged(repository):
    changes = repository.run(REFRESH)
    repository.sh("touch b; git add b")
    changes.undo()
    assert repository.sh("git ls-files") == "a\nb\n"


@pytest.mark.parametrize(("version", "hashing"), [(2, "sha1"), (3, "sha256"), (4, "sha1")])
def test_an_index_is_read_without_its_statuses(own_site, version, hashing):
    def index_after(script):
        own_site.sh(script)
        return (own_site.ws / ".git/index").read_bytes()

    first = index_after(f"""
        git init -q --template= --object-format={hashing}; touch a {"n" * 200} z; git add a n*
        [ {version} = 2 ] || git add -N z; git update-index --index-version {version}
    """)
    refreshed = index_after(f"{REFRESH}; git write-tree")
    assert first != refreshed
    assert staged_in(first) == staged_in(refreshed) is not None
    assert staged_in(index_after("chmod +x a; git add a")) not in (None, staged_in(first))
    assert staged_in(first) not in {staged_in(first[:end]) for end in range(len(first))}
    assert staged_in(first[:8] + b"\xff" * 4 + first[12:]) is None


def test_how_an_index_abbreviates_its_names_does_not_count(own_site):
    own_site.sh("git init -q --template=; mkdir d; touch d/a d/b d/c d/d; git add d")
    plain = (own_site.ws / ".git/index").read_bytes()
    for threads in (1, 2):
        own_site.sh(
            f"git -c index.threads={threads} update-index --index-version 4 --force-write-index"
        )
        short = (own_site.ws / ".git/index").read_bytes()
        assert short != plain and staged_in(short) == staged_in(plain)
        assert paths_in(short) == [b"d/a", b"d/b", b"d/c", b"d/d"]


@pytest.mark.parametrize("denies", [(), ("--deny", "README")], ids=["git status", "denied file"])
def test_a_plain_undo_passes_over_a_run_that_only_refreshed_the_index(bubblewrap_desk, denies):
    d = bubblewrap_desk
    d.make_repository()
    d.sh("echo mistake > new")
    d.host("sh", "-c", "touch -d yesterday README; git status; touch -d 2001-01-01 README")
    index = (d.ws / ".git/index").read_bytes()
    d.sh("true" if denies else "git status", *denies)
    assert (d.ws / ".git/index").read_bytes() != index
    assert d.cerco("undo").returncode == 0
    assert not (d.ws / "new").exists()


def test_a_run_that_only_unstaged_a_file_can_be_undone(repository):
    repository.run("git rm -q --cached a").undo()
    assert repository.sh("git ls-files") == "a\n"
