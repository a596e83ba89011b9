import asyncio
import io
import json
import re
from pathlib import Path

import pytest
from agents.models.interface import Model
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.sandbox.errors import WorkspaceReadNotFoundError
from agents.sandbox.snapshot import LocalSnapshotSpec
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

from agents import ModelResponse, RunConfig, Runner, Usage
from cerco.integrations.openai_agents import CercoSandboxClient, CercoSandboxClientOptions


class Scripted(Model):
    """Starts a program on a terminal, answers its question, and repeats what it was shown."""

    async def get_response(self, system_instructions, input, *_, **__):
        shown = [each["output"] for each in input if each.get("type") == "function_call_output"]
        if not shown:
            line = "pwd; cat task.txt; test -t 0 && read n && echo $((n * 2))"
            name, arguments = "exec_command", {"cmd": line, "tty": True, "yield_time_ms": 300}
        elif len(shown) == 1:
            session = int(re.search(r"session ID (\d+)", shown[0])[1])
            arguments = {"session_id": session, "chars": "21\n", "yield_time_ms": 30_000}
            name = "write_stdin"
        else:
            text = {"type": "output_text", "text": "".join(shown), "annotations": []}
            message = ResponseOutputMessage(
                id="end", type="message", role="assistant", status="completed", content=[text]
            )
            return ModelResponse([message], Usage(), None)
        call = ResponseFunctionToolCall(
            type="function_call", call_id=name, name=name, arguments=json.dumps(arguments)
        )
        return ModelResponse([call], Usage(), None)

    def stream_response(self, *_, **__):
        raise NotImplementedError


async def test_a_sandbox_agent_works_in_workspace_and_answers_a_program():
    manifest = Manifest(entries={"task.txt": File(content=b"double it\n")})
    agent = SandboxAgent(
        name="Coder", model=Scripted(), default_manifest=manifest, capabilities=[Shell()]
    )
    sandbox = SandboxRunConfig(client=CercoSandboxClient())
    result = await Runner.run(
        agent, "Work.", run_config=RunConfig(sandbox=sandbox, tracing_disabled=True)
    )
    for words in ("/workspace", "double it", "42", "exited with code 0"):
        assert words in result.final_output


async def test_a_session_resumes_from_its_snapshot_in_a_new_sandbox(tmp_path):
    client = CercoSandboxClient(workspace=".")
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await session.write(Path("sub/note"), io.BytesIO(b"\xff kept"))
        assert (await session.exec("rm README && touch /tmp/lost")).ok()
    state = client.deserialize_session_state(client.serialize_session_state(session.state))
    async with await client.resume(state) as session:
        assert (await session.read(Path("sub/note"))).read() == b"\xff kept"
        assert not (await session.exec("ls /tmp/lost")).ok()
        with pytest.raises(WorkspaceReadNotFoundError):
            await session.read(Path("README"))
    assert Path("README").exists()


async def test_an_exposed_port_is_reached_from_the_host():
    options = CercoSandboxClientOptions(exposed_ports=(8000,))
    async with await CercoSandboxClient().create(options=options) as session:
        server = "s = __import__('socket').create_server(('', 8000)); print('up', flush=True); "
        server += "s.accept()[0].send(b'hello')"
        update = await session.pty_exec_start("python3", "-c", server, yield_time_s=0.25)
        while b"up" not in update.output:
            update = await session.pty_write_stdin(session_id=update.process_id, chars="")
        endpoint = await session.resolve_exposed_port(8000)
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        assert await reader.read() == b"hello"
        writer.close()
