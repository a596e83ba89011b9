"""A real model server: llama.cpp's, with whichever small model CERCO_TEST_GGUF names."""

import contextlib
import os
import shutil

import httpx
import pytest

from desk import wait_until
from gateway.standins import answering, events_of
from servers import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("CERCO_TEST_GGUF" not in os.environ, reason="CERCO_TEST_GGUF is not set"),
]
MODEL, SERVER = os.environ.get("CERCO_TEST_GGUF"), shutil.which("llama-server")


def serve_model(office, flags):
    """Gives its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags += f" --host 127.0.0.1 --port {port} --parallel 1 --threads 1"
    with open(office.desk.root / "server.log", "w") as log:
        office.desk.start(
            [SERVER, "--model", MODEL, "--jinja", *flags.split()], stdout=log, stderr=log
        )

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    assert wait_until(is_ready, 120)
    return f"{url}/v1"


def test_each_api_answers_streams_and_recovers_from_a_real_overflow(office):
    url = serve_model(office, "--ctx-size 512 --predict 6")
    unused = dict.fromkeys(
        ("run", "read_file", "write_file", "send_file", "search_faq", "write_memory")
    )
    office.edit("agents/support/agent.toml", tools=unused)
    for api in ("chat", "responses", "anthropic"):
        office.configure(model={"url": url, "name": "small", "api": api})
        user = office.restart().visitor("support-user")
        office.http.timeout = 120
        answer = user.say("Hello").json()
        assert answer["reply"], (api, answer)
        assert user.say("word " * 2000).json()["denied"]["code"] == "context_exceeded", api
        drafts, turn = events_of(user, "Are returns free?")
        assert drafts and turn["reply"], (api, turn)
    assert office.sql("SELECT 1 FROM usage WHERE input > 0 AND output > 0")


@pytest.mark.parametrize(
    ("api", "parameters"),
    [
        ("chat", {"tool_choice": "required"}),
        ("responses", {"tool_choice": "required"}),
        ("anthropic", {"tool_choice": {"type": "any"}, "max_tokens": 60}),
    ],
)
def test_a_tool_call_and_its_result_are_carried(office, api, parameters):
    """A model this small calls a tool only if it must, and may then repeat it."""
    url = serve_model(office, "--ctx-size 2048 --predict 60 --temp 0")
    model = {"url": url, "name": "small", "api": api, "parameters": parameters}
    office.configure(model=model, limits={"steps": 2})
    office.connect_payments()
    office.world.routes["/payments/refunds"] = answering({})
    built_in = ("run", "read_file", "write_file", "send_file", "read_memory", "write_memory")
    office.edit("agents/billing/agent.toml", resources=[], tools=dict.fromkeys(built_in))
    (office.folder / "agents/billing/instructions.md").write_text("You make refunds.")
    user = office.start().visitor("billing-user")
    office.http.timeout, events = 300, f"/v1/sessions/{user.session}/events"
    # While someone follows the session, the model's answers are streamed.
    with office.http.stream("GET", events, headers={"Authorization": f"Bearer {user.token}"}):
        turn = user.say("Refund 20 euros on order A-7.").json()
    assert "Done: refund of 20 EUR on order A-7." in turn["notice"], turn
    assert turn["reply"] or turn["denied"]["code"] == "too_many_steps", turn
    assert office.received("/payments/refunds") == [{"order": "A-7", "amount": 20}]
