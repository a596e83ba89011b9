"""Layer 5: one warm sandbox for each session, capped in number and closed when idle."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from cerco.errors import CercoError
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import Limits
from cerco.gateway.confinement import policy_for
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.workspace import Workspace
from cerco.gateway.refusal import Refusal
from cerco.host.files import remove_tree
from cerco.host.folders import Host
from cerco.host.text import say
from cerco.sandbox.aio import AsyncSandbox
from cerco.sandbox.result import Result

_MOST_CALLS = 32  # at once, in one session
_MOST_STARTING = 4  # more would only take the processor from the calls under way


class Lease:
    """A session's sandbox, and the calls that are using it."""

    def __init__(
        self, starting: asyncio.Task[AsyncSandbox], largest_output: int, starter: Caller
    ) -> None:
        self.starting, self.largest_output, self.starter = starting, largest_output, starter
        self.calls, self.idle_since, self.is_broken = 0, time.monotonic(), False

    @property
    def sandbox(self) -> AsyncSandbox:
        return self.starting.result()

    async def run(
        self, argv: Sequence[str], stdin: bytes | None = None, *, headroom: int = 0
    ) -> Result[bytes]:
        """`headroom` is for output that is not passed on to the caller."""
        if any("\0" in word for word in argv) or not argv[0]:
            reason = "a command needs a program's name, and cannot hold a NUL character."
            raise Refusal("execution", "invalid_command", reason, 422)
        words = [word.encode(errors="surrogateescape") for word in argv]
        try:
            return await self.sandbox.run(
                words, input=stdin, max_output=self.largest_output + headroom
            )
        except CercoError as error:
            self.is_broken = True
            reason = f"{error} The next call gets a new sandbox."
            raise Refusal("execution", "sandbox_failed", reason, 503, may_have_run=True) from None


class Sandboxes:
    def __init__(self, limits: Limits, secrets: Secrets, backend: str | None) -> None:
        self._limits, self._secrets, self.backend = limits, secrets, backend
        self._leases: dict[str, Lease] = {}
        self._closing: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._starts = asyncio.Semaphore(_MOST_STARTING)

    @contextlib.asynccontextmanager
    async def lease(self, workspace: Workspace, caller: Caller) -> AsyncIterator[Lease]:
        session = workspace.folder.name
        lease = self._leases.get(session) or await self._admit(workspace, caller)
        if lease.calls >= _MOST_CALLS:
            reason = f"this session has {_MOST_CALLS} calls under way. Wait for one to end."
            raise Refusal("execution", "too_many_calls", reason, 429, retry_after=1)
        lease.calls += 1
        try:
            try:
                await asyncio.shield(lease.starting)
            except (CercoError, OSError) as error:
                lease.is_broken = True
                say(self._secrets.redact(f"a sandbox of {workspace.agent.name} failed: {error}"))
                reason = "the sandbox could not start, so nothing ran. See the gateway's log."
                raise Refusal("execution", "sandbox_unavailable", reason, 503) from None
            yield lease
        finally:
            lease.calls -= 1
            lease.idle_since = time.monotonic()
            if lease.is_broken and self._leases.get(session) is lease:
                self._retire(session)
            self._changed.set()

    async def start(self, workspace: Workspace) -> AsyncSandbox:
        async with self._starts:
            workspace.prepare()
            policy = await asyncio.to_thread(policy_for, workspace, self._secrets)
            sandbox = AsyncSandbox(
                policy,
                workspace=workspace.folder,
                backend=self.backend,
                agent=workspace.agent.name,
                checkpoint=False,  # the folder is thrown away with its session
            )
            await sandbox.__aenter__()
        self.backend = sandbox.backend  # a later failure must not fall back to a weaker one
        return sandbox

    def folders(self) -> dict[str, list[str]]:
        """For each session with a running sandbox, where on disk its files can end up."""
        host = Host.current()
        return {
            session: [box.workspace, host.private_cache(box.workspace), _quarantine(box)]
            for session, lease in self._leases.items()
            if lease.starting.done() and not lease.starting.exception()
            for box in [lease.sandbox]
        }

    def reap_idle(self) -> None:
        oldest = time.monotonic() - self._limits.sandbox_idle
        for session, lease in list(self._leases.items()):
            if not lease.calls and lease.idle_since <= oldest:
                self._retire(session)

    async def close(self, session: str) -> None:
        if session in self._leases:
            self._retire(session)
        if session in self._closing:
            await asyncio.shield(self._closing[session])

    async def close_all(self) -> None:
        await asyncio.gather(*map(self.close, [*self._leases, *self._closing]))

    async def _admit(self, workspace: Workspace, caller: Caller) -> Lease:
        """At the cap, the sandbox idle longest makes room; at a sender's share, one of theirs."""
        session, limits = workspace.folder.name, self._limits
        deadline = asyncio.get_running_loop().time() + limits.sandbox_wait
        share = limits.sandboxes_per_sender or limits.sandboxes - limits.sandboxes // 5
        while session not in self._leases:
            own = {name: each for name, each in self._leases.items() if each.starter == caller}
            has_share = len(own) >= share
            has_room = len(self._leases) + len(self._closing) < limits.sandboxes
            if has_room and not has_share and session not in self._closing:
                starting = asyncio.create_task(self.start(workspace))
                self._leases[session] = Lease(starting, limits.output, caller)
                break
            yielding = own if has_share else self._leases
            idle = [name for name, lease in yielding.items() if not lease.calls]
            if idle and not self._closing:
                self._retire(min(idle, key=lambda name: self._leases[name].idle_since))
            self._changed.clear()
            try:
                async with asyncio.timeout_at(None if self._closing else deadline):
                    await self._changed.wait()
            except TimeoutError:
                if has_share and share < limits.sandboxes:
                    reason = (
                        f"your {share} sandboxes are busy (limits.sandboxes_per_sender). "
                        "Wait for a call to end."
                    )
                    raise Refusal(
                        "execution", "too_many_sandboxes", reason, 429, retry_after=1
                    ) from None
                reason = (
                    f"all {limits.sandboxes} sandboxes are busy (limits.sandboxes). Try again soon."
                )
                raise Refusal("execution", "busy", reason, 503, retry_after=1) from None
        return self._leases[session]

    def _retire(self, session: str) -> None:
        async def close(lease: Lease) -> None:
            try:
                with contextlib.suppress(CercoError, OSError):
                    await (sandbox := await lease.starting).close()
                    await asyncio.to_thread(remove_tree, _quarantine(sandbox))
            finally:
                del self._closing[session]
                self._changed.set()

        self._closing[session] = asyncio.create_task(close(self._leases.pop(session)))


def _quarantine(sandbox: AsyncSandbox) -> str:
    """Where protected names that it made were moved. Nobody's own work is among them."""
    return f"{Host.current().state_folder}/quarantine/{sandbox.run_id}"
