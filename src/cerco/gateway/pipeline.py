"""A tool call's way through the seven layers, whoever proposed it."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

from cerco.gateway import outcomes
from cerco.gateway.approvals import ApprovalRecord, ApprovalStore
from cerco.gateway.audit import Audit, Trail
from cerco.gateway.config.agent import CommandTool, Http, Mcp
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.folder import AgentConfig
from cerco.gateway.database import Database
from cerco.gateway.files import SessionFiles
from cerco.gateway.journal import Write, WriteJournal
from cerco.gateway.layers.execution import Lease, SandboxPool
from cerco.gateway.layers.external import Connections, Work
from cerco.gateway.layers.route import PausedAgents, Router
from cerco.gateway.layers.session import SessionRecord, Sessions
from cerco.gateway.layers.tenant import Tenant
from cerco.gateway.layers.tool import AgentTool, Toolbox
from cerco.gateway.layers.workspace import AgentMemory, Workspace
from cerco.gateway.metrics import Metrics
from cerco.gateway.outbound import Outbound
from cerco.gateway.refusal import Json, Refusal, outcome_unknown
from cerco.gateway.tools import command
from cerco.gateway.tools.builtin import BUILT_INS, ToolContext, describe_result
from cerco.gateway.tools.upstream import Upstreams

KEY_VARIABLE = "IDEMPOTENCY_KEY"


class Call(NamedTuple):
    session: str
    tool: str
    arguments: Any
    key: str | None = None  # a write runs at most once under its key
    turn: int | None = None
    approval: str | None = None  # the decision that it carries out
    journal: str | None = None  # the session that records an outward write, if it is another


class Pipeline:
    """Holds the seven layers. `call` takes a tool call through them, and is the place to start."""

    def __init__(
        self,
        current: CurrentConfig,
        database: Database,
        outbound: Outbound,
        metrics: Metrics,
        backend: str | None,
    ) -> None:
        self.current, self.database, self._metrics = current, database, metrics
        self.audit = Audit(database, current, metrics)
        self.journal = WriteJournal(database)
        self.approvals = ApprovalStore(database, current)
        self.files = SessionFiles(database, current)
        self.tenant = Tenant(current.settings.tenant)
        self.pauses = PausedAgents(database)
        self.sessions = Sessions(database, current)
        self.sandboxes = SandboxPool(current, backend)
        self.connections = Connections(current, outbound)
        self.upstreams = Upstreams(current, self.connections, outbound)
        self.configure()

    def configure(self) -> None:
        config = self.current.config
        self.router = Router(config.settings)
        self.toolboxes = {name: Toolbox(agent.settings) for name, agent in config.agents.items()}
        # Prometheus sees no increase in a series that begins at 1, so no alert would fire.
        for agent, tool in self._outward_writes():
            self._metrics.writes.labels(agent, tool, "unknown")

    def recover(self) -> None:
        """Whatever was under way when the gateway last stopped is now in doubt."""
        writes = self._outward_writes()
        for entry in self.audit.recover():
            if (call := (entry["agent"], entry["target"])) in writes:
                self._metrics.writes.labels(*call, "unknown").inc()
        self.journal.recover()
        self.approvals.recover()

    def route(self, trail: Trail) -> str:
        """Takes an authenticated caller through layers 1 and 2, and gives their agent."""
        if "tenant" not in trail.passed:
            self.tenant.check()
            trail.passed.add("tenant")
        trail.agent = self.router.agent_for(trail.caller)
        trail.passed.add("route")
        return trail.agent

    def open(self, trail: Trail, conversation: str, *, is_group: bool = False) -> SessionRecord:
        """Takes a caller through layers 1 to 3, and gives the conversation's session."""
        agent = self.route(trail)
        session = self.sessions.open(trail.caller, agent, conversation, is_group=is_group)
        trail.session = session.id
        trail.passed.add("session")
        return session

    def enter(
        self, trail: Trail, session_id: str, *, live: bool = True
    ) -> tuple[SessionRecord, Workspace]:
        """Takes a caller through layers 1 to 4, into a session that exists."""
        session = self.sessions.check(trail.caller, self.route(trail), session_id, live=live)
        trail.session = session.id
        trail.passed.add("session")
        workspace = Workspace(self.current.config, session.agent, session.id)
        trail.passed.add("workspace")
        return session, workspace

    async def call(self, trail: Trail, call: Call) -> Json:
        arguments = call.arguments
        trail.target, trail.arguments = call.tool, arguments
        async with contextlib.AsyncExitStack() as stack:
            config, lease = None, None
            # A reload during the wait for a sandbox sends the call through the layers again.
            while config is not self.current.config:
                await stack.aclose()
                config = self.current.config
                session, workspace = self.enter(trail, call.session)
                self.pauses.check(session.agent)
                named = self.toolboxes[session.agent].tools.get(call.tool)
                _check_path(workspace, named, arguments)
                lease = None
                if named and named.needs_sandbox:
                    must_wait = not self.sandboxes.is_warm(workspace, named.program)
                    leasing = self.sandboxes.lease(workspace, named.program, trail.caller)
                    lease = await stack.enter_async_context(leasing)
                    trail.passed.add("execution")
                    if must_wait:
                        self._check_still_open(trail, session)

            tool = self.toolboxes[session.agent].check(call.tool, arguments, self.current.secrets)
            trail.passed.add("tool")
            # Before the approval, so that nobody is asked about a call that could never run.
            work = self._plan(trail, call, tool, session, workspace.agent, lease)
            trail.result = result = await self._once(trail, call, session, tool, work)
        if tool.is_outward_write:
            trail.outcome = outcomes.of_result(result)[0]
        if tool.is_remote:
            trail.passed.add("external")
        return result

    async def end(self, session: SessionRecord) -> None:
        """Ends a session, its sandboxes and its requests at once. Its files go soon after."""
        with self.database.transaction(synced=True):
            self.sessions.end(session)
            self.approvals.expire_in(session)
        await self.sandboxes.close(session.id)

    def set_paused(self, trail: Trail, agent: str, *, is_paused: bool) -> None:
        trail.action, trail.target = "pause" if is_paused else "resume", agent
        if agent not in self.router.approved_by(trail.caller):
            raise Refusal("route", "not_an_approver", "this is not one of your agents.")
        trail.agent = agent
        if is_paused:
            self.pauses.pause(agent, trail.caller.sender)
        else:
            self.pauses.resume(agent)

    def _outward_writes(self) -> set[tuple[str, str]]:
        return {
            (agent, name)
            for agent, toolbox in self.toolboxes.items()
            for name, tool in toolbox.tools.items()
            if tool.is_outward_write
        }

    def _check_still_open(self, trail: Trail, session: SessionRecord) -> None:
        try:
            self.sessions.check(trail.caller, session.agent, session.id)
        except Refusal:
            # It ended during the wait for a sandbox, whose start made its folder anew.
            self.sessions.clear_again(session)
            raise
        self.pauses.check(session.agent)

    def _plan(
        self,
        trail: Trail,
        call: Call,
        tool: AgentTool,
        session: SessionRecord,
        agent: AgentConfig,
        lease: Lease | None,
    ) -> Work:
        action, arguments = tool.action, call.arguments
        if isinstance(action, Http):
            return self.connections.prepare(agent.name, action, arguments)
        if isinstance(action, Mcp):
            upstream = self.upstreams.named(agent, action.server, lease)
            name = action.tool or tool.name
            pin = agent.pins.get(action.server, {}).get(name)
            return partial(self.upstreams.call, upstream, name, arguments, pin)
        if isinstance(action, CommandTool):
            assert lease is not None
            argv = command.fill(action.argv, arguments, agent.files)
            return partial(_run, lease, argv, self.current.secrets.values_of(action.secrets))
        context = ToolContext(
            lease,
            AgentMemory(self.database, agent, session, trail.caller),
            partial(self.files.offer, session.id, call.turn),
            self.current.limits.file_size,
        )
        return lambda _: BUILT_INS[tool.name].perform(context, arguments)

    async def _once(
        self, trail: Trail, call: Call, session: SessionRecord, tool: AgentTool, work: Work
    ) -> Json:
        """Nothing is awaited before `work`, so two equal calls cannot both find a way in."""
        needs_approval, is_outward = tool.needs_approval(call.arguments), tool.is_outward_write
        write: Write | None = None
        approval: ApprovalRecord | None = None
        # A sandbox's own files are not worth a wait for the disk, unless the caller says so.
        if is_outward or (call.key and (tool.effect == "write" or needs_approval)):
            holder = call.journal if is_outward and call.journal else session.id
            write = Write.of(holder, call.key, call.turn, tool.name, call.arguments)
            if (earlier := self.journal.earlier_result(write, is_outward=is_outward)) is not None:
                trail.action = "replay"
                return earlier
            if is_outward and tool.is_remote:
                self.journal.check_not_repeated(write)
        if call.approval:
            self.approvals.check_usable(call.approval)
        if needs_approval or call.approval:
            approval = self.approvals.require(
                trail.caller, session, tool.name, call.arguments, call.turn
            )
        if write and self.journal.key_in_doubt(write):
            work = partial(_repeat, work)
        with self.database.transaction(synced=bool(write or approval)):
            if approval:
                self.approvals.use(approval)
            key = self.journal.begin(write, approval.id if approval else None) if write else ""
            self.sessions.touch(session)
            row = self.audit.begin(trail)
        trail.row = row

        def settle(outcome: str, detail: str, result: Json | None) -> None:
            if approval:
                self.approvals.finish(approval.id, outcome, self.current.secrets.redact(detail))
            if write and result is not None and not (is_outward and outcome == "unknown"):
                self.journal.finish(write, result, key)
            elif write:
                self.journal.abandon(write, may_have_run=outcome == "unknown")

        result = None
        outcome, detail = "unknown", ""
        try:
            result = self.current.secrets.redact(await work(key if is_outward else None))
            outcome, detail = outcomes.of_result(result)
            return result
        except BaseException as error:
            outcome, detail = outcomes.of_error(error)
            raise
        finally:
            if is_outward:
                self._metrics.writes.labels(session.agent, tool.name, outcome).inc()
            if write or approval:
                # The call has been made, so a full disk must not keep its result from the caller.
                self.database.eventually(partial(settle, outcome, detail, result))


def _check_path(workspace: Workspace, tool: AgentTool | None, arguments: Any) -> None:
    path = arguments.get("path") if isinstance(arguments, dict) else None
    if tool and tool.name in ("read_file", "write_file", "send_file") and isinstance(path, str):
        workspace.check_path(path, is_write=tool.name == "write_file")


async def _repeat(work: Work, key: str | None) -> Json:
    """A repeat that is declined, or does not get through, says nothing of the first attempt.

    A service may even decline it just because that one succeeded.
    """
    try:
        result = await work(key)
    except Refusal as refusal:
        if refusal.may_have_run:
            raise
        layer, detail = refusal.layer, refusal.reason
    else:
        layer = "external"
        outcome, detail = outcomes.of_result(result)
        if outcome != "declined":
            return result
    cause = f"an earlier attempt was cut short, and this one was not accepted ({detail})"
    raise outcome_unknown(layer, cause)


async def _run(lease: Lease, argv: list[str], env: dict[str, str], key: str | None) -> Json:
    return describe_result(await lease.run(argv, env=env | ({KEY_VARIABLE: key} if key else {})))
