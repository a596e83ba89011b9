"""Layer 4: what belongs to one agent and one session, and what of it may enter a request."""

import contextlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from cerco.core.host.files import remove_tree
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.host.text import quoted
from cerco.gateway import jsontext
from cerco.gateway.config.agent import FILES_LINK
from cerco.gateway.config.folder import AgentConfig, Config
from cerco.gateway.config.resources import ResourceError, read_resource
from cerco.gateway.database import Database
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.refusal import Refusal

_MOST_MEMORIES = 200

log = logging.getLogger(__name__)


class Workspace:
    """An agent's read-only files, and the folder of one of its sessions."""

    def __init__(self, config: Config, agent: str, session_id: str) -> None:
        if agent not in config.agents:
            raise Refusal("workspace", "no_agent", "this session's agent no longer exists.", 410)
        self.agent: AgentConfig = config.agents[agent]
        self.folder = session_folder(config, session_id)
        self.data_folder = config.folder

    def own_folder(self, program: str) -> Path:
        """The workspace of a sandbox: for the built-in tools, whose `program` is "", the session's.

        A sandbox's private home and cache go by its workspace. A tool's or a server's has another,
        so that `run` cannot leave settings there for a program that holds a credential.
        """
        if not program:
            return self.folder
        return _programs_folder(self.data_folder, self.folder.name) / program

    def prepare(self, program: str = "") -> None:
        if program:
            self.own_folder(program).mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.folder.mkdir(mode=0o700)
            # For the agent's convenience only. The host never follows it.
            (self.folder / FILES_LINK).symlink_to(self.agent.files)
        self.folder.chmod(0o700)  # an earlier sandbox may have locked itself out

    def check_path(self, path: str, *, is_write: bool) -> None:
        """Judges the path as written. Where a link leads is the sandbox's to enforce."""
        full = "/" + os.path.normpath(os.path.join(self.folder, path)).lstrip("/")
        if any(is_within(full, str(each)) for each in (self.agent.files, self.folder / FILES_LINK)):
            if is_write:
                reason = "an agent's own files are read-only. Write in the session's folder."
                raise Refusal("workspace", "read_only", reason)
        elif is_within(full, str(self.data_folder)) and not is_within(full, str(self.folder)):
            reason = f"{quoted(path)} is not in this session's folder or this agent's files."
            raise Refusal("workspace", "outside_workspace", reason)

    def resources(self, selected: Iterable[str]) -> dict[str, str]:
        """The files that the agent always gets, and those that the caller selected."""
        return {name: self._read(name) for name in (*self.agent.settings.resources, *selected)}

    def _read(self, name: str) -> str:
        try:
            return read_resource(self.agent.files, name)
        except ResourceError as error:
            if name in self.agent.settings.resources:
                log.error("no turn of the agent %s can run: %s", self.agent.name, error)
            raise Refusal("workspace", "no_such_resource", str(error)) from None


def session_folder(config: Config, session_id: str) -> Path:
    return config.folder.joinpath("state", "sessions", session_id)


def clear_session(config: Config, session_id: str) -> None:
    programs = _programs_folder(config.folder, session_id)
    for folder in (*programs.glob("*"), session_folder(config, session_id)):
        _remove_workspace(str(folder))
    remove_tree(str(programs))


def clear_moved_sessions(data_folder: Path, moved: Path) -> None:
    """Removes the private homes of the sessions that a restore has moved aside for good."""
    for folder in (*moved.glob("sessions/*"), *moved.glob("programs/*/*")):
        place = data_folder / "state" / folder.relative_to(moved)
        if not place.exists():
            _remove_workspace(str(place))


def _remove_workspace(folder: str) -> None:
    """Removes a workspace, and whatever Cerco keeps for it elsewhere."""
    host = Host.current()
    remove_tree(host.kept_folder(folder))
    remove_tree(host.plain_cache(folder))
    remove_tree(folder)


def _programs_folder(data_folder: Path, session_id: str) -> Path:
    return data_folder / "state" / "programs" / session_id


class AgentMemory:
    """Notes that outlast a session: one agent's, and unless it shares them, one sender's.

    What a sender has noted in private stays out of groups, and each group has notes of its own.
    """

    def __init__(
        self, database: Database, agent: AgentConfig, session: SessionRecord, caller: Caller
    ) -> None:
        group = [session.chat] if session.is_group else []
        sender = [caller.account, caller.channel, caller.sender, *group]
        owner = "" if agent.settings.memory == "agent" else jsontext.canonical(sender)
        self._database, self._whose = database, (agent.name, owner)

    def notes(self) -> dict[str, str]:
        sql = "SELECT key, text FROM memory WHERE (agent, owner) = (?, ?) ORDER BY key"
        return {row["key"]: row["text"] for row in self._database.all(sql, *self._whose)}

    def write(self, key: str, text: str) -> None:
        if not text:
            sql = "DELETE FROM memory WHERE (agent, owner, key) = (?, ?, ?)"
            self._database.run(sql, *self._whose, key)
            return
        if len({*self.notes(), key}) > _MOST_MEMORIES:
            reason = f"memory holds {_MOST_MEMORIES} notes. Delete one by writing empty text."
            raise Refusal("workspace", "memory_full", reason, 409)
        self._database.run("REPLACE INTO memory VALUES (?, ?, ?, ?)", *self._whose, key, text)
