"""The shape of an agent's agent.toml."""

import itertools
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cerco.core.host.text import quoted
from cerco.core.policy.shape import InvalidError, Location
from cerco.gateway.config import reading
from cerco.gateway.config.pins import Pins
from cerco.gateway.config.schemas import BUILT_IN_SCHEMAS, Schema, arguments_schema
from cerco.gateway.config.settings import GatewaySettings, require_known
from cerco.gateway.config.values import Name, Parameters, Seconds, Secret, Variable
from cerco.gateway.config.wording import PLACEHOLDER, check_language

FILES_VARIABLE = "AGENT_FILES"
FILES_LINK = "files"
_SHELLS = frozenset(("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "pwsh", "tcsh", "zsh"))
_PYTHON = re.compile(r"(python|pypy)[\d.]*")

Effect = Literal["read", "write"]
_NO_ARGUMENTS = arguments_schema({})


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
    """The keys of every tool that the operator defines, as opposed to a built-in one."""

    description: str
    effect: Effect
    schema: Annotated[Schema, arguments_schema] = _NO_ARGUMENTS
    approval: Approval | None = None
    receipt: str | None = None  # how a call is named to the person who asked for it


@dataclass(frozen=True, kw_only=True)
class Confined:
    """A program with a sandbox of its own, which the built-in tools cannot reach."""

    policy: str | None = None  # a file in the agent's folder, in place of policy.toml
    secrets: dict[Variable, Secret] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CommandTool(Declared, Confined):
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
    description: str = ""  # this and the schema may come from the server's pin
    server: Name
    tool: str | None = None  # its name on the server, if that differs


@dataclass(frozen=True, kw_only=True)
class McpServerSettings(Confined):
    argv: tuple[str, ...] | None = None
    connection: Name | None = None  # for a remote server, in place of `argv`
    timeout: Seconds = 60


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    model: Name | None = None
    parameters: Parameters = field(default_factory=dict)
    fallback: Name | None = None
    language: Name | None = None
    resources: tuple[str, ...] = ()
    memory: Literal["sender", "agent"] = "sender"
    servers: dict[Name, McpServerSettings] = field(default_factory=dict)
    tools: dict[Name, BuiltIn | CommandTool | Http | Mcp] = field(default_factory=dict)

    @property
    def confined(self) -> dict[str, Confined]:
        """The programs that have a sandbox of their own, by that sandbox's name."""
        tools = {f"tool.{name}": x for name, x in self.tools.items() if isinstance(x, CommandTool)}
        servers = {f"server.{name}": x for name, x in self.servers.items() if x.argv}
        return {**tools, **servers}


def load_agent_settings(
    folder: Path, settings: GatewaySettings, pins: Pins | None
) -> AgentSettings:
    """`pins` is None while they are being made. Then MCP tools may lack what a pin would give."""

    def check(agent: AgentSettings) -> None:
        if pins is not None:
            for name, tool in agent.tools.items():
                if isinstance(tool, Mcp):
                    agent.tools[name] = _completed(name, tool, pins)
        _check(agent, folder, settings, is_pinning=pins is None)

    return reading.load(folder / "agent.toml", AgentSettings, check)


def _completed(name: str, tool: Mcp, pins: Pins) -> Mcp:
    if pin := pins.get(tool.server, {}).get(tool.tool or name):
        tool = replace(tool, description=tool.description or pin.description or name)
        if tool.schema is _NO_ARGUMENTS:
            try:
                document = {"type": "object", **pin.schema}
                tool = replace(tool, schema=Schema(document, is_foreign=True))
            except ValueError as error:
                problem = f'needs a "schema", because its server\'s cannot be used: {error}.'
                raise InvalidError(("tools", name), problem) from None
    if not tool.description:
        problem = 'needs a "description", or its server\'s: run `cerco gateway pin`.'
        raise InvalidError(("tools", name), problem)
    return tool


def _check(
    agent: AgentSettings, folder: Path, settings: GatewaySettings, *, is_pinning: bool
) -> None:
    for role, model in (("model", agent.model), ("fallback", agent.fallback)):
        if model:
            require_known(model, settings.models, "under [models] in gateway.toml", (role,))
    if agent.language:
        check_language(agent.language, settings.phrases)
    files = (folder / "files").resolve()
    for name in agent.resources:
        path = os.path.normpath(files / name)
        is_plain = os.path.isfile(path) and os.path.realpath(path) == path
        if not is_plain or name.startswith("/") or ".." in name.split("/"):
            problem = f"names {quoted(name)}, which is not a file in the agent's folder files."
            raise InvalidError(("resources",), problem)
    for name, server in agent.servers.items():
        _check_server(server, folder, settings, ("servers", name))
    for name, tool in agent.tools.items():
        key = ("tools", name)
        if isinstance(tool, BuiltIn):
            require_known(name, BUILT_IN_SCHEMAS, "a built-in tool", key)
            _check_approval(tool.approval, BUILT_IN_SCHEMAS[name], key)
            continue
        if name in BUILT_IN_SCHEMAS:
            raise InvalidError(key, "is a built-in tool's name. Choose another.")
        if not (is_pinning and isinstance(tool, Mcp)):
            _check_approval(tool.approval, tool.schema, key)
            for blank in PLACEHOLDER.findall(tool.receipt or ""):
                require_known(blank, tool.schema.required, "a required argument", (*key, "receipt"))
        if isinstance(tool, CommandTool):
            _check_policy(tool, folder, key)
            _check_template(tool, (*key, "argv"))
        elif isinstance(tool, Http):
            require_known(
                tool.connection, settings.connections, "a connection", (*key, "connection")
            )
            _check_request(tool, key)
        else:
            require_known(tool.server, agent.servers, "under [servers]", (*key, "server"))


def _check_server(
    server: McpServerSettings, folder: Path, settings: GatewaySettings, key: Location
) -> None:
    if (server.argv is None) == (server.connection is None):
        raise InvalidError(key, 'needs either "argv", or "connection" for a remote server.')
    if server.connection:
        require_known(server.connection, settings.connections, "a connection", (*key, "connection"))
        if server.policy or server.secrets:
            raise InvalidError(key, 'is remote, so it takes no "policy" or "secrets".')
    else:
        _check_program(server.argv or (), (*key, "argv"))
        _check_policy(server, folder, key)


def _check_policy(program: Confined, folder: Path, key: Location) -> None:
    name = program.policy
    if name and ("/" in name or not os.path.isfile(folder / name) or (folder / name).is_symlink()):
        problem = f"names {quoted(name)}, which is not a file beside agent.toml."
        raise InvalidError((*key, "policy"), problem)


def _check_approval(rule: bool | Schema | None, arguments: Schema, key: Location) -> None:
    """A misspelt name would make a rule that never matches, and so never asks."""
    for name in rule.names_mentioned() if isinstance(rule, Schema) else ():
        require_known(name, arguments.properties, "an argument", (*key, "approval"))


def _check_program(argv: tuple[str, ...], key: Location) -> None:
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


def _check_template(tool: CommandTool, key: Location) -> None:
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


def _check_request(tool: Http, key: Location) -> None:
    fixed = PLACEHOLDER.sub("x", tool.path)
    if not re.fullmatch(r"(/[\w.~:@,=()$-]*)+", fixed, re.ASCII) or ".." in fixed:
        raise InvalidError((*key, "path"), 'must be a path such as "/orders/{id}", with no query.')
    for argument in PLACEHOLDER.findall(tool.path):
        require_known(argument, tool.schema.required, "a required argument", (*key, "path"))
    if tool.effect == "read" and tool.method not in ("GET", "POST"):
        raise InvalidError((*key, "effect"), f'must be "write" for {tool.method}.')
    if not tool.scopes:
        raise InvalidError((*key, "scopes"), "is empty. List the scopes that this call needs.")
