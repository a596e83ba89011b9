"""The init's entry: take the set-up from the host, confine itself, then serve."""

import _socket
import posix
import select
import sys

from cerco.core.linux.init import account, kernel, tree, wire
from cerco.core.linux.init.confine import Confinement, Mounting, confine
from cerco.core.linux.init.jobs import send_with_pidfd
from cerco.core.linux.init.serve import InitServer

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


CONTROL_FD = 3
_SIG_BLOCK = 0


def main() -> None:
    kernel.close_all_but(CONTROL_FD)
    posix.set_inheritable(CONTROL_FD, False)
    # No signal from inside can end or interrupt it; SIGCHLD is read from a descriptor.
    kernel.libc("sigprocmask", _SIG_BLOCK, b"\xff" * 128, None)
    kernel.prctl(kernel.PR_SET_NAME, b"cerco-init")
    control = wire.adopt(CONTROL_FD)
    mounting = None
    message, fds = wire.receive(control)
    if message == b"mount":
        mounting = Mounting(control, wire.unpack(fds[0]))  # type: ignore[arg-type, unused-ignore]
        message, fds = wire.receive(control)
    if not message:
        return
    names: list[str]
    setup: Confinement
    tmpdir: str  # only the landlock backend has one
    names, setup, tmpdir = wire.unpack(fds[0])  # type: ignore[misc, unused-ignore]
    given = dict(zip(names, fds[1:], strict=True))
    try:
        if tmpdir:
            _serve_in_child(control, given, setup)
        else:
            _serve(control, given, setup, mounting or Mounting(control, []))
    finally:
        tree.end_all()
        # The file's time now tells a later start which changes could be this sandbox's.
        posix.write(given["alive"], b"ended")
        if tmpdir:
            from cerco.core.host.files import remove_tree

            remove_tree(tmpdir)


def _serve_in_child(control: _socket.socket, given: dict[str, int], setup: Confinement) -> None:
    """Without a PID namespace, a process outside the Landlock domain must do the clearing up."""
    kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    gone, held = posix.pipe()
    if not posix.fork():
        status = 1
        try:
            posix.close(gone)
            posix.close(given["alive"])
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
            _serve(control, given, setup, None)
            status = 0
        except OSError as error:
            posix.write(2, f"{error}\n".encode())
        finally:
            posix._exit(status)
    kernel.become_untraceable()
    posix.close(held)
    poll = select.poll()
    poll.register(gone, select.POLLIN)
    poll.register(control.fileno(), select.POLLRDHUP)
    if "host" in given:
        poll.register(given["host"], select.POLLIN)
    poll.poll()


def _serve(
    control: _socket.socket, given: dict[str, int], setup: Confinement, mounting: Mounting | None
) -> None:
    confined = confine(mounting, given.get("ruleset"), setup)
    if confined is None:
        return
    for_host, terminal, oom_score = confined
    send_with_pidfd(control, b"ready", posix.getpid(), for_host)
    for fd in for_host:
        posix.close(fd)
    has_accounts = account.CAP_SETUID in setup[-1]  # among the capabilities that it has kept
    InitServer(control, given.get("host"), terminal, oom_score, has_accounts).serve()
