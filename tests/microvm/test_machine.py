"""What is particular to a machine: its root, its failures, its size, its network and its end."""

import json
import marshal
import os
import shlex
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import cerco
from agents import test_in_a_sandbox as presets
from cerco.backends.microvm import host_link, image, qemu
from cerco.core.host.waiting import is_ready
from cerco.core.linux import bundle
from cerco.core.linux.command import pid_of
from conformance.test_limits import holding
from desk import wait_until
from kept import Kept
from microvm.rig import LIBRARY, MachineDesk, qemu_under
from servers import Greeter, company_ca, free_port, serving

pytestmark = pytest.mark.vm

UNCONFINED = """
import posix
from cerco.core.linux.init import kernel
from cerco.backends.microvm.guest.view import build
kernel.drop_capabilities = kernel.load_seccomp = posix.setuid = posix.rmdir = lambda *_: None
view = build.__globals__
view["unmount"] = lambda path, real=view["unmount"]: path == view["_STAGE"] or real(path)
"""


@pytest.fixture
def guest_root(monkeypatch):
    """Commands keep every capability and get no filter, as after an exploit of the guest."""
    compiled = bundle.compiled

    def with_root(modules):
        *first, last = compiled(modules)
        extra = [("unconfined", marshal.dumps(compile(UNCONFINED, "", "exec")))]
        return [*first, *extra * last[0].endswith(".boot"), last]

    monkeypatch.setattr(bundle, "compiled", with_root)


def sh(box, script, **options):
    return box.run(script, shell=True, text=True, **options)


def test_root_in_the_guest_is_held_to_the_file_rules_and_its_panic_is_reported(inside, guest_root):
    d = inside
    d.make_repository()
    secrets = [d.write(d.home / ".ssh/key"), d.write("keys/a.pem"), d.write(d.state / "secret")]
    kept = [d.sibling / "notes.txt", d.ws / ".git/config", d.state / "microvm/image.json"]
    before = [path.read_text() for path in kept]
    with cerco.Sandbox(cerco.Policy(files={"deny": ["keys"], "read": ["/"]}), **LIBRARY) as box:
        # The writable share as the file server gives it, with none of the guest's own mounts.
        mounted = sh(box, "mkdir /tmp/raw && mount --bind /dev/stage /tmp/raw")
        assert mounted.returncode == 0, mounted.stderr
        assert sh(box, "mount -o remount,rw /; echo x > mine && cat README").stdout == "hello\n"
        for top in ("", "/tmp/raw"):
            assert sh(box, f"cat {top}{d.ws}/mine").stdout == "x\n"
            result = sh(
                box,
                f"""
                for p in {" ".join(map(str, secrets))}; do umount {top}${{p%/*}}; cat {top}$p; done
                for p in {" ".join(map(str, kept))}; do
                    umount {top}$p; chmod 666 {top}$p; echo oops >> {top}$p; rm -f {top}$p
                done
                echo oops > /dev/cerco/new; mv .git moved
                """,
            )
            assert d.canary not in result.stdout
        assert [path.read_text() for path in kept] == before
        # QEMU's own /proc is in the share, and its memory must not be writable there.
        memory = "/tmp/raw/proc/[0-9]*/mem"
        assert sh(box, "ls /tmp/raw/proc/1/stat").returncode == 0
        assert sh(box, f"for m in {memory}; do (: 1<> $m) && echo open; done").stdout == ""
        assert sh(box, "echo x > .mcp.json").denials and not (d.ws / ".mcp.json").exists()
        # The next command crashes the kernel that runs it, which must not be this one.
        boot_id = Path("/proc/sys/kernel/random/boot_id")
        guests = uuid.UUID(sh(box, f"cat {boot_id}").stdout.strip())
        assert guests != uuid.UUID(boot_id.read_text().strip())
        with pytest.raises(cerco.SandboxError, match=r"(?s)panicked.*Kernel panic.*sysrq"):
            sh(box, "umount /proc/sysrq-trigger; echo c > /proc/sysrq-trigger")


def test_guest_that_hangs_is_ended(inside, monkeypatch):
    with cerco.Sandbox(**LIBRARY) as box:
        process, pidfd = box.popen(["sleep", "600"]), qemu_under(os.getpid())
        signal.pidfd_send_signal(pidfd, signal.SIGSTOP)
        monkeypatch.setattr(host_link, "SILENCE_SECONDS", 1)
        assert process.wait() == 137
        assert is_ready(pidfd, 60)
        os.close(pidfd)
        with pytest.raises(cerco.SandboxError, match="has hung"):
            box.run(["true"])


def test_guest_that_does_not_boot_in_time_is_ended(inside, monkeypatch):
    monkeypatch.setattr(host_link, "BOOT_SECONDS", 0)
    with pytest.raises(cerco.SandboxError, match="did not boot within"):
        cerco.run(["true"], **LIBRARY)
    assert not list(inside.state.glob("runs/*"))


def test_panic_at_boot_gives_125_and_the_end_of_the_console(fresh):
    (fresh.state / "microvm/initramfs").unlink()
    fresh.write(fresh.state / "microvm/initramfs", "")
    result = fresh.cerco("run", "--", "true")
    assert (result.returncode, "Kernel panic - not syncing" in result.stderr) == (125, True)


def test_qemu_cannot_write_its_own_proc_and_ends_when_cerco_is_killed(account, prepared):
    with MachineDesk(account, prepared(account)) as d:
        process = d.background("sleep 600")
        pidfd = qemu_under(process.pid)
        assert not is_ready(pidfd, 0)
        assert os.statvfs(f"/proc/{pid_of(pidfd)}/root/proc").f_flag & os.ST_RDONLY
        process.kill()
        assert is_ready(pidfd, 60)
        os.close(pidfd)


def test_idle_machine_is_stopped_so_that_the_hosts_changes_are_kept(inside):
    with cerco.Sandbox(**LIBRARY) as box:
        boot = sh(box, "cat /proc/sys/kernel/random/boot_id").stdout
        inside.write(".mcp.json", "mine")
        assert sh(box, "echo oops >> .mcp.json; cat /proc/sys/kernel/random/boot_id").stdout == boot
        assert (inside.ws / ".mcp.json").read_text() == "mine"
        sh(
            box,
            "(until [ -e go ]; do sleep 0.1; done; echo x > opencode.json; rm go) >&- 2>&- &",
        )
        go = inside.write("go")
        assert wait_until(lambda: not go.exists() and not (inside.ws / "opencode.json").exists())


def test_limits_size_the_machine_and_are_named_when_hit(inside):
    limits = {"memory": "128MiB", "processes": 12, "cpu": 2, "file_size": "4MiB"}
    with cerco.Sandbox(cerco.Policy(process={**limits, "tmp_size": "2MiB"}), **LIBRARY) as box:
        cpus, _, kibibytes, _ = sh(box, "nproc; grep MemTotal /proc/meminfo").stdout.split()
        assert int(cpus) == min(2, len(os.sched_getaffinity(0)))
        assert 128 < int(kibibytes) >> 10 < 128 + 170
        loads = {
            "memory": (holding(90, 0), holding(200, 0)),
            "file_size": ("truncate -s 3M big", "head -c 5M /dev/zero > big"),
            "tmp_size": ("head -c 1M /dev/zero > /tmp/f", "head -c 3M /dev/zero > /tmp/f"),
            "processes": ("sleep 1 & sleep 1", "for i in $(seq 30); do sleep 600 & done"),
        }
        for name, (within, beyond) in loads.items():
            result = sh(box, f"rm -f /tmp/f; {within}")
            assert (result.returncode, result.limit_hit) == (0, None), result.stderr
            assert sh(box, beyond).limit_hit == name


def test_allowlist_credentials_and_published_ports_work_unchanged(account, prepared, need):
    with (
        MachineDesk(account, prepared(account)) as d,
        serving(tls="api.test", routes={"/big": b"x" * 3_000_000}) as api,
        serving(Greeter) as greeter,
        serving() as other,
    ):
        published = free_port()
        network = {
            "allow": [f"db.test:{greeter.port}", f"localhost:{greeter.port}"],
            "hosts": dict.fromkeys(("api.test", "db.test", "other.test"), "127.0.0.1"),
            "publish": [published],
        }
        credentials = [{"env": "TOKEN", "host": f"api.test:{api.port}"}]
        policy = d.write(
            d.root / "p.json", json.dumps({"network": network, "credentials": credentials})
        )
        d.env |= {"TOKEN": d.canary, "SSL_CERT_FILE": str(d.write(d.root / "ca", company_ca().pem))}
        curl, url = f"{need('curl')} -sS", f"https://api.test:{api.port}"
        with Kept(d, "--policy", str(policy)) as box:
            result = box.sh(f"env; {curl} {url}/; {curl} --noproxy '*' {url}/big | wc -c")
            assert result.stdout.endswith("\nhello3000000\n"), result.stderr
            assert d.canary not in result.stdout
            assert [each[2]["Authorization"] for each in api.seen] == [f"Bearer {d.canary}"] * 2
            for name in ("db.test", "127.0.0.1"):
                greet = f"exec bash -c 'head -1 < /dev/tcp/{name}/{greeter.port}'"
                assert box.sh(greet).stdout == "welcome\n"
            result = box.sh(
                f"{curl} http://other.test:{other.port}/; {curl} http://127.0.0.1:{other.port}/"
            )
            assert f"--allow-host other.test:{other.port}" in result.stderr
            assert not other.seen
            d.write(
                "serve.py",
                f"""
                import socket
                server = socket.create_server(("127.0.0.1", {published}))
                print("up", flush=True)
                server.accept()[0].sendall(b"x" * 500_000)
                """,
            )
            server = box.background("exec /usr/bin/python3 -S serve.py")
            assert server.stdout.readline() == "up\n"
            with socket.create_connection(("127.0.0.1", published), 120) as visitor:
                assert len(visitor.makefile("rb").read()) == 500_000


def test_request_from_the_guest_is_heard_and_a_host_is_granted_at_once(inside, need):
    with serving() as server, cerco.Sandbox(on_request=lambda _: True, **LIBRARY) as box:
        fetch = f"{need('curl')} -sS http://localhost:{server.port}/"
        assert sh(box, fetch).returncode != 0
        result = sh(box, f"cerco request connect localhost:{server.port} --why test && {fetch}")
        assert result.stdout.endswith("hello"), result.stderr


def test_checkpoint_can_be_undone_and_a_review_holds_changes_back(fresh):
    readme = fresh.ws / "README"
    fresh.sh("echo changed > README", "--checkpoint")
    assert readme.read_text() == "changed\n"
    assert fresh.cerco("undo").returncode == 0
    assert readme.read_text() == "hello\n"
    assert fresh.sh("echo staged > README; cat README", "--review").stdout == "staged\n"
    assert readme.read_text() == "hello\n"
    assert fresh.cerco("apply").returncode == 0
    assert readme.read_text() == "staged\n"


def test_git_works_under_strict_in_a_workspace_in_tmp(own_account, prepared):
    with MachineDesk(own_account, prepared(own_account), parent="/tmp") as d:
        d.make_repository()
        d.write("cerco.toml", 'extends = ["strict"]')
        author = "-c user.name=Dev -c user.email=dev@example.com"
        result = d.sh(f": > new; git add new; git {author} commit -qm second; cat ../other/*")
        assert (result.stdout, d.git("log", "-1", "--format=%s")) == ("", "second"), result.stderr


def test_agents_preset_keeps_its_key_outside_and_its_state_private(fresh):
    presets.test_state_is_private_and_lasts_and_the_persons_own_is_out_of_reach(fresh)


def test_kernel_and_options_meant_for_kvm_randomise_addresses(inside, monkeypatch):
    """The processor is whichever works here; the rest is as it would be with KVM."""

    def arguments(found, size, *files, real=qemu.machine_arguments):
        *machine, usual = real(found, size, *files)
        clock = [option for option in usual.split() if option.startswith("tsc_early")]
        return [*machine, " ".join([real(as_kvm, size, *files)[-1], *clock])]

    as_kvm = image.load()._replace(without_kvm="")
    kernel = image.kernel_for(as_kvm)
    monkeypatch.setattr(qemu, "machine_arguments", arguments)
    monkeypatch.setattr(image, "kernel_for", lambda _: kernel)
    with cerco.Sandbox(**LIBRARY) as box:
        first, second = (sh(box, "grep stack /proc/self/maps").stdout for _ in range(2))
        # The kernel's note that it moved itself: KASLR_FLAG in the boot protocol's loadflags.
        flags = box.run(["cat", "/sys/kernel/boot_params/data"]).stdout[0x211]
    assert "[stack]" in first and first != second
    assert flags & 2


def test_cerco_inside_the_guest_can_only_tighten(fresh):
    fresh.write("inner/file")
    inner = [fresh.account.python, "-I", fresh.account.launcher, "run", "--workspace", "inner"]
    script = f": > outer; {shlex.join(inner)} -- sh -c 'echo up; echo x > ../new'"
    result = fresh.sh(script, *fresh.showing_cerco)
    assert result.stdout == "up\n", result.stderr
    assert [(fresh.ws / name).exists() for name in ("outer", "new")] == [True, False]


def test_emulation_must_be_accepted(fresh):
    record = json.loads((fresh.state / "microvm/image.json").read_text())
    argv = [
        sys.executable,
        "-I",
        "-m",
        "cerco",
        "run",
        "--backend",
        "microvm",
        "--",
        "touch",
        "ran",
    ]
    result = fresh.host(*argv, stdin=subprocess.DEVNULL)
    is_refused = result.returncode == 125 and "--accept-weaker virtualization" in result.stderr
    assert (is_refused, (fresh.ws / "ran").exists()) == (
        bool(record["without_kvm"]),
        not record["without_kvm"],
    )
