"""Layer 6: a call must name one of the agent's tools, fit its schema, and have its approval."""

from dataclasses import dataclass
from typing import Any

from cerco.core.host.text import quoted
from cerco.gateway.config.agent import AgentSettings, BuiltIn, CommandTool, Effect, Http, Mcp
from cerco.gateway.config.schemas import BUILT_IN_SCHEMAS, Schema
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.tools.builtin import BUILT_INS


@dataclass(frozen=True)
class AgentTool:
    name: str
    description: str
    schema: Schema
    effect: Effect
    approval: bool | Schema
    action: BuiltIn | CommandTool | Http | Mcp
    is_remote: bool = False  # it goes through a connection

    @property
    def needs_sandbox(self) -> bool:
        if isinstance(self.action, BuiltIn):
            return BUILT_INS[self.name].needs_sandbox
        return not self.is_remote

    @property
    def program(self) -> str:
        """The name of its sandbox."""
        if isinstance(self.action, Mcp):
            return f"server.{self.action.server}"
        return f"tool.{self.name}" if isinstance(self.action, CommandTool) else ""

    @property
    def is_outward_write(self) -> bool:
        return self.effect == "write" and not isinstance(self.action, BuiltIn)

    @property
    def approval_rule(self) -> str:
        if isinstance(self.approval, Schema):
            return "depends on arguments"
        return "always" if self.approval else "never"

    def needs_approval(self, arguments: Json) -> bool:
        if isinstance(self.approval, Schema):
            return self.approval.problem_with(arguments) is None
        return self.approval

    def describe(self) -> Json:
        return {
            "name": self.name,
            "description": self.description,
            "schema": self.schema.document,
            "effect": self.effect,
            "approval": self.approval_rule,
        }


class Toolbox:
    """One agent's tools. Those of other agents do not exist for it."""

    def __init__(self, agent: AgentSettings) -> None:
        self.tools = {name: _tool(name, written, agent) for name, written in agent.tools.items()}

    def check(self, name: str, arguments: Any, secrets: Secrets) -> AgentTool:
        if name not in self.tools:
            known = ", ".join(self.tools) or "none"
            reason = f"this agent has no tool {quoted(name)}. Its tools: {known}."
            raise Refusal("tool", "not_granted", reason)
        if problem := self.tools[name].schema.problem_with(arguments):
            reason = f"the arguments do not fit the schema of {name}: {problem}"
            raise Refusal("tool", "invalid_arguments", reason, 422)
        if secrets.redact(arguments) != arguments:
            reason = "the arguments hold a secret or a token, which would be logged. Leave it out."
            raise Refusal("tool", "secret_in_arguments", reason, 422)
        return self.tools[name]


def _tool(
    name: str, written: BuiltIn | CommandTool | Http | Mcp, agent: AgentSettings
) -> AgentTool:
    if isinstance(written, BuiltIn):
        given, schema = BUILT_INS[name], BUILT_IN_SCHEMAS[name]
        approval = written.approval or False
        return AgentTool(name, given.description, schema, given.effect, approval, written)
    approval = written.effect == "write" if written.approval is None else written.approval
    is_remote = isinstance(written, Http) or (
        isinstance(written, Mcp) and agent.servers[written.server].connection is not None
    )
    return AgentTool(
        name, written.description, written.schema, written.effect, approval, written, is_remote
    )
