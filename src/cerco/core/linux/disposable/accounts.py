"""Giving a disposable sandbox 65,536 users and groups, in the place of one of each.

The sandbox's own user stays the caller. The others are the caller's subordinate IDs (see
subuid(5)), which own nothing else that the sandbox sees. Only root may map those, so an ordinary
user has the setuid programs `newuidmap` and `newgidmap` do it.

On the host, an ordinary user has no rights to what those IDs own. So what must read or remove a
sandbox's files runs in a helper, in a user namespace of its own that maps the same IDs.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from cerco.core.host import runtime
from cerco.core.host.files import Descriptor, read_small
from cerco.core.host.folders import user_name
from cerco.core.host.runtime import SYSTEM_FOLDERS
from cerco.core.host.text import printable, shell_word
from cerco.core.linux import bundle
from cerco.core.linux.bwrap_arguments import FOR_INIT, NAMESPACES
from cerco.core.linux.init.kernel import libc
from cerco.core.linux.seccomp import CLONE_NEWUSER
from cerco.errors import BackendError, NoAccountsError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

Value = TypeVar("Value")
Arguments = TypeVarTuple("Arguments")

_COUNT = 65536
# For root, which seldom has a range. systemd's UIDS-GIDS.md lists this one as unused.
_ROOTS_FIRST = 0x70000000
_LARGEST_TABLE = 1 << 26


def boot(program: str, *, as_root: bool) -> bundle.Helper:
    """The init, under a bubblewrap that leaves its user namespace for this process to map."""
    (waited_on, go_on), (info, reported_to) = os.pipe(), os.pipe()
    pauses = ("--userns-block-fd", "5", "--info-fd", "6")
    wrapper = [program, *NAMESPACES, *pauses, *FOR_INIT, "--"]
    with open(info, "rb") as report, open(go_on, "wb", buffering=0) as release:
        with Descriptor(waited_on), Descriptor(reported_to):
            init = bundle.Helper(bundle.SERVER, wrapper=wrapper, more=[waited_on, reported_to])
        try:
            if said := report.read():  # otherwise it has failed, and its log says why
                _map_ids(json.loads(said)["child-pid"], 0 if as_root else None)
                release.write(b"go on")
        except BaseException:
            release.close()  # with no IDs it fails at once
            init.close()
            raise
    return init


def call_as_owner(
    function: Callable[[*Arguments], Value], *arguments: *Arguments, fds: Sequence[int] = ()
) -> Value:
    """Call a function of Cerco's with the rights to every account's files, and these `fds`."""
    if os.geteuid() == 0:
        return function(*arguments)
    pipe = subprocess.PIPE
    with subprocess.Popen(
        bundle.command_for(__name__),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        pass_fds=fds,
        cwd="/",
        env=runtime.interpreter_env(),
        start_new_session=True,
    ) as helper:
        assert helper.stdout is not None
        order = b""
        if os.read(helper.stdout.fileno(), 1):
            _map_ids(helper.pid, _COUNT)
            order = pickle.dumps((function, arguments))
        answer, complaint = helper.communicate(order)
    if not answer:
        words = printable(complaint.decode(errors="replace").strip().rpartition("\n")[2])
        raise BackendError(f"the files of the sandbox's accounts are out of reach: {words}")
    value: Value
    value, error = pickle.loads(answer)  # which only the helper has written
    if error:
        raise error
    return value


def main() -> None:
    """The helper of `call_as_owner`."""
    libc("unshare", CLONE_NEWUSER)
    os.write(1, b"!")
    function, arguments = pickle.load(sys.stdin.buffer)
    outcome: tuple[object, Exception | None]
    try:
        outcome = function(*arguments), None
    except Exception as error:
        outcome = None, error
    pickle.dump(outcome, sys.stdout.buffer)


def _map_ids(pid: int, own_inside: int | None) -> None:
    """The caller keeps its own numbers inside, or gets this one. Subordinate IDs fill the rest."""
    for kind, own in (("uid", os.geteuid()), ("gid", os.getegid())):
        first, inside = _first_subordinate(kind), own if own_inside is None else own_inside
        below, above = min(inside, _COUNT), inside + 1
        ranges = [(0, first, below), (inside, own, 1), (above, first + above, _COUNT - above)]
        rows = [[str(number) for number in each] for each in ranges if each[2] > 0]
        try:
            _write_map(pid, kind, rows)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = error.strerror if isinstance(error, OSError) else error.stderr.strip()
            raise NoAccountsError(
                f"the sandbox can have no accounts here ({printable(reason or '')}). In a "
                "container or another sandbox, leave them out."
            ) from None


def _write_map(pid: int, kind: str, rows: list[list[str]]) -> None:
    if os.geteuid() == 0:
        with open(f"/proc/{pid}/{kind}_map", "wb", buffering=0) as table:
            table.write("".join(f"{' '.join(row)}\n" for row in rows).encode())
        return
    paths = (f"{folder}/new{kind}map" for folder in ("/run/wrappers/bin", *SYSTEM_FOLDERS))
    if not (program := next(filter(os.path.isfile, paths), None)):
        raise NoAccountsError(
            f"a sandbox with accounts needs new{kind}map. On Debian and Ubuntu: "
            "sudo apt install uidmap"
        )
    argv = [program, str(pid), *(number for row in rows for number in row)]
    subprocess.run(argv, check=True, capture_output=True, errors="replace", env={})


def _first_subordinate(kind: str) -> int:
    names = (user_name().encode(), b"%d" % os.geteuid())
    try:
        rows = [line.split(b":") for line in read_small(f"/etc/sub{kind}", _LARGEST_TABLE).split()]
    except OSError:
        rows = []
    for owner, *numbers in rows:
        is_range = len(numbers) == 2 and all(each.isdigit() and len(each) < 11 for each in numbers)
        if owner in names and is_range and int(numbers[1]) >= _COUNT:
            return int(numbers[0])
    if os.geteuid() == 0:
        return _ROOTS_FIRST
    raise NoAccountsError(
        f"a sandbox with accounts needs {_COUNT} IDs of yours in /etc/sub{kind}. Add a range that "
        "nobody else has there, as in: sudo usermod --add-subuids 1000000-1065535 --add-subgids "
        f"1000000-1065535 {shell_word(user_name())}"
    )
