"""The shape of an agent's agent.toml."""

import itertools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from cerco.gateway.config import shape
from cerco.gateway.config.schemas import BUILT_IN_SCHEMAS, Schema, arguments_schema
from cerco.gateway.config.settings import Settings, require_known
from cerco.gateway.config.values import Name, Seconds
from cerco.host.text import quoted
from cerco.policy.validation import InvalidError, Key

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
FILES_VARIABLE = "AGENT_FILES"
FILES_LINK = "files"
_SHELLS = frozenset(("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "pwsh", "tcsh", "zsh"))
_PYTHON = re.compile(r"(python|pypy)[\d.]*")

Effect = Literal["read", "write"]


def _approval(value: Any) -> bool | Schema:
    if value in ("always", "never"):
        return bool(value == "always")
    if not isinstance(value, dict) or list(value) != ["when"]:
        raise ValueError('write "always", "never" or { when = SCHEMA }')
    return Schema(value["when"])


Approval = Annotated[bool | Schema, _approval]


@dataclass(frozen=True, kw_only=True)
class BuiltIn:
    kind: Literal["builtin"] = "builtin"
    approval: Approval | None = None


@dataclass(frozen=True, kw_only=True)
class Declared:
    description: str
    effect: Effect
    schema: Annotated[Schema, arguments_schema] = field(default=arguments_schema({}))
    approval: Approval | None = None


@dataclass(frozen=True, kw_only=True)
class Command(Declared):
    kind: Literal["command"] = "command"
    argv: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Http(Declared):
    kind: Literal["http"] = "http"
    connection: Name
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    scopes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Mcp(Declared):
    kind: Literal["mcp"] = "mcp"
    server: Name
    tool: str | None = None  # its name on the server, if that differs


@dataclass(frozen=True, kw_only=True)
class Server:
    argv: tuple[str, ...]
    timeout: Seconds = 60


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    resources: tuple[str, ...] = ()
    memory: Literal["sender", "agent"] = "sender"
    servers: dict[Name, Server] = field(default_factory=dict)
    tools: dict[Name, BuiltIn | Command | Http | Mcp] = field(default_factory=dict)


def load_agent_settings(folder: Path, settings: Settings) -> AgentSettings:
    return shape.load(
        folder / "agent.toml", AgentSettings, lambda agent: _check(agent, folder, settings)
    )


def _check(agent: AgentSettings, folder: Path, settings: Settings) -> None:
    files = (folder / "files").resolve()
    for name in agent.resources:
        path = os.path.normpath(files / name)
        is_plain = os.path.isfile(path) and os.path.realpath(path) == path
        if not is_plain or name.startswith("/") or ".." in name.split("/"):
            problem = f"names {quoted(name)}, which is not a file in the agent's folder files."
            raise InvalidError(("resources",), problem)
    for name, server in agent.servers.items():
        _check_program(server.argv, ("servers", name, "argv"))
    for name, tool in agent.tools.items():
        key = ("tools", name)
        if isinstance(tool, BuiltIn):
            require_known(name, BUILT_IN_SCHEMAS, "a built-in tool", key)
            _check_approval(tool.approval, BUILT_IN_SCHEMAS[name], key)
            continue
        if name in BUILT_IN_SCHEMAS:
            raise InvalidError(key, "is a built-in tool's name. Choose another.")
        _check_approval(tool.approval, tool.schema, key)
        if isinstance(tool, Command):
            _check_template(tool, (*key, "argv"))
        elif isinstance(tool, Http):
            require_known(
                tool.connection, settings.connections, "a connection", (*key, "connection")
            )
            _check_request(tool, key)
        else:
            require_known(tool.server, agent.servers, "under [servers]", (*key, "server"))


def _check_approval(rule: bool | Schema | None, arguments: Schema, key: Key) -> None:
    """A misspelt name would make a rule that never matches, and so never asks."""
    for name in rule.names_mentioned() if isinstance(rule, Schema) else ():
        require_known(name, arguments.properties, "an argument", (*key, "approval"))


def _check_program(argv: tuple[str, ...], key: Key) -> None:
    if not argv or not argv[0] or PLACEHOLDER.search(argv[0]) or "\0" in "".join(argv):
        raise InvalidError(key, "must start with a fixed program, and hold no NUL.")
    is_relative = "/" in argv[0] and not argv[0].startswith(("/", f"${FILES_VARIABLE}/"))
    if is_relative or any(word.removeprefix("./").startswith(f"{FILES_LINK}/") for word in argv):
        raise InvalidError(
            key,
            "names a path in the session's folder, which the agent could replace. "
            f"For one of the agent's files, write ${FILES_VARIABLE}/NAME.",
        )
    if _imports_from_working_folder(argv):
        raise InvalidError(
            key,
            "would import modules from the session's folder, where the agent could put its own. "
            "Put -I before -c or -m, or -P from Python 3.11 on.",
        )


def _imports_from_working_folder(argv: tuple[str, ...]) -> bool:
    words = itertools.dropwhile(lambda x: not _PYTHON.fullmatch(os.path.basename(x)), argv)
    next(words, None)
    for word in words:
        if not (option := re.match(r"-([A-Za-z]*?)([IPcmWX]|$)", word)) or option[2] in ("I", "P"):
            break
        if option[2] in ("c", "m"):
            return True
        if option[2] and option.end() == len(word):
            next(words, None)  # its value
    return False


def _check_template(tool: Command, key: Key) -> None:
    _check_program(tool.argv, key)
    if any(os.path.basename(word) in _SHELLS for word in tool.argv):
        raise InvalidError(key, "runs a shell. Name the program itself, or an executable script.")
    for word in tool.argv:
        for argument in PLACEHOLDER.findall(word):
            require_known(argument, tool.schema.properties, "in the tool's schema", key)
            is_option_value = re.match(r"--?\w[\w-]*=", word)
            if word.startswith("-") and not is_option_value:
                problem = f"would let {{{argument}}} name an option. Write --option={{{argument}}}."
                raise InvalidError(key, problem)
            if argument not in tool.schema.required and not is_option_value:
                problem = f'needs {{{argument}}} to be "required", or in --option={{{argument}}}.'
                raise InvalidError(key, problem)


def _check_request(tool: Http, key: Key) -> None:
    fixed = PLACEHOLDER.sub("x", tool.path)
    if not re.fullmatch(r"(/[\w.~:@,=()$-]*)+", fixed, re.ASCII) or ".." in fixed:
        raise InvalidError((*key, "path"), 'must be a path such as "/orders/{id}", with no query.')
    for argument in PLACEHOLDER.findall(tool.path):
        require_known(argument, tool.schema.required, "a required argument", (*key, "path"))
    if tool.effect == "read" and tool.method not in ("GET", "POST"):
        raise InvalidError((*key, "effect"), f'must be "write" for {tool.method}.')
    if not tool.scopes:
        raise InvalidError((*key, "scopes"), "is empty. List the scopes that this call needs.")
