"""What the host performs for a sandbox without namespaces: TCP, terminals, shm and metadata."""

import errno
import json
import os
import select
import socket
import textwrap

import pytest

import cerco
from cerco.core.linux import seccomp
from cerco.core.linux.init import kernel
from cerco.core.linux.ruleset import probe_abi
from cerco.core.posix.home import PrivateHome
from desk import unobserved
from servers import Greeter, free_port, serving

pytestmark = pytest.mark.skipif(probe_abi() < 4, reason="TCP is emulated from Landlock ABI 4")

PRELUDE = """
import ctypes, errno, os, socket, sys
def outcome(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"
"""


def inside(desk, code, *flags, **options):
    result = desk.python(PRELUDE + textwrap.dedent(code), *flags, **options)
    assert result.returncode == 0, result.stderr
    return result


def started(desk, code, *flags):
    desk.write("waiting.py", PRELUDE + textwrap.dedent(code))
    return desk.background("exec /usr/bin/python3 -u waiting.py", *flags)


def test_servers_and_clients_behave_as_they_do_outside(landlock_desk):
    code = f"""
        import asyncio, select
        def talk(family, bound, asked, port):
            with socket.create_server((bound, port), family=family) as server:
                name = server.getsockname()
                client = socket.create_connection((asked, name[1]))
                accepted, peer = server.accept()
                assert name[0] == bound and port in (0, name[1]), name
                assert client.getpeername() == accepted.getsockname(), accepted
                assert accepted.getsockname()[1] == name[1] and peer == client.getsockname()
                again = outcome(socket.create_server, name[:2], family=family)
                twice = outcome(client.connect, name)
                client.close()
                assert accepted.recv(1) == b""  # so the host has kept no copy
                accepted.close()
            print(again, twice, outcome(socket.create_connection, (asked, name[1])))
        for port in (0, {free_port()}):
            talk(socket.AF_INET, "127.0.0.1", "localhost", port)
            talk(socket.AF_INET, "0.0.0.0", "127.0.0.2", port)
            talk(socket.AF_INET, "0.0.0.0", "0.0.0.0", port)
            if outcome(socket.create_server, ("::1", 0), family=socket.AF_INET6) == "done":
                talk(socket.AF_INET6, "::", "::1", port)

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            free = probe.getsockname()
        with socket.create_server(free) as server:
            client = socket.create_connection(free, source_address=("127.0.0.3", 0))
            print(server.accept()[1][0])
            early = [socket.socket() for _ in range(300)]
            print(outcome(early[0].connect, free), outcome(early[-1].connect, free))

        async def crowd():
            async def greet(_, writer):
                writer.write(b"!")
                writer.close()
            async def ask(port):
                return await (await asyncio.open_connection("127.0.0.1", port))[0].read()
            server = await asyncio.start_server(greet, "127.0.0.1", 0)
            port = server.sockets[0].getsockname()[1]
            print(b"".join(await asyncio.gather(*(ask(port) for _ in range(50)))))
        asyncio.run(crowd())
    """
    result = inside(landlock_desk, code)
    assert result.stdout.count("EADDRINUSE EISCONN ECONNREFUSED\n") >= 6
    assert result.stdout == landlock_desk.host("/usr/bin/python3", "job.py").stdout
    assert "blocked" not in result.stderr


def test_a_port_inside_and_the_same_port_outside_have_nothing_to_do_with_each_other(landlock_desk):
    with socket.create_server(("127.0.0.1", 0)) as hosts:
        taken, unused = hosts.getsockname(), ("127.0.0.1", free_port())
        code = f"""
            print(outcome(socket.create_connection, {taken}))
            with socket.create_server({taken}) as own:
                socket.create_connection({taken}).send(b"own")
                print(own.accept()[0].recv(3).decode())
            print(outcome(socket.create_connection, {taken}))
            server = socket.create_server({unused})
            print(outcome(socket.create_connection, {unused}))
            input()
        """
        process = started(landlock_desk, code)
        said = [process.stdout.readline().strip() for _ in range(4)]
        assert said == ["ECONNREFUSED", "own", "ECONNREFUSED", "done"]
        with socket.socket() as client:
            assert client.connect_ex(unused) == errno.ECONNREFUSED
        assert f"--allow-host 127.0.0.1:{taken[1]}" in process.communicate("\n")[1]
        assert not select.select([hosts], [], [], 0)[0]


def test_one_sandbox_cannot_reach_anothers_server(landlock_desk):
    code = """
        server = socket.create_server(("127.0.0.1", 0))
        print(server.getsockname()[1])
        input()
    """
    first = started(landlock_desk, code)
    port = int(first.stdout.readline())
    code = f"print(outcome(socket.create_connection, ('127.0.0.1', {port})))"
    assert inside(landlock_desk, code).stdout == "ECONNREFUSED\n"
    assert inside(landlock_desk, code, "--allow-host", f"localhost:{port}").stdout == "done\n"
    first.communicate("\n")


def test_allowed_port_is_open_at_its_address_only_and_sockets_stay_on_loopback(landlock_desk):
    with serving(Greeter) as server, socket.create_server(("127.0.0.2", server.port)) as beside:
        code = f"""
            print(socket.create_connection(("127.0.0.1", {server.port})).recv(7).decode())
            print(outcome(socket.create_connection, {beside.getsockname()}))
            own = socket.socket()
            own.listen()
            print(own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
            print(outcome(own.setsockopt, socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b""))
        """
        result = inside(landlock_desk, code, "--allow-host", f"localhost:{server.port}")
        assert result.stdout.split() == ["welcome", "ECONNREFUSED", r"b'lo\x00'", "EPERM"]
        assert not select.select([beside], [], [], 0)[0]


def test_changing_the_address_during_the_call_reaches_no_server_of_the_hosts(landlock_desk):
    """A call that looks like one on a Unix socket goes on to the kernel, which must refuse it."""
    with socket.create_server(("127.0.0.1", 0)) as hosts:
        code = f"""
            import struct, threading
            libc, own = ctypes.CDLL(None), socket.create_server(("127.0.0.1", 0))
            def name(port):
                return struct.pack("<H", 2) + struct.pack(">H4B8x", port, 127, 0, 0, 1)
            names = [name(own.getsockname()[1]), name({hosts.getsockname()[1]}), b"\\1\\0/dev/log"]
            address = ctypes.create_string_buffer(16)
            def change():
                while True:
                    for each in names:
                        ctypes.memmove(address, each, len(each) + (len(each) < 16))
            threading.Thread(target=change, daemon=True).start()
            tries = made = 0
            while tries < 150 or not made:
                with socket.socket() as client:
                    tries += 1
                    made += libc.connect(client.fileno(), address, 16) == 0
        """
        inside(landlock_desk, code)
        assert not select.select([hosts], [], [], 0)[0]


def test_terminals_work_and_the_hosts_stay_closed(landlock_desk):
    d = landlock_desk
    d.write("holder.py", "import os; print(os.ttyname(os.openpty()[1]), flush=True); input()")
    holder = d.start(["/usr/bin/python3", "holder.py"])
    hosts = holder.stdout.readline().strip()
    code = f"""
        import pty
        print(outcome(os.open, {hosts!r}, os.O_RDWR), outcome(os.chmod, {hosts!r}, 0o620))
        master, slave = os.openpty()
        name = os.ttyname(slave)
        os.write(os.open(name, os.O_WRONLY), b"by name")
        print(os.read(master, 7).decode(), outcome(os.chmod, name, 0o600), flush=True)
        pid, master = pty.fork()
        if not pid:
            os.execvp("sh", ["sh", "-c", "printf a > /dev/stderr; printf b > /dev/tty; read _"])
        print((os.read(master, 1) + os.read(master, 1)).decode())
    """
    assert inside(d, code).stdout == "EACCES EACCES\nby name done\nab\n"
    assert d.host("/usr/bin/python3", "job.py").stdout == "done done\nby name done\nab\n"


def test_shared_memory_is_the_sandboxes_own(landlock_desk):
    d = landlock_desk
    code = f"""
        import _posixshmem, multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(abs, [-1]))
            fd = _posixshmem.shm_open("/{d.canary}", os.O_CREAT | os.O_EXCL | os.O_RDWR)
            os.write(fd, b"shared")
            print(os.read(_posixshmem.shm_open("/{d.canary}", os.O_RDONLY), 6).decode())
            folder = os.environ["TMPDIR"] + "/.shm"
            os.symlink(os.path.abspath("../other/notes.txt"), folder + "/link")
            os.mkfifo(folder + "/pipe")
            print(*(outcome(os.open, "/dev/shm/" + name, os.O_RDWR) for name in ("link", "pipe")))
            os.rename(folder, folder + "-old")
            os.symlink(os.path.abspath("../other"), folder)
            print(outcome(os.unlink, "/dev/shm/notes.txt"))
    """
    assert inside(d, code).stdout.split() == ["[1]", "shared", "ELOOP", "EACCES", "ENOTDIR"]
    assert not os.path.exists(f"/dev/shm/{d.canary}")
    assert (d.sibling / "notes.txt").read_text() == "keep\n"


def test_shared_memory_is_made_with_the_commands_own_umask(landlock_desk):
    code = """
        def mode_after_opening(name, umask, flags=0):
            os.umask(umask)
            fd = os.open("/dev/shm/" + name, os.O_CREAT | os.O_RDWR | flags, 0o666)
            return oct(os.fstat(fd).st_mode & 0o777)
        print(mode_after_opening("closed", 0o077), mode_after_opening("open", 0, os.O_EXCL))
        print(mode_after_opening("closed", 0), outcome(mode_after_opening, "open", 0, os.O_EXCL))
    """
    assert inside(landlock_desk, code).stdout.split() == ["0o600", "0o666", "0o600", "EEXIST"]


CHANGES = """
    import struct
    libc = ctypes.CDLL(None, use_errno=True)
    def call(name, *arguments):
        if getattr(libc, name)(*arguments):
            raise OSError(ctypes.get_errno(), name)
    path = "../other/notes.txt"
    fd, folder = os.open(path, os.O_RDONLY), os.open("../other", os.O_RDONLY)
    os.path.lexists("link") or os.symlink(path, "link")
    print(*{
        outcome(os.chmod, path, 0o601),
        outcome(os.chmod, "link", 0o602),
        outcome(os.chmod, fd, 0o603),
        outcome(os.chmod, "notes.txt", 0o604, dir_fd=folder),
        outcome(os.chmod, f"/proc/self/fd/{fd}", 0o605),
        outcome(call, "lchmod", path.encode(), 0o606),
        outcome(os.chown, path, -1, os.getgid()),
        outcome(os.chown, fd, -1, os.getgid()),
        outcome(os.lchown, path, -1, os.getgid()),
        outcome(os.utime, fd),
        outcome(call, "utimes", path.encode(), struct.pack("4q", 1, 0, 2, 0)),
        outcome(os.utime, path, ns=(3, 4_000_000_005)),
    })
    print(outcome(os.setxattr, path, "user.a", b"b"), outcome(os.removexattr, fd, "user.a"))
    print(outcome(os.utime, "link", (7, 7), follow_symlinks=False), outcome(os.chmod, "none", 0))
    print(outcome(os.chown, "README", 12345, -1), outcome(os.utime, os.devnull))
"""


def test_metadata_changes_only_where_files_may_be_written(landlock_desk):
    d, notes = landlock_desk, landlock_desk.sibling / "notes.txt"
    before, rest = notes.stat(), ["done ENOENT", "EPERM done"]
    refused = inside(d, CHANGES, "--read", "../other")
    assert refused.stdout.splitlines() == ["EACCES", "EACCES EACCES", *rest]
    assert "notes.txt" in refused.stderr and "--write" in refused.stderr
    assert (notes.stat().st_mode, notes.stat().st_mtime) == (before.st_mode, before.st_mtime)
    changed, attributes, *others = inside(d, CHANGES, "--write", "../other").stdout.splitlines()
    assert (changed, "EACCES" in attributes, others) == ("done", False, rest)
    assert (notes.stat().st_mode & 0o777, notes.stat().st_mtime_ns) == (0o606, 4_000_000_005)
    assert (d.ws / "link").lstat().st_mtime == 7


def test_bad_arguments_get_the_kernels_errors(landlock_desk):
    code = """
        libc, tcp = ctypes.CDLL(None, use_errno=True), socket.socket()
        def error(name, *arguments):
            failed = getattr(libc, name)(*arguments)
            print(name, errno.errorcode[ctypes.get_errno()] if failed else "done")
        nowhere = ctypes.c_void_p(-8)
        error("chmod", nowhere, 0)
        error("chmod", b"", 0)
        error("chmod", b"a" * 5000, 0)
        error("fchmod", -5, 0)
        error("fchownat", -100, b"README", -1, -1, 1)
        error("utimensat", -100, b"README", nowhere, 0)
        error("setxattr", b"README", b"user.a", b"", ctypes.c_size_t(1 << 40), 0)
        error("connect", tcp.fileno(), nowhere, 16)
        error("connect", 999, b"\\2\\0" + bytes(14), 16)
        error("bind", tcp.fileno(), b"\\2\\0", 2)
        error("listen", 0, 1)
    """
    said = inside(landlock_desk, code).stdout
    assert said == landlock_desk.host("/usr/bin/python3", "job.py").stdout


def test_git_folder_cannot_be_moved_away(landlock_desk):
    d = landlock_desk
    d.make_repository()
    result = d.sh("mv .git old.git; git init -q new; mv new/.git new/old.git")
    assert (d.git("log", "--format=%s"), (d.ws / "old.git").exists()) == ("first", False)
    assert (d.ws / "new/old.git").is_dir() and "stays where it is" in result.stderr


def refusing(*rules, drops_capabilities=False):
    """Options that start a program under a filter."""
    program = seccomp.compile_filter(rules, os.uname().machine)
    # CHOWN, DAC_OVERRIDE, FOWNER to SETPCAP, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, MKNOD,
    # AUDIT_WRITE and SETFCAP: what root has in a container.
    kept = {0, 1, *range(3, 9), 10, 13, 18, 27, 29, 31}

    def confine():
        for capability in set(range(38)) - kept if drops_capabilities and not os.getuid() else ():
            kernel.prctl(kernel.PR_CAPBSET_DROP, capability)
        kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
        kernel.load_seccomp(program)

    return {"preexec_fn": confine}


def in_a_container():
    """What Docker's default profile leaves out, or gives only with a further capability."""
    closed = """
        acct add_key bpf clock_settime fanotify_init fsconfig fsmount fsopen fspick io_uring_enter
        io_uring_register io_uring_setup kcmp keyctl mount mount_setattr move_mount open_tree
        open_by_handle_at perf_event_open pidfd_getfd pivot_root process_madvise quotactl reboot
        request_key setdomainname sethostname setns syslog umount2 unshare userfaultfd
    """
    namespaces = (1 << bit for bit in (17, *range(25, 31)))
    return refusing(
        *(seccomp.SyscallRule("", name) for name in closed.split()),
        *(
            seccomp.SyscallRule("", "clone", (seccomp.masked(0, each, each),))
            for each in namespaces
        ),
        seccomp.SyscallRule("", "clone3", error=errno.ENOSYS),
        drops_capabilities=True,
    )


FACILITIES = """
    import multiprocessing
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE, as Codex and ssh-agent do
    def loopback():
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname())
    def metadata():
        if outcome(os.chmod, "../other/notes.txt", 0o644) == "done":
            raise PermissionError(errno.EPERM, "")
    for each in (loopback, os.openpty, multiprocessing.Lock, metadata):
        print(outcome(each) == "done")
"""


def test_it_all_works_under_a_containers_default_profile(landlock_desk):
    d = landlock_desk
    d.backend = None
    with serving(Greeter) as server:
        code = (
            f"{FACILITIES}    print(socket.create_connection(('localhost', {server.port})).recv(7))"
        )
        result = inside(d, code, "--allow-host", f"localhost:{server.port}", **in_a_container())
    assert result.stdout.split() == [*["True"] * 4, "b'welcome'"]
    assert "weaker landlock backend" in result.stderr


def test_servers_are_found_without_sock_diag(desk):
    desk.backend = "landlock"
    diagnostics = (seccomp.equal(0, socket.AF_NETLINK), seccomp.equal(2, 4))
    options = refusing(seccomp.SyscallRule("", "socket", diagnostics, errno.EPROTONOSUPPORT))
    assert inside(desk, FACILITIES, **options).stdout.split() == ["True"] * 4


@pytest.mark.lengthy
@pytest.mark.parametrize("obstacle", ["listener", "process_vm_readv", "ABI 2", "ABI 4"])
def test_what_cannot_be_emulated_stays_closed_and_the_coverage_says_why(desk, obstacle):
    desk.backend, options = "landlock", {}
    if obstacle == "listener":
        options = unobserved()
    elif obstacle == "process_vm_readv":
        options = refusing(seccomp.SyscallRule("", obstacle))
    else:
        desk.env["CERCO_LANDLOCK_ABI"] = str(int(obstacle[-1]) - 1)
    works = inside(desk, FACILITIES, "--report", "report.json", **options).stdout.split()
    has_files = obstacle == "ABI 4"
    assert works == ["False", *[str(has_files)] * 3]
    coverage = json.loads((desk.ws / "report.json").read_text())["coverage"]
    assert "no IP socket" in coverage["loopback"]["gap"]
    for name in ("terminals", "shm", "files.metadata"):
        assert (obstacle in coverage[name]["gap"]) is not has_files
    refused = desk.cerco("run", "--allow-host", "svc.test", "--", "true", **options)
    assert (refused.returncode, "--accept-weaker network" in refused.stderr) == (125, True)


def test_a_start_that_fails_leaves_no_spare_terminal_open(here, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def masters():
        return [os.path.realpath(each).endswith("/ptmx") for each in os.scandir("/proc/self/fd")]

    cerco.run(["true"], backend="landlock", check=True)  # the backend's proof needs a start too
    monkeypatch.setattr(PrivateHome, "prepare", fail)
    before = sum(masters())
    with pytest.raises(cerco.SandboxError, match="No space"), cerco.Sandbox(backend="landlock"):
        pass
    assert sum(masters()) == before
