"""Limits under cgroup v2 and systemd, in an emulated Debian guest that has no network."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import msgspec
import pytest

import cerco
from desk import SCRATCH

CAN_BUILD = os.getuid() == 0 and os.uname().machine == "x86_64"
pytestmark = [pytest.mark.vm, pytest.mark.skipif(not CAN_BUILD, reason="it takes root on x86-64")]

PACKAGES = "systemd,dbus,dbus-user-session,python3,bubblewrap,libseccomp2,linux-image-cloud-amd64"
UNIT = """
[Unit]
After=dbus.service systemd-logind.service
Wants=dbus.service systemd-logind.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
ExecStart=/bin/sh /opt/cerco/cases.sh
StandardOutput=tty
TTYPath=/dev/ttyS0
"""


def make_image(folder, need):
    root, own = folder / "root", folder / "root/opt/cerco"
    sources = [*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt").glob("*.d/debian.sources")]
    options = ["--variant=apt", f"--include={PACKAGES}", "--quiet"]
    subprocess.run([need("mmdebstrap"), *options, "bookworm", root, *sources], check=True)
    shutil.copytree(Path(__file__).parent, own)
    for package in (cerco, msgspec):
        shutil.copytree(Path(package.__file__).parent, own / package.__name__)
    subprocess.run(["chroot", root, "python3", "-m", "compileall", "-q", "/opt/cerco"], check=True)
    (root / "etc/systemd/system/cases.service").write_text(UNIT)
    subprocess.run([need("mke2fs"), "-qt", "ext4", "-d", root, folder / "disk", "2G"], check=True)
    return folder / "disk", *root.glob("boot/vmlinuz-*"), *root.glob("boot/initrd.img-*")


@pytest.fixture(scope="module")
def results(need):
    with tempfile.TemporaryDirectory(prefix="cerco-test-", dir=SCRATCH) as folder:
        disk, kernel, initrd = make_image(Path(folder), need)
        machine = ["-accel", "tcg", "-m", "1G", "-nic", "none", "-nographic", "-no-reboot"]
        boot = "root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.unit=cases.service"
        files = [
            "-drive",
            f"file={disk},format=raw,if=virtio",
            "-kernel",
            kernel,
            "-initrd",
            initrd,
        ]
        console = subprocess.run(
            [need("qemu-system-x86_64"), *machine, *files, "-append", boot],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=1500,
        ).stdout.decode(errors="replace")
    print(console[-5000:])
    return [json.loads(line[7:]) for line in console.splitlines() if line.startswith("RESULT ")]


@pytest.mark.parametrize(
    ("case", "runs", "ending", "cpu"),
    [
        ("root", 1, "/system.slice/cerco-RUN.scope", "90000 100000"),
        ("ssh", 2, "/user@1000.service/app.slice/cerco-RUN.scope", "90000 100000"),
        # Its caller has a smaller share than the policy asks for, and that still holds.
        ("desktop", 2, "/user@1000.service/app.slice/cerco-RUN", "80000 100000"),
    ],
)
def test_limits_are_enforced_by_a_cgroup_that_is_then_removed(results, case, runs, ending, cpu):
    found = [each for each in results if each["case"] == case]
    assert len(found) == runs
    for each in found:
        assert each["cgroup"].endswith(ending) and not each["is_left"]
        assert (each["control"], each["levels"]) == (0, ["enforced"] * 3)
        assert (each["memory.max"], each["pids.max"], each["cpu.max"]) == (str(96 << 20), "13", cpu)
        assert each["hits"] == ["memory", None, "processes"]
