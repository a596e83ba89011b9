"""`deny_exec` and `devices`."""

import json
import os
import shlex

import pytest

DEEP = "sh -c 'setsid -w env PATH=/bin:/usr/bin sh -c \"{}\"'".format


def policy(desk, **process):
    return "--policy", str(desk.write(desk.root / "p.json", json.dumps({"process": process})))


@pytest.mark.lengthy
@pytest.mark.parametrize("written", ["id", "/bin/id"])
def test_denied_program_runs_for_no_descendant_under_any_name(any_desk, written):
    d = any_desk
    ways = ["id", "/usr/bin/id", "ln -sf /usr/bin/id l; ./l", "cp /usr/bin/id c; ./c"]
    script = "; ".join([*map(DEEP, ways), "uname"])
    assert d.sh(script).stdout.count("uid=") == len(ways)
    d.host("rm", "c")
    result = d.sh(script, *policy(d, deny_exec=[written]))
    assert result.stdout == "Linux\n"
    assert d.backend == "landlock" or "blocked running id (process.deny_exec)" in result.stderr
    assert d.cerco("run", *policy(d, deny_exec=[written]), "--", "id").returncode == 126


def test_hard_link_beside_a_denied_program_does_not_open_it(any_desk):
    d = any_desk
    tool = d.write(d.sibling / "bin/tool", "#!/bin/sh\necho ran")
    tool.chmod(0o755)
    os.link(tool, tool.with_name("twin"))
    d.env["PATH"] += f":{tool.parent}"
    assert d.sh("tool; twin").stdout == "ran\nran\n"
    assert d.sh("tool; twin", *policy(d, deny_exec=["tool"])).stdout == ""


def test_cercos_own_python_can_be_denied(any_desk):
    python = os.path.realpath(any_desk.account.python)
    script = f"{python} -c 'print(42)'"
    assert any_desk.sh(script).stdout == "42\n"
    assert any_desk.sh(script, *policy(any_desk, deny_exec=[python])).returncode == 126


def test_program_in_the_workspace_is_denied_or_the_run_is_refused(any_desk):
    d = any_desk
    d.write("deploy.sh", "#!/bin/sh\necho ran").chmod(0o755)
    flags, script = policy(d, deny_exec=["./deploy.sh"]), "./deploy.sh; sh deploy.sh"
    assert d.sh(script).stdout == "ran\nran\n"
    if d.backend == "landlock":
        assert "--accept-weaker process.deny_exec" in d.cerco("run", *flags, "--", "true").stderr
    else:
        assert d.sh(script, *flags).stdout == ""


def test_denied_program_is_explained_recorded_and_let_through_when_permissive(desk):
    flags = policy(desk, deny_exec=["id"])
    explained = desk.cerco("explain", "exec", "id", *flags)
    assert explained.returncode == 1 and 'remove "id" from deny_exec' in explained.stdout
    for mode, is_run in (("learn", False), ("permissive", True)):
        result = desk.sh("id", *flags, "--mode", mode, "--report", "r.json")
        rules = {each["rule"] for each in json.loads((desk.ws / "r.json").read_text())["denials"]}
        assert ("uid=" in result.stdout, "process.deny_exec" in rules) == (is_run, True)


def with_own_devices(desk, script, *flags):
    """Run inside, on a host whose /dev is a scratch one, with copies of /dev/zero as hardware."""
    nodes = "dri/renderD128 dri/card0 nvidia0 scanner"
    cerco = shlex.join(desk.command("run", *flags, "--", "sh", "-c", f"echo started; {script}"))
    host = f"""
        mount -t tmpfs none /dev && cd /dev && mkdir dri pts shm && ln -s scanner alias || exit 99
        for each in null:1:3 full:1:7 random:1:8 urandom:1:9 tty:5:0; do
            IFS=: read name major minor <<< $each; mknod -m 666 $name c $major $minor
        done
        for name in zero {nodes}; do mknod -m 666 $name c 1 5; done; mknod disk b 240 0
        cd {desk.ws} && exec {cerco}
    """
    return desk.host("unshare", "--mount", "bash", "-c", host)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make devices")
@pytest.mark.parametrize(
    ("devices", "usable"),
    [([], ""), (["gpu"], "dri/renderD128 nvidia0"), (["/dev/alias"], "scanner alias")],
)
def test_only_granted_devices_can_be_opened(desk, backend, devices, usable):
    desk.backend = backend
    script = "for n in dri/renderD128 dri/card0 nvidia0 scanner alias; do "
    script += "head -c 1 < /dev/$n > /dev/$n && echo $n; done"
    result = with_own_devices(desk, script, *policy(desk, devices=devices))
    assert result.stdout.split() == ["started", *usable.split()], result.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make devices")
def test_disk_is_not_granted_without_accepting_what_it_opens(desk):
    result = with_own_devices(desk, "true", *policy(desk, devices=["/dev/disk"]))
    assert result.returncode == 125 and "--accept-weaker files.write,credentials" in result.stderr
