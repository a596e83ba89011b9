"""The arguments that `run` and `popen` share with `subprocess`, checked and put to use."""

import codecs
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import IO, Any, NamedTuple, Protocol, TypedDict

from cerco.api.facts import SandboxFacts
from cerco.api.relay import Stdio, pipes
from cerco.core.backend import Command, OwnTerminal, SpawnRequest
from cerco.core.coverage import Coverage
from cerco.core.denials import Denial
from cerco.core.host.text import did_you_mean, quoted
from cerco.core.policy.settings import parse_duration
from cerco.errors import SandboxClosedError, SandboxError, UsageError

Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Arguments = Word | Sequence[Word]
Stream = int | IO[Any] | None

_TERMINAL_SIZE = (24, 80)


class Spawner(Protocol):
    """Where commands run: a `Session`, which documents these members, or a `RemoteSession`."""

    @property
    def run_id(self) -> str: ...
    @property
    def folder(self) -> str: ...
    @property
    def backend(self) -> str: ...
    @property
    def coverage(self) -> Mapping[str, Coverage]: ...
    @property
    def terminal_grants(self) -> Sequence[str]: ...
    def facts(self) -> SandboxFacts: ...
    def timeout_for(self, given: float | None) -> float | None: ...
    def open_terminal(self) -> OwnTerminal: ...
    def spawn(self, request: SpawnRequest, /) -> Command: ...
    def explain_failure(self, outputs: Sequence[bytes], cwd: str | None) -> list[Denial]: ...
    def note_exit(self, status: int, limit_hit: str | None) -> None: ...
    def keep_denials(self, denials: Sequence[Denial]) -> None: ...
    def adopt_output(self, pipe: int) -> None: ...
    def publish(self, port: int) -> int: ...
    def set_network(self, allow: Sequence[str] | None, deny: Sequence[str]) -> None: ...
    def why_ended(self) -> str | None: ...
    def close(self) -> Sequence[Denial]: ...


class CallOptions(TypedDict, total=False):
    stdin: Stream
    stdout: Stream
    stderr: Stream
    env: Mapping[str, str | None] | None
    cwd: str | os.PathLike[str] | None
    timeout: float | str | None
    shell: bool
    tty: bool
    tty_size: tuple[int, int]
    account: str | int | None


class RunOptions(CallOptions, total=False):
    input: str | bytes | None
    check: bool
    max_output: int
    keep_tail: int
    capture_output: bool
    encoding: str | None
    errors: str | None


class PopenOptions(CallOptions, total=False):
    text: bool
    encoding: str | None
    errors: str | None
    bufsize: int


class TextEncoding(NamedTuple):
    is_text: bool
    encoding: str
    errors: str

    @classmethod
    def of(cls, text: bool, encoding: str | None, errors: str | None) -> "TextEncoding":
        if not encoding and not errors:
            return _TEXT if text else BYTES
        try:
            "".encode(encoding or "utf-8")
            codecs.lookup_error(errors or "replace")
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"encoding or errors cannot be used: {error}.") from None
        return cls(True, encoding or "utf-8", errors or "replace")

    def encode(self, data: str | bytes | bytearray | memoryview | None) -> bytes:
        if isinstance(data, str):
            try:
                return data.encode(self.encoding, "surrogateescape")
            except UnicodeError as error:
                raise UsageError(f"input cannot be encoded: {error}.") from None
        if not isinstance(data, bytes | bytearray | memoryview | None):
            raise UsageError(f"input must be text or bytes, not {type(data).__name__}.")
        return bytes(data or b"")

    def decode(self, data: bytes) -> Any:
        if not self.is_text:
            return data
        return data.decode(self.encoding, self.errors).replace("\r\n", "\n").replace("\r", "\n")


_TEXT = TextEncoding(True, "utf-8", "replace")
BYTES = TextEncoding(False, "utf-8", "replace")


class TerminalHandle(Protocol):
    """A protocol for `own_terminal.TerminalRelay`, since Windows cannot import that class."""

    def resize(self, rows: int, columns: int) -> None: ...
    def interrupt(self) -> None: ...
    def end(self) -> None: ...
    def wait(self, seconds: float | None) -> None: ...


class StartedCommand(NamedTuple):
    command: Command
    stdio: Stdio
    pipes: list[int | None]  # the caller's ends
    timeout: float | None
    terminal: TerminalHandle | None = None

    def finish_streams(self, seconds: float | None) -> OSError | None:
        """Call this once the command has ended. Returns the error, if output was lost."""
        if self.terminal:
            self.terminal.end()
            if self.pipes[1] is None:  # a pipe's reader may come later
                self.terminal.wait(seconds)
        return self.stdio.finish(seconds)


def check_known(options: Mapping[str, object], known: frozenset[str]) -> None:
    for name in options:
        if name == "user" and name not in known:  # as `subprocess` calls it
            raise UsageError('there is no argument "user" for a command. Pass account instead.')
        if name not in known:
            raise UsageError(
                f"there is no argument {quoted(name)}. {did_you_mean(name, sorted(known))}"
            )


def start(
    session: Spawner,
    args: Arguments,
    options: CallOptions,
    streams: Sequence[Stream],
    *,
    wants_pid: bool,
) -> StartedCommand:
    """Checks the arguments, connects the three streams, and starts the command."""
    argv = _argv(args, is_shell=options.get("shell", False))
    given_env = options.get("env")
    env = {} if given_env is None else _env(given_env)
    cwd = options.get("cwd")
    folder = b"" if cwd is None else _word(cwd, "cwd")
    timeout = session.timeout_for(seconds_of(options.get("timeout")))
    size = _terminal_size(options)
    account = account_of(options.get("account"))
    if size:
        streams = [*streams[:2], subprocess.DEVNULL]
    stdio = Stdio(session.terminal_grants)
    terminal = None
    ends: list[int | None] = []
    try:
        for number, stream in enumerate(streams):
            ends.append(_connect(stdio, number, stream))
        request = SpawnRequest(argv, env, folder, stdio.fds, wants_pid=wants_pid, account=account)
        if size:
            command, terminal = _spawn_on_terminal(session, request, size)
        else:
            command = session.spawn(request)
    except BaseException as error:
        stdio.finish(0)
        close_all(ends)
        if isinstance(error, SandboxError):
            require_running(session, error)
        if isinstance(error, OSError):
            raise SandboxError(f"cannot connect the command's streams: {error.strerror}.") from None
        raise
    stdio.release()
    return StartedCommand(command, stdio, ends, timeout, terminal)


def popen_streams(options: CallOptions) -> list[Stream]:
    """A terminal is there to be typed on and read, so with one the default is a pipe."""
    default = subprocess.PIPE if options.get("tty") else None
    return [options.get("stdin", default), options.get("stdout", default), options.get("stderr")]


def checked_size(size: Sequence[int]) -> tuple[int, int]:
    is_pair = isinstance(size, tuple | list) and len(size) == 2
    if not is_pair or not all(type(each) is int and 0 < each < 1 << 16 for each in size):
        raise UsageError(f"a terminal's size is rows and columns, such as (24, 80), not {size!r}.")
    return size[0], size[1]


def _terminal_size(options: CallOptions) -> tuple[int, int] | None:
    """Returns None for a command without a terminal."""
    if not options.get("tty"):
        if "tty_size" in options:
            raise UsageError("tty_size needs tty=True.")
        return None
    if options.get("stderr") not in (None, subprocess.STDOUT):
        raise UsageError("on a terminal, stderr is part of stdout. Leave stderr out.")
    return checked_size(options.get("tty_size", _TERMINAL_SIZE))


def _spawn_on_terminal(
    session: Spawner, request: SpawnRequest, size: tuple[int, int]
) -> tuple[Command, TerminalHandle]:
    if sys.platform == "win32":
        raise SandboxError("on Windows a command gets pipes, not a terminal. Leave tty out.")
    from cerco.api.own_terminal import TerminalRelay

    # The caller's own terminal, if there is one, says nothing about this one.
    request = request.with_defaults({b"TERM": b"xterm-256color", b"LINES": None, b"COLUMNS": None})
    source, sink = (fd or 0 for fd in request.stdio[:2])
    request = request._replace(stdio=[None] * 3, foreground=True, wants_pid=True)
    terminal = session.open_terminal()
    try:
        relay = TerminalRelay(terminal, source, sink)
        relay.resize(*size)
        try:
            command = session.spawn(request._replace(terminal=terminal.slave))
        finally:
            relay.start()  # with no command, it finds the terminal closed and clears up
    finally:
        os.close(terminal.slave)
    return command, relay


def require_running(session: Spawner, error: SandboxError | None = None) -> None:
    """Raises SandboxClosedError if the sandbox has ended, with the words of `error` if given."""
    if reason := session.why_ended():
        raise SandboxClosedError(str(error or f"{reason.rstrip('.')}. Start a new one.")) from None


def account_of(given: object) -> str:
    """Returns the account's name, which is empty for the sandbox's own user."""
    if given is None:
        return ""
    name = str(given) if type(given) is int and 0 <= given < 1 << 32 else given
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) < 256):
        raise UsageError('account must be a name such as "root", or a user ID.')
    return name


def path_of(path: Word, what: str) -> str:
    return os.fsdecode(_word(path, what))


def close_all(fds: Sequence[int | None]) -> None:
    for fd in fds:
        if fd is not None:
            os.close(fd)


def _connect(stdio: Stdio, number: int, stream: Stream) -> int | None:
    if stream == subprocess.PIPE:
        return stdio.add_pipe()
    if stream == subprocess.DEVNULL or (stream is None and number == 0):
        stdio.add_null()
    elif stream == subprocess.STDOUT and number == 2:
        stdio.add_same_as_last()
    else:
        stdio.add_relayed(number if stream is None else _descriptor(stream, number))
    return None


def _descriptor(stream: int | IO[Any], number: int) -> int:
    name = ("stdin", "stdout", "stderr")[number]
    try:
        fd = stream if isinstance(stream, int) else stream.fileno()
        is_fit = pipes.is_open_for(fd, writing=number > 0)
    except (AttributeError, OSError, OverflowError, TypeError, ValueError):
        is_fit = None
    if is_fit is None or isinstance(stream, bool):
        raise UsageError(f"{name} must be PIPE, DEVNULL, a descriptor or an open file with one.")
    if not is_fit and not pipes.is_null(fd):
        raise UsageError(f"{name} is not open for {'writing' if number else 'reading'}.")
    return fd


def _argv(args: Arguments, *, is_shell: bool) -> list[bytes]:
    if isinstance(args, list):
        words = [_word(word, "each argument") for word in args]
    elif isinstance(args, str | bytes | os.PathLike):
        words = [_word(args, "the command")]
        first = words[0].split(b" ")[0].replace(os.sep.encode(), b"/")
        if not is_shell and b" " in words[0] and b"/" not in first:
            raise UsageError(
                f"{quoted(os.fsdecode(words[0]))} is one string. Pass a list, or shell=True."
            )
    elif isinstance(args, Iterable) and not isinstance(args, Set | Mapping):
        return _argv(list(args), is_shell=is_shell)
    else:
        raise UsageError(f"the command must be a list of arguments, not {type(args).__name__}.")
    if not words or not words[0]:
        raise UsageError('the command is empty. Pass a list such as ["ls", "-l"].')
    return _in_shell(words) if is_shell else words


def _in_shell(words: list[bytes]) -> list[bytes]:
    if sys.platform != "win32":
        return [b"/bin/sh", b"-c", *words]
    from cerco.core.host.paths import system_path
    from cerco.windows_host.account import windows_folder

    if len(words) > 1:
        raise UsageError("with shell=True on Windows, pass the whole command as one string.")
    cmd = os.fsencode(system_path(f"{windows_folder()}/System32/cmd.exe"))
    return [cmd, b"/d", b"/s", b"/c", *words]


def _env(env: Mapping[str, str | None]) -> dict[bytes, bytes | None]:
    if not isinstance(env, Mapping):
        raise UsageError(f"env must be a mapping of names to values, not {type(env).__name__}.")
    encoded = {}
    for name, value in env.items():
        key = _word(name, "each name in env")
        if not key or b"=" in key:
            raise UsageError(f"{quoted(os.fsdecode(key))} in env is not a variable's name.")
        encoded[key] = None if value is None else _word(value, "each value in env")
    return encoded


def _word(word: Word, what: str) -> bytes:
    try:
        encoded = os.fsencode(word)
    except (TypeError, UnicodeEncodeError):
        raise UsageError(f"{what} must be text, bytes or a path, not {word!r}.") from None
    if b"\0" in encoded:
        raise UsageError(f"{what} must not hold a NUL character.")
    return encoded


def seconds_of(given: float | str | None) -> float | None:
    try:
        return None if given is None else parse_duration(given)
    except (ValueError, TypeError):
        raise UsageError(
            f'timeout={given!r} is not a duration. Pass seconds above zero, or text such as "10m".'
        ) from None
