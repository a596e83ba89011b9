import json
import subprocess
import sys

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceRef, WorkspaceUnavailableError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import cerco
from cerco.integrations.pydantic_ai import CercoWorkspace

SANDBOXES = CercoWorkspace(cerco.Policy(env={"set": {"COLOUR": "red"}}), idle="5m")
ELSEWHERE = """
import asyncio, sys
from pydantic_ai.workspaces import WorkspaceRef
from cerco.integrations.pydantic_ai import CercoWorkspace
backend = CercoWorkspace().backend(WorkspaceRef(provider="cerco", id=sys.argv[1]))
print(asyncio.run(backend.read_bytes("/workspace/note")).decode())
"""


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "cerco", *arguments], text=True)


def running():
    return [each["name"] for each in json.loads(command("ps", "--json"))]


@pytest.fixture(scope="module", autouse=True)
def stop_all():
    yield
    if names := running():
        command("stop", *names)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    async def backend(self):
        yield (backend := SANDBOXES.backend())
        if backend.ref:
            await SANDBOXES.destroy(backend.ref)

    @pytest.fixture
    def fresh_backend(self):
        return SANDBOXES.backend

    @pytest.fixture
    def attach_backend(self):
        return SANDBOXES.backend

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: SANDBOXES.destroy(backend.ref)


def test_a_conversation_keeps_its_sandbox_which_another_process_can_reach():
    def model(messages, _):
        (*_, last) = messages[-1].parts
        if last.part_kind == "user-prompt":
            return ModelResponse([ToolCallPart("shell", {"line": last.content})])
        return ModelResponse([TextPart(last.content)])

    agent = Agent(FunctionModel(model), capabilities=[SANDBOXES])

    @agent.tool
    async def shell(context: RunContext, line: str) -> str:
        return (await context.workspace.run(line, shell=True)).stdout

    before = set(running())
    first = agent.run_sync("echo $COLOUR | tee note")
    assert agent.run_sync("cat note", message_history=first.all_messages()).output == "red\n"
    (name,) = set(running()) - before
    assert subprocess.check_output([sys.executable, "-c", ELSEWHERE, name]) == b"red\n\n"


@pytest.mark.anyio
async def test_a_reference_cannot_lead_into_the_persons_own_sandbox():
    command("start", "dev")
    with pytest.raises(WorkspaceUnavailableError, match="names no sandbox"):
        await SANDBOXES.backend(WorkspaceRef(provider="cerco", id="dev")).working_dir()
