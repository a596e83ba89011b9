"""A real gateway on a scratch desk, with stand-ins on loopback for all that it talks to."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import sysconfig
import threading
import time
from pathlib import Path

import httpx
import tomlkit

from cerco.gateway import startup
from cerco.gateway.assembly import Gateway
from cerco.gateway.database import Database
from cerco.gateway.identity.tokens import TokenStore
from cerco.gateway.scaffold import write_example
from cerco.gateway.server import GatewayServer
from desk import PATIENCE, wait_until

BY_ORDER = {"required": ["order"], "properties": {"order": {"type": "string"}}}


def denial(response):
    """The status, layer and code of a refusal."""
    denied = response.json()["denied"]
    assert set(denied) == {"layer", "code", "reason"}
    return response.status_code, denied["layer"], denied["code"]


def refund(order, amount=20):
    return ["refund", {"order": order, "amount": amount}]


def csrf_in(response):
    return re.search(r'name="csrf" value="(\w+)"', response.text)[1]


def sign_in(office, token):
    csrf = csrf_in(office.http.get("/console/login"))
    return office.http.post("/console/login", data={"csrf": csrf, "token": token})


def cerco_argv(desk, *args):
    """The desk's own launcher has only the libraries that the sandbox needs."""
    folders = [os.path.dirname(desk.account.launcher), sysconfig.get_path("platlib")]
    code = f"import sys; sys.path[:0] = {folders!r}; from cerco.cli import main; main()"
    return [desk.account.python, "-I", "-c", code, *map(str, args)]


def _merge(table, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        elif value is None:
            table.pop(key, None)
        else:
            table[key] = value


class Visitor:
    """A caller with a credential, and a session once it needs one."""

    def __init__(self, office, token):
        self.office, self.token, self._session = office, token, None

    def request(self, method, path, body=None, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        return self.office.http.request(method, path, json=body, headers=headers, **options)

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options)

    @property
    def session(self):
        self._session = self._session or self.post("/v1/sessions").json()["id"]
        return self._session

    def call(self, tool, /, once=None, **arguments):
        headers = {"Idempotency-Key": once} if once else {}
        return self.post(f"/v1/sessions/{self.session}/tools/{tool}", arguments, headers=headers)

    def sh(self, script):
        result = self.call("run", argv=["sh", "-c", f"echo started; {script}"]).json()
        assert result.get("stdout", "").startswith("started\n"), result
        return result | {"stdout": result["stdout"].removeprefix("started\n")}

    def say(self, text, **more):
        return self.post(f"/v1/sessions/{self.session}/messages", {"text": text, **more})

    def history(self):
        return self.get(f"/v1/sessions/{self.session}/messages").json()["messages"]


class Office:
    """The example's data folder, with `run` for support too. `world` plays all outside."""

    def __init__(self, desk, world, folder=None):
        self.desk, self.world, self.folder = desk, world, Path(folder or desk.home / "gateway")
        self.outside = f"http://127.0.0.1:{world.port}"
        self.secrets, self.http, self.process = [], None, None
        self._running = contextlib.ExitStack()
        write_example(self.folder, "acme")
        self.edit("agents/support/agent.toml", tools={"run": {"kind": "builtin"}})

    def edit(self, file, **changes):
        """Merges tables, and removes a key whose value is None."""
        data = tomlkit.parse((self.folder / file).read_text()).unwrap()
        _merge(data, changes)
        (self.folder / file).write_text(tomlkit.dumps(data))

    def configure(self, **changes):
        self.edit("gateway.toml", **changes)

    def add_tools(self, agent, **tools):
        described = {name: {"description": name, **tool} for name, tool in tools.items()}
        self.edit(f"agents/{agent}/agent.toml", tools=described)

    def secret(self, name):
        self.secrets.append(self.value_of(name))
        (self.folder / "secrets" / name).write_text(f"{self.value_of(name)}\n")
        return f"file:{name}"

    def value_of(self, secret):
        return f"{secret}-{self.desk.canary}"

    def connect_shop(self, **more):
        """Gives billing a read, a write, and a write that needs approval."""
        shop = {"url": f"{self.outside}/shop", "token": self.secret("shop"), "agents": ["billing"]}
        self.configure(connections={"shop": {**shop, "scopes": ["read", "write"], **more}})
        http = {"kind": "http", "connection": "shop", "schema": BY_ORDER}
        write = http | {"effect": "write", "method": "POST", "scopes": ["write"]}
        read = http | {"effect": "read", "method": "GET", "scopes": ["read"]}
        self.add_tools(
            "billing",
            order=read | {"path": "/orders/{order}"},
            ship=write | {"path": "/ship", "approval": "never"},
            cancel=write | {"path": "/cancel"},
        )

    def connect_payments(self):
        """Billing's refund then goes to `/payments/refunds`."""
        payments = {"url": f"{self.outside}/payments", "token": self.secret("payments")}
        payments |= {"scopes": ["refunds"], "agents": ["billing"]}
        self.configure(connections={"payments": payments})
        tool = {"kind": "http", "argv": None, "connection": "payments", "method": "POST"}
        tool |= {"path": "/refunds", "scopes": ["refunds"]}
        self.edit("agents/billing/agent.toml", tools={"refund": tool})

    def become_released(self):
        """Replaces the folder by one that version 0.1.0 wrote, a moment ago. Gives its tokens."""
        source, state = Path(__file__).with_name("released"), self.folder / "state"
        facts = json.loads((source / "facts.json").read_text())
        for part in ("agents", "state"):
            shutil.rmtree(self.folder / part)
        shutil.copytree(source / "agents", self.folder / "agents")
        shutil.copytree(source / "sessions", state / "sessions")
        settings = (source / "gateway.toml").read_text()
        for name in re.findall(r'"file:(\w+)"', settings):
            self.secret(name)
        (self.folder / "gateway.toml").write_text(
            settings.replace("http://127.0.0.1:1", self.outside)
        )
        with contextlib.closing(sqlite3.connect(state / "gateway.sqlite3")) as file, file:
            file.executescript((source / "state.sql").read_text())
            times = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
                WHERE t.type = 'table' AND c.type = 'REAL'"""
            for table, column in file.execute(times).fetchall():
                age = time.time() - facts["written"] - 1
                file.execute(f"UPDATE {table} SET {column} = {column} + ?", [age])
        return facts["tokens"]

    def pending(self):
        """The ID of the newest request, once there is one."""
        sql = "SELECT id FROM approvals WHERE state = 'pending' ORDER BY created DESC"
        assert wait_until(lambda: self.sql(sql))
        return self.sql(sql)[0]["id"]

    def metric(self, series):
        found = re.search(rf"^{re.escape(series)} (.*)", self.http.get("/metrics").text, re.M)
        return float(found[1]) if found else 0

    def reload(self, outcome="done"):
        series = f'cerco_reloads_total{{outcome="{outcome}"}}'
        before = self.metric(series)
        if self.process:
            self.process.send_signal(signal.SIGHUP)
        else:
            self.server.should_reload = True
        assert wait_until(lambda: time.sleep(0.05) or self.metric(series) > before)

    def received(self, path):
        """The JSON bodies that the outside world got on a path. A kill may leave one unsent."""
        return [json.loads(body) for _, to, _, body in self.world.seen if to == path and body]

    def token(self, account, lifetime=None):
        with contextlib.closing(Database(self.folder)) as database:
            return TokenStore(database).issue("acme", account, lifetime)

    def visitor(self, account):
        return Visitor(self, self.token(account))

    def sql(self, query, *values):
        with (
            contextlib.closing(sqlite3.connect(self.folder / "state/gateway.sqlite3")) as file,
            file,
        ):
            file.row_factory = sqlite3.Row
            return [dict(row) for row in file.execute(query, values)]

    def last_audit(self):
        return self.sql("SELECT * FROM audit ORDER BY id DESC LIMIT 1")[0]

    def start(self, backend=None):
        """Serves on a thread of this process, whose environment must be the desk's."""
        listener, ready, found = socket.create_server(("127.0.0.1", 0)), threading.Event(), []
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def serve():
            try:
                self.server = server = GatewayServer(Gateway(startup.load(self.folder), backend))
                found.append(server)
                asyncio.run(server.serve_on(lambda: ready.set() or listener))
            except Exception as error:
                found.append(error)
                ready.set()

        self._running.enter_context(listener)
        (thread := threading.Thread(target=serve, daemon=True)).start()
        assert ready.wait(PATIENCE)
        if isinstance(found[-1], Exception):
            raise found[-1]
        self._running.callback(thread.join, PATIENCE)
        self._running.callback(setattr, found[0], "should_exit", True)
        return self._connect(listener.getsockname()[1])

    def start_process(self, *flags):
        """Serves with the real command, as the desk's account."""
        argv = cerco_argv(self.desk, "gateway", "serve", self.folder, "--port", "0", *flags)
        self.process, said = self.desk.start(argv), ""
        self._running.callback(self.process.wait, PATIENCE)
        self._running.callback(self.process.terminate)
        while not (found := re.search(r"http://127.0.0.1:(\d+)", said)):
            said += (line := self.process.stderr.readline())
            assert line, said
        return self._connect(int(found[1]))

    def _connect(self, port):
        self.url = f"http://127.0.0.1:{port}"
        client = httpx.Client(base_url=self.url, timeout=PATIENCE, verify=False, trust_env=False)
        self.http = self._running.enter_context(client)
        return self

    def stop(self):
        self._running.close()

    def restart(self):
        self.stop()
        return self.start()
