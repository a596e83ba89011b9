"""The parts of the Windows layer that are pure, and so run anywhere."""

import ast
import subprocess
from pathlib import Path

import pytest

from cerco.windows_host import reparse, sddl

JUNCTION, SYMLINK = reparse.IO_REPARSE_TAG_MOUNT_POINT, reparse.IO_REPARSE_TAG_SYMLINK


def wide(text):
    return text.encode("utf-16-le")


def test_a_link_is_read_by_its_real_target_not_by_what_it_prints():
    header = bytes.fromhex("0c0000a0 2400 0000  0800 1000 0000 0800  00000000")
    assert reparse.target_in(header + wide("fake") + wide(r"\??\C:\x")) == r"\??\C:\x"


def test_a_junction_is_laid_out_as_the_specification_says():
    header = bytes.fromhex("030000a0 2400 0000  0000 1000 1200 0800")
    expected = header + wide("\\??\\C:\\x\0C:\\x\0")
    assert reparse.link_to(r"\??\C:\x", JUNCTION) == expected
    assert reparse.target_in(expected) == r"\??\C:\x"


@pytest.mark.parametrize(("target", "flags"), [(r"..\é", 1), (r"\??\UNC\server\share", 0)])
def test_a_symbolic_link_says_whether_it_is_relative(target, flags):
    data = reparse.link_to(target, SYMLINK)
    assert (reparse.target_in(data), data[16]) == (target, flags)


def test_a_cloud_placeholder_is_not_a_link():
    assert list(map(reparse.is_link, (JUNCTION, SYMLINK, 0x9000001A, 0))) == [1, 1, 0, 0]


USUAL = "(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICIIO;GA;;;CO)(A;OICI;0x1200a9;;;BU)"
MAY_ADD = "(A;CI;DCLCRPCR;;;BU)"


@pytest.mark.parametrize(
    ("descriptor", "is_folder", "flaw"),
    [
        (f"O:SYD:PAI{USUAL}{MAY_ADD}", True, None),
        (f"O:BAG:SYD:AI{USUAL}(D;;FA;;;WD)", False, None),
        (f"O:BAD:{USUAL}{MAY_ADD}", False, "others"),
        (f"O:S-1-5-21-1-2-3-1001D:{USUAL}", True, "not owned"),
        (f"O:BAD:{USUAL}(A;ID;0x1301bf;;;AU)", True, "others"),
        (f"O:BAD:{USUAL}(A;;DT;;;BU)", True, "others"),
        (f"O:BAD:{USUAL}(A;CIOI;WD;;;BU)", True, "others"),
        (f"O:BAD:{USUAL}(A;;ZZ;;;BU)", True, "others"),
        ("O:BAD:NO_ACCESS_CONTROL", False, "no access rules"),
        ("O:BA", False, "no access rules"),
        ("O:BAD:(XA;;FA;;;BU;(Member_of {SID(BU)}))", False, "no access rules"),
    ],
)
def test_only_what_administrators_alone_can_change_is_sound(descriptor, is_folder, flaw):
    found = sddl.flaw_in(descriptor, is_folder=is_folder)
    assert found is None if flaw is None else flaw in found


def constants_in(name):
    """Read from the source, since only Windows can import it."""
    body = ast.parse(Path(reparse.__file__).with_name(name).read_text()).body
    for node in (each for each in body if isinstance(each, ast.Assign)):
        pairs = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        for target, value in zip(*pairs, strict=False):
            if isinstance(value, ast.Constant) and isinstance(value.value, int):
                yield target.id.lstrip("_"), value.value


@pytest.mark.lengthy
def test_constants_and_layouts_are_those_of_the_windows_headers(need):
    ours = dict(
        pair for name in ("nt.py", "locking.py", "reparse.py") for pair in constants_in(name)
    )
    shared = ("FILE_", "FSCTL_", "IO_", "LOCKFILE_", "OBJ_", "ERROR_", "DELETE", "SYNC", "MAXIMUM_")
    claims = []
    for name, value in ours.items():
        if name.endswith("_EX") or name == "DELETE_AS_POSIX":
            continue  # newer than these headers
        if name.endswith("_INFORMATION"):
            claims.append(f"{name.title().replace('_', '')} == {value}")
        elif name.startswith(shared):
            claims.append(f"(DWORD) {name} == {value}")
    assert len(claims) > 25
    claims += [
        f"offsetof(FILE_BOTH_DIR_INFORMATION, FileNameLength) == {ours['NAME_LENGTH_AT']}",
        f"offsetof(FILE_BOTH_DIR_INFORMATION, FileName) == {ours['NAME_AT']}",
    ]
    lines = [f"#include <{name}.h>" for name in ("windows", "winternl", "winioctl", "stddef")]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = [need("x86_64-w64-mingw32-gcc"), "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
