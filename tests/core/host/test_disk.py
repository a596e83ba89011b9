"""Paths, and where they lead."""

import os

import pytest

from cerco.core.host.disk import Disk
from cerco.core.host.paths import abbreviate, ancestors, is_within, top_down


@pytest.fixture
def root(tmp_path):
    root = tmp_path.resolve()
    (root / "a/b").mkdir(parents=True)
    links = {
        "rel": "a/b",
        "abs": root / "a",
        "chain": "rel",
        "dangling": "no/where",
        "loop": "loop",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    return root


@pytest.mark.parametrize("path", ["a//b/.", "rel/..", "abs/b/new", "chain/x/", "dangling/x", ".."])
def test_a_path_resolves_as_the_system_would(root, path):
    assert Disk().resolve(f"{root}/{path}").path == os.path.realpath(f"{root}/{path}")


def test_every_link_on_the_way_is_reported(root):
    assert Disk().resolve(f"{root}/chain/x").links == (f"{root}/chain", f"{root}/rel")


def test_a_loop_ends(root):
    assert Disk().resolve(f"{root}/loop/x").path == f"{root}/loop/x"


def test_links_in_a_given_folder_can_be_left_alone(root):
    (root / "a/out").symlink_to("/usr")
    assert Disk().resolve_outside(f"{root}/abs/out/./bin", f"{root}/a") == f"{root}/a/out/bin"


def test_a_disk_keeps_to_what_it_first_saw(root):
    disk = Disk()
    assert disk.entry(f"{root}/new").kind == "missing"
    (root / "new").touch()
    assert [each.entry(f"{root}/new").kind for each in (disk, Disk())] == ["missing", "file"]


def test_a_longer_name_is_not_within_a_folder():
    assert [is_within(path, "/a") for path in ("/a", "/a/b", "/ab", "/")] == [1, 1, 0, 0]


def test_folders_come_right_before_their_contents():
    assert sorted(["/a-b", "/a/b", "/a", "/"], key=top_down) == ["/", "/a", "/a/b", "/a-b"]
    assert list(ancestors("/a/b")) == ["/a", "/"]


@pytest.mark.parametrize(
    ("path", "short"),
    [("/h/w", "."), ("/h/w/~", "./~"), ("/h/w/-x", "./-x"), ("/h/wx", "~/wx"), ("/hx", "/hx")],
)
def test_an_abbreviation_still_names_the_same_path(path, short):
    assert abbreviate(path, "/h/w", "/h") == short
