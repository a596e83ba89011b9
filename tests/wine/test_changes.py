import os
import shutil
import stat

import pytest

from cerco.api.change_tracker import ChangeTracker
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.undo.blocks import BLOCK
from cerco.undo.errors import ConflictError
from cerco.undo.runs import new_id


@pytest.fixture
def begin(inside, folder):
    """Takes a checkpoint, as a run does before its command. The test then plays the command."""

    def take():
        host = Host.current()
        perimeter = load_perimeter(folder, None, None, host, Disk())
        return ChangeTracker(host, perimeter, new_id(), checkpoint=True, review=False)

    return take


def tree(root):
    return {
        path.relative_to(root).as_posix(): path.is_file()
        and (path.read_bytes(), path.stat().st_mtime_ns, os.access(path, os.W_OK))
        for path in root.rglob("*")
    }


def test_undo_restores_everything_and_can_itself_be_undone(inside, begin):
    inside.write("src/año.txt", b"one\r\ntwo\x1a\n")
    inside.write("src/deep/large.bin", os.urandom(BLOCK) + bytes(2 * BLOCK) + b"end")
    inside.write("becomes a folder")
    inside.write("locked").chmod(stat.S_IREAD)
    before, tracker = tree(inside.ws), begin()
    shutil.rmtree(inside.ws / "src")
    (inside.ws / "becomes a folder").unlink()
    inside.write("becomes a folder/new").chmod(stat.S_IREAD)
    (inside.ws / "locked").chmod(stat.S_IWRITE)
    inside.write("README", "hello\nagain\n")
    after = tree(inside.ws)
    assert "changed" in tracker.finish()[-1]

    assert "+again" in inside.cerco("diff").stdout
    assert inside.cerco("undo").returncode == 0
    assert tree(inside.ws) == before
    assert inside.cerco("undo").returncode == 0
    assert tree(inside.ws) == after
    assert inside.cerco("runs").stdout.count("cerco undo") == 2


@pytest.mark.parametrize("name", ["notes", "notes/inner"])
def test_a_rename_that_changes_only_the_case_is_undone_without_loss(inside, begin, name):
    inside.write(name)
    before, tracker = tree(inside.ws), begin()
    (inside.ws / "notes").rename(inside.ws / "between")
    (inside.ws / "between").rename(inside.ws / "NOTES")
    tracker.finish()
    tracker.changes().undo()
    assert tree(inside.ws) == before


def test_an_edit_that_keeps_the_size_and_the_times_is_seen(inside, begin):
    tracker, status = begin(), (inside.ws / "README").stat()
    os.utime(inside.write("README", "HELLO\n"), ns=(status.st_atime_ns, status.st_mtime_ns))
    tracker.finish()
    assert [change.path for change in tracker.changes()] == ["README"]


def test_one_path_is_undone_by_its_windows_name(inside, begin):
    tracker = begin()
    first, second = inside.write("sub/first"), inside.write("sub/second")
    tracker.finish()
    assert inside.cerco("undo", "sub\\first").returncode == 0
    assert (first.exists(), second.exists()) == (False, True)
    tracker.changes().undo(second)
    assert not second.exists()


def test_a_later_edit_stops_the_undo(inside, begin):
    tracker = begin()
    inside.write("README", "the agent's\n")
    new = inside.write("new")
    tracker.finish()
    inside.write("README", "the person's\n")
    with pytest.raises(ConflictError, match="README"):
        tracker.changes().undo()
    assert new.exists()


def test_a_file_that_another_program_holds_open_leaves_the_workspace_as_it_was(inside, begin):
    tracker = begin()
    inside.write("a-new-file")
    inside.write("README", "edited\n")
    tracker.finish()
    edited = tree(inside.ws)
    with open(inside.ws / "README"):
        result = inside.cerco("undo")
    assert (result.returncode, "nothing was changed" in result.stderr) == (125, True)
    assert tree(inside.ws) == edited
    assert inside.cerco("undo").returncode == 0


def test_a_run_that_was_killed_can_still_be_undone(inside):
    code = """if True:
        import os, sys
        from cerco.undo.runs import new_id
        from cerco.core.host.disk import Disk, working_folder
        from cerco.core.host.folders import Host
        from cerco.core.policy.loader.resolve import load_perimeter
        from cerco.api.change_tracker import ChangeTracker
        perimeter = load_perimeter(working_folder(), None, None, Host.current(), Disk())
        tracker = ChangeTracker(Host.current(), perimeter, new_id(), checkpoint=True, review=False)
        os.remove("README")
        print("removed", flush=True)
        sys.stdin.read()
    """
    with inside.start("-c", code) as run:
        assert run.stdout.readline() == "removed\n"
        run.kill()
    assert "was cut short" in inside.cerco("undo").stderr
    assert (inside.ws / "README").read_text() == "hello\n"
