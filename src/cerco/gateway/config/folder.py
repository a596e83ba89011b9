"""A data folder: where its parts are, and its whole configuration."""

from dataclasses import dataclass
from pathlib import Path

from cerco import Policy
from cerco.core.host.text import printable
from cerco.gateway.config import reading, values
from cerco.gateway.config.agent import AgentSettings, load_agent_settings
from cerco.gateway.config.pins import PINS_FILE, Pins, load_pins
from cerco.gateway.config.settings import GatewaySettings, agent_names, load_settings
from cerco.gateway.config.wording import Wording

POLICY_FILE = "policy.toml"


@dataclass(frozen=True)
class AgentConfig:
    name: str
    folder: Path
    settings: AgentSettings
    instructions: str
    policies: dict[str, Policy]  # by their files' names
    pins: Pins

    @property
    def files(self) -> Path:
        return self.folder / "files"


@dataclass(frozen=True)
class Config:
    folder: Path
    settings: GatewaySettings
    agents: dict[str, AgentConfig]

    def wording(self, agent: str = "") -> Wording:
        own = self.agents[agent].settings.language if agent in self.agents else None
        return Wording(own or self.settings.language, self.settings.phrases)


def load_config(folder: Path, *, is_pinning: bool = False) -> Config:
    settings = load_settings(folder)
    check_place(folder)
    for part in (folder / "agents", folder / "state", folder / "state" / "sessions"):
        _refuse_link(part)
    agents = {
        name: _load_agent(folder / "agents" / name, settings, is_pinning=is_pinning)
        for name in agent_names(folder)
    }
    return Config(folder.resolve(), settings, agents)


def check_place(folder: Path) -> None:
    if set(path := str(folder.resolve())) & set("*?["):
        raise reading.ConfigError(
            f"{printable(path)} has *, ? or [ in its path, which a policy would take for a "
            "pattern. Choose another place for the data folder."
        )


def _load_agent(folder: Path, settings: GatewaySettings, *, is_pinning: bool) -> AgentConfig:
    try:
        values.name(folder.name)
    except ValueError:
        raise reading.ConfigError(
            f"{printable(str(folder))}: an agent's name has only letters, digits, - and _. "
            "Rename the folder."
        ) from None
    for part in ("", "files", "agent.toml", "instructions.md", POLICY_FILE, PINS_FILE):
        _refuse_link(folder / part)
    pins = None if is_pinning else load_pins(folder)
    agent = load_agent_settings(folder, settings, pins)
    policies = {POLICY_FILE, *(each.policy for each in agent.confined.values() if each.policy)}
    return AgentConfig(
        folder.name,
        folder.resolve(),
        agent,
        reading.read_text(folder / "instructions.md"),
        {name: reading.load_policy(folder / name) for name in sorted(policies)},
        pins or {},
    )


def _refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise reading.ConfigError(
            f"{printable(str(path))} is a link, and sandboxes are kept only from what lies in "
            "the data folder. Put the real thing there."
        )
