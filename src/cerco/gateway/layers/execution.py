"""Layer 5: warm sandboxes, capped in number and closed when idle.

A session has one for its built-in tools, and one for each command tool and MCP server that it uses.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import NamedTuple

from cerco import AsyncSandbox, CercoError, Result
from cerco.core.host.files import remove_tree
from cerco.core.host.folders import Host
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.confinement import policy_for
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.workspace import Workspace
from cerco.gateway.quota import writable_parts
from cerco.gateway.refusal import Refusal

_MOST_CALLS = 32  # at once, in one sandbox
_MOST_STARTING = 4  # more would only take the processor from the calls under way

log = logging.getLogger(__name__)


class SandboxKey(NamedTuple):
    session: str
    program: str  # "" for the built-in tools
    agent: str
    edition: int  # of that agent's configuration


class Lease:
    """One of a session's sandboxes, and the calls that are using it."""

    def __init__(
        self,
        starting: asyncio.Task[AsyncSandbox],
        workspace: Workspace,
        largest_output: int,
        starter: Caller,
    ) -> None:
        self.starting, self.workspace = starting, workspace
        self.largest_output, self.starter = largest_output, starter
        self.calls = 0
        self.idle_since = time.monotonic()
        self.is_broken = False

    @property
    def sandbox(self) -> AsyncSandbox:
        return self.starting.result()

    async def run(
        self,
        argv: Sequence[str],
        stdin: bytes | None = None,
        *,
        headroom: int = 0,
        env: Mapping[str, str] | None = None,
    ) -> Result[bytes]:
        """`headroom` is for output that is not passed on to the caller."""
        if any("\0" in word for word in argv) or not argv[0]:
            reason = "a command needs a program's name, and cannot hold a NUL character."
            raise Refusal("execution", "invalid_command", reason, 422)
        words = [word.encode(errors="surrogateescape") for word in argv]
        sandbox, folder = self.sandbox, str(self.workspace.folder)
        try:
            return await sandbox.run(
                words,
                input=stdin,
                max_output=self.largest_output + headroom,
                env=env,
                cwd=None if sandbox.workspace == folder else folder,
            )
        except CercoError as error:
            self.is_broken = True
            reason = f"{error} The next call gets a new sandbox."
            raise Refusal("execution", "sandbox_failed", reason, 503, may_have_run=True) from None


class SandboxPool:
    """Starts the sessions' sandboxes on demand, lends them to calls, and closes them."""

    def __init__(self, current: CurrentConfig, backend: str | None) -> None:
        self._current, self.backend = current, backend
        self._leases: dict[SandboxKey, Lease] = {}
        self._closing: dict[SandboxKey, asyncio.Task[None]] = {}
        self._editions: dict[str, int] = {}
        self._changed = asyncio.Event()
        self._starts = asyncio.Semaphore(_MOST_STARTING)

    def __len__(self) -> int:
        return len(self._leases)

    def is_warm(self, workspace: Workspace, program: str) -> bool:
        """Whether `lease` would give this sandbox without a wait."""
        lease = self._leases.get(self._key_of(workspace, program))
        return lease is not None and lease.starting.done()

    @contextlib.asynccontextmanager
    async def lease(
        self, workspace: Workspace, program: str, caller: Caller
    ) -> AsyncIterator[Lease]:
        key = self._key_of(workspace, program)
        lease = self._leases.get(key)
        if lease is None:
            lease = await self._admit(key, workspace, caller)
        if lease.calls >= _MOST_CALLS:
            reason = f"this session has {_MOST_CALLS} calls under way. Wait for one to end."
            raise Refusal("execution", "too_many_calls", reason, 429, retry_after=1)
        lease.calls += 1
        try:
            try:
                await asyncio.shield(lease.starting)
            except (CercoError, OSError) as error:
                lease.is_broken = True
                log.error("a sandbox of %s failed: %s", key.agent, error)
                reason = "the sandbox could not start, so nothing ran. See the gateway's log."
                raise Refusal("execution", "sandbox_unavailable", reason, 503) from None
            yield lease
        finally:
            lease.calls -= 1
            lease.idle_since = time.monotonic()
            is_over = lease.is_broken or (not lease.calls and self._is_outdated(key))
            if is_over and self._leases.get(key) is lease:
                self._retire(key)
            self._changed.set()

    async def start(self, workspace: Workspace, program: str, secrets: Secrets) -> AsyncSandbox:
        async with self._starts:
            workspace.prepare(program)
            policy = await asyncio.to_thread(policy_for, workspace, secrets, program)
            sandbox = AsyncSandbox(
                policy,
                workspace=workspace.own_folder(program),
                backend=self.backend,
                agent=workspace.agent.name,
                checkpoint=False,  # the folder is thrown away with its session
            )
            await sandbox.__aenter__()
        self.backend = sandbox.backend  # a later failure must not fall back to a weaker one
        return sandbox

    def outdate(self, agents: Collection[str]) -> None:
        """New calls get new sandboxes. Each old one is closed once its calls have ended."""
        for agent in agents:
            self._editions[agent] = self._editions.get(agent, 0) + 1
        self.reap_idle()

    def folders(self, stack: contextlib.ExitStack) -> dict[str, list[str]]:
        """For each session with a running sandbox, where on disk its files can end up.

        Some of the paths work only until `stack` is closed.
        """
        host = Host.current()
        found: dict[str, list[str]] = {}
        seen: set[str] = set()  # an outdated sandbox shares its workspace with the next
        for key, lease in self._leases.items():
            if lease.starting.done() and not lease.starting.exception():
                box = lease.sandbox
                paths = found.setdefault(key.session, [str(lease.workspace.folder)])
                paths.append(_quarantine(box))
                if box.workspace not in paths:
                    paths.append(box.workspace)
                if box.workspace not in seen:
                    seen.add(box.workspace)
                    paths += writable_parts(host.kept_folder(box.workspace), stack)
        return found

    def reap_idle(self) -> None:
        oldest = time.monotonic() - self._current.limits.sandbox_idle
        for key, lease in list(self._leases.items()):
            if not lease.calls and (lease.idle_since <= oldest or self._is_outdated(key)):
                self._retire(key)

    async def close(self, session: str | None = None) -> None:
        """Closes one session's sandboxes, or all of them."""
        for key in [each for each in self._leases if session in (None, each.session)]:
            self._retire(key)
        closing = [task for each, task in self._closing.items() if session in (None, each.session)]
        await asyncio.shield(asyncio.gather(*closing))

    def _key_of(self, workspace: Workspace, program: str) -> SandboxKey:
        agent = workspace.agent.name
        return SandboxKey(workspace.folder.name, program, agent, self._editions.get(agent, 0))

    def _is_outdated(self, key: SandboxKey) -> bool:
        return key.edition != self._editions.get(key.agent, 0)

    async def _admit(self, key: SandboxKey, workspace: Workspace, caller: Caller) -> Lease:
        """Starts a sandbox, closing the longest idle one for room: at their share, the sender's."""
        limits = self._current.limits
        deadline = asyncio.get_running_loop().time() + limits.sandbox_wait
        share = limits.sandboxes_per_sender or limits.sandboxes - limits.sandboxes // 5
        while key not in self._leases:
            own = {name: each for name, each in self._leases.items() if each.starter == caller}
            is_at_share = len(own) >= share
            has_room = len(self._leases) + len(self._closing) < limits.sandboxes
            if has_room and not is_at_share and key not in self._closing:
                starting = asyncio.create_task(
                    self.start(workspace, key.program, self._current.secrets)
                )
                self._leases[key] = Lease(starting, workspace, limits.output, caller)
                break
            evictable = own if is_at_share else self._leases
            idle = [name for name, lease in evictable.items() if not lease.calls]
            if idle and not self._closing:
                self._retire(min(idle, key=lambda name: self._leases[name].idle_since))
            self._changed.clear()
            try:
                async with asyncio.timeout_at(None if self._closing else deadline):
                    await self._changed.wait()
            except TimeoutError:
                if is_at_share and share < limits.sandboxes:
                    raise _sender_is_busy(share) from None
                raise _all_are_busy(limits.sandboxes) from None
        return self._leases[key]

    def _retire(self, key: SandboxKey) -> None:
        async def close(lease: Lease) -> None:
            try:
                with contextlib.suppress(CercoError, OSError):
                    sandbox = await lease.starting
                    await sandbox.close()
                    await asyncio.to_thread(remove_tree, _quarantine(sandbox))
            finally:
                del self._closing[key]
                self._changed.set()

        self._closing[key] = asyncio.create_task(close(self._leases.pop(key)))


def _sender_is_busy(share: int) -> Refusal:
    reason = (
        f"your {share} sandboxes are busy (limits.sandboxes_per_sender). Wait for a call to end."
    )
    return Refusal("execution", "too_many_sandboxes", reason, 429, retry_after=1)


def _all_are_busy(count: int) -> Refusal:
    reason = f"all {count} sandboxes are busy (limits.sandboxes). Try again soon."
    return Refusal("execution", "busy", reason, 503, retry_after=1)


def _quarantine(sandbox: AsyncSandbox) -> str:
    """The guard moves the protected names that a sandbox made here. None is a person's work."""
    return f"{Host.current().state_folder}/quarantine/{sandbox.run_id}"
