"""Each adapter against its real framework, as an ordinary user and with only loopback.

The checks are in `suites`, and run in the environment that has the frameworks.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agents.conftest import OFFLINE, peers  # noqa: F401
from desk import Desk

pytestmark = pytest.mark.peers

TESTS = Path(__file__).parents[1]
# The fewest checks that must pass, so that a suite which skips itself is noticed.
SUITES = {
    "inspect": 53,
    "pydantic_ai": 47,
    "deepagents": 80,
    "openai_agents": 3,
    "debian": 5,
}


@pytest.mark.parametrize("suite", SUITES)
def test_suite_passes(peers, accounts, suite):  # noqa: F811
    account = accounts("nobody" if os.getuid() == 0 else "user")
    with Desk(account) as desk:
        checks = shutil.copytree(TESTS / "integrations/suites", desk.root / "suites")
        for helper in ("desk.py", "images.py", "servers.py"):
            shutil.copy(TESTS / helper, checks)
        shutil.copytree(Path(account.launcher).with_name("cerco"), desk.root / "installed/cerco")
        # Otherwise every start of the command would compile it again.
        compiling = [peers / "harnesses/bin/python", "-m", "compileall", "-q"]
        subprocess.run([*compiling, desk.root / "installed"], check=True)
        desk.env |= {
            "PYTHONPATH": f"{desk.root}/installed:{checks}",
            "DEBIAN_ROOT": str(peers / "debian.tar"),
            "README": str(shutil.copy(TESTS.parent / "README.md", desk.root)),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HARBOR_TELEMETRY": "off",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        plugin = "anyio.pytest_plugin" if suite == "pydantic_ai" else "pytest_asyncio.plugin"
        python = [peers / "harnesses/bin/python", "-m", "pytest", "-q", "--tb=short"]
        options = [
            "--durations=4",
            "-p",
            plugin,
            "-o",
            "asyncio_mode=auto",
            f"--basetemp={desk.root}/tmp",
        ]
        offline = ["sh", desk.write(desk.root / "offline", OFFLINE.read_bytes())]
        if suite == "inspect":  # an ordinary user's own namespace would have no subordinate IDs
            if os.getuid() != 0:
                pytest.skip("only root can give a user both accounts and no network")
            desk.give_subordinate_ids(wrapper=["sh", OFFLINE])
            offline = []
        process = desk.start([*offline, *python, *options, checks / f"{suite}_checks.py"])
        output = "".join(process.communicate(timeout=900))
    assert process.returncode == 0, output
    assert int(re.search(r"(\d+) passed", output)[1]) >= SUITES[suite], output
    print(output)


def test_the_adapters_have_the_types_that_the_frameworks_ask_for(peers, tmp_path):  # noqa: F811
    modules = sorted((TESTS.parent / "src/cerco/integrations").glob("*.py"))
    environment = [f"--python-executable={peers}/harnesses/bin/python", "--python-version=3.12"]
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    argv = [sys.executable, "-m", "mypy", *environment, *options, *modules]
    result = subprocess.run(argv, cwd=TESTS.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
