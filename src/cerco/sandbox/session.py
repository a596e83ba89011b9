"""One sandbox over its whole life, shared by the library and the command line."""

import contextlib
import os
import time
from _thread import allocate_lock
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cerco.activity.denials import Denial
from cerco.approvals.pending import take_pending_grants
from cerco.backends import registry
from cerco.backends.protocol import Command, Instance, Request
from cerco.errors import BackendError, SandboxError
from cerco.host.disk import Disk
from cerco.host.folders import Host, make_own_folder
from cerco.host.text import printable, say
from cerco.policy.loader.resolve import load_perimeter
from cerco.policy.loader.workspace import absolute, resolve_workspace
from cerco.policy.perimeter import Perimeter
from cerco.policy.settings import PROJECT_FILE, Settings, Source
from cerco.sandbox.cell import Cell, Wiring
from cerco.sandbox.options import Options as Options
from cerco.sandbox.recording import Recorded, Recorder

if TYPE_CHECKING:
    from cerco.approvals.grant import Grant
    from cerco.approvals.reception import Reception

TIMEOUT_STATUS = 124
# How long a killed command gets to be reported dead, before the whole sandbox is ended.
KILL_SECONDS = 5


def exit_status(number: int) -> int:
    """An "exited" event's number, as a shell would give it."""
    return number if number >= 0 else 128 - number


def finish_crashed_runs(host: Host) -> None:
    for denial in registry.recover(os.path.realpath(host.state_folder)):
        say(f"after a run that was cut short: {denial.describe(printable(denial.target))}")


class Session:
    """The kernel cannot widen a sandbox, so an approved file grant starts a new cell for the
    commands that follow."""

    def __init__(
        self, options: Options, *, terminal: bool = False, host: Host | None = None
    ) -> None:
        options.check()
        self._host = host = host or Host.current()
        self._workspace = workspace = resolve_workspace(options.workspace, host, Disk())
        if isinstance(options.policy, str) and options.policy and options.keeps_running:
            options = options._replace(policy=absolute(options.policy))  # it may be read again
        self._options, self._terminal, self._owner = options, terminal, os.getpid()
        # These change the disk, so they come before the look at it that the plan rests on.
        finish_crashed_runs(host)
        make_own_folder(host.state_folder, "XDG_STATE_HOME")
        make_own_folder(host.private_cache(workspace), "XDG_CACHE_HOME")
        self.run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self._granted = list(take_pending_grants(host, workspace))
        self._waiting: list[Grant] = []  # for the next command
        self._cells: list[Cell] = []
        self._receptions: dict[Cell, Reception] = {}
        self._late: list[Denial] = []
        self._changing, self._receiving = allocate_lock(), allocate_lock()
        self._is_closed, self._made = False, 0

        disk = Disk()
        self.perimeter = self._load(disk, self._granted)
        options.check_against_ceiling(self.perimeter)
        self._recorder = Recorder(self.perimeter, self.run_id, options.agent or "")
        self.warnings = [printable(each) for each in self.perimeter.warnings]
        try:
            self._cell = cell = self._start_first_cell(disk)
        except BaseException:
            self._recorder.close()
            raise
        self.backend, self.coverage, self.observed = cell.backend, cell.coverage, cell.observed
        self.warnings += cell.warnings
        self.warnings += [
            f"this run also has an approved request: {each.operation} {printable(each.target)}"
            for each in self._granted
        ]
        self._options = options._replace(backend=cell.backend)

    @property
    def instance(self) -> Instance:
        return self._cell.instance

    def spawn(
        self,
        argv: Sequence[bytes],
        stdio: Sequence[int | None],
        *,
        cwd: str | None = None,
        env: Mapping[bytes, bytes | None] | None = None,
        foreground: bool = False,
        wants_pid: bool = False,
    ) -> Command:
        """`env` is laid over the policy's; None removes a variable."""
        if os.getpid() != self._owner:
            # The parent's guard would take this command's changes for the host's, and keep them.
            raise SandboxError("this sandbox belongs to the parent process. Start a new one.")
        folder = os.fsencode(os.path.join(self._workspace, cwd) if cwd else self._workspace)
        with self._changing:
            cell = self._take_up_grants() if self._waiting else self._cell
            variables = {**cell.env, b"PWD": os.path.normpath(folder)}
            for name, value in (env or {}).items():
                if value is None:
                    variables.pop(name, None)
                else:
                    variables[name] = value
            request = Request(argv, variables, folder, stdio, foreground, wants_pid)
            on_close = None if cell is self._cell else lambda: self._retire(cell)
            try:
                command = Recorded(lambda: cell.instance.spawn(request), self._recorder, on_close)
            except OSError as error:
                raise SandboxError(f"cannot start the command: {error.strerror}.") from None
        try:
            # Written while the command starts, which a warm run has no time to wait for.
            words = [os.fsdecode(word) for word in argv]
            self._recorder.audit("run", argv=words, mode=self._options.mode, backend=self.backend)
        except BaseException:
            command.close()
            raise
        return command

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        with contextlib.closing(self._recorder):
            self._recorder.audit("exit", exit_code=status, limit_hit=limit_hit)

    def close(self) -> Sequence[Denial]:
        # A forked child must not end its parent's sandbox on the way out.
        if os.getpid() != self._owner:
            return ()
        self._is_closed = True
        for cell in list(self._cells):
            self._retire(cell)
        self._recorder.close()
        late, self._late = self._late, []
        return [*late, *self._recorder.ledger.rest()]

    def _load(self, disk: Disk, grants: Sequence["Grant"], *, floor: bool = False) -> Perimeter:
        # A person approved a real path. If a link has come since, the grant has lapsed.
        grants = [each for each in grants if each.is_network or not disk.resolve(each.target).links]
        options, extra = self._options, [_as_source(grants)] if grants else []
        return load_perimeter(
            self._workspace,
            options.policy,
            options.flags,
            self._host,
            disk,
            permissive=floor,
            extra=extra,
        )

    def _start_first_cell(self, disk: Disk) -> Cell:
        try:
            return self._start_cell(self.perimeter, disk, self._granted)
        except BackendError as error:
            if not self._granted:
                raise
            self.warnings.append(f"an approved request is left out: {error}")
        self._granted, self.perimeter = [], self._load(disk, [])
        self._recorder.note_policy(self.perimeter)
        return self._start_cell(self.perimeter, disk, [])

    def _start_cell(self, policy: Perimeter, disk: Disk, grants: Sequence["Grant"]) -> Cell:
        is_permissive = self._options.mode == "permissive"
        enforced = self._load(disk, grants, floor=True) if is_permissive else policy
        if any(each.is_publishing for each in self._cells) and enforced.network:
            enforced = enforced._replace(network=enforced.network._replace(publish=()))
        self._made += 1
        name = self.run_id if self._made == 1 else f"{self.run_id}-{self._made}"
        wiring = Wiring(self._host, self._recorder.record, self._receive, self._ask)
        cell = Cell(name, self._options, policy, enforced, disk, wiring, terminal=self._terminal)
        self._cells.append(cell)
        if self._is_closed:
            self._retire(cell)
        return cell

    def _take_up_grants(self) -> Cell:
        """The cell for the next command. A grant for one command gets a cell of its own."""
        if self._is_closed:
            return self._cell
        waiting, self._waiting = self._waiting, []
        once = [grant for grant in waiting if grant.scope == "once"]
        if lasting := [grant for grant in waiting if grant.scope != "once"]:
            old, disk, grants = self._cell, Disk(), [*self._granted, *lasting]
            policy = self._load(disk, grants)
            if old.instance.is_empty():
                self._retire(old)
            self._cell, self._granted = self._start_cell(policy, disk, grants), grants
            self.perimeter = policy
            self._recorder.note_policy(policy)
        if not once:
            return self._cell
        disk, grants = Disk(), [*self._granted, *once]
        return self._start_cell(self._load(disk, grants), disk, grants)

    def _retire(self, cell: Cell) -> None:
        denials = cell.close()
        with self._receiving:
            reception = self._receptions.pop(cell, None)
        if reception:
            reception.close()
        with contextlib.suppress(ValueError):
            self._cells.remove(cell)
        self._recorder.log(denials)
        self._late += denials

    def _apply(self, grant: "Grant") -> None:
        if not grant.is_network:
            self._waiting.append(grant)
            return
        for cell in list(self._cells):
            cell.allow_host(grant.target, once=grant.scope == "once")
        if grant.scope != "once":
            self._granted.append(grant)

    def _receive(self, cell: Cell, line: bytes) -> None:
        self._reception(cell).receive(line)

    def _ask(self, cell: Cell, target: str) -> bool:
        return self._reception(cell).ask(target)

    def _reception(self, cell: Cell) -> "Reception":
        from cerco.approvals.reception import Context, Reception

        options = self._options
        with self._receiving:
            if cell not in self._receptions:
                context = Context(
                    host=self._host,
                    run=cell.name,
                    workspace=self._workspace,
                    agent=options.agent or "",
                    policy=self._recorder.policy,
                    policy_file=self._policy_file(),
                    shared_folder=cell.instance.files_on_host,
                    perimeter=lambda: cell.policy,
                    apply=self._apply,
                    audit=self._recorder.audit,
                    on_request=options.on_request,
                    keeps_running=options.keeps_running,
                )
                self._receptions[cell] = Reception(context)
            return self._receptions[cell]

    def _policy_file(self) -> str | None:
        policy = self._options.policy
        if policy is None:
            return f"{self._workspace}/{PROJECT_FILE}"
        return absolute(policy) if isinstance(policy, str) else policy.file


def _as_source(grants: Sequence["Grant"]) -> Source:
    def targets(operation: str, *, is_network: bool = False) -> list[str]:
        return [g.target for g in grants if (g.operation, g.is_network) == (operation, is_network)]

    settings = Settings(
        write=targets("write"),
        read=targets("read"),
        sockets=targets("connect"),
        allow_hosts=targets("connect", is_network=True),
    )
    return Source("an approved request", settings)
