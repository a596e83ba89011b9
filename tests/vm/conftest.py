"""An emulated Debian 12 guest with no network: a test host with systemd and Linux 6.1."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

import cerco
from desk import LIBRARIES, SCRATCH

PROJECT = Path(__file__).parents[2]
PACKAGES = (
    "systemd,dbus,dbus-user-session,linux-image-cloud-amd64,"
    "python3,python3-pytest,bubblewrap,libseccomp2,git,procps"
)
UNIT = """
[Unit]
After=dbus.service systemd-logind.service
Wants=dbus.service systemd-logind.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
WorkingDirectory=/opt/project
ExecStart=/bin/sh /dev/vdb
StandardOutput=tty
TTYPath=/dev/ttyS0
"""


def make_image(folder, need):
    root = folder / "root"
    sources = [*Path("/etc/apt").glob("sources.list"), *Path("/etc/apt").glob("*.d/debian.sources")]
    options = ["--variant=apt", f"--include={PACKAGES}", "--quiet"]
    subprocess.run([need("mmdebstrap"), *options, "bookworm", root, *sources], check=True)
    shutil.copytree(PROJECT / "tests", root / "opt/project/tests")
    shutil.copy(PROJECT / "pyproject.toml", root / "opt/project")
    libraries = "usr/local/lib/python3.11/dist-packages"
    shutil.copytree(Path(cerco.__file__).parent, root / libraries / "cerco")
    installed = Path(sysconfig.get_path("platlib"))
    for pattern in LIBRARIES:
        subprocess.run(["cp", "-r", *installed.glob(pattern), root / libraries], check=True)
    subprocess.run(["chroot", root, "python3", "-m", "compileall", "-q", libraries], check=True)
    (root / "etc/systemd/system/cases.service").write_text(UNIT)
    subprocess.run([need("mke2fs"), "-qt", "ext4", "-d", root, folder / "disk", "2G"], check=True)
    return folder / "disk", *root.glob("boot/vmlinuz-*"), *root.glob("boot/initrd.img-*")


@pytest.fixture(scope="session")
def in_guest(need):
    """`in_guest(script)` boots afresh, runs it as root beside tests/, and gives the console."""
    if os.getuid() != 0 or os.uname().machine != "x86_64":
        pytest.skip("building the guest takes root on x86-64")
    with tempfile.TemporaryDirectory(prefix="cerco-test-", dir=SCRATCH) as folder:
        disk, kernel, initrd = make_image(Path(folder), need)

        def run(script):
            job = Path(folder, "job")
            job.write_text(script + "\n" * (512 - len(script) % 512))  # whole sectors
            machine = [
                "-accel",
                "tcg",
                "-m",
                "1G",
                "-nic",
                "none",
                "-nographic",
                "-no-reboot",
                "-snapshot",
            ]
            for drive in (disk, job):
                machine += ["-drive", f"file={drive},format=raw,if=virtio"]
            boot = "root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.unit=cases.service"
            machine += ["-kernel", kernel, "-initrd", initrd, "-append", boot]
            return subprocess.run(
                [need("qemu-system-x86_64"), *machine],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=2400,
            ).stdout.decode(errors="replace")

        yield run
