"""`--checkpoint`, `cerco diff`, `undo` and `runs`, as a person uses them."""

import json
import os
import re
import shutil
import signal
import sys
import time

import pytest

from desk import is_locked, wait_until
from screen import Screen
from undo.trees import picture


def test_a_ruined_workspace_comes_back_on_every_backend(any_desk):
    any_desk.write("src/main.py")
    any_desk.make_repository()
    original = picture(any_desk.ws)
    result = any_desk.sh("rm -rf .git * 2>/dev/null; echo junk > junk", "--checkpoint")
    assert "cerco undo" in result.stderr
    ruined = picture(any_desk.ws)
    assert any_desk.cerco("undo").returncode == 0
    assert picture(any_desk.ws) == original
    assert any_desk.cerco("undo").returncode == 0
    assert picture(any_desk.ws) == ruined


def test_the_store_is_out_of_the_sandboxs_reach(any_desk):
    any_desk.write("file")
    script = f"grep -rl {any_desk.canary} {any_desk.state}; rm -rf {any_desk.state}/changes file"
    assert any_desk.sh(script, "--checkpoint").stdout == ""
    assert any_desk.cerco("undo").returncode == 0
    assert (any_desk.ws / "file").read_text() == any_desk.canary


def killed_run(desk, flag):
    process = desk.background("rm README; touch new; echo done; exec flock new sleep 30", flag)
    assert process.stdout.readline() == "done\n"
    process.send_signal(signal.SIGKILL)
    process.communicate()


@pytest.mark.parametrize(
    ("flag", "command", "names"),
    [("--checkpoint", "undo", ["README"]), ("--review", "apply", ["new"])],
)
def test_a_killed_run_can_be_undone_or_applied(desk, flag, command, names):
    killed_run(desk, flag)
    result = desk.cerco(command)
    assert (result.returncode, "cut short" in result.stderr) == (0, True)
    assert os.listdir(desk.ws) == names


@pytest.mark.slow
def test_an_edit_made_well_after_the_kill_is_a_conflict(desk):
    killed_run(desk, "--checkpoint")
    assert wait_until(lambda: not is_locked(desk.ws / "new"))
    time.sleep(1.1)
    desk.write("mine")
    assert "edited since:\n  mine\n" in desk.cerco("undo").stderr
    assert desk.cerco("undo", "--skip-conflicts").returncode == 0
    assert sorted(os.listdir(desk.ws)) == ["README", "mine"]


def test_a_conflict_is_named_and_exits_with_1(desk):
    desk.sh("echo agent > README", "--checkpoint")
    desk.write("README", "mine")
    result = desk.cerco("undo")
    assert (result.returncode, "\n  README\n" in result.stderr) == (1, True)
    assert (desk.ws / "README").read_text() == "mine"
    assert desk.cerco("undo", "--force").returncode == 0
    assert (desk.ws / "README").read_text() == "hello\n"


def on_a_terminal(desk, *arguments):
    screen = Screen(desk, desk.command(*arguments))
    try:
        assert screen.status() == 0
        return screen._read()
    finally:
        screen.close()


@pytest.mark.lengthy
def test_each_form_of_diff(desk):
    script = r"""
        printf 'hi \033]0;title\007\n' > README; touch "$(printf 'a\033[2J')"; mkdir empty
        echo all: > Makefile; printf '\0' > blob; ln -s README link
    """
    shutil.copytree(desk.ws, desk.root / "copy")
    desk.sh(script, "--checkpoint")

    shown = on_a_terminal(desk, "diff")
    assert "\x1b[31m-hello\x1b[m" in shown
    assert "+hi \\x1b]0;title\\x07" in shown
    assert "\x1b" not in re.sub(r"\x1b\[\d*m", "", shown)
    assert "\x1b" not in on_a_terminal(desk, "diff", "--patch")
    desk.env["NO_COLOR"] = "1"
    assert on_a_terminal(desk, "diff") == re.sub(r"\x1b\[\d*m", "", shown)

    stat = desk.cerco("diff", "--stat").stdout
    for line in (r"modified README +\+1 -1", "added +empty/", "Makefile: a build script"):
        assert re.search(line, stat)

    changes = {c["path"]: c for c in json.loads(desk.cerco("diff", "--json").stdout)["changes"]}
    assert changes["link"]["after"] == {"kind": "link", "mode": "0777", "target": "README"}
    assert changes["README"]["lines"] == {"added": 1, "removed": 1}
    assert (changes["blob"]["lines"], changes["Makefile"]["warning"]) == (None, "a build script")

    patch = desk.cerco("diff")
    assert "may later run Makefile" in patch.stderr
    assert "not in the patch (see --stat): empty\n" in patch.stderr
    desk.git("apply", input=patch.stdout, cwd=desk.root / "copy")
    (desk.root / "copy/empty").mkdir()
    assert picture(desk.root / "copy") == picture(desk.ws)


@pytest.mark.lengthy
def test_past_runs_are_listed_named_and_pruned(desk):
    for name in ("one", "two"):
        desk.cerco("run", "--checkpoint", "--", "touch", name)
    runs = json.loads(desk.cerco("runs", "--json").stdout)
    assert [(run["command"], run["changes"]) for run in runs] == [
        ("touch two", 1),
        ("touch one", 1),
    ]
    assert desk.cerco("undo", runs[1]["run"], cwd=desk.sibling).returncode == 0
    assert sorted(os.listdir(desk.ws)) == ["README", "two"]
    assert "added    two" in desk.cerco("diff", "--stat", runs[0]["run"][-8:]).stdout
    assert "Dropped 3 of 3" in desk.cerco("runs", "--prune", "--keep", "0").stdout
    assert list(desk.state.glob("changes/*/packs/*")) == []


@pytest.mark.lengthy
def test_mistakes_are_explained(desk):
    def refusal(*arguments, **options):
        result = desk.cerco(*arguments, **options)
        assert result.returncode == 125
        return result.stderr

    assert "no run is recorded" in refusal("undo")
    desk.sh("mkdir sub", "--checkpoint")
    assert f"--workspace {desk.ws}?" in refusal("diff", cwd=desk.ws / "sub")
    assert "cerco undo" in refusal("apply")
    assert "there is no run" in refusal("diff", "20200101-000000-00000000")
    assert 'no change at "README"' in refusal("undo", "README")
    assert "goes with --prune" in refusal("runs", "--keep", "1")


def test_long_work_shows_a_bar_on_a_terminal_only(desk):
    code = """if True:
        import time
        from cerco.undo.progress import ProgressBar
        with ProgressBar("working", 4) as progress:
            progress.advance()
            time.sleep(0.55)
            progress.advance(1, 2048)
    """
    piped = desk.start([sys.executable, "-c", code])
    screen = Screen(desk, [sys.executable, "-c", code])
    try:
        assert screen.expect(f"cerco: working [{'#' * 10:20}] 50%, 2 KiB\x1b[K\r\x1b[K") == "\r"
    finally:
        screen.close()
    assert piped.communicate() == ("", "")
