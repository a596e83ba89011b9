"""What must hold before a configuration is served. `serve`, a reload and `check` all ask here."""

import contextlib
import os
import resource
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cerco import SandboxError, UsageError
from cerco.core.host.text import printable, say
from cerco.gateway.audit_chain import KEY_FILE
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.folder import Config, load_config
from cerco.gateway.config.resources import ResourceError, read_resource
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.database import DATABASE_FILE, Database, StateError, copy_database
from cerco.gateway.layers.execution import SandboxPool
from cerco.gateway.layers.tenant import Tenant, claim_folder
from cerco.gateway.layers.workspace import Workspace, clear_session

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

_FILES_PER_SANDBOX = 32  # 15 when idle, and the rest for its calls and their connections
_LANDLOCK_GAPS = (
    "under landlock a session can read the others' command lines, and on some machines chmod the "
    "gateway's files"
)


def load(folder: Path, earlier: Secrets | None = None) -> CurrentConfig:
    config = load_config(folder)
    _try_resources(config)
    current = CurrentConfig(_within_open_files(config), Secrets(config, earlier))
    Tenant(config.settings.tenant).check_host()
    return current


async def try_sandboxes(
    sandboxes: SandboxPool, current: CurrentConfig, agents: Iterable[str]
) -> None:
    """A policy that cannot be enforced stops the start, and not somebody's first call."""
    config, asked = current.config, sandboxes.backend
    for agent in agents:
        session = f"trial-{secrets.token_hex(4)}"
        workspace = Workspace(config, agent, session)
        programs = workspace.agent.settings.confined.items()
        # Programs that share a file share a policy, so one trial speaks for them all.
        one_of_each = {program.policy: name for name, program in programs}
        try:
            for program in ("", *one_of_each.values()):
                await (await sandboxes.start(workspace, program, current.secrets)).close()
        finally:
            clear_session(config, session)
    if sandboxes.backend == "landlock" and asked != "landlock":
        raise SandboxError(
            f"bubblewrap does not work here, and {_LANDLOCK_GAPS}. `cerco doctor` says how "
            "to get bubblewrap; to accept the gaps, add --backend landlock."
        )


def warn_of_gaps(sandboxes: SandboxPool) -> None:
    if sandboxes.backend == "landlock":
        say(_LANDLOCK_GAPS)


def try_state(config: Config) -> None:
    """Tries the migration on a copy, so that an older gateway can go on serving the folder."""
    state = config.folder / "state"
    with contextlib.suppress(OSError):
        state.mkdir(0o700)
    for path in (state, state / DATABASE_FILE, state / KEY_FILE, state / "lock"):
        if (path == state or path.exists()) and not os.access(path, os.R_OK | os.W_OK):
            raise StateError(f"cannot write {printable(str(path))}. Run this as its owner.")
    if (state / DATABASE_FILE).exists():
        with tempfile.TemporaryDirectory(prefix="trial-", dir=state) as scratch:
            Path(scratch, "state").mkdir()
            copy_database(state / DATABASE_FILE, Path(scratch, "state", DATABASE_FILE))
            try:
                with contextlib.closing(Database(Path(scratch))) as database:
                    claim_folder(database, config.settings.tenant)
            except StateError as error:
                raise StateError(str(error).replace(scratch, str(config.folder))) from None


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UsageError(
            f"cannot listen on {printable(host)} port {port} ({cause}). Choose another --port "
            "or --host."
        ) from None


def _try_resources(config: Config) -> None:
    """One agent's resource must not keep the other agents from serving, so this only warns."""
    for agent in config.agents.values():
        for name in agent.settings.resources:
            try:
                read_resource(agent.files, name, errors="strict")
            except ResourceError as error:
                say(f"{printable(str(agent.folder / 'agent.toml'))}: {error}")


def _within_open_files(config: Config) -> Config:
    """Raises the limit on open files, and lowers the cap on sandboxes to what that can hold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = max(soft, min(hard, 1 << 16))
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    settings, room = config.settings, max(1, files // _FILES_PER_SANDBOX)
    if settings.limits.sandboxes <= room:
        return config
    say(f"{files} open files allow only {room} sandboxes at once; raise `ulimit -Hn` for more")
    limits = replace(settings.limits, sandboxes=room)
    return replace(config, settings=replace(settings, limits=limits))
