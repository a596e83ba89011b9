"""What the person did since is never overwritten, and no link or FIFO leads an undo astray."""

import os

import pytest

from cerco.undo import staging
from cerco.undo.errors import ConflictError
from undo.trees import picture

AGENT = "echo agent > edited; rm deleted; echo agent > added; mkdir made; rm kept/file; touch other"
EDITS = {
    "echo mine > edited": ["edited"],
    "touch -r edited ../t; echo AGENT > edited; touch -r ../t edited": ["edited"],
    "chmod +x edited": ["edited"],
    "rm edited": ["edited"],
    "rm edited; mkfifo edited": ["edited"],
    "rm edited; mkdir edited; touch edited/mine": ["edited"],
    "ln -sf ../outside/file edited": ["edited"],
    "echo mine > deleted; echo mine > added": ["added", "deleted"],
    "mkdir -p made/mine/too": ["made", "made/mine"],
    "rmdir kept": ["kept/file"],
    "rmdir kept; ln -s ../outside kept": ["kept/file"],
}


@pytest.fixture
def changes(own_site):
    for name in ("edited", "deleted", "kept/file"):
        own_site.write(name)
    (own_site.outside / "file").write_text("outside")
    own_site.original, outside = picture(own_site.ws), picture(own_site.outside)
    yield own_site.run(AGENT)
    assert picture(own_site.outside) == outside


@pytest.mark.lengthy
@pytest.mark.parametrize("script", EDITS)
def test_an_edit_since_stops_everything_unless_forced(own_site, changes, script):
    own_site.sh(script)
    edited = picture(own_site.ws)
    with pytest.raises(ConflictError) as raised:
        changes.undo()
    assert list(raised.value.paths) == EDITS[script]
    assert picture(own_site.ws) == edited
    forced = changes.undo(conflicts="overwrite")
    assert picture(own_site.ws) == own_site.original
    forced.undo()
    assert picture(own_site.ws) == edited


def test_conflicts_can_be_skipped(own_site, changes):
    own_site.write("edited", "mine")
    assert changes.undo(conflicts="skip").remarks == (
        "skipped, because it was edited since: edited",
    )
    assert picture(own_site.ws) == own_site.original | {b"./edited": ("0o100644", b"mine")}


def test_unrelated_edits_and_those_already_undone_are_no_conflict(own_site, changes):
    own_site.sh("rm added; touch edited; printf mine > mine")
    changes.undo()
    assert picture(own_site.ws) == own_site.original | {b"./mine": ("0o100644", b"mine")}
    assert not changes.undo()


@pytest.mark.parametrize(
    "script",
    [
        "echo mine >> edited",
        "echo mine > deleted",
        "touch made/mine",
        "mv kept ../moved; ln -s ../outside kept",
    ],
)
def test_an_edit_during_the_undo_is_kept_too(own_site, changes, monkeypatch, script):
    fill, edited = staging.Staging.fill, {}

    def fill_then_edit(*arguments):
        fill(*arguments)
        own_site.sh(script)
        edited.update({k: v for k, v in picture(own_site.ws).items() if b".cerco-" not in k})

    monkeypatch.setattr(staging.Staging, "fill", fill_then_edit)
    with pytest.raises(ConflictError):
        changes.undo()
    assert picture(own_site.ws) == edited


def test_a_link_that_the_agent_put_in_a_folders_place_is_not_followed(site):
    site.write("folder/file")
    original = picture(site.ws)
    site.run("rm -r folder; ln -s ../outside folder").undo()
    assert picture(site.ws) == original
    assert os.listdir(site.outside) == []


def test_names_in_a_conflict_cannot_control_the_terminal(own_site):
    changes = own_site.run(lambda: own_site.write("a\x1b[2J\nb"))
    own_site.write("a\x1b[2J\nb", "mine")
    with pytest.raises(ConflictError, match=r"  a\\x1b\[2J\\nb$"):
        changes.undo()


@pytest.mark.parametrize(
    ("script", "copy"),
    [
        ("mv data data2", "data2/only"),
        ("cp data/only copy; rm -r data", "copy"),
        ("mv data/only old", "old"),
        ("mv data data2; mkdir data", "data2/only"),
    ],
)
def test_what_may_be_the_only_copy_of_an_excluded_path_is_not_undone(own_site, script, copy):
    os.utime(own_site.write("data/only", "precious"), (0, 0))
    own_site.write("old")
    edited = own_site.write("edited")
    changes = own_site.run(f"{script}; echo agent >> edited", '[changes]\nexclude = ["data"]')
    assert any("An undo cannot bring that back" in line for line in own_site.lines)
    with pytest.raises(ConflictError, match="only copy"):
        changes.undo()
    changes.undo(conflicts="skip")
    assert ((own_site.ws / copy).read_text(), edited.read_text()) == ("precious", "text\n")
