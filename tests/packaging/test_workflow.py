"""The workflow that runs the conformance suite on each system."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

WORKFLOW = Path(__file__).parents[2] / ".github/workflows/conformance.yml"


@pytest.mark.slow
def test_actionlint_accepts_the_workflow():
    if not (actionlint := shutil.which("actionlint")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("actionlint is not on PATH")
    result = subprocess.run([actionlint, WORKFLOW], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_the_workday_report_tells_a_failure_from_a_missing_tool(backend, tmp_path):
    (tool := tmp_path / "go").write_text('#!/bin/sh\n[ -z "$CERCO_SANDBOX" ]\n')
    tool.chmod(0o755)
    script, env = WORKFLOW.parents[2] / "scripts/workday.py", {"PATH": f"{tmp_path}:{os.defpath}"}
    jobs = ["git-commit", "go-build", "chromium"]
    result = subprocess.run(
        [sys.executable, script, backend, *jobs], env=env, capture_output=True, text=True
    )
    rows = [line.split(" | ")[1] for line in result.stdout.splitlines()[4:7]]
    assert rows == ["works", "**fails**", "not testable"], result.stderr
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "1 of 2 work.")
