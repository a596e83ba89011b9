"""What is kept for a workspace, and what the person is told of it."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from cerco.core.host.folders import Host
from cerco.core.host.homes import make_cache
from cerco.errors import SandboxError


@pytest.fixture
def two_disks(tmp_path):
    """A host whose earlier cache for the workspace /work is on another disk than its state."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        host = Host.current({"HOME": str(tmp_path), "XDG_CACHE_HOME": other})
        earlier = Path(host.plain_cache("/work"))
        earlier.mkdir(parents=True)
        (earlier / "state").write_text("kept")
        yield host, earlier


def test_cache_moves_to_another_disk_without_its_pipes(two_disks):
    host, earlier = two_disks
    os.mkfifo(earlier / "pipe")
    make_cache(host, "/work", host.private_cache("/work"))
    assert Path(host.private_cache("/work"), "state").read_text() == "kept"
    assert not earlier.exists()


def test_move_that_fails_loses_nothing_and_leaves_nothing(two_disks):
    host, earlier = two_disks
    deep = os.open(earlier, os.O_RDONLY)
    for _ in range(20):  # too long a path to copy
        os.mkdir("x" * 250, dir_fd=deep)
        above, deep = deep, os.open("x" * 250, os.O_RDONLY, dir_fd=deep)
        os.close(above)
    os.close(deep)
    with pytest.raises(SandboxError, match="to start afresh"):
        make_cache(host, "/work", host.private_cache("/work"))
    assert (earlier / "state").read_text() == "kept"
    assert os.listdir(Path(host.private_cache("/work")).parent) == []


def test_file_written_above_a_workspace_among_the_dotfiles_is_pointed_out(bubblewrap_desk):
    d = bubblewrap_desk
    workspace = d.write(d.home / ".config/nvim/init.lua").parent
    assert d.sh("mkdir ../tool; echo x > ../tool/state", cwd=workspace).stderr == ""
    told = d.sh("echo x > ../notes", cwd=workspace).stderr
    assert told.startswith("cerco: ~/.config/notes went to the sandbox's private home")
    assert not (d.home / ".config/notes").exists()


@pytest.mark.parametrize("has_login", [False, True])
def test_pre_commits_store_gives_away_no_login(bubblewrap_desk, has_login):
    d = bubblewrap_desk
    store = d.write(d.home / ".cache/pre-commit/pre-commit.log").parent
    url = f"https://{f'dev:{d.canary}@' if has_login else ''}example.com/hooks@2"
    d.write(store / "repo1/.git/config", f"url = {url}\n")
    with closing(sqlite3.connect(store / "db.db")) as index, index:
        index.execute("create table repos as select ? as repo", [url])
    shown = d.sh("find ~/.cache/pre-commit -type f -exec cat {} +").stdout
    assert d.canary not in shown
    assert ("example.com" in shown) != has_login
