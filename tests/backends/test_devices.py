"""The host's device files, which root's sandboxes would otherwise share and own."""

import os
import tempfile

import pytest

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="only root owns them")
NAMES = ("null", "zero", "full", "random", "urandom", "tty")


@pytest.fixture(params=["own", "read-only"])
def desk(desk, need, request):
    need("bwrap")
    desk.backend, desk.has_own = "bubblewrap", request.param == "own"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        if not desk.has_own:  # the state folder is then where no device can be
            mount = f'mount -t tmpfs -o nodev none {state} && exec "$@"'
            command = desk.command
            desk.command = lambda *args: ["unshare", "-m", "sh", "-c", mount, "sh", *command(*args)]
            desk.env["XDG_STATE_HOME"] = state
        yield desk


def test_a_device_can_be_written_but_the_hosts_file_does_not_change(desk):
    """Each change would leave the mode as it is."""
    script = f"""
        for name in {" ".join(NAMES)} stdin; do
            file=/dev/$name
            chmod "$(stat -Lc %a $file)" $file 2> /dev/null && stat -Lc %d:%i $file
        done
        echo x > /dev/null && head -c 1 /dev/zero | wc -c
    """
    with open(os.devnull) as null:
        result = desk.sh(script, stdin=null)
    *changed, count = result.stdout.split()
    hosts = (os.stat(f"/dev/{name}") for name in NAMES)
    assert (len(changed), count) == (7 * desk.has_own, "1")
    assert {f"{each.st_dev}:{each.st_ino}" for each in hosts}.isdisjoint(changed)


@pytest.mark.lengthy
@pytest.mark.parametrize("mode", ["enforce", "learn"])
def test_writing_to_a_device_through_a_link_is_no_refusal(desk, mode):
    result = desk.sh("ln -s /dev/null log; echo x > log; cerco why --new", "--mode", mode)
    assert (result.returncode, result.stdout) == (0, "")
    assert "/dev/null" not in result.stderr
