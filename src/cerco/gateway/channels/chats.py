"""The chat channels of the configuration that is in force."""

from cerco.gateway.channels.service import Service
from cerco.gateway.channels.slack import SlackService
from cerco.gateway.channels.telegram import TelegramService
from cerco.gateway.channels.whatsapp import WhatsAppService
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.settings import Slack, Telegram, WhatsApp
from cerco.gateway.outbound import Outbound
from cerco.gateway.refusal import Refusal


class Chats:
    def __init__(self, current: CurrentConfig, outbound: Outbound) -> None:
        self._current, self._outbound = current, outbound
        self.configure()

    def configure(self) -> None:
        secrets, outbound = self._current.secrets, self._outbound
        self.services: dict[str, Service] = {}
        for name, channel in self._current.settings.channels.items():
            if isinstance(channel, Slack):
                self.services[name] = SlackService(channel, secrets, outbound)
            elif isinstance(channel, Telegram):
                self.services[name] = TelegramService(channel, secrets, outbound)
            elif isinstance(channel, WhatsApp):
                self.services[name] = WhatsAppService(channel, secrets, outbound)

    def named(self, name: str) -> Service:
        if name not in self.services:
            raise Refusal("route", "no_channel", "no chat channel has this name.", 404)
        return self.services[name]
