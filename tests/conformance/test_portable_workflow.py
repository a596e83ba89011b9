"""The workflow that runs the conformance suite on each system."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

WORKFLOW = Path(__file__).parents[2] / ".github/workflows/conformance.yml"


@pytest.mark.slow
def test_actionlint_accepts_the_workflow():
    if not (actionlint := shutil.which("actionlint")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("actionlint is not on PATH")
    result = subprocess.run([actionlint, WORKFLOW], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
