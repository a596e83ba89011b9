"""The README, followed from a clean clone by a new user."""

import os
import re
import shutil
from pathlib import Path

import pytest

from desk import Desk

README = (Path(__file__).parents[2] / "README.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", README, re.DOTALL | re.MULTILINE)
PATIENCE = 900
STEP = "::step::"
WITHOUT_MOUNTS = ("Permission denied", "No such file or directory")


def steps():
    """Each command, with the output that the README shows for it, if it shows any."""
    for language, text in BLOCKS:
        if language == "sh":
            yield from ((command, None) for command in text.splitlines())
        elif language == "console":
            for piece in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                yield tuple(piece.split("\n", 1))
        elif "image=" in text:
            continue  # it needs a registry, which tests/integrations has
        elif language == "python":
            yield f"$PIPX_HOME/venvs/cerco/bin/python - <<'END'\n{text}END", None
        else:
            assert language == "toml"
            yield f"cat > cerco.toml <<'END'\n{text}END\ncerco trust && cerco policy show", None
            yield "cerco trust --revoke && rm cerco.toml", None


def test_the_first_screen_installs_runs_refuses_and_undoes():
    screen = "\n".join(README.splitlines()[:40])
    for part in ("pipx install", "cerco run", "cerco: blocked", "To allow it", "cerco undo"):
        assert part in screen


def test_prose_names_no_command_that_is_not_run():
    run = "\n".join(command for command, _ in steps())
    # These wait for a person at a terminal. tests/agents and tests/watch run them.
    run += "\ncerco run -- claude\ncerco watch"
    named = re.findall(r"`((?:cerco|pip|python3?) [^`]+)`", README)
    assert named and [command for command in named if command not in run] == []


@pytest.mark.slow
@pytest.mark.parametrize("has_bubblewrap", [True, False], ids=["bubblewrap", "without"])
def test_every_command_does_what_the_readme_shows(
    account, repository, pip_settings, has_bubblewrap
):
    # Installing the tools of the test suite takes a minute, so one case does it.
    runs_tests = has_bubblewrap and account.uid == os.getuid()
    taken = [step for step in steps() if runs_tests or not step[0].startswith("scripts/test")]
    with Desk(account) as desk:
        shutil.copytree(repository, desk.root / "cerco.git")
        desk.git("clone", "-q", desk.root / "cerco.git", desk.home / "cerco")
        desk.env |= pip_settings | {"EXAMPLE_TOKEN": desk.canary, "SHELL": "/bin/sh"}
        desk.env["PIPX_HOME"] = str(desk.home / ".local/share/pipx")
        desk.env["PATH"] += f":{desk.home}/.local/bin"
        desk.env["PYTEST_ADDOPTS"] = "tests/core/host/test_text.py"  # not this test again
        if not has_bubblewrap:
            desk.env["CERCO_BWRAP"] = str(desk.root / "missing")
        script = "".join(f"{command}\necho {STEP}$?\n" for command, _ in taken)
        bash = desk.start(["bash", "-c", f"exec 2>&1\n{script}"], cwd=desk.home / "cerco")
        output = bash.communicate("", PATIENCE)[0].replace(str(desk.home), "/home/you")

    notice = r"cerco: CERCO_BWRAP .* weaker landlock backend.*\n"
    assert bool(re.search(notice, output)) != has_bubblewrap
    results = re.findall(rf"(.*?){STEP}(\d+)\n", re.sub(notice, "", output), re.DOTALL)
    for (command, shown), (printed, status) in zip(taken, results, strict=True):
        if shown is not None:
            printed = printed if has_bubblewrap else printed.replace(*WITHOUT_MOUNTS)
            pattern = re.escape(shown).replace("…", ".*")
            assert re.fullmatch(pattern, printed), (command, printed)
        assert (status == "0") != bool(re.search("blocked|denied", shown or "")), (command, printed)
