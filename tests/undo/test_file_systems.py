"""Real file systems in a mount namespace of the test's own: full ones, nested ones, reflinks."""

import os
import shutil

import pytest


@pytest.fixture
def apart(desk):
    """Runs a script with private mounts, in which `cerco` is the command."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    if desk.host(*unshare, "true").returncode:
        pytest.skip("no mount namespace can be made here")

    def run(script):
        function = f'cerco() {{ {" ".join(desk.command())} "$@"; }}'
        result = desk.host(*unshare, "sh", "-ec", f"{function}\n{script}")
        assert result.returncode == 0, result.stderr
        return result

    return run


def test_an_undo_that_does_not_fit_changes_nothing_and_works_once_it_does(apart):
    result = apart("""
        mount -t tmpfs -o size=2m none .; cd "$PWD"
        for name in a b c; do head -c 500000 /dev/urandom > $name; done; cksum * > ../sums
        cerco run --checkpoint -- sh -c 'rm a b c; touch new'
        head -c 1000000 /dev/zero > mine
        cerco undo || echo "failed: $?" $(ls -A)
        rm mine; cerco undo > /dev/null; cksum * | cmp - ../sums
    """)
    assert result.stdout == "failed: 125 mine new\n"
    assert "nothing was changed (No space left on device" in result.stderr


def test_nothing_runs_if_the_checkpoint_does_not_fit(apart, desk):
    desk.write("large", os.urandom(1 << 20))
    result = apart(f"""
        mkdir -p {desk.state}; mount -t tmpfs -o size=512k none {desk.state}
        cerco run --checkpoint -- touch ran || echo $?
    """)
    assert (result.stdout, (desk.ws / "ran").exists()) == ("125\n", False)
    assert "cannot take a checkpoint (No space left on device)" in result.stderr


def test_a_file_system_within_the_workspace_is_restored_too(apart):
    result = apart("""
        mkdir inner; mount -t tmpfs -o size=1m none inner; mkdir inner/a; echo kept > inner/a/file
        cerco run --checkpoint -- rm -r inner/a README
        cerco undo > /dev/null; cat inner/a/file README
    """)
    assert result.stdout == "kept\nhello\n"


@pytest.mark.slow
@pytest.mark.skipif(
    not os.access("/dev/loop-control", os.W_OK) or not shutil.which("mkfs.xfs", path="/sbin"),
    reason="needs mkfs.xfs and a loop device",
)
def test_large_files_share_their_blocks_where_the_file_system_can(apart, desk):
    result = apart(f"""
        cd {desk.root}; truncate -s 320M image; /sbin/mkfs.xfs -q -m reflink=1 image
        mkdir xfs; mount -o loop image xfs; mkdir xfs/project; cd xfs/project
        export XDG_STATE_HOME={desk.root}/xfs/state
        used() {{ sync -f .; df -m --output=used . | tail -1; }}
        head -c 40M /dev/urandom > large; cksum large > ../sum; used
        cerco run --checkpoint -- sh -c 'mv large moved'; cerco undo > /dev/null; used
        cksum large | cmp - ../sum
    """)
    before, after = map(int, result.stdout.split())
    assert after - before < 5


def test_the_default_goes_on_without_what_does_not_fit(apart, desk):
    desk.write("large", os.urandom(1 << 20))
    result = apart(f"""
        mkdir -p {desk.state}; mount -t tmpfs -o size=512k none {desk.state}
        cerco run -- rm README; cerco undo > /dev/null; cat README
    """)
    assert (result.stdout, "too large (large)" in result.stderr) == ("hello\n", True)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "filling",
    [
        "cat /dev/urandom > junk/all",
        "while head -c 9000 /dev/urandom > junk/$((n += 1)); do :; done",
    ],
)
def test_the_good_work_of_a_review_that_filled_the_disk_can_be_saved(apart, desk, filling):
    result = apart(f"""
        mkdir -p {desk.state}; mount -t tmpfs -o size=2m none {desk.state}
        cerco run --review -- sh -c 'echo good | tee README also; mkdir junk; {filling}' || true
        cerco diff README | tail -1
        cerco apply README > /dev/null; cat README
        cerco discard junk > /dev/null
        cerco apply > /dev/null; ls
        cerco runs --json | grep -c running || true
    """)
    assert result.stdout.split() == ["good", "+good", "good", "README", "also", "0"]


def test_a_review_that_filled_the_disk_can_be_discarded(apart, desk):
    result = apart(f"""
        mkdir -p {desk.state}; mount -t tmpfs -o size=1m none {desk.state}
        cerco run --review -- sh -c 'head -c 700000 /dev/urandom > large'
        cerco discard; du -sk {desk.state}
    """)
    assert "No space left on device" in result.stderr
    assert result.stdout.startswith("Discarded the changes")
    assert int(result.stdout.splitlines()[1].split()[0]) < 100
