"""The audit log's bytes: entries, segments and the head. Every run imports this, so not `json`."""

from __future__ import annotations

import os
from _json import encode_basestring_ascii as _string
from collections.abc import Mapping

from cerco.core.host import fs
from cerco.core.host.folders import fingerprint
from cerco.core.host.light_typing import NamedTuple
from cerco.errors import SandboxError, UsageError

VERSION = 1
HEAD_FILE = "head"
HEAD_BYTES = 256
NO_HASH = "0" * 64
OWN_FIELDS = frozenset(("version", "seq", "time", "user", "event", "cut", "prev", "hash"))
# An agent chooses much of what is logged, so each field gets about this many characters.
LONGEST_FIELD = 4096
# The event by which a writer records that it found entries, but no head.
HEAD_LOST = "head-lost"

_DEEPEST = 8
_SEAL_BYTES = len(f',"hash":"{NO_HASH}"}}\n')


class Head(NamedTuple):
    """Where the log starts and ends, without which its ends could be cut off unnoticed."""

    first: int = 1  # the oldest entry that retention has kept
    segment: int = 1  # the one being written, by its first entry
    size: int = 0  # of that segment
    seq: int = 0
    hash: str = NO_HASH

    def encode(self) -> bytes:
        """The result has a fixed size within a page, so that a kill cannot tear its write."""
        text = f"{VERSION} {self.first} {self.segment} {self.size} {self.seq} {self.hash}".encode()
        return (b"%s %s" % (text, fingerprint(text).encode())).ljust(HEAD_BYTES - 1) + b"\n"


def parse_head(raw: bytes) -> Head | None:
    """Returns None if it is damaged."""
    text, _, check = raw.rstrip().rpartition(b" ")
    if fingerprint(text).encode() != check:
        return None
    version, *words = text.decode("ascii", "replace").split(" ")
    if version != str(VERSION):
        raise SandboxError("the audit log was written by a newer Cerco. Upgrade Cerco.")
    try:
        first, segment, size, seq = map(int, words[:-1])
    except ValueError:
        return None
    return Head(first, segment, size, seq, words[-1])


def log_folder(state_folder: str) -> str:
    return f"{state_folder}/log"


def segment_name(first: int) -> str:
    return f"{first:012}.jsonl"


def segments_in(folder: str) -> list[int]:
    stems = ((name, name.removesuffix(".jsonl")) for name in fs.listdir(folder))
    return sorted(
        int(stem) for name, stem in stems if stem.isdecimal() and name == segment_name(int(stem))
    )


def seal(seq: int, time: str, members: str, prev: str) -> tuple[bytes, str]:
    """An entry's line and its hash, which is that of all the bytes before `,"hash"`."""
    body = f'{{"version":{VERSION},"seq":{seq},"time":"{time}",{members},"prev":"{prev}"'.encode()
    own = fingerprint(body)
    return b'%s,"hash":"%s"}\n' % (body, own.encode()), own


def unseal(line: bytes) -> tuple[int, str, str] | None:
    """A line's `seq`, `prev` and `hash`. None unless it matches that hash."""
    body = line[:-_SEAL_BYTES]
    own = fingerprint(body)
    number = body.removeprefix(b'{"version":%d,"seq":' % VERSION)[:20].partition(b",")[0]
    if line[-_SEAL_BYTES:] != b',"hash":"%s"}\n' % own.encode() or not number.isdigit():
        return None
    return int(number), body[-len(NO_HASH) - 1 : -1].decode("ascii", "replace"), own


def encode_members(user: str, event: str, fields: Mapping[str, object]) -> str:
    """JSON members in ASCII, with "cut" naming the fields that were too long."""
    if not OWN_FIELDS.isdisjoint(fields):
        taken = min(OWN_FIELDS.intersection(fields))
        raise UsageError(f'the audit log sets "{taken}" itself. Give the field another name.')
    members, cut = [f'"user":{_string(user)},"event":{_string(event)}'], []
    for name, value in fields.items():
        if type(value) is str and len(value) <= LONGEST_FIELD:
            members.append(f"{_string(name)}:{_string(value)}")
            continue
        field = _Field()
        members.append(f"{_string(name)}:{field.encode(value, 0)}")
        if field.is_cut:
            cut.append(_string(name))
    if cut:
        members.append(f'"cut":[{",".join(cut)}]')
    return ",".join(members)


class _Field:
    """Encodes one value, until its room is used up."""

    room = LONGEST_FIELD
    is_cut = False

    def encode(self, value: object, depth: int) -> str:
        if isinstance(value, str):
            room = max(self.room, 0)
            self.room -= len(value) + 3
            if len(value) > room:
                self.is_cut, value = True, value[:room] + "..."
            return _string(value)
        self.room -= 8
        if value is None:
            return "null"
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, int):
            return int.__repr__(value)
        if isinstance(value, float):
            return float.__repr__(value) if value - value == 0 else "null"  # JSON has no NaN
        if isinstance(value, (list, tuple)):
            items = [self.encode(each, depth + 1) for each in value if self._has_room(depth)]
            return f"[{','.join(items)}]"
        if isinstance(value, Mapping):
            items = [
                f"{self.encode(str(key), depth)}:{self.encode(each, depth + 1)}"
                for key, each in value.items()
                if self._has_room(depth)
            ]
            return f"{{{','.join(items)}}}"
        return self.encode(os.fsdecode(value) if isinstance(value, bytes) else str(value), depth)

    def _has_room(self, depth: int) -> bool:
        if self.room > 0 and depth < _DEEPEST:
            return True
        self.is_cut = True
        return False
