"""`cerco watch` on a real terminal."""

import subprocess

import pytest

from desk import wait_until
from watching import KEYS, Watching


@pytest.fixture
def watch(desk):
    with Watching(desk) as watch:
        watch.see("No sandbox is running")
        yield watch


def folders(desk, *names):
    return [desk.write(desk.root / name / "file").parent for name in names]


@pytest.mark.lengthy
def test_it_shows_a_running_sandbox_and_one_key_lets_it_finish(desk, need, watch):
    need("bwrap")
    desk.backend = "bubblewrap"
    script = f"""
        echo more >> README; echo new > made; {need("curl")} -s http://svc.test/
        cerco request write ../other --why 'for the fixtures' && echo x > ../other/new
    """
    running = desk.background(script, "--agent", "builder")
    watch.see(
        r"~/code/project .* builder +sh -c",
        r"blocked connection to svc\.test:80",
        "modified +README",
        "added +made",
        'it says +"for the fixtures"',
    )
    watch.answer("write ~/code/other", "s")
    assert running.wait(20) == 0 and (desk.sibling / "new").exists()
    watch.see("0 sandboxes are running")
    watch.type("q")
    assert (watch.status(), watch.settings()) == (0, watch.first_settings)


@pytest.mark.lengthy
def test_each_key_gives_its_own_answer(desk, office, watch):
    office.open()
    places = folders(desk, "first", "second", "third", "fourth")
    tokens = [office.send("write", place) for place in places]
    for place, key in zip(places, "osgn", strict=True):
        watch.answer(place.name, key)
    assert [office.answer(token).answer for token in tokens] == ["yes", "yes", "yes", "no"]
    assert [grant.scope for grant in office.applied] == ["once", "sandbox", "policy"]
    assert "third" in (desk.ws / "cerco.toml").read_text()
    assert len(desk.cerco("log", "--json", "--event", "decision").stdout.splitlines()) == 4


@pytest.mark.lengthy
def test_keys_that_were_meant_for_one_request_never_reach_the_next(desk, office, watch):
    office.open()
    first, second, third = folders(desk, "first", "second", "third")
    for place in (first, second, third):
        office.send("write", place)
    watch.see("^>.*first", KEYS)
    watch.type("sss\x1b[Bs")
    watch.see("^>.*third", KEYS)
    watch.type("\x1b[200~s\x1b[201~s")  # a paste
    watch.see("That key did nothing", KEYS)
    assert wait_until(lambda: office.applied)
    assert [grant.target for grant in office.applied] == [str(first)]
    assert [each["target"] for each in office.listed()] == [str(second), str(third)]


@pytest.mark.lengthy
def test_a_request_with_a_warning_takes_a_second_key(desk, office, watch):
    office.open()
    token = office.send("read", desk.write(desk.home / ".aws/credentials"))
    watch.see("OPENS A CREDENTIAL STORE", KEYS)
    watch.type("s")
    watch.see("Press y")
    watch.type("sxy")
    watch.see("Read the request first")
    assert len(office.listed()) == 1
    watch.answer("credentials", "s")
    assert office.answer(token).answer == "yes"


@pytest.mark.lengthy
def test_text_from_inside_stays_text_and_what_does_not_fit_cannot_be_approved(desk, office, watch):
    office.open()
    target = f"{desk.root}/\x1b]52;c;eA==\x07<b>\u202e\udcff" + "/界" * 30 + "/long" * 300
    token = office.send("read", target, "\x1b[2J\n> 12345678 read harmless")
    watch.see("does not fit")
    watch.type("o")
    watch.see("That key did nothing")
    watch.resize(60, 120)
    screen = watch.see(r"\\x1b]52;c;eA==\\x07<b>\\u202e\\xff/界", r'it says +"\\x1b\[2J\\n> ', KEYS)
    assert "\x1b]52" not in watch.unread and "\n> 12345678" not in screen
    assert office.reply(token).answer == "waiting"


@pytest.mark.lengthy
def test_an_answer_that_fails_is_explained_and_the_request_stays(desk, office, watch):
    office.open()
    office.send("write", desk.sibling)
    office.receptions[-1].close()
    watch.see("^>.*ended", "o the next run")
    watch.type("s")
    watch.see("was not answered: that sandbox has ended", "^>.*ended", KEYS)
    watch.type("o")
    watch.see("applies to the next run")


def test_it_ends_with_its_terminal(watch):
    watch.close()
    assert wait_until(lambda: watch.process.poll() is not None)


def test_without_a_terminal_or_inside_a_sandbox_it_says_what_to_do(desk):
    assert "cerco requests --json" in desk.cerco("watch").stderr
    assert "inside a sandbox" in desk.sh("cerco watch").stderr


def test_no_other_command_loads_the_terminal_library(desk):
    code = """
import sys
from cerco.cli.commands import COMMANDS, command_named
for name in COMMANDS:
    command_named(name)
sys.exit("prompt_toolkit" in sys.modules)
"""
    assert subprocess.run([desk.account.python, "-c", code]).returncode == 0
