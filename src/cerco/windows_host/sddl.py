"""Whether a security descriptor, in its text form, lets only administrators change a file."""

import re

# Administrators, the system, and TrustedInstaller.
_ADMINISTRATORS = ("BA", "SY", "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464")
_OWNER_RIGHTS = "OW"
_RIGHTS = {
    "CC": 0x1,
    "DC": 0x2,
    "LC": 0x4,
    "SW": 0x8,
    "RP": 0x10,
    "WP": 0x20,
    "DT": 0x40,
    "LO": 0x80,
    "CR": 0x100,
    "SD": 0x10000,
    "RC": 0x20000,
    "WD": 0x40000,
    "WO": 0x80000,
    "GA": 0x10000000,
    "GX": 0x20000000,
    "GW": 0x40000000,
    "GR": 0x80000000,
    "FA": 0x1F01FF,
    "FR": 0x120089,
    "FW": 0x120116,
    "FX": 0x1200A0,
}
# DELETE, FILE_DELETE_CHILD, WRITE_DAC, WRITE_OWNER and GENERIC_ALL. Adding to a folder is harmless.
_REPLACING = 0x10000 | 0x40 | 0x40000 | 0x80000 | 0x10000000
_WRITING = 0x2 | 0x4 | 0x40000000  # FILE_WRITE_DATA, FILE_APPEND_DATA and GENERIC_WRITE


def flaw_in(descriptor: str, *, is_folder: bool) -> str | None:
    """What is wrong, in words that follow the file's name. Whatever is not understood is wrong."""
    parts = re.fullmatch(r"O:([^:()]+?)(?:G:[^:()]+?)?D:[PARI]*((?:\([^()]*\))*)", descriptor)
    if parts is None:
        return "has no access rules that Cerco can judge"
    if parts[1] not in _ADMINISTRATORS:
        return "is not owned by Administrators"
    dangerous = _REPLACING if is_folder else _REPLACING | _WRITING
    for entry in re.findall(r"\((.*?)\)", parts[2]):
        kind, flags, rights, *_, trustee = entry.split(";")
        is_for_children = "IO" in re.findall("..", flags)
        if kind == "D" or is_for_children or trustee in (*_ADMINISTRATORS, _OWNER_RIGHTS):
            continue
        if _mask(rights) & dangerous:
            return f"can be changed by others than administrators ({trustee})"
    return None


def _mask(rights: str) -> int:
    if rights.startswith("0x"):
        return int(rights, 16)
    mask = 0
    for name in re.findall("..", rights):
        mask |= _RIGHTS.get(name, -1)
    return mask
