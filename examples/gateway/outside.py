"""Stand-ins on loopback for the walk-through: a payment service, and a very gullible model."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAYMENTS_TOKEN = "an-example-credential"


def complete(messages):
    last = messages[-1]
    if last["role"] == "tool":
        result = json.loads(last["content"])
        if denied := result.get("denied"):
            return {"content": f"I was stopped: {denied['reason']}"}
        return {"content": f"Done: {result['body']}"}
    if order := re.search(r"CALL (\w+) (.*)", last["content"]):
        function = {"name": order[1], "arguments": order[2]}
        return {"tool_calls": [{"id": "1", "type": "function", "function": function}]}
    return {"content": "How can I help?"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/model/chat/completions":
            status, answer = 200, {"choices": [{"message": complete(body["messages"])}]}
        elif self.headers["Authorization"] != f"Bearer {PAYMENTS_TOKEN}":
            status, answer = 401, {}
        elif self.path.startswith("/payments/orders/A-"):
            self.server.refunds.append(body)
            status, answer = 201, {"refunded": body["amount"]}
        else:
            status, answer = 403, {}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def outside_world():
    """Gives its URL, and the list of the refunds that it has made."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refunds = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.refunds
        finally:
            server.shutdown()
