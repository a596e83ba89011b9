"""The access control entries that Cerco adds to files, and the SIDs that they name.

An entry outlasts the run that made it, since rewriting a tree's ACLs can take minutes. So each
names a SID of its own, and means nothing to a token that does not carry that SID.
"""

import hashlib
import re
import struct
from typing import Literal, NamedTuple

from cerco.backends.windows.win32 import constants as c

LOOK = c.FILE_READ_ATTRIBUTES | c.READ_CONTROL | c.SYNCHRONIZE
READ = LOOK | c.FILE_READ_DATA | c.FILE_READ_EA | c.FILE_EXECUTE
WRITE = c.FILE_WRITE_DATA | c.FILE_APPEND_DATA | c.FILE_WRITE_EA | c.FILE_WRITE_ATTRIBUTES
# Without FILE_DELETE_CHILD, which would override a deny entry on the child.
MODIFY = READ | WRITE | c.DELETE
# Denials leave LOOK alone: every open asks for SYNCHRONIZE, whatever it is for.
CHANGE = WRITE | c.DELETE | c.FILE_DELETE_CHILD | c.WRITE_DAC | c.WRITE_OWNER
USE = CHANGE | (READ & ~LOOK)
ADD_FILES = READ | c.FILE_ADD_FILE
APPEND = READ | WRITE

EVERYONE = "S-1-1-0"
USERS = "S-1-5-32-545"
# Stands for the dedicated account until the launch, so that a plan compiles anywhere.
ACCOUNT = "account"
# An account's, and the two shapes that are made up below. No built-in group has them.
OWN_SID = re.compile(r"S-1-5-21(-[0-9]{1,10}){4}|S-1-15-3-1024(-[0-9]{1,10}){8}")

VERBS = {
    LOOK: "look",
    READ: "read",
    MODIFY: "write",
    CHANGE: "write",
    USE: "all",
    ADD_FILES: "adding files",
    APPEND: "append",
    c.DELETE: "rename",
}


class AccessEntry(NamedTuple):
    path: str
    sid: str
    effect: Literal["allow", "deny"]
    mask: int
    inherits: bool  # whether it reaches all that lies beneath

    @property
    def only_shows(self) -> bool:
        return self.effect == "allow" and not self.mask & CHANGE

    def describe(self) -> tuple[str, str]:
        verb = f"{self.effect} {VERBS[self.mask]}"
        return (f"{verb} (account)" if self.sid == ACCOUNT else verb), self.path


def _numbers(count: int, parts: tuple[object, ...]) -> str:
    text = "\0".join(map(str, ("cerco", *parts))).encode("utf-8", "surrogatepass")
    return "-".join(map(str, struct.unpack_from(f"<{count}I", hashlib.sha256(text).digest())))


def restricting_sid(*parts: object) -> str:
    """Shaped like an account of a domain that does not exist. It need not be secret."""
    return f"S-1-5-21-{_numbers(4, parts)}"


def capability_sid(*parts: object) -> str:
    return f"S-1-15-3-1024-{_numbers(8, parts)}"


# Every command of the dedicated account carries it, for what `cerco setup` closes to them all.
SEAL = restricting_sid("seal")


def seal_for(path: str) -> AccessEntry:
    """A seal is the denial that keeps the account's commands from a folder open to Everyone."""
    return AccessEntry(path, SEAL, "deny", CHANGE, True)
