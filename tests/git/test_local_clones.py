"""A local clone shares its objects with its origin by hard links, and a command must not reach
the other repository through them."""

import os
import shutil
import time

import pytest

OVERWRITE = """
    for file in $(find {} -type f -path '*objects/*' ! -path '*/info/*'); do
        chmod u+w "$file" && echo ruined > "$file" && echo "$file"
    done
"""


def on_host(desk, script):
    result = desk.host("sh", "-ec", script)
    assert result.returncode == 0, result.stderr
    return result.stdout


def ruin_objects(desk, where=".git", **options):
    assert desk.sh(OVERWRITE.format(where), **options).stdout


def is_whole(desk, repository):
    return desk.host("git", "-C", repository, "fsck", "--full").returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("preparation", ["true", "git gc -q"])
def test_a_backup_made_by_cloning_survives_the_workspace(repo, preparation):
    on_host(repo, preparation)
    repo.sh("true")  # the clone comes after Cerco has seen the repository without links
    repo.sh("true")
    on_host(repo, "git clone -q . ../backup")
    assert on_host(repo, "find .git/objects -type f -links 2")
    ruin_objects(repo)
    assert not is_whole(repo, ".")
    assert is_whole(repo, "../backup")


def test_the_same_writes_outside_do_ruin_the_clone(mounted):
    on_host(mounted, "git clone -q . ../backup" + OVERWRITE.format(".git"))
    assert not is_whole(mounted, "../backup")


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "cloning",
    [
        "git clone -q ../origin deep/down",
        "git clone -q --bare ../origin bare.git",
        "git -c protocol.file.allow=always submodule -q add $PWD/../origin module",
    ],
)
def test_the_origin_of_a_clone_in_the_workspace_survives(mounted, cloning):
    on_host(mounted, "git clone -q --no-hardlinks . ../origin")
    mounted.sh("true")
    on_host(mounted, cloning)
    assert on_host(mounted, "find ../origin/.git/objects -type f -links 2")
    ruin_objects(mounted, ".")
    assert is_whole(mounted, "../origin")


@pytest.mark.parametrize("folder", ["sub", "../linked"])
def test_objects_outside_the_workspace_are_covered_where_they_are_writable(mounted, folder):
    on_host(mounted, "mkdir sub; git worktree add -q ../linked; git clone -q . ../backup")
    ruin_objects(mounted, mounted.ws / ".git/objects", cwd=mounted.ws / folder)
    assert is_whole(mounted, "../backup")


def test_objects_that_came_after_a_run_in_an_empty_repository_are_covered(mounted):
    on_host(mounted, "git gc -q; git init -q empty")
    mounted.sh("true")
    mounted.sh("true")
    on_host(mounted, "ln .git/objects/pack/* ..; ln ../pack-* empty/.git/objects/pack")
    ruin_objects(mounted, "empty")
    assert b"ruined\n" not in [each.read_bytes() for each in mounted.root.glob("pack-*")]


def test_large_files_are_covered_though_they_are_linked_one_at_a_time(mounted):
    objects = [mounted.write(f".git/lfs/objects/{n}0/cd/{n}0cdef", "good\n") for n in range(3)]
    mounted.sh("true")
    for each in objects:
        (shared := mounted.root / each.name).hardlink_to(each)
        mounted.sh(f"echo ruined > {each}")
        assert (each.read_text(), shared.read_text()) == ("ruined\n", "good\n")


def test_links_between_clones_in_the_workspace_stay_until_one_leads_out(mounted):
    on_host(mounted, "git clone -q . one; git clone -q one two; chmod -R a-w two")
    mounted.sh("true")
    assert on_host(mounted, "find two/.git/objects -type f -links 3")
    on_host(mounted, "chmod -R u+w two; git clone -q . ../b")
    ruin_objects(mounted, "two")
    assert is_whole(mounted, "../b")


def test_no_link_is_left_at_any_depth(mounted):
    on_host(mounted, "git commit-graph write --reachable --split; git clone -q . ../backup")
    assert on_host(mounted, "find .git/objects/info/commit-graphs -type f -links 2")
    mounted.sh("true")
    assert on_host(mounted, "find .git -type f -links 2") == ""


def test_a_kill_during_the_copy_leaves_nothing(mounted):
    large = mounted.write(".git/objects/pack/pack-large.pack", "")
    os.truncate(large, 200_000_000)
    (mounted.root / "other-name").hardlink_to(large)
    starting = mounted.start(mounted.command("run", "--no-checkpoint", "--", "sleep", "60"))
    assert "copying 200 MB" in starting.stderr.readline()
    time.sleep(0.02)
    starting.kill()
    starting.wait()
    assert os.listdir(large.parent) == [large.name]


def test_the_copies_are_no_change_and_git_goes_on(repo):
    on_host(repo, "git clone -q . ../backup")
    assert repo.sh("git fsck --full").stderr == ""
    assert on_host(repo, "find .git/objects -type f -links 2") == ""
    assert repo.cerco("diff").stdout == ""


def test_a_link_in_place_of_the_objects_leads_cerco_nowhere(mounted):
    on_host(mounted, "git clone -q . ../one; git clone -q ../one ../two; git init -q inner")
    shutil.rmtree(mounted.ws / "inner/.git/objects")
    (mounted.ws / "inner/.git/objects").symlink_to(mounted.root / "one/.git/objects")
    before = on_host(mounted, "ls -iR ../one/.git/objects")
    mounted.sh("true")
    assert on_host(mounted, "ls -iR ../one/.git/objects") == before
