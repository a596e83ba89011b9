"""The gateway, served by the real command from its example, with a client in this process."""

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import time
from pathlib import Path

import cerco
from timing import CERCO, descendants

SESSIONS = 200
SECONDS = 5
TRUE = ["/bin/true"]


class Client:
    """One kept connection. A full HTTP client would take a good part of the two cores."""

    def __init__(self, streams, token):
        (self.reader, self.writer), self.token = streams, token

    @classmethod
    async def with_session(cls, port, token):
        client = cls(await asyncio.open_connection("127.0.0.1", port), token)
        client.session = (await client.post("/v1/sessions", {}))["id"]
        return client

    async def post(self, path, body):
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token}\r\n"
        self.writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        head = await self.reader.readuntil(b"\r\n\r\n")
        answer = await self.reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{path}: {answer.decode()}")
        return json.loads(answer)

    def call(self, tool, **arguments):
        return self.post(f"/v1/sessions/{self.session}/tools/{tool}", arguments)


def gateway(board, home):
    folder = home / "gateway"
    subprocess.check_output([CERCO, "gateway", "init", folder, "--tenant", "acme"])
    with open(folder / "agents/support/agent.toml", "a") as agent:
        agent.write('\n[tools.run]\nkind = "builtin"\n')
    tokens = [
        subprocess.check_output(
            [CERCO, "gateway", "token", folder, "--account", account], text=True
        )
        for account in ("support-user", "billing-user")
    ]
    serve = [CERCO, "gateway", "serve", folder, "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r"127.0.0.1:(\d+)", server.stderr.readline())[1])
            print("Gateway")
            asyncio.run(measure(board, home, server.pid, port, [token.strip() for token in tokens]))
        finally:
            server.terminate()


async def measure(board, home, pid, port, tokens):
    with contextlib.ExitStack() as stack:
        clients = [await Client.with_session(port, tokens[n % 2]) for n in range(SESSIONS)]
        for client in clients:
            stack.callback(client.writer.close)
        await added_time(board, home, clients[0])
        await file_calls(board, clients[0])
        await crowd(board, clients, pid)


async def added_time(board, home, client):
    """All that the gateway adds, HTTP included. The two take turns, so drift hits both alike."""
    (workspace := home / "direct").mkdir()
    direct, through = [], []
    with cerco.Sandbox(
        cerco.Policy(extends=["strict"]), workspace=workspace, checkpoint=False
    ) as box:
        for _ in range(1000):
            start = time.perf_counter()
            box.run(TRUE, check=True)
            middle = time.perf_counter()
            await client.call("run", argv=TRUE)
            direct.append(middle - start)
            through.append(time.perf_counter() - middle)
    bare, whole = (statistics.median(each) * 1000 for each in (direct, through))
    figures = f"{whole - bare:9.2f} ms ({whole:.2f} against {bare:.2f} for Sandbox.run)"
    board.row("added to a tool call", figures, whole - bare, most=3)


async def file_calls(board, client):
    for tool, arguments in (("write_file", {"content": "x" * 1000}), ("read_file", {})):
        waits = []
        for _ in range(200):
            start = time.perf_counter()
            await client.call(tool, path="file", **arguments)
            waits.append(time.perf_counter() - start)
        board.row(f"a whole {tool} call", f"{statistics.median(waits) * 1000:9.2f} ms", 0)


def processor_seconds(gateway):
    """So far: of the gateway, of its sandboxes with their finished commands, and of this client."""

    def times(pid):
        try:
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:  # it has just ended, and now counts among its parent's children
            return 0, 0
        user, system, *children = (int(x) / os.sysconf("SC_CLK_TCK") for x in fields[11:15])
        return user + system, sum(children)

    own, children = times(gateway)
    return own, children + sum(sum(times(pid)) for pid in descendants(gateway)), time.process_time()


async def crowd(board, clients, pid):
    """Each session keeps its own ID under the same two names, and reads them back throughout."""
    mixed, waits = [], []

    async def settle(client):
        for path in ("mine", "/tmp/mine"):
            await client.call("write_file", path=path, content=client.session)

    async def work(client, deadline):
        while (start := time.perf_counter()) < deadline:
            result = await client.call("run", argv=["cat", "mine", "/tmp/mine"])
            waits.append(time.perf_counter() - start)
            if result["stdout"] != client.session * 2:
                mixed.append(result)

    start = time.perf_counter()
    await asyncio.gather(*map(settle, clients))
    board.row(f"starting {SESSIONS} sandboxes at once", f"{time.perf_counter() - start:9.2f} s", 0)
    before = processor_seconds(pid)
    start = time.perf_counter()
    await asyncio.gather(*(work(client, start + SECONDS) for client in clients))
    rate = len(waits) / (time.perf_counter() - start)
    figures = f"{rate:9.0f} a second, median wait {statistics.median(waits) * 1000:.0f} ms"
    board.row(f"tool calls from {SESSIONS} sessions", figures, rate, least=400)
    spent = zip(before, processor_seconds(pid), strict=True)
    own, inside, client = ((then - first) / len(waits) * 1000 for first, then in spent)
    figures = f"{own:9.2f} ms in the gateway, {inside:.2f} in sandboxes, {client:.2f} in the client"
    board.row("processor time of each", figures, 0)
    board.row(
        "answers that were not their own", f"{len(mixed):9} of {len(waits)}", len(mixed), most=0
    )
