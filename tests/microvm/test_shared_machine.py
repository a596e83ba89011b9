"""What only a guest shows, as every account, in machines that the cases share."""

import contextlib
import os
import shlex

import pytest

from conformance import test_isolation
from desk import wait_until
from screen import Screen

pytestmark = pytest.mark.vm


@pytest.mark.parametrize("folder", ["/tmp", "/var/tmp"])
def test_unix_socket_works_in_tmp(shared, folder):
    code = f"os.chdir('{folder}')\n{test_isolation.FACILITIES['sockets']}\nos.unlink('s')"
    assert test_isolation.attempt(shared, code) == "done"


def test_hosts_named_pipe_leads_nowhere(shared):
    os.mkfifo(pipe := shared.sibling / "pipe")
    code = "os.write(os.open('../other/pipe', os.O_RDWR), b'x')"
    with open(os.open(pipe, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as reader:
        test_isolation.attempt(shared, code, "--write", "../other")
        assert reader.read(1) is None
        assert (test_isolation.control(shared), reader.read(1)) == ("done", b"x")


def test_ctrl_z_stops_everything_inside_until_fg(shared_once):
    """A machine of its own would be stopped as a whole; here the guest's init has to do it."""
    d, state = shared_once, "ps -o state= -C sleep"
    job = shlex.join(d.command("run", "--", "sh", "-c", "setsid sleep 600 & echo up-$((6*7)); cat"))
    with contextlib.closing(Screen(d, ["bash", "--norc", "-i"])) as screen:
        screen.type(f"{job}\n")
        screen.expect("up-42")
        for keys, expected in (("", "S\n"), ("\x1a", "T\n"), ("fg\n", "S\n")):
            screen.type(keys)
            assert wait_until(lambda expected=expected: d.sh(state).stdout == expected)
            if expected == "T\n":
                screen.expect("Stopped")


def test_guest_has_its_own_kernel_the_users_identity_and_no_network_device(shared):
    boot = "cat /proc/sys/kernel/random/boot_id"
    own, *rest = shared.sh(f"{boot}; id -u; ls /sys/class/net; : > made").stdout.split()
    assert own != shared.host(*boot.split()).stdout.strip()
    assert rest == [str(shared.account.uid), "lo"]
    assert (shared.ws / "made").stat().st_uid == shared.account.uid


def test_each_side_sees_the_others_edits_at_once(shared):
    assert shared.sh("cat README; cat late").stdout == "hello\n"
    shared.write("README", "other\n")
    shared.write("late", "here\n")
    process = shared.background("cat README late; echo mine > out; echo made; read go; cat late")
    assert [process.stdout.readline() for _ in range(3)] == ["other\n", "here\n", "made\n"]
    assert (shared.ws / "out").read_text() == "mine\n"
    shared.write("next", "replaced\n").replace(shared.ws / "late")
    assert process.communicate("go\n")[0] == "replaced\n"


def test_timeout_ends_a_command_with_its_daemon_and_spares_another_commands(shared):
    daemon = "(setsid sleep {} > /dev/null 2>&1 &)".format
    shared.sh(daemon(601))
    result = shared.sh(f"{daemon(602)}; exec sleep 603", "--timeout", "5s")
    assert result.returncode == 124
    assert shared.sh("pgrep -a sleep").stdout.split()[1:] == ["sleep", "601"]
