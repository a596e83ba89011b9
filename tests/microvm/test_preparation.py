"""Set-up, plans and refusals: all that needs no boot."""

import contextlib
import gzip
import json
import lzma
import os
import struct

import pytest

from cerco.backends.microvm import accelerator, image, kernels, qemu
from cerco.backends.microvm.backend import compile_plan
from cerco.backends.microvm.image import BootImage
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.errors import BackendError, UsageError
from microvm.rig import ACCEPT
from screen import Screen

RUN = ("run", "--backend", "microvm", *ACCEPT)
PVH = b"\x7fELF" + struct.pack("<III", 4, 8, 18) + b"Xen\0"
MODULES = {
    "virtio_ring.ko": "",
    "virtio_mmio.ko.xz": "virtio,virtio_ring",
    "virtio_console.ko.gz": "virtio",
    "9pnet_virtio.ko": "9pnet",
    "9pnet.ko": "",
    "9p.ko": "9pnet",
}


def compressed_kernel(inner):
    payload, header = lzma.compress(inner) + bytes(4), bytearray(1024)
    header[0x1F1], header[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", header, 0x248, 0, len(payload))
    return bytes(header) + payload


@pytest.fixture
def package(desk):
    top = desk.root / "package"
    for release in ("6.9.0", "6.10.0"):
        desk.write(top / f"boot/vmlinuz-{release}", compressed_kernel(PVH))
        desk.write(top / f"lib/modules/{release}/modules.builtin", "kernel/virtio/virtio.ko\n")
    for name, depends in MODULES.items():
        pack = {"xz": lzma.compress, "gz": gzip.compress, "ko": bytes}[name[-2:]]
        content = pack(b"\x7fELF\0depends=%s\0" % depends.encode())
        desk.write(top / f"lib/modules/6.10.0/kernel/{name}", content)
    return top


@pytest.fixture
def stand_in(desk):
    """A program in QEMU's place, which never boots anything."""
    program = desk.write(desk.root / "bin/qemu", "#!/bin/sh\nexec sleep 60\n")
    program.chmod(0o755)
    desk.env["CERCO_QEMU"] = str(program)
    return program


def test_newest_kernel_is_unpacked_and_its_modules_are_ordered(package):
    kernel = kernels.find_kernel(str(package))
    assert (kernel.release, kernels.for_emulation(kernels.packed(kernel))) == ("6.10.0", PVH)
    names = "virtio_ring virtio_mmio virtio_console 9pnet 9pnet_virtio 9p"
    assert list(kernels.modules_for(kernel)) == names.split()


def test_kernel_that_qemu_cannot_enter_unpacked_is_kept_as_it_is(package):
    kernel = kernels.find_kernel(str(package))
    kernel.image.write_bytes(whole := compressed_kernel(b"\x7fELF"))
    assert kernels.for_emulation(kernels.packed(kernel)) == whole


@pytest.mark.parametrize(
    ("path", "content", "words"),
    [
        ("boot/vmlinuz-6.10.0", b"text", "is not an x86 kernel"),
        ("lib/modules/6.10.0/kernel/9p.ko", None, "has no 9p module"),
        ("lib/modules/6.10.0/kernel/virtio_mmio.ko.xz", b"\xfd7zXZ\0cut", "cannot unpack"),
    ],
)
def test_unusable_package_is_refused_and_nothing_is_stored(
    desk, package, stand_in, path, content, words
):
    (package / path).write_bytes(content) if content else (package / path).unlink()
    result = desk.cerco("setup", "microvm", "--kernel", str(package))
    assert (result.returncode, words in result.stderr) == (125, True), result.stderr
    assert not (desk.state / "microvm").exists()


@pytest.mark.slow
def test_set_up_takes_the_hosts_own_kernel_and_shows_its_progress(desk, package, stand_in):
    """The host is a mount namespace of its own, in which the package seems to be installed."""
    stand_in.write_text("#!/bin/sh\necho no guest here\n")
    install = f"""
        mount --bind {package}/boot /boot &&
        mount -t overlay -o lowerdir={package}/lib:/usr/lib none /usr/lib && exec "$@"
    """
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.getuid())]
    argv = [*unshare, "sh", "-c", install, "-", *desk.command("setup", "microvm")]
    with contextlib.closing(Screen(desk, argv)) as screen:
        for step in ("1/4] Unpacking Linux 6.10.0 (", "2/4] Building", "3/4] Checking", "4/4] "):
            screen.expect(f"\r[{step}")
            screen.expect(" s)\x1b[K\r\n")
        assert screen.expect("no guest here").startswith("cerco: ")
        assert screen.status() == 125
    kept = (desk.state / "microvm" / name for name in (image.KERNEL, image.PACKED_KERNEL))
    assert [path.read_bytes() for path in kept] == [PVH, compressed_kernel(PVH)]


def test_missing_qemu_or_kernel_gives_125_and_the_fix(desk, stand_in):
    result = desk.cerco(*RUN, "--", "true")
    assert (result.returncode, "`cerco setup microvm`" in result.stderr) == (125, True)
    desk.write(desk.state / "microvm/image.json", '{"version": 2}')
    assert "another version" in desk.cerco(*RUN, "--", "true").stderr
    assert "no kernel in nowhere" in desk.cerco("setup", "microvm", "--kernel", "nowhere").stderr
    assert desk.cerco("setup", "microvm", "--remove").returncode == 0
    assert not (desk.state / "microvm").exists()
    stand_in.unlink()
    result = desk.cerco(*RUN, "--", "true")
    assert (result.returncode, "is not a program" in result.stderr) == (125, True)


@pytest.mark.parametrize("flags", [(), ("--remove",)])
def test_set_up_refuses_an_acceptance_that_it_would_not_keep(desk, flags):
    record = desk.write(desk.state / "microvm/image.json")
    result = desk.cerco("setup", "microvm", *flags, *ACCEPT)
    assert (result.returncode, "to each run" in result.stderr) == (125, True)
    assert record.read_text() == desk.canary


@pytest.mark.parametrize("mode", ["learn", "permissive"])
def test_modes_that_watch_are_refused(desk, mode):
    result = desk.cerco(*RUN, "--mode", mode, "--", "true")
    assert (result.returncode, f"no {mode} mode" in result.stderr) == (125, True)


def test_plan_is_shown_without_qemu_and_names_what_a_guest_cannot_have(desk):
    desk.env["CERCO_QEMU"] = "/nonexistent"
    policy = {
        "network": {"sockets": ["../other/socket"]},
        "process": {"memory": "1GiB", "devices": ["/dev/null"]},
        "ui": {"display": "private"},
    }
    file = desk.write(desk.root / "p.json", json.dumps(policy))
    result = desk.cerco("policy", "show", "--backend", "microvm", "--policy", str(file))
    assert "1216 MiB, no network device" in result.stdout, result.stderr
    needed = result.stdout.split()[-1].split(",")
    assert needed == ["network.sockets", "ui.display", "process.devices", "virtualization"]


def test_system_folder_is_not_cached_if_the_policy_makes_part_of_it_writable(desk):
    def cached(*flags):
        shown = json.loads(desk.cerco("policy", "show", "--backend", "microvm", *flags).stdout)
        return [step["target"] for step in shown["plan"] if step["action"] == "guest cache"]

    assert "/usr" in cached("--json")
    assert "/usr" not in cached("--json", "--write", "/usr/share/doc")


def test_probe_of_a_guest_that_hangs_is_bounded(stand_in, here):
    found = BootImage("6.1", "digest")
    image.store(found, dict.fromkeys(image.FILES, b""))
    assert "within 0.2 s" in accelerator.why_no_boot(found, str(stand_in), 0.2)


@pytest.fixture
def probes(stand_in, here, monkeypatch):
    """Counts the boots with KVM, none of which takes place."""
    made = []
    monkeypatch.setattr(accelerator, "KVM", "/dev/null")
    monkeypatch.setattr(accelerator, "why_no_boot", lambda *_: made.append(1) or "")
    image.store(BootImage("6.1", "digest"), dict.fromkeys(image.FILES, b""))
    return made


@pytest.mark.parametrize(
    ("flags", "asked", "reason"),
    [
        ("fpu vmx sse", "", ""),
        ("fpu svm", "", ""),
        ("fpu hypervisor svm_lock", "", "the processor shows neither vmx nor svm"),
        ("fpu hypervisor", "1", ""),
        ("fpu vmx", "0", "CERCO_KVM=0 turns KVM off"),
    ],
)
def test_kvm_is_tried_unasked_only_where_the_processor_offers_it(
    probes, stand_in, here, monkeypatch, flags, asked, reason
):
    monkeypatch.setattr(accelerator, "CPU_INFO", here.write("cpuinfo", f"flags\t: {flags}\n"))
    os.environ["CERCO_KVM"] = asked
    found = accelerator.up_to_date(image.load(), str(stand_in))
    assert (len(probes), found.without_kvm.partition(" (")[0]) == (0 if reason else 1, reason)


def test_other_value_of_the_kvm_variable_is_refused(probes, stand_in):
    os.environ["CERCO_KVM"] = "no"
    with pytest.raises(UsageError, match="Set it to 1"):
        accelerator.up_to_date(image.load(), str(stand_in))
    assert not probes


def test_probe_is_repeated_only_when_qemu_has_changed(probes, stand_in):
    os.environ["CERCO_KVM"] = "1"
    for count in (1, 1, 2):
        if count == 2:
            os.utime(stand_in, (1, 1))
        found = accelerator.up_to_date(image.load(), str(stand_in))
        assert (len(probes), found.without_kvm) == (count, "")
    assert "kvm" in qemu.machine_arguments(found, qemu.Size(256, 1), "kernel", "initramfs")


def test_defences_are_turned_off_only_under_emulation(here):
    def boot(without_kvm):
        found = BootImage("6.1", "digest", without_kvm=without_kvm)
        options = qemu.machine_arguments(found, qemu.Size(256, 1), "kernel", "initramfs")[-1]
        return image.kernel_for(found), {each.partition("=")[0] for each in options.split()}

    harmless = """
        console quiet panic oops reboot pci no_timer_check tsc cryptomgr.notests
        rcupdate.rcu_expedited nowatchdog audit sysctl.vm.overcommit_memory
    """
    assert boot("") == (f"{image.folder()}/{image.PACKED_KERNEL}", set(harmless.split()))
    kernel, options = boot("there is none")
    assert kernel == f"{image.folder()}/{image.KERNEL}" and "norandmaps" in options


@pytest.mark.parametrize(
    ("folder", "words"), [(".", "could replace it"), ("../../.ssh", "hides it")]
)
def test_qemu_that_the_policy_opens_or_hides_is_refused(stand_in, here, folder, words):
    (here.ws / folder).mkdir(exist_ok=True)
    os.environ["CERCO_QEMU"] = str(stand_in.rename(here.ws / folder / "qemu"))
    plan = compile_plan(load_perimeter(str(here.ws), None, None, Host.current(), Disk()), Disk())
    with pytest.raises(BackendError, match=words):
        plan.launch("run", terminal=False, launch_options=None)
