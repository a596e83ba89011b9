"""The proxy against direct loopback. Run as a script, this file is the server or the client."""

import base64
import contextlib
import json
import os
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from timing import CERCO, command, repository, working

BULK, CROWD, CONNECTIONS, ROUNDS = 512 << 20, 1000, 200, 7
WAYS = {"connect": "CONNECT", "http": "plain HTTP", "transparent": "transparent"}
SCRIPT = [sys.executable, os.path.abspath(__file__)]


def network(board, home):
    workspace = repository(home / "network")
    with running(*SCRIPT, "serve") as server:
        port = server.stdout.readline().strip()
        rules = {"allow": [f"bench.test:{port}"], "hosts": {"bench.test": "127.0.0.1"}}
        (policy := home / "network.json").write_text(json.dumps({"network": rules}))
        cerco = [CERCO, "run", "--backend", "bubblewrap", "--policy", policy, "--", *SCRIPT]
        clients = {"direct": [*SCRIPT, "transparent", "127.0.0.1", port]}
        clients |= {name: [*cerco, way, "bench.test", port] for way, name in WAYS.items()}
        for name, srt in srt_if_it_works(home, workspace).items():
            clients[name] = [*srt, *SCRIPT, "connect", "127.0.0.1", port]
        with contextlib.ExitStack() as stack:
            # A workspace each, since srt leaves placeholders in its own.
            started = {
                name: stack.enter_context(running(*argv, cwd=repository(home / f"network{n}")))
                for n, (name, argv) in enumerate(clients.items())
            }
            compare(board, started)
        print(f"{CROWD:,} connections at once")
        for name in WAYS.values():
            with running(*clients[name], cwd=workspace) as client:
                lost = CROWD - int(order(client, "crowd"))
                status = Path(f"/proc/{client.pid}/status").read_text()
                peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            board.row(f"{name}, lost", f"{lost:9}", lost, 0)
            board.row(f"{name}, peak of cerco run", f"{peak:9.1f} MB", peak, 100)


def compare(board, clients):
    def medians(task):
        rounds = [{n: order(c, task) for n, c in clients.items()} for _ in range(ROUNDS)]
        return {name: statistics.median(each[name] for each in rounds) for name in clients}

    print("Bulk download")
    for name, seconds in (times := medians("bulk")).items():
        share, least = times["direct"] / seconds, 0.5 if name in WAYS.values() else None
        board.row(name, f"{BULK / seconds / 1e9:9.2f} GB/s {share:5.2f}x", share, least=least)
    print("New connection and one request")
    for name, seconds in (times := medians("fresh")).items():
        added, most = (seconds - times["direct"]) * 1000, 2 if name in WAYS.values() else None
        board.row(name, f"{seconds * 1000:9.2f} ms {added:+7.2f} ms", added, most)


def srt_if_it_works(home, workspace):
    if not (srt := shutil.which("srt")):
        return {}
    settings = {
        "network": {"allowedDomains": ["127.0.0.1"], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
    }
    (path := home / "srt.json").write_text(json.dumps(settings))
    argv = [srt, "--settings", path]
    return dict.fromkeys(working({"srt, CONNECT": command(*argv, "true", cwd=workspace)}), argv)


def running(*argv, cwd=None):
    """It ends when its input does."""
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, cwd=cwd, stdin=pipe, stdout=pipe, text=True)


def order(client, task):
    print(task, file=client.stdin, flush=True)
    return float(client.stdout.readline())


class Client:
    def __init__(self, way, host, port):
        self.way, self.address, self.target = way, (host, int(port)), f"{host}:{port}"
        self.buffer, self.login = memoryview(bytearray(1 << 20)), ""
        if way != "transparent":
            proxy = urlsplit(os.environ["HTTP_PROXY"])
            self.address = (proxy.hostname, proxy.port)
            if proxy.username:
                login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password}").encode())
                self.login = f"Proxy-Authorization: Basic {login.decode()}\r\n"

    def open(self):
        connection = socket.create_connection(self.address, 60)
        if self.way == "connect":
            self.send(connection, f"CONNECT {self.target}", self.login)
            assert b" 200 " in connection.recv(4096)
        return connection

    def send(self, connection, start, extra=""):
        connection.sendall(f"{start} HTTP/1.1\r\nHost: {self.target}\r\n{extra}\r\n".encode())

    def get(self, connection, size):
        self.send(connection, f"GET {f'http://{self.target}' * (self.way == 'http')}/{size}")
        head, _, start = connection.recv(4096).partition(b"\r\n\r\n")
        left = size - len(start)
        while left and (count := connection.recv_into(self.buffer)):
            left -= count
        if left or b" 200 " not in head:
            raise ConnectionError("the answer is incomplete")

    def timed(self, size):
        start = time.perf_counter()
        with self.open() as connection:
            self.get(connection, size)
        return time.perf_counter() - start

    def bulk(self):
        return self.timed(BULK)

    def fresh(self):
        return statistics.median(self.timed(5) for _ in range(CONNECTIONS))

    def crowd(self):
        """How many answer a second request, once all are open."""
        connections, answered = [], 0
        for _ in range(CROWD):
            with contextlib.suppress(OSError):
                connections.append(self.open())
                self.get(connections[-1], 100_000)
        for connection in connections:
            with contextlib.suppress(OSError):
                self.get(connection, 100_000)
                answered += 1
        return answered


def serve():
    block = memoryview(bytes(1 << 20))

    def answer(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection, contextlib.suppress(OSError):
            while request := connection.recv(4096):
                size = int(request.split()[1][1:])
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
                for at in range(0, size, len(block)):
                    connection.sendall(block[: size - at])

    def accept():
        while True:
            threading.Thread(target=answer, args=listener.accept()[:1], daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0), backlog=CROWD)
    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * CROWD), hard))
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        client = Client(*sys.argv[1:])
        for task in sys.stdin:
            print(getattr(client, task.strip())(), flush=True)


if __name__ == "__main__":
    main()
