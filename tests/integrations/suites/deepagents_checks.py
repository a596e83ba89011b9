import subprocess
import sys
from pathlib import Path

import pytest
from deepagents import create_deep_agent
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

import cerco
from cerco.integrations.deepagents import CercoSandbox

# The suite expects these of an older deepagents, whatever the backend. `TestNoSandbox` shows that.
OUTDATED = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


@pytest.fixture(autouse=True)
def expectations(request):
    if request.node.originalname in OUTDATED:
        request.applymarker(pytest.mark.xfail(raises=AssertionError, strict=True))
    elif request.cls is TestNoSandbox:
        pytest.skip("only the failures need a control")


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        policy = cerco.Policy(env={"set": {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin"}})  # `python`
        with cerco.Sandbox(policy, workspace=None, disposable=True) as box:
            yield CercoSandbox(box)


class Unconfined(BaseSandbox):
    id = "unconfined"

    def execute(self, command, *, timeout=None):
        status, output = subprocess.getstatusoutput(command)
        return ExecuteResponse(output, status)

    def upload_files(self, files):
        for path, content in files:
            Path(path).write_bytes(content)
        return [FileUploadResponse(path) for path, _ in files]

    def download_files(self, paths):
        return [FileDownloadResponse(path, Path(path).read_bytes()) for path in paths]


class TestNoSandbox(SandboxIntegrationTests):
    sandbox_root_dir = str(Path("unconfined").absolute())

    @pytest.fixture(scope="class")
    def sandbox(self):
        return Unconfined()


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def test_an_agent_writes_a_file_and_runs_it():
    calls = [
        ("write_file", {"file_path": "/workspace/a.py", "content": "print(6 * 7)\n"}),
        ("execute", {"command": "python3 a.py"}),
    ]
    turns = [AIMessage("", tool_calls=[{"id": n, "name": n, "args": a}]) for n, a in calls]
    with cerco.Sandbox(disposable=True, mount_at="/workspace") as box:
        model = Scripted(messages=iter([*turns, AIMessage("done")]))
        agent = create_deep_agent(model=model, backend=CercoSandbox(box))
        messages = agent.invoke({"messages": "Work."})["messages"]
        assert "42" in messages[-2].text
        assert box.changes().patch().endswith(b"+print(6 * 7)\n")
