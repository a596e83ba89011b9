"""Servers on loopback that stand for the outside world, and a CA of their own."""

import contextlib
import functools
import http.server
import socket
import socketserver
import ssl
import threading
from urllib.parse import urlsplit

from cerco.proxy.authority import Authority


@functools.cache
def company_ca():
    return Authority()


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers from `server.routes`, by path; anything else gets "hello"."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        if self.headers.get("Transfer-Encoding"):
            self.body = b""
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, self.body))
        route = self.server.routes.get(urlsplit(self.path).path, b"hello")
        if callable(route):
            route(self)
        else:
            self.send(route)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = answer

    def send(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "text/html", **headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class ProxyHandler(Handler):
    """A company's proxy for which every host is on loopback."""

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, self.headers, b""))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=_pump, args=(self.connection, target), daemon=True).start()
            _pump(target, self.connection)


def _pump(source, destination):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


class Greeter(socketserver.BaseRequestHandler):
    """Speaks first, as ssh and databases do, then echoes."""

    def handle(self):
        self.server.seen.append(self.client_address)
        self.request.sendall(b"welcome\n")
        _pump(self.request, self.request)


def scripted(script):
    """A handler that calls `script(socket)`."""

    class Scripted(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.settimeout(30)
            script(self.request)

    return Scripted


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 2048

    def handle_error(self, *_):
        pass  # clients are refused and cut off on purpose


@contextlib.contextmanager
def serving(handler=Handler, *, tls=None, host="127.0.0.1", routes=None, listener=None):
    """`tls` is the name on its certificate. The server has `port`, `routes` and `seen`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with type("Server", (_Server,), {"address_family": family})((host, 0), handler) as server:
        if listener:  # from another network namespace
            server.socket.close()
            server.socket, server.server_address = listener, listener.getsockname()
        server.port, server.routes, server.seen = server.server_address[1], routes or {}, []
        if tls:
            context: ssl.SSLContext = company_ca().server_context(tls)
            server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
