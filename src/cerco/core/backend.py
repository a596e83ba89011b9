"""The contract of a backend.

A `Backend` compiles a perimeter to a `Plan`, which has its coverage and can be shown on any system.
A plan launches an `Instance`, which is one running sandbox. An instance spawns each `Command`,
which takes `Order`s and gives `Event`s.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from cerco.core.host.light_typing import TYPE_CHECKING, Literal, NamedTuple, Protocol
from cerco.errors import BackendError, SandboxError

if TYPE_CHECKING:
    from socket import socket

    from cerco.core.coverage import Coverage
    from cerco.core.denials import Denial
    from cerco.core.host.disk import Disk
    from cerco.core.policy.perimeter import Perimeter


class UnavailableError(BackendError):
    """This machine cannot run the backend at all, so another may be tried."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}")
        self.problem, self.fix = problem, fix


class RuledOutError(BackendError):
    """The ceiling asks for more than the backend can enforce."""


class SpawnRequest(NamedTuple):
    """One command to start. It takes this form all the way from a caller to a backend."""

    argv: Sequence[bytes]
    env: Mapping[bytes, bytes | None]  # None leaves a variable out
    cwd: bytes
    stdio: Sequence[int | None]  # three descriptors; None stands for the sandbox's terminal
    foreground: bool = False  # on that terminal
    wants_pid: bool = False
    terminal: int | None = None  # one from `open_terminal`, to stand in for the sandbox's
    account: str = ""  # in a disposable sandbox that has several; empty for its own user

    def variables(self) -> dict[bytes, bytes]:
        return {name: value for name, value in self.env.items() if value is not None}

    def with_defaults(self, env: Mapping[bytes, bytes | None]) -> SpawnRequest:
        return self._replace(env={**env, **self.env})


DNS_ADDRESS = ("127.0.0.1", 53)  # in a sandbox with a network of its own
# In a sandbox that has no IP sockets, the observer answers here as a proxy that refuses everything.
DECOY_PROXY = ("127.0.0.1", 1)


class ConnectAttempt(NamedTuple):
    """A TCP connection that a command is about to make, or one to `DNS_ADDRESS`."""

    address: str
    port: int
    pid: int
    inode: int  # of its socket
    program: str | None
    # Whether, on loopback, the host listens on that port and nothing inside does. It is slow.
    only_host_listens: Callable[[], bool]
    fd: int = -1  # the socket's number in that process


class Observation(NamedTuple):
    policy: Perimeter  # what accesses are judged by
    watches_files: bool  # every use of one; otherwise, on Linux, only writes
    record: Callable[[Denial], None]
    on_connect: Callable[[ConnectAttempt], None]
    # Hears of a failed write to a hidden path, whether or not the host has anything there.
    on_hidden_write: Callable[[str], None] = lambda _: None
    # Takes over a descriptor that is connected to a client of `DECOY_PROXY`.
    on_decoy_client: Callable[[int, ConnectAttempt], None] | None = None
    is_needed: bool = True  # otherwise the sandbox may run without it


class LaunchOptions(NamedTuple):
    """The callbacks, files and ports with which the rest of Cerco launches a sandbox."""

    on_request: Callable[[bytes], None]  # gets each line that `cerco request` sends
    files: Mapping[str, bytes] = {}  # to be readable inside
    proxy_port: int | None = None  # on the host's loopback, if it has no network of its own
    observation: Observation | None = None
    opens_network: bool = False  # without a network of its own, leave the host's wholly open
    opens_terminals: bool = False  # whether `open_terminal` will be called
    on_held: Callable[[Denial], None] | None = None  # for what cannot wait for a command's end


class Overlay(NamedTuple):
    """Host folders that take the workspace's changes in its place."""

    upper: str
    work: str
    held: str = ""  # a layer over the workspace, with the held versions that commands are shown


class OwnTerminal(NamedTuple):
    """The caller closes the slave side, and calls `release` once nothing has either side open."""

    master: int
    slave: int
    release: Callable[[], None]


class ResourceUsage(NamedTuple):
    processes: int
    memory: int  # bytes


class Event(NamedTuple):
    kind: Literal["started", "stopped", "exited"]
    number: int = 0  # the signal that stopped it; its exit status, negative for a signal
    denials: tuple[Denial, ...] = ()
    cpu_time: float = 0  # seconds
    peak_memory: int = 0  # bytes
    limit_hit: str | None = None
    others_remain: bool = True  # False only if the sandbox is known to have no process left


# What a command that runs can be told, under every backend and in a named sandbox. "signal" is for
# the command alone and "group" for its process group; both come with the signal's number.
Order = Literal["signal", "group", "foreground", "pause", "resume", "kill"]
ORDERS: tuple[Order, ...] = ("signal", "group", "foreground", "pause", "resume", "kill")


class Command(ABC):
    """The host's handle on one command. A backend only has to carry its orders and events."""

    pid: int | None = None  # as the host numbers it

    @abstractmethod
    def fileno(self) -> int:
        """Readable when `next_event` will not block."""

    @abstractmethod
    def next_event(self) -> Event: ...

    @abstractmethod
    def order(self, order: Order, number: int = 0) -> None:
        """From any thread. It does nothing once the command has ended."""

    @abstractmethod
    def close(self) -> None:
        """If the command is still running, this ends it."""

    def send_signal(self, number: int, *, group: bool = False) -> None:
        self.order("group" if group else "signal", int(number))

    def bring_to_foreground(self) -> None:
        self.order("foreground")

    def pause(self) -> None:
        """Stop it and everything it started."""
        self.order("pause")

    def resume(self) -> None:
        self.order("resume")

    def kill(self) -> None:
        """End it and everything it started."""
        self.order("kill")


class FileChanger(Protocol):
    def __call__(self, plan: Plan, policy: Perimeter) -> bool:
        """Make a paused sandbox follow `plan`, and judge its accesses by `policy` from now on.

        False if that takes a new sandbox.
        """


class Instance(ABC):
    """One running sandbox. What has a default here, a backend may go without."""

    env: dict[str, str]
    files_folder: str  # where `LaunchOptions.files` are, inside
    files_on_host: str
    terminal: int | None = None  # the master side of its terminal
    coverage: Mapping[str, Coverage] = {}  # where it turned out otherwise than planned
    is_observed = False  # whether `LaunchOptions.observation` hears of its calls
    change_files: FileChanger | None = None  # None where files are fixed at the start

    @abstractmethod
    def spawn(self, request: SpawnRequest) -> Command: ...

    def make_socket(self, family: int, kind: int) -> int:
        """A new socket in the sandbox's own network."""
        raise SandboxError("this backend has no network of its own that Cerco could enter.")

    def adopt_socket(self, fd: int) -> socket:
        """One from `make_socket`, as an object."""
        from socket import socket

        return socket(fileno=fd)

    def open_terminal(self) -> OwnTerminal:
        """A new one, for a single command."""
        raise SandboxError("this backend gives commands pipes, not a terminal.")

    @abstractmethod
    def usage(self) -> ResourceUsage: ...

    @abstractmethod
    def terminate(self) -> None:
        """Ask every process to end."""

    @abstractmethod
    def why_ended(self) -> str | None:
        """None while it is running."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Whether no command, and nothing that one started, is alive."""

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def close(self) -> Sequence[Denial]:
        """End every process. Returns the denials that no command has reported."""


class Plan(Protocol):
    @property
    def coverage(self) -> Mapping[str, Coverage]: ...

    @property
    def warning(self) -> str | None:
        """Something that the person would otherwise puzzle over."""

    def describe(self) -> list[tuple[str, str]]:
        """Each step, as an action and what it applies to."""

    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> Instance: ...


class Compiler(Protocol):
    def __call__(
        self, perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None
    ) -> Plan: ...


class Backend(NamedTuple):
    """All that the rest of Cerco knows of a backend. Each one's module has one, as `BACKEND`."""

    #: What this machine has for it. Raises UnavailableError, with the fix.
    examine: Callable[[], str]
    compile_plan: Compiler
    has_own_network: bool = False
    #: Without one: whether a sandbox on this machine can have a proxy and reach nothing else.
    confines_to_proxy: Callable[[], bool] = lambda: False
    #: The ports that its proxy may have on the host; 0 stands for any.
    proxy_ports: Sequence[int] = (0,)
    #: The gaps that `cerco setup` has on record as accepted; None if it keeps no such record.
    accepted_once: Callable[[], Collection[str] | None] = lambda: None

    # The rest is for the live probes, by which an experimental backend must prove itself.
    #: The rules whose probes must hold, although their coverage has gaps.
    must_hold: Collection[str] = ()
    #: What `api.probes.needs` tries, each with the reason if it is known to fail.
    needs: Mapping[str, str] = {}
    #: A proof lapses when this changes.
    identity: Callable[[], str] = lambda: ""
    #: Given the mode and what is accepted as weaker, raises if the run would be refused anyway.
    check_before_proof: Callable[[str, Collection[str]], None] = lambda *_: None
    #: Whether the host is blind to a command's file locks.
    has_own_locks: bool = False
    #: In a guest system: its Python, and the host's command for an argv and a folder there.
    guest_python: str | None = None
    unconfined: Callable[[Sequence[str], str], list[str]] | None = None
