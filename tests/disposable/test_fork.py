"""Forks of a disposable sandbox."""

import asyncio

import pytest

import cerco
from harnesses import harness, snapshot


def test_a_fork_has_the_same_files_and_then_goes_its_own_way(bubblewrap_desk):
    desk = bubblewrap_desk
    for path in ("gone", "replaced/old", "moved/file"):
        desk.write(path, path)
    before = snapshot(desk)
    harness(
        desk,
        """
        places = "/w /data /tmp ~/.cache /dev/shm /etc/own"
        listing = f"find {places} -mindepth 1 -printf '%p %y %m %s %l\\n' | grep -v ' d ' | sort"
        box = disposable(mount_at="/w")
        sh(box, f'''
            rm -r gone replaced; mkdir replaced /data /etc/own; mv moved there
            for place in replaced {places}; do echo first > $place/note; done
            cd /data; ln note twin; ln -s /etc/passwd link; mkfifo pipe; truncate -s 1T sparse
            mkdir -p closed/inner; echo kept > closed/inner/file; sleep 600 >/dev/null 2>&1 &
        ''')
        expected = sh(box, listing)
        sh(box, "chmod 0 /data/closed/inner/file /data/closed")
        with box.fork() as other:
            for each in (box, other):
                assert sh(each, "stat -c %a /data/closed") == "0"
                sh(each, "chmod 755 /data/closed; chmod 644 /data/closed/inner/file")
            assert sh(other, listing) == expected
            assert other.changes().patch() == box.changes().patch() != b""
            assert fails(other, "pgrep sleep") and not fails(box, "pgrep sleep")
            sh(other, f"for place in {places}; do echo second > $place/note; done")
            assert sh(other, "cat /data/twin /data/closed/inner/file") == "second\\nkept"
            assert sh(box, f"for place in {places}; do cat $place/note; done | uniq") == "first"
            box.close()
            with other.fork() as third:
                assert sh(third, "cat note /tmp/note") == "second\\nsecond"
        assert "closed" in refusal(box.fork) and "closed" in refusal(box.changes)
        """,
    )
    assert snapshot(desk) == before


def test_an_async_sandbox_forks_too(here):
    async def main():
        async with cerco.AsyncSandbox(disposable=True, mount_at="/workspace") as box:
            await box.run("echo one > /workspace/note", shell=True, check=True)
            async with box.fork() as other:
                await other.run("echo two >> note", shell=True, check=True)
                third = await other.fork()
            patches = [(await each.changes()).patch() for each in (box, third)]
            await third.close()
        return patches

    first, third = asyncio.run(main())
    assert first.endswith(b"+one\n") and third.endswith(b"+one\n+two\n")


def test_only_a_disposable_sandbox_forks_and_it_has_no_checkpoints(here):
    with cerco.Sandbox() as box, pytest.raises(cerco.UsageError, match="disposable=True"):
        box.fork()
    with cerco.Sandbox(disposable=True) as box, pytest.raises(cerco.UsageError, match="fork"):
        box.checkpoint()
