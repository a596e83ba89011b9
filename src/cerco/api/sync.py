"""`Sandbox` and `run`."""

import _thread
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, cast, overload

from cerco.api import call
from cerco.api.call import Arguments, RunOptions
from cerco.api.commands import Commands, checked
from cerco.api.execution import Execution
from cerco.api.options import Options
from cerco.api.result import Result
from cerco.api.session import Session
from cerco.api.starting import start_session
from cerco.core.host.paths import system_path
from cerco.core.host.text import printable, say
from cerco.core.policy.settings import Source
from cerco.errors import CercoError, UsageError

if TYPE_CHECKING:
    from cerco.core.policy.model import Policy
    from cerco.requests.request import Callback
    from cerco.undo.handles import Changes, Checkpoint

Path = str | os.PathLike[str]
Mode = Literal["enforce", "learn", "permissive"]
# An idle sandbox holds about 12 descriptors, its proxy as many again, and each command 4 or more.
_DESCRIPTORS_EACH = 64
_sandboxes: "weakref.WeakSet[object]" = weakref.WeakSet()
_counting = threading.Lock()


class SandboxOptions(TypedDict, total=False):
    """What `Sandbox`, `AsyncSandbox` and `run` take, besides a policy and `on_request`."""

    workspace: Path | None  # default: the current folder
    mode: Mode
    backend: str | None
    accept_weaker: Collection[str]
    ask: bool
    agent: str | None
    checkpoint: bool | None
    review: bool
    disposable: bool
    mount_at: Path | None
    image: Path | None
    user: Literal["root"] | None
    accounts: bool


class _AllOptions(SandboxOptions, RunOptions):
    pass


class Sandbox(Commands):
    """A warm sandbox. Any number of threads may run commands in it at once.

    Without a `policy` (a `Policy`, or a file's path) it uses the workspace's cerco.toml, if any.
    Background processes, /tmp and loopback last until `close`.

    `on_request` answers requests for more access, on a thread of its own. With `ask`, a blocked
    connection is such a request. `agent` is a label for requests and the audit log.

    The workspace is recorded first, so that `changes` can tell what the commands did, and undo it.
    `checkpoint=True` also records what is large or can be made again, and False records nothing.
    `review` instead holds every change to the workspace back.

    A `disposable` sandbox changes nothing on the host, and leaves nothing. Its workspace can be at
    `mount_at`, or None for an empty one. Its root can be an `image`, and its `user` can be "root".
    With `accounts` it can have other users too, and a command can name its `account`.
    """

    _session: Session
    _keeps_running = True

    def __init__(
        self,
        policy: "Policy | Path | None" = None,
        *,
        on_request: "Callback | None" = None,
        **given: Unpack[SandboxOptions],
    ) -> None:
        options = _checked_options(policy, on_request, given)
        options = options._replace(keeps_running=self._keeps_running, opens_terminals=True)
        _make_room_for(self)
        self._adopt(start_session(options))

    def _adopt(self, session: Session) -> None:
        self._session = session
        self._finalizer = weakref.finalize(self, _close_abandoned, self._session)
        for warning in self._session.warnings:
            say(warning)

    @property
    def workspace(self) -> str:
        return system_path(self._session.perimeter.workspace)

    def checkpoint(self) -> "Checkpoint":
        """Record the workspace as it is now, to return to later."""
        tracker = self._session.tracker
        told = len(tracker.notices)
        checkpoint = tracker.checkpoint()
        for notice in tracker.notices[told:]:
            say(notice)
        return checkpoint

    def changes(self) -> "Changes":
        """What has changed since the first checkpoint, or is waiting for review."""
        return self._session.changes()

    def fork(self) -> "Sandbox":
        """Another disposable sandbox, with the same files and policy but no processes."""
        return sandbox_around(self._session.fork)

    def screenshot(self) -> bytes:
        """The private desktop, as a PNG."""
        return self._session.screenshot()

    def close(self) -> None:
        """End every process in the sandbox. Closing twice is harmless."""
        self._finalizer.detach()
        _close_and_tell(self._session)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def sandbox_around(start: Callable[[], Session]) -> Sandbox:
    """Wraps a session that `Sandbox`'s own arguments cannot describe."""
    sandbox = Sandbox.__new__(Sandbox)
    _make_room_for(sandbox)
    sandbox._adopt(start())
    return sandbox


class _SingleUse(Sandbox):
    """It runs one command, so a grant that cannot reach that goes to the workspace's next run."""

    _keeps_running = False


@overload
def run(
    args: Arguments,
    *,
    policy: "Policy | Path | None" = None,
    on_request: "Callback | None" = None,
    text: Literal[True],
    **options: Unpack[_AllOptions],
) -> Result[str]: ...
@overload
def run(
    args: Arguments,
    *,
    policy: "Policy | Path | None" = None,
    on_request: "Callback | None" = None,
    text: bool = False,
    **options: Unpack[_AllOptions],
) -> Result[Any]: ...
def run(
    args: Arguments,
    *,
    policy: "Policy | Path | None" = None,
    on_request: "Callback | None" = None,
    text: bool = False,
    **options: Unpack[_AllOptions],
) -> Result[Any]:
    """Run one command in a sandbox of its own. See `Sandbox` and `Sandbox.run`."""
    call.check_known(options, _AllOptions.__optional_keys__)
    for_sandbox = cast(SandboxOptions, _only(options, SandboxOptions.__optional_keys__))
    for_command = cast(RunOptions, _only(options, RunOptions.__optional_keys__))
    with _SingleUse(policy, on_request=on_request, **for_sandbox) as box:
        result = Execution(box._session, args, text, for_command).finish()
        if options.get("disposable"):
            result = replace(result, changes=_changes_of(box))
        late = box._session.close()
    if options.get("checkpoint") or options.get("review"):
        result = replace(result, changes=_changes_of(box))
    if late:
        result = replace(result, denials=[*result.denials, *late])
    return checked(result, for_command)


def _changes_of(box: Sandbox) -> "Changes":
    """The command has finished, so a failure here must not cost the caller its result."""
    try:
        return box.changes()
    except CercoError as error:
        from cerco.undo.unreadable import UnreadableChanges

        return UnreadableChanges(box.run_id, error)


def _only(options: Mapping[str, object], names: frozenset[str]) -> dict[str, object]:
    return {name: value for name, value in options.items() if name in names}


def _checked_options(
    policy: "Policy | Path | None", on_request: "Callback | None", given: SandboxOptions
) -> Options:
    call.check_known(given, SandboxOptions.__optional_keys__)
    backend, workspace = given.get("backend"), given.get("workspace", ".")
    if not isinstance(backend, str | None):
        raise UsageError(f"backend must be a backend's name, not {backend!r}.")
    for name in ("ask", "checkpoint", "review", "disposable", "accounts"):
        switch = given.get(name, False)
        if not isinstance(switch, bool) and (name, switch) != ("checkpoint", None):
            raise UsageError(f"{name} must be True or False, not {switch!r}.")
    _check_asking(on_request, given.get("agent"))
    chosen: dict[str, Any] = {
        **given,
        "workspace": "" if workspace is None else call.path_of(workspace, "workspace"),
        "accept_weaker": _rule_names(given.get("accept_weaker", ())),
    }
    options = Options(
        **chosen, empty=workspace is None, policy=_source(policy), on_request=on_request
    )
    if options.empty and not options.disposable:
        raise UsageError("workspace must be a folder's path. None needs disposable=True.")
    if options.lacks_disposable:
        raise UsageError("accounts, mount_at, image and user need disposable=True. Add that.")
    return options


def _close_and_tell(session: Session) -> None:
    """Prints the late denials, since no result is left to carry them."""
    for denial in session.close():
        say(denial.describe(printable(denial.target)))
    session.record_changes(tells=False)


def _close_abandoned(session: Session) -> None:
    """The collector may run on any thread, even the guard's, which closing waits for."""
    if threading.get_ident() == threading.main_thread().ident:
        _close_and_tell(session)
    else:
        # `Thread.start` takes a lock, which the interrupted thread may hold.
        _thread.start_new_thread(_close_and_tell, (session,))


def _check_asking(on_request: object, agent: object) -> None:
    if agent is not None and not (isinstance(agent, str) and agent.isprintable()):
        raise UsageError(f"agent must be a label of printable text, not {agent!r}.")
    if on_request is not None:
        import inspect

        if not callable(on_request):
            raise UsageError(f"on_request must be a function, not {on_request!r}.")
        if inspect.iscoroutinefunction(on_request):
            raise UsageError("an async on_request needs an event loop. Use cerco.AsyncSandbox.")


def _rule_names(given: Collection[str]) -> list[str]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"accept_weaker must be a list of rules' names, not {given!r}.")
    return [name.strip() for name in names]


def _source(policy: "Policy | Path | None") -> Source | str | None:
    if policy is None:
        return None
    if isinstance(policy, str | os.PathLike):
        return call.path_of(policy, "policy")
    from cerco.core.policy.model import Policy, source_of

    if not isinstance(policy, Policy):
        raise UsageError(
            f"policy must be a cerco.Policy or a file's path, not {type(policy).__name__}. "
            "For a dict, pass cerco.Policy(**data)."
        )
    return source_of(policy)


def _make_room_for(sandbox: object) -> None:
    """Raises the limit on descriptors. Call it before the start, as hundreds may start at once.

    The limit stays as it is while sandboxes take less than half of it, because `select` fails on a
    higher descriptor, and the program around us may use it.
    """
    if sys.platform != "win32":
        import resource

        with _counting:
            _sandboxes.add(sandbox)
            wanted = 2 * _DESCRIPTORS_EACH * len(_sandboxes)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 <= soft < wanted:
                wanted = wanted if hard < 0 else min(wanted, hard)
                with contextlib.suppress(OSError, ValueError):  # macOS has a lower bound still
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
