"""File access that links and special files cannot redirect or stall."""

import errno
import os

import pytest

from cerco.core.host.files import Draft, open_folder, read_small, remove_tree, replace_file


@pytest.fixture
def root(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").write_text("kept")
    return tmp_path.resolve()


def test_a_folder_is_not_opened_through_a_link(root):
    (root / "link").symlink_to("kept")
    with pytest.raises(NotADirectoryError):
        open_folder(f"{root}/link/new", create=True)
    with open_folder(f"{root}/kept/new", create=True):
        assert (root / "kept/new").is_dir()


def test_a_fifo_is_refused_without_waiting(root):
    os.mkfifo(root / "fifo")
    with pytest.raises(OSError, match="Not a regular file"):
        read_small(f"{root}/fifo", 10)


def test_a_read_stops_at_its_limit(root):
    assert read_small(f"{root}/kept/file", 4) == b"kept"
    with pytest.raises(OSError) as error:
        read_small(f"{root}/kept/file", 3)
    assert error.value.errno == errno.EFBIG


def test_a_link_is_replaced_and_never_read_or_written_through(root):
    (root / "link").symlink_to("kept/file")
    with open_folder(str(root)) as folder:
        with pytest.raises(OSError):
            read_small("link", 10, dir_fd=folder)
        replace_file("link", b"new", dir_fd=folder)
    assert [(root / name).read_text() for name in ("link", "kept/file")] == ["new", "kept"]


def test_a_failed_replacement_leaves_nothing_behind(root):
    with open_folder(str(root)) as folder, pytest.raises(IsADirectoryError):
        replace_file("kept", b"new", dir_fd=folder)
    assert os.listdir(root) == ["kept"]


def test_a_deep_locked_tree_is_removed_without_following_links(root, monkeypatch):
    monkeypatch.chdir(root)
    for _ in range(1100):
        os.mkdir("deep")
        os.chdir("deep")
    os.symlink(root / "kept", "link")
    os.chdir(root)
    os.chmod("deep/deep", 0)
    remove_tree(f"{root}/deep")
    assert (os.listdir(root), os.listdir(root / "kept")) == (["kept"], ["file"])


@pytest.mark.parametrize("is_in_place", [False, True])
def test_an_interrupted_draft_leaves_one_whole_file(tmp_path, monkeypatch, is_in_place):
    def interrupted(*paths, real=os.rename, **folders):
        if is_in_place:
            real(*paths, **folders)
        raise KeyboardInterrupt

    (file := tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), Draft(str(file)) as fd:
        os.write(fd, b"new")
    assert (os.listdir(tmp_path), file.read_text()) == (["file"], "new" if is_in_place else "old")
