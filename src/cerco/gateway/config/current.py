"""The configuration that is in force. A reload replaces it, so parts look here at each use."""

from dataclasses import dataclass

from cerco.gateway.config.folder import Config
from cerco.gateway.config.secrets import Secrets
from cerco.gateway.config.settings import GatewayLimits, GatewaySettings


@dataclass
class CurrentConfig:
    config: Config
    secrets: Secrets

    @property
    def settings(self) -> GatewaySettings:
        return self.config.settings

    @property
    def limits(self) -> GatewayLimits:
        return self.config.settings.limits
