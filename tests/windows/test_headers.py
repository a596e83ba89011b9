"""Constants, layouts and prototypes, asserted to a C compiler that has the Windows headers."""

import ctypes
import subprocess

import pytest

from cerco.backends.windows import acl, entries
from cerco.backends.windows.win32 import constants, structures
from cerco.backends.windows.win32.prototypes import PROTOTYPES

HEADERS = "winsock2 windows winternl aclapi sddl shlobj lm userenv psapi fwpmu stddef"
FLAGS = "-fsyntax-only -Werror=int-conversion -Werror=conversion -Werror=implicit -Wno-nonnull"
# A pointer of any type, a 32-bit number, and one that does not fit in 32 bits.
ARGUMENTS = {"p": "(void *)1", "s": "(wchar_t *)1", "i": "1", "z": "wide"}


@pytest.fixture
def complaints(need):
    def compile_lines(lines):
        source = ["#define _WIN32_WINNT 0x0A00", *(f"#include <{h}.h>" for h in HEADERS.split())]
        command = [need("x86_64-w64-mingw32-gcc"), *FLAGS.split(), "-x", "c", "-"]
        done = subprocess.run(
            command, input="\n".join([*source, *lines]), text=True, capture_output=True
        )
        return [line for line in done.stderr.splitlines() if "error:" in line]

    return compile_lines


def holds(condition):
    return f'_Static_assert({condition}, "{condition}");'


def assertions():
    for name, value in vars(constants).items():
        if not name.startswith("_"):
            yield holds(f"(DWORD)({name}) == {value}u")
    for name, kind in vars(structures).items():
        if isinstance(kind, type) and issubclass(kind, ctypes.Structure):
            yield holds(f"sizeof({name}) == {ctypes.sizeof(kind)}")
            for field, _ in kind._fields_:
                member = getattr(kind, field)
                yield holds(f"offsetof({name}, {field}) == {member.offset}")
                yield holds(f"sizeof((({name} *)0)->{field}) == {member.size}")
    for library, functions in PROTOTYPES.items():
        for name, prototype in functions.items() if library != "ntdll" else ():
            result, _, letters = prototype.partition(" ")
            call = f"{name}({', '.join(ARGUMENTS[letter] for letter in letters)})"
            size = (
                ""
                if result == "void"
                else holds(f"sizeof({call}) == {8 if result == 'handle' else 4}")
            )
            yield f"void try_{name}(size_t wide) {{ {call}; {size} }}"
    yield holds(f"(FILE_GENERIC_READ | FILE_GENERIC_EXECUTE) == {entries.READ}")
    yield holds(f"({entries.READ} | FILE_GENERIC_WRITE | DELETE) == {entries.MODIFY}")
    yield holds(f"sizeof(ACL) == {len(acl.join([]))}")
    yield holds(f"sizeof(SECURITY_DESCRIPTOR_RELATIVE) == {len(acl.descriptor_of(b''))}")


@pytest.mark.lengthy
def test_everything_matches_the_headers_and_a_mistake_would_not(complaints):
    mistakes = [holds("DELETE == 1"), "void wrong(size_t wide) { ResumeThread(wide); }"]
    found = complaints([*assertions(), *mistakes])
    assert len(found) == 2, found
    assert "DELETE == 1" in found[0] and "ResumeThread" in found[1]
