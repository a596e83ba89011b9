"""`office`: a request handler with no sandbox behind it, whose grants and audit entries are
lists.
"""

import json
import os

import pytest

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.settings import Settings, Source
from cerco.requests import wire
from cerco.requests.handler import RequestContext, RequestHandler
from desk import wait_until


class Office:
    def __init__(self, desk):
        self.desk, self.host = desk, Host.current(desk.env)
        self.shared = desk.root / "shared"
        self.shared.mkdir()
        self.applied, self.audited, self.receptions = [], [], []

    def open(self, settings=None, **changes):
        workspace, flags = str(self.desk.ws), Source("flags", settings or Settings())
        perimeter = load_perimeter(workspace, None, flags, self.host, Disk())
        context = RequestContext(
            host=self.host,
            run=f"run-{len(self.receptions)}",
            workspace=workspace,
            agent="builder",
            policy="digest",
            policy_file=f"{workspace}/cerco.toml",
            shared_folder=lambda: str(self.shared),
            perimeter=lambda: perimeter,
            apply=lambda grant: not self.applied.append(grant),
            audit=lambda event, **fields: self.audited.append(event),
            on_request=None,
            keeps_running=True,
        )
        self.receptions.append(RequestHandler(context._replace(**changes)))
        return self.receptions[-1]

    def send(self, operation, target, why="to build"):
        token = os.urandom(16).hex()
        line = wire.encode(wire.RequestMessage(token, operation, str(target), why))
        self.receptions[-1].receive(line.strip())
        return token

    def reply(self, token):
        return wire.decode_reply((self.shared / wire.reply_name(token)).read_bytes())

    def ask(self, *request):
        return self.reply(self.send(*request))

    def answer(self, token):
        assert wait_until(lambda: self.reply(token).answer != "waiting")
        return self.reply(token)

    def listed(self, *flags):
        return json.loads(self.desk.cerco("requests", "--json", *flags).stdout)


@pytest.fixture
def office(desk):
    office = Office(desk)
    yield office
    for request_handler in office.receptions:
        request_handler.close()
