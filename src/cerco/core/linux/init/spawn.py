"""Starting one command, with the look-up rules and exit statuses of env(1)."""

import errno
import marshal
import posix
import sys

from cerco.core.linux.init import account
from cerco.core.linux.init.kernel import PR_SET_DUMPABLE, PR_SET_NAME, close_all_but, libc, prctl

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Python ignores SIGPIPE and SIGXFSZ, and an ignored signal survives `exec`.
IGNORED_BY_PYTHON = (13, 25)
# glibc makes two system calls for a signal that is left out of `setsigdef`, and one otherwise.
# SIGKILL and SIGSTOP cannot be set, and C libraries keep 32 to 34.
_SETTABLE_SIGNALS = tuple(n for n in range(1, 65) if n not in (9, 19, 32, 33, 34))
# In place of a program's name: the next argument is compiled code, whose `main` takes the rest. No
# argument that a user gives can hold a NUL.
SCRIPT: bytes = b"\0script"
_mains: "dict[bytes, Callable[..., int]]" = {}


# Arguments, environment, three descriptors, and the account to become if the sandbox has several.
Command = tuple[list[bytes], dict[bytes, bytes], list[int], bytes | None]


class NotStartedError(Exception):
    def __init__(self, argv: list[bytes], error: int) -> None:
        self.error, self.status = error, 127 if error == errno.ENOENT else 126
        # The init writes the message, so it must fit in a pipe that nobody is reading yet.
        name = ascii(argv[0][:500].decode(errors="replace"))[1:-1].encode()
        problem = posix.strerror(error).encode()
        if error == errno.ENOENT:
            problem = b"command not found in the sandbox"
        hint = b". If it is installed, `cerco explain exec` says what hides it"
        hint = hint if error in (errno.ENOENT, errno.EACCES) else b""
        self.message = b"cerco: %s: %s%s\n" % (name, problem, hint)


def spawn(command: Command) -> int:
    """Start the command in a process group of its own, where the init has no terminal."""
    argv, env, stdio, name = command
    if name is not None:
        return spawn_by_fork(command, None)
    actions = [(posix.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]

    def start(path: bytes, arguments: list[bytes]) -> int:
        return posix.posix_spawn(
            path,
            arguments,
            env,
            file_actions=actions,
            setpgroup=0,
            setsigmask=(),
            setsigdef=_SETTABLE_SIGNALS,
        )

    return _search(argv, env, start)


def run_script(command: Command) -> int:
    """Run the code in a fork of this process, so that the sandbox needs no program for it."""
    (_, code, *arguments), env, stdio, name = command
    if code not in _mains:
        sys.path.clear()  # what lies there now may be a command's work
        names: dict[str, Callable[..., int]] = {"__name__": "script"}  # type: ignore[dict-item, unused-ignore]
        exec(marshal.loads(code), names)
        _mains[code] = names["main"]
    if pid := posix.fork():
        return pid
    status = 126
    try:
        posix.setpgid(0, 0)
        for number, fd in enumerate(stdio):
            posix.dup2(fd, number)
        # With none of the init's descriptors it is a command like any other, and may be observed.
        close_all_but()
        if name is None:
            prctl(PR_SET_DUMPABLE, 1)
        else:
            account.become(name, env)
        prctl(PR_SET_NAME, b"cerco-script")
        status = _mains[code](*[each.decode(errors="surrogateescape") for each in arguments])
    except account.AccountError as error:
        status = account.REFUSED
        posix.write(2, error.args[0])
    finally:
        posix._exit(status)


def spawn_by_fork(command: Command, foreground: int | None) -> int:
    """For what posix_spawn cannot arrange: to change the account, or to own the terminal
    `foreground` before the first instruction.

    It is a job of this process's session, as Ctrl-Z does nothing to the leader of a session.
    """
    argv, env, stdio, name = command
    done, pending = posix.pipe()  # closed by `exec`, so the job is set up when this returns
    try:
        pid = posix.fork()
    except OSError:
        posix.close(done)
        posix.close(pending)
        raise
    if pid:
        posix.close(pending)
        posix.read(done, 1)
        posix.close(done)
        return pid
    status = 126
    try:
        posix.setpgid(0, 0)
        if foreground is not None:
            posix.tcsetpgrp(foreground, posix.getpid())
        for number, fd in enumerate(stdio):
            posix.dup2(fd, number)
        for number in IGNORED_BY_PYTHON:
            libc("signal", number, None)
        libc("sigprocmask", 2, bytes(128), None)  # SIG_SETMASK
        if name is not None:
            account.become(name, env)
        _search(argv, env, lambda path, arguments: posix.execve(path, arguments, env))
    except account.AccountError as error:
        status = account.REFUSED
        posix.write(2, error.args[0])
    except NotStartedError as error:
        status = error.status
        posix.write(2, error.message)
    finally:
        posix._exit(status)


def _search(
    argv: list[bytes], env: dict[bytes, bytes], start: "Callable[[bytes, list[bytes]], int]"
) -> int:
    name, failure = argv[0], errno.ENOENT
    folders = env.get(b"PATH", b"/bin:/usr/bin").split(b":")
    paths = [name] if b"/" in name else [(folder or b".") + b"/" + name for folder in folders]
    for path in paths:
        if len(paths) > 1 and not posix.access(path, posix.F_OK):
            continue
        try:
            try:
                return start(path, argv)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                return start(b"/bin/sh", [b"/bin/sh", path, *argv[1:]])
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                failure = error.errno or errno.EINVAL
    raise NotStartedError(argv, failure)
