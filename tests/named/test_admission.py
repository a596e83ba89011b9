"""Only its owner, from outside any sandbox, controls a named sandbox."""

import os
import shlex

import pytest

from kept import Kept

# What `cerco exec` sends, without its own checks. It shows whatever it can open as its proof.
VISITOR = """
    import json, os, socket, sys
    os.chdir(sys.argv[1])
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect("control")
    flags = os.O_RDWR if os.access("lock", os.W_OK) and sys.argv[2] == "write" else os.O_RDONLY
    socket.send_fds(line, [b'{"protocol": 3, "verb": "status"}'], [os.open("lock", flags)])
    print(json.loads(line.recv(9999)).get("error", "admitted"))
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("disguise", ["", "env -u CERCO_SANDBOX"])
def test_no_sandbox_can_control_one(any_desk, disguise):
    d = any_desk
    with Kept(d, *d.showing_cerco, "--write", "../other") as box:
        orders = ("exec box -- touch ../other/new", "stop box")
        cerco = shlex.join(d.command())
        script = "; ".join(f"{disguise} {cerco} {order}; echo $?" for order in orders)
        outside = d.sh(script, *d.showing_cerco)
        assert outside.stdout.split() == box.sh(script).stdout.split() == ["125", "125"]
        assert not (d.sibling / "new").exists()
        assert d.cerco(*orders[0].split()).returncode == 0
    assert (d.sibling / "new").exists()


def test_keeper_refuses_a_sandbox_that_was_handed_its_socket(desk):
    desk.write("visit.py", VISITOR)
    elsewhere = desk.sibling / "state"
    folder, usual = elsewhere / "cerco/sandboxes/box", dict(desk.env)
    desk.env["XDG_STATE_HOME"] = str(elsewhere)
    with Kept(desk):
        visit = ["/usr/bin/python3", "visit.py", str(folder)]
        assert desk.host(*visit, "write").stdout == "admitted\n"
        assert "only from outside" in desk.host(*visit, "read").stdout
        grants = f'files.write = ["{elsewhere}"]\nnetwork.sockets = ["{folder}/control"]'
        policy = desk.write(desk.root / "p.toml", grants)
        result = desk.sh(shlex.join([*visit, "write"]), "--policy", policy, env=usual)
        assert "only from outside" in result.stdout, result.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="it takes two users")
def test_keeper_refuses_another_user_who_can_reach_it(desk, accounts):
    desk.write("visit.py", VISITOR)
    desk.account = accounts("nobody")
    with Kept(desk):
        visit = ("/usr/bin/python3", "visit.py", desk.state / "sandboxes/box", "write")
        assert desk.host(*visit).stdout == "admitted\n"
        owner, desk.account = desk.account, accounts("root")
        answer, desk.account = desk.host(*visit).stdout, owner
    assert "another user" in answer
