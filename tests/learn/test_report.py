import json
from html.parser import HTMLParser

import pytest

from cerco.core.denials import Denial
from cerco.core.host.folders import Host
from cerco.core.policy.settings import Settings
from cerco.learn.origin import PolicyOrigin
from cerco.learn.report import write_report
from screen import Screen

HOSTILE = '"><script src=//example.com/x></script><img src=x>\x1b\u202e\udcff'


def test_page_shows_hostile_names_as_text(desk):
    write_report(
        str(desk.ws / "r.html"),
        run=HOSTILE,
        backend="landlock",
        mode="permissive",
        exit_code=1,
        limit_hit=None,
        coverage={HOSTILE: {"level": HOSTILE, "gap": HOSTILE}},
        observed=[HOSTILE],
        denials=[Denial("file", "read", f"/{HOSTILE}", HOSTILE, False, 1, *[HOSTILE] * 3)],
        origin=PolicyOrigin(f"/{HOSTILE}x", None, Settings()),
        host=Host.current(desk.env),
    )
    page, tags = (desk.ws / "r.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page)
    assert not {"script", "img", "link", "a", "src", "href"}.intersection(tags)
    assert "default-src 'none'" in page and "&lt;script" in page and "let through" in page
    assert page.replace("\n", "").isprintable()


def test_extension_chooses_the_page(desk):
    desk.sh("echo x > .mcp.json", "--report", "r.HTML")
    page = (desk.ws / "r.HTML").read_text()
    assert page.startswith("<!doctype html>") and ".mcp.json" in page


def test_report_names_the_policy_but_holds_no_values(desk):
    file = desk.write(desk.root / "p.toml", f'[env]\nset = {{ A = "{desk.canary}" }}\npass = ["B"]')
    desk.env["B"] = desk.canary
    desk.sh("true", "--policy", str(file), "--deny", "README", "--report", "r.json")
    text = (desk.ws / "r.json").read_text()
    policy = json.loads(text)["policy"]
    assert (policy["workspace"], policy["file"]) == (str(desk.ws), str(file))
    assert policy["flags"]["deny"] == ["README"] and desk.canary not in text


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("flags", "script", "is_hinted"),
    [
        ([], "exit 1", True),
        ([], "true", False),
        ([], "kill -INT $$", False),
        (["--timeout", "50ms"], "sleep 60", False),
        (["--mode", "learn"], "exit 1", False),
    ],
)
def test_failure_on_a_terminal_points_to_learn(desk, flags, script, is_hinted):
    run = desk.command("run", *flags, "--", "sh", "-c", script)
    screen = Screen(desk, ["sh", "-c", 'trap : INT; "$@"; echo finished', "sh", *run])
    try:
        assert ("--mode learn" in screen.expect("finished")) == is_hinted
    finally:
        screen.close()


def test_failure_without_a_terminal_adds_nothing(desk):
    assert desk.sh("exit 1").stderr == ""
