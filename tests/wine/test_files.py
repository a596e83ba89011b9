import errno
import os
import stat

import pytest

from cerco.core.host import fs, locks
from cerco.core.host.files import (
    Descriptor,
    Draft,
    list_folder,
    open_folder,
    read_small,
    remove_tree,
    replace_file,
)
from cerco.windows_host import winpaths


def test_bytes_are_neither_translated_nor_cut_short(profile, folder):
    content = b"a\r\nb\n\x1a after the old end-of-file mark \xff"
    with open_folder(folder) as held:
        replace_file("dátos ✓.bin", content, dir_fd=held)
    assert (profile.ws / "dátos ✓.bin").read_bytes() == content
    assert read_small(f"{folder}/dátos ✓.bin", 100) == content


@pytest.mark.parametrize("name", ["..", "sub\\file", "sub/file", "README:stream", "C:\\x"])
def test_a_name_beneath_a_folder_is_one_name(profile, folder, name):
    profile.write("sub/file")
    with open_folder(folder) as held:
        assert read_small("README", 100, dir_fd=held) == b"hello\n"
        with pytest.raises(OSError, match="Not a file's name"):
            read_small(name, 100, dir_fd=held)


def test_a_held_folder_is_not_redirected_by_a_rename(profile, folder):
    profile.write("first/marker")
    with open_folder(f"{folder}/first") as held:
        fs.rename(f"{folder}/first", f"{folder}/moved")
        profile.write("first/impostor")
        assert list_folder(held) == ["marker"]


def test_errors_have_posix_numbers_and_name_the_file(folder):
    for path, code in ((f"{folder}/README", errno.ENOTDIR), (f"{folder}/gone", errno.ENOENT)):
        with pytest.raises(OSError, match=path.rpartition("/")[2]) as caught:
            open_folder(path)
        assert caught.value.errno == code
    with pytest.raises(FileExistsError):
        fs.mkdir(folder)
    with pytest.raises(IsADirectoryError):
        fs.unlink(folder)
    with pytest.raises(FileNotFoundError):
        fs.lstat(r"\\.\NUL")


def test_a_tree_is_removed_despite_depth_odd_names_and_read_only_files(profile, folder):
    deep = f"{folder}/top" + "/a-rather-long-name" * 20
    with open_folder(deep, create=True) as held:
        for name in ("ends in a dot.", "locked"):
            replace_file(name, b"x", dir_fd=held, mode=0o444)
        assert sorted(list_folder(held)) == ["ends in a dot.", "locked"]
    with open(winpaths.native(f"{deep}/ends in a dot."), "rb") as file:
        assert file.read() == b"x"
    remove_tree(f"{folder}/top")
    assert os.listdir(profile.ws) == ["README"]


def test_a_large_folder_is_listed_whole(profile, folder):
    names = {f"{number:04}" + "n" * 100 for number in range(300)}
    for name in names:
        profile.write(f"many/{name}")
    assert set(fs.listdir(f"{folder}/many")) == names


def test_status_agrees_with_pythons(profile, folder):
    fs.utime(f"{folder}/README", ns=(0, 1_600_000_000_123_456_700))
    ours, theirs = fs.lstat(f"{folder}/README"), os.stat(profile.ws / "README")
    assert stat.S_ISREG(ours.st_mode)
    assert (ours.st_ino, ours.st_size, ours.st_nlink) == (theirs.st_ino, 6, 1)
    assert ours.st_mtime_ns == theirs.st_mtime_ns == 1_600_000_000_123_456_700


def test_reading_at_an_offset_leaves_the_position(folder):
    with Descriptor(fs.open(f"{folder}/README", os.O_RDONLY)) as fd:
        assert (fs.pread(fd, 2, 3), os.read(fd, 2)) == (b"lo", b"he")


def test_a_lock_keeps_others_out_but_not_readers_and_ends_with_its_process(profile, folder):
    code = (
        "import os, sys\nfrom cerco.core.host import fs, locks\n"
        "locks.flock(fs.open('README', os.O_RDWR), locks.LOCK_EX)\n"
        "print('held', flush=True)\nsys.stdin.read()"
    )
    with Descriptor(fs.open(f"{folder}/README", os.O_RDONLY)) as fd:
        with profile.start("-c", code) as holder:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(BlockingIOError):
                locks.flock(fd, locks.LOCK_SH | locks.LOCK_NB)
            assert os.read(fd, 100) == b"hello\n"
            holder.kill()
        locks.flock(fd, locks.LOCK_EX)


def test_dots_do_not_lead_off_the_drive(folder):
    assert fs.path.isdir(f"/C:/..{folder.removeprefix('/C:')}")
    assert not fs.path.exists(f"/C:/..{folder}")


def test_a_draft_lies_beside_a_path_in_the_systems_form(tmp_path):
    with Draft(str(tmp_path / "file")) as fd:
        os.write(fd, b"new")
        assert [name.startswith(".cerco-") for name in os.listdir(tmp_path)] == [True]
    assert (os.listdir(tmp_path), (tmp_path / "file").read_bytes()) == (["file"], b"new")
