"""The project as a newcomer gets it: a git repository, and a way for pip to reach its index."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from desk import SCRATCH

PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def repository():
    """A new one, so that it holds this working tree, with or without a .git of its own."""
    with tempfile.TemporaryDirectory(prefix="cerco-test-", dir=SCRATCH) as folder:
        settings = ["-c", "user.name=Dev", "-c", "user.email=dev@example.com"]
        git = ["git", *settings, f"--git-dir={folder}/cerco.git", f"--work-tree={PROJECT}"]
        subprocess.run(["git", "init", "-q", "--bare", f"{folder}/cerco.git"], check=True)
        subprocess.run([*git, "add", "-A"], check=True, cwd=PROJECT)
        subprocess.run([*git, "commit", "-qm", "snapshot"], check=True, cwd=PROJECT)
        yield Path(folder, "cerco.git")


@pytest.fixture(scope="session")
def pip_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_"))}
