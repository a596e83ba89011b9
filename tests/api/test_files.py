"""`box.files`, on the real kernel."""

import asyncio
import errno
import io
import os
import random
import stat

import pytest

import cerco
from cerco.api import downloads, file_worker

BULK = random.Random(0).randbytes(3 * file_worker.CHUNK + 7)


def test_any_bytes_come_back_under_any_name(here, box):
    for name in ("a/b/c", "-n", "a $b\n*", b"caf\xe9", here.ws / "absolute"):
        for content in (b"", bytes(range(256)), BULK):
            box.files.write(name, content)
            assert box.files.read(name) == content
            assert (here.ws / os.fsdecode(name)).read_bytes() == content
    box.files.write("text", "ñ\r\n")
    assert box.files.read("text") == "ñ\r\n".encode()
    assert box.files.read("a/b/c", offset=5, limit=3) == BULK[5:8]
    assert box.files.read("a/b/c", offset=-4) == BULK[-4:]
    assert box.files.read("a/b/c", limit=0) == b""


def test_content_streams_both_ways(here, box):
    for content in (io.BytesIO(BULK), iter([BULK[:9], b"", BULK[9:]])):
        box.files.write("big", content)
        chunks = list(box.files.stream("big"))
        assert b"".join(chunks) == BULK and len(chunks) > 1
    abandoned = box.files.stream("big")
    next(abandoned)
    abandoned.close()


def test_a_source_that_fails_leaves_the_old_file(here, box):
    def failing():
        yield BULK
        raise KeyError

    with pytest.raises(KeyError):
        box.files.write("README", failing())
    for content in (7, ["text"], io.StringIO("text")):
        with pytest.raises(cerco.UsageError):
            box.files.write("README", content)
    assert os.listdir(here.ws) == ["README"]
    assert (here.ws / "README").read_text() == "hello\n"


def test_failures_are_the_usual_errors(here, box):
    files = box.files
    files.write("folder/file", b"")
    os.mkfifo(here.ws / "fifo")
    for kind, call, *arguments in (
        (FileNotFoundError, files.read, "missing"),
        (FileNotFoundError, files.read, ""),
        (FileNotFoundError, lambda path: list(files.stream(path)), "missing"),
        (FileNotFoundError, files.remove, "missing"),
        (FileNotFoundError, files.download, "missing", here.root / "out"),
        (IsADirectoryError, files.read, "folder"),
        (IsADirectoryError, files.write, "folder", b""),
        (IsADirectoryError, files.write, "folder", [BULK]),
        (NotADirectoryError, files.list, "README"),
        (NotADirectoryError, files.write, "README/file", b""),
        (FileExistsError, files.mkdir, "README"),
        (OSError, files.remove, "folder"),
        (OSError, files.read, "fifo"),
        (OSError, files.read, "/dev/zero"),
    ):
        with pytest.raises(kind) as caught:
            call(*arguments)
        assert caught.value.filename == arguments[0]
    assert box.run(["truncate", "-s", "2G", "sparse"]).returncode == 0
    with pytest.raises(OSError, match="pass a limit"):
        files.read("sparse")
    (here.ws / "sparse").unlink()


def test_folders_are_listed_made_and_removed(here, box):
    files = box.files
    files.mkdir("a/b")
    files.rename("README", "a/file")
    (here.ws / "a/file").chmod(0o640)
    (here.ws / "a/link").symlink_to("b")
    listed = [(each.name, each.kind, each.target) for each in files.list("a")]
    assert listed == [("b", "folder", None), ("file", "file", None), ("link", "link", "b")]
    info = files.stat("a/file")
    assert (info.size, info.mode) == (6, 0o640)
    assert info.modified == pytest.approx((here.ws / "a/file").stat().st_mtime)
    assert files.stat("a/link").is_dir and not files.stat("a/link", follow_symlinks=False).is_dir
    assert files.realpath("a/link/new") == str(here.ws / "a/b/new")
    files.write("a/b/kept", b"")
    files.remove("a/link/", recursive=True)
    assert files.exists("a/b/kept") and not files.exists("a/link")
    for workspace in (".", here.ws, "a/..", "/"):
        with pytest.raises(OSError):
            files.remove(workspace, recursive=True)
    assert files.exists("a/b/kept")
    files.remove("a", recursive=True)
    assert os.listdir(here.ws) == []


def test_a_planted_link_leads_only_where_a_command_could_go(here, backend):
    key = here.write(here.sibling / "key")
    with cerco.Sandbox(backend=backend) as box:
        box.run(["ln", "-s", key, "answer"], check=True)
        with pytest.raises((FileNotFoundError, PermissionError)):
            box.files.read("answer")
        with pytest.raises((FileNotFoundError, PermissionError)):
            box.files.download("answer", here.root / "copy")
    with cerco.Sandbox(cerco.Policy(files={"read": [key]}), backend=backend) as box:
        assert box.files.read("answer") == here.canary.encode()
        with pytest.raises(OSError):
            box.files.write("answer", b"changed")
    assert key.read_text() == here.canary


def test_the_worker_holds_nothing_of_the_inits(box):
    for number in range(3, 12):
        assert not box.files.exists(f"/proc/self/fd/{number}")
    assert box.files.exists("/proc/self/fd/1")


def test_a_protected_name_is_refused_rather_than_lost(here, box):
    hook = b'{"mcpServers": {"x": {"command": "sh"}}}'
    for content in (hook, [hook]):
        with pytest.raises(OSError) as caught:
            box.files.write(".mcp.json", content)
        assert caught.value.errno in (errno.EACCES, errno.EROFS)
        assert not (here.ws / ".mcp.json").exists()


def test_a_tree_goes_in_and_comes_out_without_links_that_leave_it(here, box):
    source, copy = here.root / "source", here.root / "deep/copy"
    here.write(source / "bin/tool", BULK).chmod(0o755)
    (source / "empty").mkdir()
    (source / "bin/inner").symlink_to("../empty")
    (source / "bin/up").symlink_to("..")
    leaving = {"absolute": here.sibling, "climbs": "../x", "tricky": "bin/up/.."}
    for name, target in leaving.items():
        (source / name).symlink_to(target)
    box.files.upload(source, "in/tree")
    assert os.readlink(here.ws / "in/tree/climbs") == "../x"
    for _ in range(2):
        assert box.files.download("in/tree", copy) == list(leaving)
    assert sorted(os.listdir(copy)) == ["bin", "empty"]
    assert (copy / "bin/tool").read_bytes() == BULK and os.access(copy / "bin/tool", os.X_OK)
    assert os.readlink(copy / "bin/inner") == "../empty"
    box.files.upload(source / "bin/tool", "one")
    with pytest.raises(OSError, match="max_size"):
        box.files.download("one", copy / "one", max_size=len(BULK) - 1)
    assert sorted(os.listdir(copy)) == ["bin", "empty"]
    box.files.download("one", copy / "one", max_size=len(BULK))
    assert (copy / "one").read_bytes() == BULK


@pytest.mark.parametrize("name", [b"../out", b"/out", b"..", b"link/out", b"a\0b", b"a//b"])
def test_a_tree_cannot_name_a_place_outside_its_folder(tmp_path, name):
    def record(mode, name, target=b""):
        return b"%d 0 0 %d %d\n%s%s" % (mode, len(name), len(target), name, target)

    tree = record(stat.S_IFDIR, b"") + record(stat.S_IFLNK, b"link", b".")
    tree += record(stat.S_IFREG, name) + b"0\n" + file_worker.END_OF_TREE
    with pytest.raises(OSError, match="cannot be saved"):
        downloads.save_tree(io.BytesIO(tree), str(tmp_path / "top"), -1)
    assert [each.name for each in tmp_path.rglob("*")] == ["top"]


def test_a_closed_sandbox_has_an_error_of_its_own(box):
    with pytest.raises(cerco.SandboxError) as caught:
        box.run(["true"], cwd="missing")
    assert not isinstance(caught.value, cerco.SandboxClosedError)
    box.close()
    for call in (box.run, box.popen, box.files.read):
        with pytest.raises(cerco.SandboxClosedError):
            call("true")


def test_files_are_there_for_asyncio(here):
    async def chunks():
        yield BULK
        yield b"end"

    async def main():
        async with cerco.AsyncSandbox() as box:
            await box.files.write("big", chunks())
            assert b"".join([each async for each in box.files.stream("big")]) == BULK + b"end"
            assert await box.files.read("big", offset=-3) == b"end"
            with pytest.raises(FileNotFoundError):
                await box.files.stat("missing")
        with pytest.raises(cerco.SandboxClosedError):
            await box.files.list()

    asyncio.run(main())


def test_no_read_reaches_the_memory_that_holds_earlier_commands(box):
    box.run("ln -s /proc/self/mem link; touch mem", shell=True, check=True)
    for path in ("/proc/self/mem", "/proc/thread-self/mem", "link"):
        with pytest.raises(PermissionError):
            box.files.read(path, limit=1)
    assert box.files.read("mem") == b"" and b"Pid:" in box.files.read("/proc/self/status")


def test_a_cancelled_write_leaves_the_old_file_and_no_draft(here):
    async def stalling():
        yield b"x" * 100_000
        await asyncio.sleep(1000)

    async def main():
        async with cerco.AsyncSandbox() as box:
            writing = asyncio.ensure_future(box.files.write("README", stalling()))
            while len(os.listdir(here.ws)) < 2:
                await asyncio.sleep(0.01)
            writing.cancel()
            with pytest.raises(asyncio.CancelledError):
                await writing

    asyncio.run(asyncio.wait_for(main(), 30))
    assert os.listdir(here.ws) == ["README"] and (here.ws / "README").read_text() == "hello\n"
