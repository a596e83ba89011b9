"""`Sandbox` and `run`."""

import _thread
import os
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from cerco.activity.denials import Denial
from cerco.errors import UsageError
from cerco.host.paths import system_path
from cerco.host.text import printable, say
from cerco.policy.settings import Source
from cerco.sandbox import call
from cerco.sandbox.call import Arguments, RunOptions
from cerco.sandbox.commands import Commands, checked
from cerco.sandbox.execution import Execution
from cerco.sandbox.open_files import make_room_for
from cerco.sandbox.result import Result
from cerco.sandbox.session import Options, Session

if TYPE_CHECKING:
    from cerco.approvals.request import Callback
    from cerco.changes.handles import Changes, Checkpoint
    from cerco.policy.model import Policy

Path = str | os.PathLike[str]
Mode = Literal["enforce", "learn", "permissive"]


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
    """

    _session: Session
    _keeps_running = True

    def __init__(
        self,
        policy: "Policy | Path | None" = None,
        *,
        workspace: Path | None = ".",
        mode: Mode = "enforce",
        backend: str | None = None,
        accept_weaker: Collection[str] = (),
        on_request: "Callback | None" = None,
        ask: bool = False,
        agent: str | None = None,
        checkpoint: bool | None = None,
        review: bool = False,
        disposable: bool = False,
        mount_at: Path | None = None,
        image: Path | None = None,
        user: Literal["root"] | None = None,
    ) -> None:
        if not isinstance(backend, str | None):
            raise UsageError(f"backend must be a backend's name, not {backend!r}.")
        is_empty, weaker = workspace is None, _rule_names(accept_weaker)
        if is_empty and not disposable:
            raise UsageError("workspace must be a folder's path. None needs disposable=True.")
        folder = "" if workspace is None else call.path_of(workspace, "workspace")
        for name, switch in (
            ("ask", ask),
            ("checkpoint", False if checkpoint is None else checkpoint),
            ("review", review),
            ("disposable", disposable),
        ):
            if not isinstance(switch, bool):
                raise UsageError(f"{name} must be True or False, not {switch!r}.")
        _check_asking(on_request, agent)
        options = Options(folder, _source(policy), None, backend, mode, weaker)
        options = options._replace(checkpoint=checkpoint, review=review, opens_terminals=True)
        options = options._replace(
            on_request=on_request, ask=ask, agent=agent, keeps_running=self._keeps_running
        )
        make_room_for(self)
        if disposable:
            from cerco.sandbox import disposable_options

            self._adopt(disposable_options.start(options, mount_at, image, user, is_empty=is_empty))
        elif (mount_at, image, user) == (None, None, None):
            self._adopt(Session(options))
        else:
            raise UsageError("mount_at, image and user need disposable=True. Add that.")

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
    """For a session that `Sandbox`'s own arguments cannot describe."""
    sandbox = Sandbox.__new__(Sandbox)
    make_room_for(sandbox)
    sandbox._adopt(start())
    return sandbox


class _SingleUse(Sandbox):
    """For one command, so a grant that cannot reach it goes to the workspace's next run."""

    _keeps_running = False


@overload
def run(
    args: Arguments,
    *,
    policy: "Policy | Path | None" = None,
    workspace: Path | None = ".",
    mode: Mode = "enforce",
    backend: str | None = None,
    accept_weaker: Collection[str] = (),
    on_request: "Callback | None" = None,
    ask: bool = False,
    agent: str | None = None,
    checkpoint: bool | None = None,
    review: bool = False,
    disposable: bool = False,
    mount_at: Path | None = None,
    image: Path | None = None,
    user: Literal["root"] | None = None,
    text: Literal[True],
    **options: Unpack[RunOptions],
) -> Result[str]: ...
@overload
def run(
    args: Arguments,
    *,
    policy: "Policy | Path | None" = None,
    workspace: Path | None = ".",
    mode: Mode = "enforce",
    backend: str | None = None,
    accept_weaker: Collection[str] = (),
    on_request: "Callback | None" = None,
    ask: bool = False,
    agent: str | None = None,
    checkpoint: bool | None = None,
    review: bool = False,
    disposable: bool = False,
    mount_at: Path | None = None,
    image: Path | None = None,
    user: Literal["root"] | None = None,
    text: bool = False,
    **options: Unpack[RunOptions],
) -> Result[Any]: ...
def run(
    args: Arguments,
    *,
    policy: "Policy | Path | None" = None,
    workspace: Path | None = ".",
    mode: Mode = "enforce",
    backend: str | None = None,
    accept_weaker: Collection[str] = (),
    on_request: "Callback | None" = None,
    ask: bool = False,
    agent: str | None = None,
    checkpoint: bool | None = None,
    review: bool = False,
    disposable: bool = False,
    mount_at: Path | None = None,
    image: Path | None = None,
    user: Literal["root"] | None = None,
    text: bool = False,
    **options: Unpack[RunOptions],
) -> Result[Any]:
    """Run one command in a sandbox of its own. See `Sandbox` and `Sandbox.run`."""
    with _SingleUse(
        policy,
        workspace=workspace,
        mode=mode,
        backend=backend,
        accept_weaker=accept_weaker,
        on_request=on_request,
        ask=ask,
        agent=agent,
        checkpoint=checkpoint,
        review=review,
        disposable=disposable,
        mount_at=mount_at,
        image=image,
        user=user,
    ) as box:
        result = Execution(box._session, args, text, options).finish()
        if disposable:
            result = replace(result, changes=box.changes())
        late: list[Denial] = list(box._session.close())
    if late or checkpoint or review:
        changes = box.changes() if checkpoint or review else result.changes
        result = replace(result, denials=[*result.denials, *late], changes=changes)
    return checked(result, options)


def _close_and_tell(session: Session) -> None:
    """No result is left to carry these denials."""
    for denial in session.close():
        say(denial.describe(printable(denial.target)))
    session.record_changes(tells=False)


def _close_abandoned(session: Session) -> None:
    """The collector may run on any thread, even the guard's, which closing waits for."""
    if _thread.get_ident() == threading.main_thread().ident:
        _close_and_tell(session)
    else:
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
    from cerco.policy.model import Policy, source_of

    if not isinstance(policy, Policy):
        raise UsageError(
            f"policy must be a cerco.Policy or a file's path, not {type(policy).__name__}. "
            "For a dict, pass cerco.Policy(**data)."
        )
    return source_of(policy)
