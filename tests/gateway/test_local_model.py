"""A real model server: llama.cpp's, with whichever small model CERCO_TEST_GGUF names."""

import contextlib
import os
import shutil

import httpx
import pytest

from desk import wait_until
from gateway.standins import events_of
from servers import free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("CERCO_TEST_GGUF" not in os.environ, reason="CERCO_TEST_GGUF is not set"),
]
MODEL, SERVER = os.environ.get("CERCO_TEST_GGUF"), shutil.which("llama-server")


def test_each_api_answers_streams_and_recovers_from_a_real_overflow(office):
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = f"--host 127.0.0.1 --port {port} --ctx-size 512 --parallel 1 --threads 1 --predict 6"
    with open(office.desk.root / "server.log", "w") as log:
        office.desk.start(
            [SERVER, "--model", MODEL, "--jinja", *flags.split()], stdout=log, stderr=log
        )

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    assert wait_until(is_ready, 120)
    unused = dict.fromkeys(
        ("run", "read_file", "write_file", "send_file", "search_faq", "write_memory")
    )
    office.edit("agents/support/agent.toml", tools=unused)
    for api in ("chat", "responses", "anthropic"):
        office.configure(model={"url": f"{url}/v1", "name": "small", "api": api})
        user = office.restart().visitor("support-user")
        office.http.timeout = 120
        answer = user.say("Hello").json()
        assert answer["reply"], (api, answer)
        assert user.say("word " * 2000).json()["denied"]["code"] == "context_exceeded", api
        drafts, turn = events_of(user, "Are returns free?")
        assert drafts and turn["reply"], (api, turn)
    assert office.sql("SELECT 1 FROM usage WHERE input > 0 AND output > 0")
