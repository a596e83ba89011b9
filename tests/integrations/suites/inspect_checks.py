import os

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from cerco.integrations.inspect_ai import CercoConfig, CercoSandboxEnvironment


@pytest.fixture
async def sandbox_env():
    environments = await CercoSandboxEnvironment.sample_init("checks", None, {})
    yield environments["default"]
    await CercoSandboxEnvironment.sample_cleanup("checks", None, environments, False)


async def test_without_accounts_another_user_is_refused():
    config = CercoConfig(accounts=False)
    environments = await CercoSandboxEnvironment.sample_init("checks", config, {})
    assert (await environments["default"].exec(["true"], user=str(os.getuid()))).success
    with pytest.raises(SandboxUserUnsupportedError, match="turns accounts off"):
        await environments["default"].exec(["true"], user="root")
    await CercoSandboxEnvironment.sample_cleanup("checks", config, environments, False)


@pytest.mark.parametrize("accounts", [None, False])
def test_a_model_uses_a_shell_session_and_the_editor(tmp_path, accounts):
    calls = [
        ("text_editor", {"command": "create", "path": "/workspace/a.py", "file_text": "print(6)"}),
        ("text_editor", {"command": "str_replace", "path": "/workspace/a.py", "old_str": "6"}),
        ("bash_session", {"action": "type_submit", "input": "export SIX=6; python3 a.py"}),
        ("bash", {"command": f"cat given; ls {os.getcwd()}; curl -sS https://docs.test"}),
    ]
    calls[1][1]["new_str"] = "__import__('os').environ['SIX'] * 3"
    outputs = [ModelOutput.for_tool_call("mockllm", name, arguments) for name, arguments in calls]
    outputs.append(ModelOutput.from_content("mockllm", "done"))
    task = Task(
        dataset=[Sample("Work.", files={"given": "from the sample"})],
        solver=[use_tools(bash(), bash_session(), text_editor()), generate()],
        sandbox="cerco" if accounts is None else ("cerco", CercoConfig(accounts=accounts)),
    )
    model = get_model("mockllm/model", custom_outputs=outputs)
    (log,) = eval(task, model=model, log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    said = [each.text for each in log.samples[0].messages if each.role == "tool"]
    assert "666" in said[2] and "from the sample" in said[3], said
    assert "README" not in said[3] and "refused to connect docs.test" in said[3], said
