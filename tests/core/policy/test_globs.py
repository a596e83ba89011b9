"""Patterns under `deny`: what they match, and the walk that finds it."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco import PolicyError
from cerco.core.host.disk import Disk
from cerco.core.policy import globs
from cerco.core.policy.loader import walk
from cerco.core.policy.rules import Rule, RuleTable


def matches(lab, *patterns):
    perimeter = lab.load(deny=patterns)
    return {perimeter.short(rule.path) for rule in perimeter.rules if rule.name == "files.globs"}


@pytest.fixture
def listed(monkeypatch):
    folders, scandir = [], os.scandir

    def note(path):
        folders.extend([path] if "/code/" in path else [])  # the folders on PATH are listed too
        return scandir(path)

    monkeypatch.setattr(os, "scandir", note)
    return folders


@pytest.mark.parametrize(
    ("pattern", "hidden", "visible"),
    [
        ("*.pem", ".a.pem", "sub/a.pem"),
        ("**/*.pem", "a.pem", "a.pem.txt"),
        ("**/*.pem", "a/.b/c.pem/inner", "a/b.PEM"),
        ("**.pem", "a/b/c.pem", "a/pem"),
        ("a/*/key", "a/b/key", "a/b/c/key"),
        ("a/*/*", "a/b/c", "a/file"),
        ("*/**", "a/b/c", "file"),
        ("key?", "key1", "key12"),
        ("key[0-4]", "key1", "key5"),
        ("*.{pem,key}", "a.key", "a.crt"),
        ("{a,b}/key", "b/key", "c/key"),
        ("app/[id]", "app/[id]/page", "app/other"),
        ("**/cafe\u0301*", "a/caf\u00e9.txt", "a/cafe.txt"),
        ("caf\u00e9/key", "cafe\u0301/key", "cafe/key"),
        ("~/code/*/notes.*", "../other/notes.txt", "../other/README"),
    ],
)
def test_what_a_pattern_matches(lab, pattern, hidden, visible):
    paths = [os.path.normpath(lab.write(path)) for path in (hidden, visible)]
    perimeter = lab.load(read=[".."], deny=[pattern])
    assert [perimeter.rules.governing(path).is_readable for path in paths] == [False, True]
    assert [lab.decide(perimeter, "read", path).allowed for path in paths] == [False, True]


def test_all_patterns_share_one_walk(lab, listed):
    lab.write("a/b/c.pem")
    assert matches(lab, "**/*.pem", "**/*.key", "a/**/x", "a/b/*.crt") == {"a/b/c.pem"}
    assert sorted(listed) == [str(lab.ws / path) for path in ("", "a", "a/b")]


def test_the_walk_skips_what_cannot_match_or_is_hidden_already(lab, listed):
    for path in ("a/deep/x", "b/deep/x", "hidden/x"):
        lab.write(path)
    lab.load(deny=["[ah]*/*.pem", "hidden"])
    assert sorted(listed) == [str(lab.ws), str(lab.ws / "a")]


def test_plain_paths_and_whole_folders_need_no_walk(lab, listed):
    lab.write("keys/a")
    assert lab.access("keys/later", deny=["keys/**", "other/*", "file"]) == "deny"
    assert listed == []


def test_a_folder_full_of_matches_collapses(lab):
    for number in range(walk.COLLAPSE_FROM):
        lab.write(f"keys/{number}.pem")
    assert matches(lab, "**/*.pem") == {"keys"}
    lab.write("keys/README")
    assert len(matches(lab, "**/*.pem")) == walk.COLLAPSE_FROM


def test_the_workspace_never_collapses(lab):
    (lab.ws / "README").unlink()
    for number in range(walk.COLLAPSE_FROM):
        lab.write(f"{number}.pem")
    assert len(matches(lab, "*.pem")) == walk.COLLAPSE_FROM


def test_a_matching_link_hides_its_target_and_loops_are_not_followed(lab):
    (lab.ws / "a.pem").symlink_to("README")
    (lab.ws / "null.pem").symlink_to("/dev/null")
    (lab.ws / "loop").symlink_to(".")
    assert matches(lab, "**/*.pem") == {"README"}


@pytest.mark.parametrize(("limit", "value"), [("MOST_ENTRIES", 2), ("MOST_SECONDS", -1)])
def test_a_walk_cut_short_is_an_error(lab, monkeypatch, limit, value):
    lab.write("a/b/c/d")
    monkeypatch.setattr(walk, limit, value)
    with pytest.raises(PolicyError, match=r'"\*\*/\*\.pem" could not finish.*narrower'):
        lab.load(deny=["**/*.pem"])


def test_a_tree_too_deep_to_search_is_an_error(lab):
    for _ in range(20):
        os.mkdir("d" * 250)
        os.chdir("d" * 250)
    with pytest.raises(PolicyError, match="could not finish"):
        lab.load(deny=["**/*.pem"])


NAMES = st.sampled_from(["a", "b", "ab", ".a", "a.pem", "[a]", "\u00e9", "e\u0301", "a\n"])
PARTS = st.sampled_from(["a", "b", "*", "**", "***", "?", "a*", "**.pem", "[ab]", "[a]", "\u00e9*"])


@pytest.mark.lengthy
@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.lists(st.lists(NAMES, min_size=1, max_size=4), min_size=1, max_size=10),
    st.lists(st.lists(PARTS, min_size=1, max_size=4).map("/".join), min_size=1, max_size=3),
)
def test_the_walk_hides_exactly_what_the_patterns_cover(tree, written):
    with tempfile.TemporaryDirectory() as root:
        root = Path(root).resolve()
        for names in tree:
            root.joinpath(*names).mkdir(parents=True, exist_ok=True)
        split = [globs.split(pattern) for pattern in written]
        patterns = [globs.Glob(str(root / base), parts, "", "") for base, parts in split if parts]
        table = RuleTable([Rule("/", "read", "default")])
        for rule in walk.expand(patterns, table, Disk()):
            table.put(rule)
        for path in map(str, [root, *root.rglob("*")]):
            is_covered = any(glob.covers(path) for glob in patterns)
            assert (table.governing(path).level == "deny") == is_covered, path
