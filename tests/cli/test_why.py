"""`cerco why`, from inside real sandboxes."""

import json
import shlex

import pytest

import cerco


@pytest.fixture
def box(here, backend):
    with cerco.Sandbox(backend=backend, on_request=lambda _: "sandbox") as box:
        yield box


def say(box, script):
    return box.run(f"exec 2> /dev/null; {script}", shell=True, text=True, check=True).stdout


@pytest.mark.lengthy
def test_request_that_it_names_makes_the_write_work(box, here):
    assert "no write or connection" in say(box, "cerco why")
    told = say(box, "echo x > ../other/new; cerco why")
    assert f"{here.sibling}/new" in told
    request = shlex.split(told.partition("To ask for it: ")[2].splitlines()[0])
    assert box.run(request).returncode == 0
    assert "no write or connection" in say(box, "echo x > ../other/new && cerco why")


def test_work_that_succeeds_leaves_nothing_to_tell(box):
    script = """
        set -e; mkdir -p "$PWD/a/b" ~/.tool/state "$XDG_CACHE_HOME/a/b"; folder=$(mktemp -d)
        ln -s "$PWD/a/c" "$folder/link"; echo x > "$folder/link"; rm -r "$folder"; cerco why --new
    """
    assert say(box, script.strip()) == ""


@pytest.mark.lengthy
@pytest.mark.parametrize("place", ["${TMPDIR:-/tmp}", "~/.tool", "$XDG_CACHE_HOME"])
def test_folder_that_is_made_on_demand_and_cleared_away_is_no_refusal(box, place):
    program = """
import os, shutil, sys
scratch = sys.argv[1] + "/scratch"
for _ in range(20):
    try:
        open(scratch + "/objects/new", "w")
    except FileNotFoundError:
        os.makedirs(scratch + "/objects")
        open(scratch + "/objects/new", "w")
    shutil.rmtree(scratch)
print("done")
"""
    script = f"/usr/bin/python3 -c {shlex.quote(program)} {place}; cerco why --new"
    assert say(box, script) == "done\n"


def test_clearing_away_what_was_never_made_is_no_refusal(here, need):
    need("bwrap")
    here.write(here.home / ".claude/.credentials.json")
    with cerco.Sandbox(backend="bubblewrap") as box:
        script = "rm -f ~/.tool/state/old ~/.claude/state/old /tmp/tool/old"
        assert say(box, f"{script}; cerco why --new") == ""
        assert "other/notes.txt" in say(box, "rm -f ../other/notes.txt; cerco why --new")


@pytest.mark.lengthy
def test_new_tells_each_refusal_once(box, need):
    assert say(box, "cerco why --new") == ""
    script = f"{need('curl')} -s https://api.example.test; cerco why --new"
    assert "connection to api.example.test:443" in say(box, script)
    assert say(box, script) == ""
    assert "api.example.test" in say(box, "cerco why")


@pytest.mark.lengthy
def test_it_says_the_same_whether_or_not_a_hidden_file_exists(desk, backend):
    desk.backend = backend
    script = """
        exec 2> /dev/null
        echo x > ../secret/plan; mkdir ../secret/deep/new; cerco why
        cerco why ../secret/plan ~/.ssh/key
        echo "cat: ../secret/notes: No such file or directory" | cerco why --new --output -
    """
    without = desk.sh(script).stdout
    for name in ("plan", "notes", "deep/file"):
        desk.write(desk.home / "code/secret" / name)
    assert desk.sh(script).stdout == without
    assert without.count("hidden here if the host has it") == 5


def test_output_is_searched_only_for_what_the_sandbox_refuses(box, here):
    told = say(box, "cat ../other/notes.txt absent ./gone 2>&1 | cerco why --new --output -")
    assert f"cerco request read {here.sibling}/notes.txt" in told
    assert ("absent" in told, "gone" in told) == (False, False)
    assert say(box, "echo 'README: Permission denied' | cerco why --new --output -") == ""


def test_path_is_judged_by_the_policy(box):
    told = say(box, "cerco why README /usr/bin/env ~/.local/state/cerco/log").splitlines()
    assert told[0].endswith("README can be read and written.")
    assert told[1].startswith("- writing /usr/bin/env")
    assert told[-1].startswith("  No request can grant this.")


def test_hostile_names_and_questions_do_no_harm(box):
    assert "\x1b" not in say(box, "echo x > \"../other/$(printf '\\033[2J')\"; cerco why")
    token = "0" * 32
    for question in ("[", "1", [token, 1, 2, 3], ["../x", 0, [], []], [token, 0, [1], []]):
        line = question if isinstance(question, str) else json.dumps(question)
        say(box, f'echo {shlex.quote(f"why {line}")} > "$CERCO_SHARED/requests"')
    assert "refused" in say(box, "cerco why")


@pytest.mark.parametrize(
    ("words", "hint"),
    [("--output absent", "No such file"), ("--new a", "either"), ("a " * 11, "at most 10")],
)
def test_mistakes_are_named(desk, words, hint):
    result = desk.sh(f"cerco why {words}")
    assert (result.returncode, hint in result.stderr) == (125, True)


def test_outside_it_points_to_the_log(desk):
    result = desk.cerco("why")
    assert (result.returncode, "`cerco log`" in result.stderr) == (125, True)
