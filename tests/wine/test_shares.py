"""Paths on a share. `scripts/test-wine` maps this one to a folder, so no server is asked."""

import ctypes
import json
import secrets
from pathlib import Path

import pytest

from cerco.api.change_tracker import ChangeTracker
from cerco.core.host.disk import Disk
from cerco.core.host.files import remove_tree
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.undo.runs import new_id
from cerco.windows_host import winpaths

pytestmark = pytest.mark.skipif(
    not hasattr(ctypes.windll.ntdll, "wine_get_version"), reason="it would ask for a real server"
)

SHARE = "\\\\files.test\\team"


@pytest.fixture
def top(profile):
    folder = Path(SHARE, f"Top {secrets.token_hex(4)}")
    for name in ("Project/README", "Project/.git/config", "Papers/Plan.txt"):
        profile.write(folder / name, "")
    yield folder
    remove_tree(winpaths.internal(str(folder)))


def verdict(profile, operation, path, *flags):
    done = profile.cerco("explain", operation, path, "--json", *flags)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)["rule"] if done.returncode else None


def test_every_spelling_of_a_denied_path_is_denied(profile, top):
    plain = str(top / "Papers/Plan.txt")
    assert verdict(profile, "read", plain) is None
    for spelling in (plain.upper(), plain.replace("\\", "/") + ".", "\\\\?\\UNC" + plain[1:]):
        assert verdict(profile, "read", spelling, "--deny", top / "papers") == "files.deny"


def test_a_workspace_on_a_share_has_the_usual_rules_and_can_be_trusted(profile, top):
    there = ("--workspace", str(top / "project"))
    assert verdict(profile, "write", top / "Project/new", *there) is None
    assert verdict(profile, "write", top / "PROJECT/.Git/Config", *there) == "protected"
    assert verdict(profile, "write", top / "Papers/new", *there) == "default"
    profile.write(top / "Project/cerco.toml", f"[files]\nwrite = ['{top / 'Papers'}']\n")
    assert "not trusted" in profile.cerco("policy", "show", *there).stderr
    assert profile.cerco("trust", "--yes", *there).returncode == 0
    assert verdict(profile, "write", top / "Papers/new", *there) is None


def test_what_cannot_be_done_on_a_share_is_refused(profile, top):
    profile.write("cerco.toml", f"[files]\ndeny = ['{top}']\n")
    for words, arguments in (
        ("may not name a network share", ()),
        ("cannot be the workspace", ("--workspace", SHARE)),
        ("knows nothing of its token", ("--workspace", top, "--backend", "windows-token")),
    ):
        done = profile.cerco("policy", "show", *arguments)
        assert (done.returncode, words in done.stderr) == (125, True), done.stderr


def test_a_checkpoint_on_a_share_is_shown_and_undone(inside, top):
    ws, host = top / "Project", Host.current()
    inside.write(ws / "src/año.txt", "before\n")
    perimeter = load_perimeter(winpaths.internal(str(ws)), None, None, host, Disk())
    tracker = ChangeTracker(host, perimeter, new_id(), checkpoint=True, review=False)
    inside.write(ws / "src/año.txt", "after\n")
    inside.write(ws / "new/file")
    (ws / "README").unlink()
    tracker.finish()
    assert "+after" in inside.cerco("diff", "--workspace", str(ws).upper()).stdout
    undone = inside.cerco("undo", "--workspace", ws)
    assert undone.returncode == 0, undone.stderr
    assert sorted(path.name for path in ws.iterdir()) == [".git", "README", "src"]
    assert (ws / "src/año.txt").read_text() == "before\n"
