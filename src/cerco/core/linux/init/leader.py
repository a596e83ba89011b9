"""A command on a terminal of its own.

A session has one terminal, so the init cannot lead them all. A fork of it leads each such session,
as a shell would, and tells the init how the command ended.
"""

import _socket
import posix
import select
import sys

from cerco.core.linux.init import kernel, spawn, tree, wire

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def start(
    command: spawn.Command, terminal: int, foreground: bool, channel: _socket.socket
) -> tuple[int, _socket.socket]:
    """Returns the leader's PID, and a socket on which it takes the host's orders."""
    link, theirs = wire.pair()
    if not (pid := posix.fork()):
        try:
            _lead(command, terminal, foreground, channel, theirs)
        finally:
            posix._exit(126)
    theirs.close()
    link.setblocking(False)
    return pid, link


def status_from(link: _socket.socket, leaders_own: int) -> int:
    """The command's status, unless the leader was killed before it."""
    try:
        return int(wire.receive(link)[0])
    except (OSError, ValueError):
        return leaders_own
    finally:
        link.close()


def _lead(
    command: spawn.Command,
    terminal: int,
    foreground: bool,
    channel: _socket.socket,
    link: _socket.socket,
) -> None:
    posix.setsid()
    kernel.libc("ioctl", terminal, kernel.TIOCSCTTY, 0)
    pid = spawn.spawn_by_fork(command, terminal if foreground else None)
    # Another command's pipe or socket would otherwise stay open for as long as this one runs.
    kernel.close_all_but(terminal, channel.fileno(), link.fileno())
    child_signals = kernel.signalfd(tree.SIGCHLD)
    poll = select.poll()
    for fd in (child_signals, link.fileno()):
        poll.register(fd, select.POLLIN)
    while True:
        found, status = posix.waitpid(pid, posix.WNOHANG | posix.WUNTRACED)
        if found and not posix.WIFSTOPPED(status):
            break
        # If it runs again already, that was the init pausing the sandbox.
        if found and (pid, b"T") in tree.snapshot().get(posix.getpid(), ()):
            wire.send(channel, b"stopped %d" % posix.WSTOPSIG(status))
        for fd, _ in poll.poll():
            if fd == child_signals:
                posix.read(fd, 4096)
            elif message := wire.receive(link)[0]:
                tree.carry_out_order(message, pid, terminal)
            else:
                return
    # The foreground job is hung up on when its leader goes, and what it left running is to last.
    tree.carry_out_order(b"foreground", posix.getpid(), terminal)
    wire.send(link, b"%d" % posix.waitstatus_to_exitcode(status))
