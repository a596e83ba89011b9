"""`cerco.run` and `Sandbox.run`."""

import os
import pickle
import signal
import subprocess
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import pytest

import cerco
from desk import wait_until

BOTH = "echo out; echo err >&2"


def test_one_call_runs_a_confined_command(here, backend):
    result = cerco.run(["sh", "-c", "cat README; echo x > ../other/new"], backend=backend)
    assert (result.stdout, result.backend, result.limit_hit) == (b"hello\n", backend, None)
    assert result.returncode != 0
    assert result.coverage
    policy = cerco.Policy(files={"write": [str(here.sibling)]})
    cerco.run("echo x > ../other/new", shell=True, policy=policy, backend=backend, check=True)


def test_undone_change_is_among_the_denials(here, backend):
    result = cerco.run("echo x > .mcp.json", shell=True, backend=backend)
    assert [denial.target for denial in result.denials] == [str(here.ws / ".mcp.json")]


def test_input_larger_than_a_pipe_comes_back_whole(box):
    data = os.urandom(3 << 20)
    assert box.run(["cat"], input=data).stdout == data
    assert box.run(["true"], input=data).returncode == 0
    assert box.run(["cat"], input=b"").stdout == box.run(["cat"]).stdout == b""
    assert box.run(["cat"], stdin=PIPE).stdout == b""


def test_text_is_decoded_with_universal_newlines(box):
    assert box.run(["cat"], input="añ\r\nb\r", text=True).stdout == "añ\nb\n"
    assert box.run(["cat"], input=b"\xff", text=True).stdout == "\ufffd"
    assert box.run(["cat"], input=b"\xf1", encoding="latin-1").stdout == "ñ"
    assert box.run(["cat"], input=b"\xff", errors="surrogateescape").stdout == "\udcff"


def test_streams_can_be_merged_dropped_or_inherited(box, capfd):
    def streams(**options):
        result = box.run(BOTH, shell=True, **options)
        return result.stdout, result.stderr

    assert streams() == (b"out\n", b"err\n")
    assert streams(stderr=STDOUT) == (b"out\nerr\n", b"")
    assert streams(stdout=DEVNULL) == (b"", b"err\n")
    assert streams(capture_output=False) == (b"", b"")
    assert capfd.readouterr() == ("out\n", "err\n")


def test_streams_can_be_files_that_the_policy_does_not_grant(box, here):
    with open(here.sibling / "notes.txt") as source, open(here.sibling / "copy", "w") as copy:
        box.run("cat; echo err >&2", shell=True, stdin=source, stdout=copy, stderr=copy.fileno())
    assert (here.sibling / "copy").read_text() == "keep\nerr\n"


def test_output_that_cannot_be_delivered_is_an_error(box):
    with open("/dev/full", "w") as full, pytest.raises(cerco.SandboxError, match="No space"):
        box.run(["echo", "x"], stdout=full)


@pytest.mark.lengthy
@pytest.mark.parametrize("command", [["yes"], ["head", "-c", "100000", "/dev/zero"]])
def test_stalled_destination_does_not_outlast_the_timeout(box, command):
    read, write = os.pipe()
    with open(read), open(write, "w") as stalled:
        assert box.run(command, stdout=stalled, timeout=0.2).returncode in (0, 124)


def test_env_is_laid_over_the_policys_for_one_command(box):
    script = 'echo "$A ${LANG-unset} ${HOME:+home}"'
    assert box.run(script, shell=True, env={"A": "1", "LANG": None}).stdout == b"1 unset home\n"
    assert box.run(script, shell=True).stdout == b" C.UTF-8 home\n"


def test_cwd_is_relative_to_the_workspace(box, here):
    here.write("sub/tool", "echo no shebang").chmod(0o755)
    assert box.run(["./tool"], cwd=Path("sub")).stdout == b"no shebang\n"
    assert box.run(["printenv", "PWD"], cwd="./sub/", text=True).stdout == f"{here.ws}/sub\n"
    assert box.run(["pwd"], text=True).stdout == f"{here.ws}\n"
    with pytest.raises(cerco.SandboxError, match="missing"):
        box.run(["true"], cwd="missing")


def test_exit_statuses_are_a_shells(box):
    assert box.run("exit 255", shell=True).returncode == 255
    assert box.run("kill -TERM $$", shell=True).returncode == 128 + signal.SIGTERM
    assert box.run("kill -PIPE $$", shell=True).returncode == 128 + signal.SIGPIPE
    assert box.run(["./README"]).returncode == box.run(["/usr"]).returncode == 126
    missing = box.run(["no-such-program"])
    assert (missing.returncode, b"no-such-program" in missing.stderr) == (127, True)


def test_timeout_returns_the_output_so_far(box):
    result = box.run("echo early; sleep 60", shell=True, timeout="500ms")
    assert (result.returncode, result.limit_hit, result.stdout) == (124, "timeout", b"early\n")
    assert box.run(["yes"], timeout=0.1, max_output=10).returncode == 124
    assert box.run("exit 124", shell=True).limit_hit is None


def test_policys_timeout_is_the_default(here, backend):
    with cerco.Sandbox(cerco.Policy(process={"timeout": "100ms"}), backend=backend) as box:
        assert box.run(["sleep", "60"]).limit_hit == "timeout"
        assert box.run(["sleep", "0.2"], timeout=60).returncode == 0


def test_check_raises_an_error_that_subprocess_code_catches(box):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        box.run(BOTH + "; exit 3", shell=True, check=True, text=True)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, cerco.CercoError)
    assert (error.returncode, error.stdout, error.stderr) == (3, "out\n", "err\n")


def test_output_is_cut_at_the_cap_and_the_command_goes_on(box):
    result = box.run("head -c 1000000 /dev/zero && echo end >&2", shell=True, max_output=10)
    assert (result.stdout, result.stderr, result.truncated) == (bytes(10), b"end\n", True)
    assert not box.run(["head", "-c", "10", "/dev/zero"], max_output=10).truncated
    result = box.run(["head", "-c", "65M", "/dev/zero"])
    assert (len(result.stdout), result.truncated) == (64 << 20, True)


def test_arguments_arrive_byte_for_byte(box):
    words = [b"", b" a  b ", b"$HOME;*'\"\\", b"\n", b"--", bytes(range(1, 256))]
    words += [b"x" * 100_000] * 8 + [b"y"] * 20_000
    assert box.run(["printf", "%s\\0", *words]).stdout.split(b"\0")[:-1] == words
    assert box.run(["printf", "%s", "\udcff"]).stdout == b"\xff"


def test_arguments_too_long_for_the_kernel_give_126(box):
    result = box.run(["true", "x" * 200_000])
    assert (result.returncode, b"too long" in result.stderr) == (126, True)


def test_temporary_files_last_between_commands_but_not_between_sandboxes(box):
    script = 'cat "${TMPDIR:-/tmp}/note"'
    box.run('echo kept > "${TMPDIR:-/tmp}/note"', shell=True, check=True)
    assert box.run(script, shell=True).stdout == b"kept\n"
    assert cerco.run(script, shell=True, backend=box.backend).returncode != 0


def test_background_server_outlives_its_command_and_may_keep_writing(box, here):
    server = "while read word < ask; do head -c 200000 /dev/zero && echo $word > answer; done"
    assert box.run(f"mkfifo ask; ({server}) & echo up", shell=True).stdout == b"up\n"
    box.run("echo ping > ask", shell=True, check=True, timeout=30)
    assert wait_until((here.ws / "answer").exists)


def test_command_gets_three_descriptors_and_no_blocked_signals(box):
    assert box.run("ls /proc/$$/fd; true", shell=True).stdout.split() == [b"0", b"1", b"2"]
    assert int(box.run(["grep", "SigBlk", "/proc/self/status"]).stdout.split()[1], 16) == 0


def test_command_has_a_process_group_of_its_own_and_no_terminal(box):
    code = "import os; print(os.getpgrp() == os.getpid()); os.setpgid(0, 0); open('/dev/tty')"
    result = box.run(["/usr/bin/python3", "-c", code], text=True)
    assert (result.stdout, "/dev/tty" in result.stderr.splitlines()[-1]) == ("True\n", True)
