"""Random trees and edits, and a picture of a tree that owes nothing to Cerco."""

import hashlib
import os
import stat

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# Run with the workspace as the current folder, inside a sandbox or out. A step that the tree
# does not allow is skipped. No folder is renamed, which an overlay refuses.
EDITOR = r"""
import os, stat

def remove(path):
    if stat.S_ISDIR(os.lstat(path).st_mode):
        os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove(path + b"/" + name)
        os.rmdir(path)
    else:
        os.unlink(path)

def every_path(folder=b"."):
    try:
        names = sorted(os.listdir(folder))
        modes = [os.lstat(folder + b"/" + name).st_mode for name in names]
    except PermissionError:
        return
    for name, mode in zip(names, modes):
        yield folder + b"/" + name, mode
        if stat.S_ISDIR(mode):
            yield from every_path(folder + b"/" + name)

def create(path, kind, content):
    if kind == "folder":
        os.mkdir(path)
    elif kind == "link":
        os.symlink(b"../" * (len(content) % 2) + b"gone" + content[:9].replace(b"\0", b""), path)
    elif kind == "fifo":
        os.mkfifo(path)
    else:
        with open(path, "xb") as file:
            file.write(content * 40000 if kind == "large" else content)

def edit(steps):
    os.umask(0o022)
    for verb, pick, name, kind, content, mode in steps:
        paths = list(every_path())
        folders = [b".", *(path for path, mode in paths if stat.S_ISDIR(mode))]
        new = folders[pick % len(folders)] + b"/" + name
        old, old_mode = paths[pick % len(paths)] if paths else (b"none", 0)
        try:
            if verb == "create":
                create(new, kind, content)
            elif verb in ("remove", "replace"):
                remove(old)
                if verb == "replace":
                    create(old, kind, content)
            elif verb == "chmod" and not stat.S_ISLNK(old_mode):
                os.chmod(old, mode)
            elif verb == "move" and not stat.S_ISDIR(old_mode) and not os.path.lexists(new):
                os.rename(old, new)
            elif verb in ("append", "disguise") and stat.S_ISREG(old_mode):
                was = os.stat(old)
                with open(old, "r+b") as file:
                    file.seek(0, 2 if verb == "append" else 0)
                    file.write(content if verb == "append" else content[: was.st_size])
                if verb == "disguise":
                    os.utime(old, ns=(was.st_atime_ns, was.st_mtime_ns))
        except OSError:
            pass
"""

ODD_NAMES = (
    b"a b", b" ", b"-rf", b"new\nline", b"\x1b[2J", b"\xff\xfe", "caf\u00e9".encode(), b'q"\\',
    b"tab\t", b"*", b".wh.a", b"x" * 255,
)  # fmt: skip
_NAMES = st.sampled_from((b"a", b"b", b"c", b"a.b")) | st.sampled_from(ODD_NAMES)
_LINES = st.lists(st.sampled_from((b"one\n", b"two\n", b"\n", b"x\r\n", b"-- a\n", b"end")))
_CONTENTS = st.binary(max_size=12) | _LINES.map(b"".join)
_MODES = (0o644, 0o755, 0o600, 0o444, 0o555, 0o000, 0o300, 0o4755, 0o2775, 0o1777)
_VERBS = ("create", "remove", "replace", "chmod", "move", "append", "disguise")
_KINDS = ("file", "folder", "file", "folder", "link", "fifo", "large")


def steps(verbs=_VERBS, kinds=_KINDS, modes=_MODES, least=1):
    verb, kind, mode = (st.sampled_from(each) for each in (verbs, kinds, modes))
    step = st.tuples(verb, st.integers(0, 50), _NAMES, kind, _CONTENTS, mode)
    return st.lists(step, min_size=least, max_size=16)


def trees(**choices):
    return steps(("create", "create", "create", "create", "chmod"), least=6, **choices)


def seeded(examples):
    return settings(
        max_examples=int(os.environ.get("CERCO_TEST_EXAMPLES", examples)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def edit(folder, steps):
    scope, here = {}, os.open(".", os.O_PATH)
    exec(EDITOR, scope)
    try:
        os.chdir(folder)
        scope["edit"](steps)
    finally:
        user = os.geteuid()
        os.seteuid(os.getuid())
        os.fchdir(here)
        os.seteuid(user)
        os.close(here)


def picture(folder):
    """Each path's mode, with its content or target."""
    found, user = {}, os.geteuid()
    os.seteuid(os.getuid())
    try:
        _add(os.fsencode(folder), b".", found)
    finally:
        os.seteuid(user)
    return found


def _add(path, name, found):
    mode, content = os.lstat(path).st_mode, None
    is_closed = os.geteuid() and not stat.S_ISLNK(mode) and mode & 0o500 != 0o500
    is_closed = is_closed and (stat.S_ISDIR(mode) or not mode & 0o400)
    if is_closed:
        os.chmod(path, 0o700)
    if stat.S_ISDIR(mode):
        for child in os.listdir(path):
            _add(path + b"/" + child, name + b"/" + child, found)
    elif stat.S_ISLNK(mode):
        content = os.readlink(path)
    elif stat.S_ISREG(mode):
        with open(path, "rb") as file:
            content = file.read()
        content = content if len(content) < 100 else hashlib.sha1(content).hexdigest()
    if is_closed:
        os.chmod(path, stat.S_IMODE(mode))
    found[name] = (oct(mode), content)
