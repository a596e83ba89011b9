"""Real git accepts the patch, and ends with the same files."""

import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerco.undo.lines import differences
from undo import trees
from undo.sites import Site

GIT_KNOWS = {"kinds": ("file", "file", "folder", "link"), "modes": (0o755, 0o744, 0o700)}


def as_git_sees(folder):
    return {
        path: (stat.S_IFMT(int(mode, 8)), int(mode, 8) & 0o100, content)
        for path, (mode, content) in trees.picture(folder).items()
        if content is not None
    }


def check_with_git(site, action):
    # Like a checkout, the copy has no empty folders. Git cannot put a file in their place.
    site.sh("cp -a . ../outside; find ../outside -mindepth 1 -type d -empty -delete")
    original = as_git_sees(site.ws)
    if patch := site.run(action).patch():
        (site.root / "patch").write_bytes(patch)
        site.sh("cd ../outside; git apply ../patch")
    assert as_git_sees(site.outside) == as_git_sees(site.ws)
    return original


@pytest.mark.lengthy
@trees.seeded(30)
@given(tree=trees.trees(**GIT_KNOWS), steps=trees.steps(**GIT_KNOWS))
def test_git_applies_the_patch_of_random_edits(tree, steps):
    with Site() as site:
        trees.edit(site.ws, tree)
        check_with_git(site, lambda: trees.edit(site.ws, steps))


def test_git_applies_and_reverses_each_kind_of_change(own_site):
    numbers = "".join(f"line {number}\n" for number in range(100))
    for name in ("text", "mode", "gone", "no-newline", *map(os.fsdecode, trees.ODD_NAMES)):
        own_site.write(name, numbers)
    own_site.write("binary", os.urandom(300_000))
    own_site.write("was-empty", "")
    own_site.write("colours", "\x1b[31mred\n")

    def change():
        for name in trees.ODD_NAMES:
            own_site.write(os.fsdecode(name), numbers.replace("line 50", "fifty"))
        own_site.write("binary", os.urandom(300_001))
        own_site.write("no-newline", numbers[:-1])
        own_site.write("colours", "\x1b[32mgreen\n")
        own_site.sh("sed -i '1d;7d;15d;50a new' text; chmod +x mode; rm gone was-empty")
        own_site.sh("touch 'new empty'; ln -s 'some where' link")

    original = check_with_git(own_site, change)
    assert b"\x1b" not in (own_site.root / "patch").read_bytes()
    own_site.sh("cd ../outside; git apply --reverse ../patch")
    assert as_git_sees(own_site.outside) == original


def test_what_git_would_refuse_and_what_is_protected_is_left_out(own_site):
    script = (
        "mkdir -p .git a/.GIT git~1; touch .git/x a/.GIT/x git~1/x .mcp.json b; ln -s b .gitmodules"
    )
    (own_site.root / "patch").write_bytes(own_site.run(script).patch())
    own_site.sh("cd ../outside; git apply ../patch")
    assert os.listdir(own_site.outside) == ["b"]


_LINES = st.lists(st.sampled_from("abcdefghijkl").map(str.encode), max_size=40)


@trees.seeded(200)
@given(old=_LINES, new=_LINES)
def test_the_differences_turn_one_text_into_the_other(old, new):
    text = list(old)
    for start, end, new_start, new_end in reversed(differences(old, new)):
        text[start:end] = new[new_start:new_end]
    assert text == new


def test_a_small_change_to_a_long_text_is_a_small_difference():
    old = [b"%d\n" % (number if number % 3 else 0) for number in range(30_000)]
    new = [b"first\n", *old[:20_000], *old[20_002:], b"last\n"]
    assert [(b - a, d - c) for a, b, c, d in differences(old, new)] == [(0, 1), (2, 0), (0, 1)]


@pytest.mark.parametrize(
    ("script", "path", "warning"),
    [
        ("touch Makefile", "Makefile", "a build script"),
        ("mkdir web; touch web/package.json", "web/package.json", "a build script"),
        (
            "mkdir -p .github/workflows; touch .github/workflows/a.yml",
            ".github/workflows/a.yml",
            "CI",
        ),
        ("mkdir -p sub/.git; touch sub/.git/config", "sub/.git/config", "git configuration"),
        ("mkdir -p s/.git/hooks; touch s/.git/hooks/x", "s/.git/hooks/x", "a git hook"),
        ("mkdir sub; touch sub/.envrc", "sub/.envrc", "an editor, a shell or an agent"),
        ("chmod +x old", "old", "a new executable"),
        ("chmod u+s old", "old", "setuid"),
        ("ln -s a/../../x link", "link", "leads out of the workspace"),
    ],
)
def test_what_the_host_may_execute_is_called_out(own_site, script, path, warning):
    own_site.write("old")
    changes = own_site.run(f"{script}; touch notes.md build main.py; ln -s old inner")
    (found,) = [change for change in changes if change.warning]
    assert (found.path, warning in found.warning) == (path, True)
    assert f"the host may later run: {path}" in own_site.lines
