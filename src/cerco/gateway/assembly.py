"""One gateway: its parts put together, started, reloaded and stopped."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from cerco import CercoError
from cerco.gateway import startup
from cerco.gateway.channels.announcer import Announcer
from cerco.gateway.channels.chats import Chats
from cerco.gateway.channels.outbox import Outbox
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.settings import Oidc
from cerco.gateway.confinement import guarded_tools
from cerco.gateway.database import Database, exclusively
from cerco.gateway.health import Health
from cerco.gateway.housekeeping import Housekeeping
from cerco.gateway.identity.oidc import Provider
from cerco.gateway.identity.tokens import TokenStore
from cerco.gateway.layers.tenant import claim_folder
from cerco.gateway.logs import NOTICE
from cerco.gateway.metrics import Metrics
from cerco.gateway.models.client import Models
from cerco.gateway.outbound import Outbound
from cerco.gateway.pipeline import Pipeline
from cerco.gateway.rates import Throttle
from cerco.gateway.turns.context import ModelContext
from cerco.gateway.turns.decisions import Decisions
from cerco.gateway.turns.dialogue import Dialogue
from cerco.gateway.turns.inbox import Inbox
from cerco.gateway.turns.intake import Intake
from cerco.gateway.turns.runner import TurnRunner
from cerco.gateway.turns.threads import Threads
from cerco.gateway.usage import ModelUsage

PATIENCE = 5  # seconds that work under way gets when the gateway stops

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, current: CurrentConfig, backend: str | None = None) -> None:
        self.current, self.is_stopping = current, False
        self.database = database = Database(current.config.folder)
        self.metrics = metrics = Metrics()
        self.tokens, self.throttle = TokenStore(database), Throttle(current)
        self._outbound = outbound = Outbound(current)
        self.pipeline = pipeline = Pipeline(current, database, outbound, metrics, backend)
        self.audit = pipeline.audit
        self.providers = self._providers()

        self.chats = chats = Chats(current, outbound)
        self._outbox = outbox = Outbox(pipeline, chats)
        announcer = Announcer(pipeline, chats, outbox)

        self.inbox = inbox = Inbox(database, current)
        threads = Threads(database)
        self.models = Models(current, outbound, ModelUsage(database, current, metrics), metrics)
        dialogue = Dialogue(
            pipeline, inbox, ModelContext(pipeline, inbox, threads), self.models, chats
        )
        self.runner = runner = TurnRunner(pipeline, inbox, threads, dialogue, outbox)
        self.decisions = decisions = Decisions(pipeline, inbox, runner, announcer)
        self.intake = Intake(
            pipeline, chats, self.throttle, inbox, threads, runner, decisions, announcer, outbox
        )

        self.health = Health(pipeline, self.intake, metrics)
        self._housekeeping = Housekeeping(pipeline, inbox, threads, outbox, decisions, self.health)
        self._reloading = asyncio.Lock()

    async def prepare(self, stack: contextlib.AsyncExitStack) -> None:
        """Makes every check that can refuse the start. Nothing is sent or run for anybody yet."""
        pipeline, config = self.pipeline, self.current.config
        stack.callback(self.database.close)
        # Recovery takes whatever is under way for the remains of a crash.
        stack.enter_context(exclusively(config.folder))
        claim_folder(self.database, pipeline.tenant.name)
        pipeline.tenant.claim_host()
        await startup.try_sandboxes(pipeline.sandboxes, self.current, config.agents)
        startup.warn_of_gaps(pipeline.sandboxes)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._recover()
        housekeeping = asyncio.create_task(self._housekeeping.run())
        warming = asyncio.create_task(self.models.warm_up())
        await self.intake.listen()
        try:
            yield
        finally:
            self.is_stopping = True
            warming.cancel()
            async with self._reloading:
                await self.intake.stop()
            await self.runner.stop(PATIENCE)
            housekeeping.cancel()
            await self._outbox.stop(PATIENCE)
            await self.pipeline.sandboxes.close()
            await self._outbound.close()

    async def reload(self) -> None:
        """Turns and calls go on. Each meets the new configuration at its next step."""
        async with self._reloading:
            if self.is_stopping:
                return
            try:
                fresh, changed = await self._checked_configuration()
            except (CercoError, OSError) as error:
                self.metrics.reloads.labels("refused").inc()
                log.error("not reloaded, so the old configuration stays: %s", error)
                return
            self.current.config, self.current.secrets = fresh.config, fresh.secrets
            self.pipeline.configure()
            self.chats.configure()
            self.providers = self._providers()
            self.pipeline.sandboxes.outdate(changed)
            await self.intake.listen()
            self.metrics.reloads.labels("done").inc()
            log.log(NOTICE, "reloaded the configuration and secrets")

    async def _checked_configuration(self) -> tuple[CurrentConfig, list[str]]:
        """Loads and tries the new configuration. Also gives the agents whose sandboxes change."""
        old = self.current
        new = await asyncio.to_thread(startup.load, old.config.folder, old.secrets)
        claim_folder(self.database, new.settings.tenant)
        agents = {*old.config.agents, *new.config.agents}
        changed = [x for x in agents if _confinement(old, x) != _confinement(new, x)]
        remaining = [agent for agent in changed if agent in new.config.agents]
        await startup.try_sandboxes(self.pipeline.sandboxes, new, remaining)
        return new, changed

    def _providers(self) -> list[Provider]:
        return [
            Provider(name, channel, self.current.secrets, self._outbound)
            for name, channel in self.current.settings.channels.items()
            if isinstance(channel, Oidc)
        ]

    def _recover(self) -> None:
        pipeline = self.pipeline
        pipeline.recover()
        self._outbox.recover()
        for turn in self.inbox.recover():
            if session := pipeline.sessions.find(turn.session):
                self.runner.conclude(turn, session)
        for waiting in self.inbox.waiting_sessions():
            self.runner.wake(waiting)


def _confinement(current: CurrentConfig, name: str) -> object:
    """All that an agent's running sandboxes and MCP servers were started with."""
    if (agent := current.config.agents.get(name)) is None:
        return None
    programs = {
        name: (each.policy, current.secrets.values_of(each.secrets))
        for name, each in agent.settings.confined.items()
    }
    policies = {file: policy.to_dict() for file, policy in agent.policies.items()}
    hidden = [x for x in current.secrets.files if not x.startswith(f"{current.config.folder}/")]
    shared = ("run" in agent.settings.tools, bool(guarded_tools(agent.settings)))
    return programs, policies, hidden, shared, agent.settings.servers, current.limits.output
