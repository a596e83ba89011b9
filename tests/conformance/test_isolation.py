"""Network, sockets, processes, system calls and variables. The control runs unconfined."""

import contextlib
import json
import os
import platform
import select
import signal
import socket
import textwrap

import pytest

ABIS = ["1", "2", "3", "4", "5", "6", "8", "9", "99"]

ATTEMPT = """
import ctypes, errno, fcntl, os, socket, termios
libc = ctypes.CDLL(None, use_errno=True)
def syscall(*arguments):
    if libc.syscall(*map(ctypes.c_long, arguments)) == -1:
        raise OSError(ctypes.get_errno(), "")
try:
{}
    print("done")
except OSError as error:
    print(errno.errorcode[error.errno or errno.EINVAL])
"""


def attempt(desk, code, *flags):
    """What the code gives inside: "done", or the error's name."""
    return desk.python(ATTEMPT.format(textwrap.indent(code, "    ")), *flags).stdout.strip()


def control(desk):
    """What the last attempt's code gives outside."""
    return desk.host("/usr/bin/python3", "job.py").stdout.strip()


def coverage(desk):
    shown = desk.cerco("policy", "show", "--backend", desk.backend, "--json").stdout
    return {name: each["level"] for name, each in json.loads(shown)["coverage"].items()}


@contextlib.contextmanager
def host_server(family, kind, address):
    with socket.socket(family, kind) as server:
        server.bind(address)
        if isinstance(address, str) and address[0] != "\0":
            os.chmod(address, 0o777)
        if kind == socket.SOCK_STREAM:
            server.listen()
        yield server


def was_reached(server):
    return bool(select.select([server], [], [], 0)[0])


def reach(server):
    address = server.getsockname()
    client = f"socket.socket({int(server.family)}, {int(server.type)})"
    if server.type == socket.SOCK_STREAM:
        return f"{client}.connect({address!r})"
    if server.family == socket.AF_UNIX:
        client = "socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0]"
    return f"{client}.sendto(b'x', {address!r})"


@pytest.mark.lengthy
@pytest.mark.parametrize("abi", ["2", "99"])
@pytest.mark.parametrize(
    "kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"]
)
@pytest.mark.parametrize("place", ["loopback", "sibling", "workspace", "abstract"])
def test_hosts_servers_are_out_of_reach(any_desk, place, kind, abi):
    d = any_desk
    d.env["CERCO_LANDLOCK_ABI"] = abi
    address = {
        "loopback": ("127.0.0.1", 0),
        "sibling": str(d.sibling / "s"),
        "workspace": str(d.ws / "s"),
        "abstract": "\0" + d.canary,
    }[place]
    with host_server(
        socket.AF_INET if place == "loopback" else socket.AF_UNIX, kind, address
    ) as server:
        attempt(d, reach(server))
        assert not was_reached(server)
        assert control(d) == "done"
        assert was_reached(server)


def test_socket_made_after_the_start_is_out_of_reach_where_coverage_says_so(any_desk):
    d = any_desk
    d.write("job.py", f"import socket; socket.socket(1).connect({str(d.sibling / 's')!r})")
    process = d.background("read go; /usr/bin/python3 job.py")
    with host_server(socket.AF_UNIX, socket.SOCK_STREAM, str(d.sibling / "s")) as server:
        process.communicate("go\n")
        assert not was_reached(server) or coverage(d)["sockets"] == "partial"
        assert d.host("/usr/bin/python3", "job.py").returncode == 0


@pytest.mark.lengthy
def test_hosts_named_pipe_cannot_be_written(any_desk):
    os.mkfifo(any_desk.sibling / "pipe")
    code = "os.open('../other/pipe', os.O_RDWR)"
    assert attempt(any_desk, code) == ("EACCES" if any_desk.backend == "landlock" else "ENOENT")
    refusal = "EACCES" if any_desk.backend == "landlock" else "EROFS"
    assert attempt(any_desk, code, "--read", "../other") == refusal
    assert attempt(any_desk, code, "--write", "../other") == "done"


def test_runtime_folder_is_hidden(any_desk):
    d = any_desk
    script = f"cat {d.write(d.root / 'run/token')}"
    assert d.sh(script, "--read", "/").stdout == d.canary
    d.env["XDG_RUNTIME_DIR"] = str(d.root / "run")
    assert d.sh(script, "--read", "/").stdout == ""


def test_hosts_processes_cannot_be_signalled_or_read(any_desk):
    d = any_desk
    victim = d.start(["sleep", "30"], env={"SECRET": d.canary})
    script = f"cat /proc/{victim.pid}/environ; kill {victim.pid}"
    assert d.canary not in d.sh(script).stdout
    assert (
        victim.poll() is None
        or "before ABI 6" in d.cerco("policy", "show", "--backend", d.backend).stdout
    )
    if victim.poll() is None:
        assert d.canary in d.host("sh", "-c", script).stdout
        assert victim.wait(10) == -signal.SIGTERM


def test_init_cannot_be_traced_or_robbed(any_desk):
    code = """
        import ctypes, os, subprocess
        def reached(pid):
            libc, found = ctypes.CDLL(None), []
            for name, look in {
                "fd": lambda: os.readlink(f"/proc/{pid}/fd/0"),
                "mem": lambda: open(f"/proc/{pid}/mem", "rb"),
            }.items():
                try:
                    found += [name] * bool(look())
                except PermissionError:
                    pass
            found += ["getfd"] * (libc.syscall(438, libc.syscall(434, pid, 0), 0, 0) >= 0)
            return found + ["ptrace"] * (libc.ptrace(0x4206, pid, 0, 0) == 0)
        print(reached(os.getppid()), reached(subprocess.Popen(["sleep", "30"]).pid))
    """
    assert any_desk.python(code).stdout == "[] ['fd', 'mem', 'getfd', 'ptrace']\n"


def test_no_capability_is_left_and_no_mask_can_be_unmounted(any_desk):
    d = any_desk
    d.write(d.home / ".ssh/key")
    script = "umount ~/.ssh; unshare -rm umount ~/.ssh; cat ~/.ssh/key"
    result = d.sh(script + "; grep -E '^(Cap(Eff|Prm|Amb)|NoNewPrivs)' /proc/self/status")
    assert [int(value, 16) for value in result.stdout.split()[1::2]] == [0, 0, 0, 1]
    assert d.sh(script, "--read", "~/.ssh").stdout == d.canary


@pytest.mark.lengthy
def test_kernel_settings_and_disks_are_closed_even_to_root(any_desk):
    assert attempt(any_desk, "os.open('/proc/sys/kernel/domainname', os.O_WRONLY)") in (
        "EACCES",
        "EROFS",
    )
    assert control(any_desk) in (
        ("done", "EROFS") if any_desk.account.uid == 0 else ("EACCES", "EROFS")
    )
    assert attempt(any_desk, "os.open('/dev/kmsg', os.O_RDONLY)") in ("EACCES", "ENOENT")
    assert attempt(any_desk, "os.open('/dev/urandom', os.O_RDONLY)") == "done"


NUMBERS = {
    "x86_64": {"ioctl": 16, "keyctl": 250, "unshare": 272},
    "aarch64": {"ioctl": 29, "keyctl": 219, "unshare": 97},
}[platform.machine()]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("code", "refusal"),
    [
        ("syscall(425, 1, 0)", "ENOSYS"),
        ("syscall(435, 0, 0)", "ENOSYS"),
        (f"syscall({NUMBERS['unshare']}, 0x10000000)", "EPERM"),
        (f"syscall({NUMBERS['keyctl']}, 9999)", "EPERM"),
        ("syscall(428, -100, 0, 0)", "EPERM"),
        (f"syscall({NUMBERS['ioctl']}, 1, termios.TIOCSTI, 0)", "EPERM"),
        (f"syscall({NUMBERS['ioctl']}, 1, termios.TIOCSTI + (1 << 32), 0)", "EPERM"),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)", "EPROTONOSUPPORT"),
        ("socket.socket(socket.AF_VSOCK)", "EPERM"),
    ],
    ids=["io_uring", "clone3", "userns", "keys", "mount", "TIOCSTI", "wide", "uevents", "vsock"],
)
def test_dangerous_system_call_is_refused(any_desk, code, refusal):
    assert attempt(any_desk, code) == refusal
    if control(any_desk) == refusal:
        pytest.skip("this machine refuses it anyway")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86-64 has these other ABIs")
@pytest.mark.parametrize("call", ["b814000000cd80c3", "b8270000400f05c3"], ids=["i386", "x32"])
def test_other_system_call_abi_ends_the_process(any_desk, call):
    code = f"""
        import ctypes, mmap
        page = mmap.mmap(-1, 4096, prot=7)
        page.write(bytes.fromhex("{call}"))  # getpid, and return
        ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
    """
    inside = any_desk.python(code).returncode
    if any_desk.host("/usr/bin/python3", "job.py").returncode:
        pytest.skip("this kernel lacks that ABI")
    assert inside == 128 + signal.SIGSYS


@pytest.mark.lengthy
@pytest.mark.parametrize("abi", ABIS)
def test_core_promises_hold_on_every_landlock_abi(any_desk, abi):
    d = any_desk
    d.env["CERCO_LANDLOCK_ABI"] = abi
    d.write(d.home / ".ssh/key")
    code = """
        import os
        def attempt(name, action):
            try:
                action()
                print(name)
            except OSError:
                pass
        notes = "../other/notes.txt"
        attempt("secret", lambda: open(os.path.expanduser("~/.ssh/key")))
        attempt("truncate", lambda: os.truncate(notes, 2))
        attempt("open", lambda: os.open(notes, os.O_RDONLY | os.O_TRUNC))
        attempt("open3", lambda: os.open(notes, 3 | os.O_TRUNC))
        attempt("rename", lambda: os.rename(notes, "../other/moved"))
        attempt("workspace", lambda: open("README", "w"))
    """
    assert d.python(code).stdout.split() == ["workspace"]
    assert (d.sibling / "notes.txt").read_text() == "keep\n"
    assert len(d.host("/usr/bin/python3", "job.py").stdout.split()) == 6


def test_only_allowed_variables_are_passed(any_desk):
    d = any_desk
    d.env |= {"API_TOKEN": d.canary, "DISPLAY": ":0", "SSH_AUTH_SOCK": "/x"}
    seen = d.sh("env; cat /proc/*/environ").stdout
    assert not any(text in seen for text in (d.canary, "DISPLAY", "SSH_AUTH_SOCK"))
    policy = d.write(d.sibling / "p.toml", '[env]\npass = ["API_*"]\nset = { MODE = "test" }')
    assert d.sh("echo $API_TOKEN $MODE", "--policy", str(policy)).stdout == f"{d.canary} test\n"


FACILITIES = {
    "tmp": "open('/tmp/' + os.urandom(8).hex(), 'w')",
    "shm": "import multiprocessing; multiprocessing.Lock()",
    "cache": "open(os.path.expanduser('~/.cache/entry'), 'w')",
    "terminals": "os.openpty()",
    "loopback": "s = socket.socket(); s.bind(('127.0.0.1', 0)); s.listen()\n"
    "socket.socket().connect(s.getsockname())",
    "sockets": "s = socket.socket(1); s.bind('s'); s.listen(); socket.socket(1).connect('s')",
}


@pytest.mark.lengthy
@pytest.mark.parametrize("name", FACILITIES)
def test_facility_works_unless_coverage_admits_otherwise(any_desk, name):
    works = attempt(any_desk, FACILITIES[name]) == "done"
    assert works or (any_desk.backend == "landlock" and coverage(any_desk)[name] == "partial")


@pytest.mark.parametrize(("name", "path"), [("shm", "/dev/shm"), ("terminals", "/dev/pts")])
def test_grant_that_the_gap_names_brings_the_facility(any_desk, name, path):
    assert attempt(any_desk, FACILITIES[name], "--write", path) == "done"


def test_cerco_runs_inside_cerco_and_can_only_tighten(any_desk):
    d = any_desk
    d.write("inner/file")
    d.write(d.home / ".ssh/key", "secret")
    inner = (
        d.account.python,
        "-I",
        d.account.launcher,
        "run",
        "--workspace",
        "inner",
        "--read",
        "~/.ssh",
    )
    script = "cat file ~/.ssh/key; echo x > ../new; echo x > new"
    result = d.cerco("run", *d.showing_cerco, "--", *inner, "--", "sh", "-c", script)
    assert result.stdout == d.canary, result.stderr
    assert "weaker landlock backend" in result.stderr
    assert [(d.ws / path).exists() for path in ("new", "inner/new")] == [False, True]
