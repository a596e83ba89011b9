"""A checkpoint finds every change, and an undo restores the tree."""

import mmap
import os
import resource
import socket
import stat
import time
import tracemalloc

import pytest
from hypothesis import given

from cerco.errors import ChangesError, PolicyError, UsageError
from cerco.undo.retention import size_of
from undo import trees
from undo.trees import picture


def listed(changes):
    return {change.path: change.status for change in changes}


def let_times_settle():
    """Until a file is a clock tick old, it is read again whatever its times say."""
    time.sleep(0.03)


@pytest.mark.lengthy
@trees.seeded(25)
@given(tree=trees.trees(), first=trees.steps(), second=trees.steps())
def test_undo_gives_the_original_tree_and_can_itself_be_undone(new_site, tree, first, second):
    with new_site() as site:
        trees.edit(site.ws, tree)
        let_times_settle()
        original = picture(site.ws)
        earlier = site.run(lambda: trees.edit(site.ws, first))
        between = picture(site.ws)
        later = site.run(lambda: trees.edit(site.ws, second))
        final = picture(site.ws)
        undone = later.undo()
        assert picture(site.ws) == between
        undone_too = earlier.undo()
        assert picture(site.ws) == original
        undone_too.undo()
        undone.undo()
        assert picture(site.ws) == final


def test_removing_everything_is_undone_with_git_and_ignored_files(site):
    site.write(".gitignore", "*.log\n")
    site.write("build.log")
    site.sh("git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm first")
    original = picture(site.ws)
    changes = site.run("rm -rf .git .gitignore build.log")
    assert os.listdir(site.ws) == []
    assert changes.undo().remarks == ()
    assert picture(site.ws) == original
    site.sh("git fsck")


def test_a_change_is_found_although_size_and_time_were_kept(site):
    path = site.write("deep/er/file", "before")
    was = path.stat()
    let_times_settle()
    assert not site.run("true")

    def disguise():
        with path.open("r+") as file:
            file.write("after!")
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))

    changes = site.run(disguise)
    assert listed(changes) == {"deep/er/file": "modified"}
    changes.undo()
    assert (path.read_text(), path.stat().st_mtime_ns) == ("before", was.st_mtime_ns)


@pytest.mark.parametrize("parent", ["/var/tmp", "/dev/shm"])
def test_a_write_through_a_mapping_is_found(new_site, parent):
    with new_site(parent) as site:
        path = site.write("file", "before")
        let_times_settle()
        tracker = site.tracker()
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[0] = mapping[1]
            let_times_settle()
            mark = tracker.checkpoint()
            mapping[1] = ord("x")
        assert listed(mark.changes()) == {"file": "modified"}


def test_an_unchanged_file_is_not_read_again_and_equal_contents_are_stored_once(own_site):
    content = os.urandom(200_000)
    for name in ("a", "b", "folder/c"):
        own_site.write(name, content)
    let_times_settle()
    own_site.run("true")
    assert len(content) < size_of(own_site.store) < 2 * len(content)

    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    start = bytes_read()
    assert listed(own_site.run(lambda: own_site.write("new"))) == {"new": "added"}
    assert bytes_read() - start < len(content)


def test_touching_a_file_is_no_change(own_site):
    own_site.write("file")
    assert not own_site.run("touch -d 2001-01-01 file")
    assert own_site.lines == ["no file was changed"]


def test_what_is_closed_to_its_owner_is_recorded_and_stays_closed(site):
    site.write("shut/inner/file", "secret", 0o000)
    site.sh("chmod 0 shut/inner shut; chmod 555 .")
    original = picture(site.ws)
    assert not site.run("true")
    assert picture(site.ws) == original
    changes = site.run("chmod -R u+rwx .; rm -r shut; mkdir -p new/deep; chmod 0 new/deep new .")
    changes.undo()
    assert picture(site.ws) == original


def test_sockets_fifos_and_hard_links_come_back(site):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(site.ws / "socket"))
    os.mkfifo(site.ws / "fifo")
    (site.ws / "folder").mkdir()
    os.link(site.write("one"), site.ws / "folder/two")
    original = picture(site.ws)
    site.run("rm socket fifo; mkfifo socket; echo more >> one; mknod fifo c 0 0 || true").undo()
    assert picture(site.ws) == original
    assert (site.ws / "one").samefile(site.ws / "folder/two")


def test_undo_does_not_write_through_a_hard_link_to_a_file_outside(site):
    site.write("file", "mine", 0o600)
    (site.outside / "theirs").write_text("theirs")
    outside = picture(site.outside)
    site.run("ln -f ../outside/theirs file").undo()
    assert (site.ws / "file").read_text() == "mine"
    assert picture(site.outside) == outside


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_root_restores_the_owner_with_the_setuid_bit(own_site):
    path = own_site.write("tool")
    os.chown(path, 1234, 4321)
    path.chmod(0o6755)
    own_site.run("rm tool").undo()
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 4321, 0o6755)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make another user's file")
def test_another_users_unreadable_file_is_named_and_left_alone(site):
    user = os.geteuid()
    os.seteuid(0)
    site.write("theirs/file", mode=0o600).parent.chmod(0o700)
    site.write("file", mode=0o600)
    os.seteuid(user)
    assert listed(site.run("touch new")) == {"new": "added"}
    assert ("not in the checkpoint, as they cannot be read: file, theirs" in site.lines) == bool(
        user
    )


@pytest.mark.lengthy
def test_a_tree_deeper_than_any_path_or_descriptor_limit(site):
    def dig():
        fd = os.open(site.ws, os.O_RDONLY)
        for _ in range(1200):
            os.mkdir("four", dir_fd=fd)
            fd, above = os.open("four", os.O_RDONLY, dir_fd=fd), fd
            os.close(above)
        os.symlink("bottom", "link", dir_fd=fd)
        os.close(fd)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        undone = site.run(dig).undo()
        assert os.listdir(site.ws) == []
        undone.undo()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert site.sh("find . -type l -printf '%d %l'") == "1201 bottom"


def test_a_huge_sparse_file_costs_neither_memory_nor_space(own_site):
    path = own_site.write("disk.img", "start")
    with path.open("r+b") as file:
        file.seek(1 << 39)
        file.write(os.urandom(1 << 20) * 16)
        file.truncate(1 << 40)
    tracemalloc.start()
    try:
        own_site.run("rm disk.img").undo()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert path.stat().st_size == 1 << 40
    assert 16 << 20 <= path.stat().st_blocks * 512 < 20 << 20
    assert size_of(own_site.store) < 20 << 20


def test_exclusions_are_shown_and_left_alone(own_site):
    for name in ("cache/a", "src/cache/b", "src/x.tmp", "y.log"):
        own_site.write(name)
    script = "rm -r cache src y.log; mkdir new; touch new/z.tmp new/file"
    changes = own_site.run(script, '[changes]\nexclude = ["cache/", "**/*.{tmp,log}"]')
    assert own_site.lines[0].endswith("as the policy excludes them: cache, **/*.{tmp,log}")
    assert changes.undo().remarks == ("kept, because it holds what is left alone: new",)
    left = [b".", b"./new", b"./new/z.tmp", b"./src", b"./src/cache", b"./src/cache/b"]
    assert sorted(picture(own_site.ws)) == left


def test_a_lifted_exclusion_takes_effect_at_once(own_site):
    own_site.write("cache/file")
    let_times_settle()
    own_site.run("true", '[changes]\nexclude = ["cache/file"]')
    assert listed(own_site.run("rm cache/file")) == {"cache/file": "deleted"}


@pytest.mark.parametrize("pattern", ["../other", "/etc", ".", "~/x"])
def test_an_exclusion_outside_the_workspace_is_refused(own_site, pattern):
    with pytest.raises(PolicyError, match="exclude"):
        own_site.tracker(f'[changes]\nexclude = ["{pattern}"]')


def test_what_the_policy_hides_is_neither_stored_nor_shown(own_site):
    for name in ("keys/id", "old.pem"):
        own_site.write(name, "canary-1")
    script = "echo canary-2 | tee keys/id keys/new old.pem new.pem"
    changes = own_site.run(script, '[files]\ndeny = ["keys", "**/*.pem"]')
    assert "not in the checkpoint, as the policy hides them: keys, old.pem" in own_site.lines
    assert listed(changes) == {"new.pem": "added"}
    assert changes.patch() == b""
    assert own_site.sh("grep -rl canary-1 ../home || true") == ""


def test_a_checkpoint_beyond_the_size_limit_stops_the_run(own_site):
    own_site.write("large", os.urandom(3 << 20))
    with pytest.raises(ChangesError, match=r"more than 2 MiB.*exclude.*max_size"):
        own_site.tracker('[changes]\nmax_size = "2MiB"')
    assert size_of(own_site.store) == 0


def test_undo_by_path_brings_back_the_folders_that_it_needs(own_site):
    for name in ("a/b/one", "a/b/two", "other"):
        own_site.write(name)
    changes = own_site.run("rm -r a other")
    assert list(listed(changes.undo("a/b/one"))) == ["a", "a/b", "a/b/one"]
    assert list(listed(changes.undo(own_site.ws))) == ["a/b/two", "other"]
    for path, reason in (("none", "no change at"), ("../x", "outside"), (["a"], "not a path")):
        with pytest.raises(UsageError, match=reason):
            changes.undo(path)


def test_each_checkpoint_of_a_run_can_be_returned_to(own_site):
    tracker = own_site.tracker(checkpoint=False)
    with pytest.raises(UsageError, match="nothing is recorded"):
        tracker.changes()
    marks = []
    for text in ("one", "two", "three"):
        path = own_site.write("file", text)
        marks.append(tracker.checkpoint())
    undone = marks[1].undo()
    assert path.read_text() == "two"
    undone.undo()
    assert path.read_text() == "three"
    tracker.finish()
    marks[0].discard()
    assert path.read_text() == "one"
    marks[0].apply()
    assert path.read_text() == "three"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a device")
def test_a_file_replaced_by_what_cannot_be_recorded_is_not_lost(own_site):
    path = own_site.write("file")
    changes = own_site.run("rm file; mknod file c 1 3")
    with pytest.raises(ChangesError, match="edited since"):
        changes.undo(conflicts="overwrite")
    path.unlink()
    changes.undo()
    assert path.read_text() == "text\n"
