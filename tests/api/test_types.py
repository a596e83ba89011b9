"""What a type checker makes of the public API."""

import subprocess
import sys
from pathlib import Path

import pytest

import cerco

PROGRAM = """
import cerco
cerco.Sandbox(cerco.Policy(network={"allow": ["example.com"]}), mode="enforce")
cerco.Sandbox(mode="enfroce")
cerco.AsyncSandbox(mode="enfroce")
cerco.Policy(netwrok={})
cerco.Policy(network={"alow": []})
"""


@pytest.mark.slow
def test_a_mistyped_name_is_caught_before_it_runs(tmp_path):
    options = ["--follow-imports=silent", f"--cache-dir={tmp_path}", "-c", PROGRAM]
    env = {"MYPYPATH": str(Path(cerco.__file__).parent.parent)}
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options], capture_output=True, cwd=tmp_path, env=env
    )
    lines = [line.split(b":") for line in checked.stdout.splitlines() if b": error:" in line]
    assert {int(each[1]) for each in lines} == {4, 5, 6, 7}, checked
