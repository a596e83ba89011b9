"""A blocked host becomes a request, for which nothing waits."""

import json

import pytest

import cerco
from cerco.core.policy.settings import Settings
from cerco.requests import intake
from servers import serving


def listed(desk):
    return json.loads(desk.cerco("requests", "--json").stdout)


def subjects(office):
    return [(each["target"], each["why"]) for each in office.listed()]


def test_with_no_flag_the_client_fails_at_once_and_works_after_an_approval(bubblewrap_desk, need):
    desk = bubblewrap_desk
    desk.write(desk.home / ".config/cerco/cerco.toml", 'network.hosts."svc.test" = "127.0.0.1"')
    with serving() as server:
        fetch = f"{need('curl')} -sf http://svc.test:{server.port}/"
        running = desk.background(f"{fetch} || {fetch} || echo refused; read line; {fetch}")
        assert running.stdout.readline() == "refused\n"
        (request,) = listed(desk)
        assert (request["target"], request["why"]) == (f"svc.test:{server.port}", "")
        assert "applies now" in desk.cerco("approve", request["id"], "--sandbox").stdout
        assert running.communicate("\n", 20)[0] == "hello"


def test_a_blocked_look_up_becomes_a_request_that_outlasts_its_run(desk, need):
    need("bwrap")
    assert desk.sh("getent hosts svc.test").returncode != 0
    (request,) = listed(desk)
    assert (request["target"], request["running"]) == ("svc.test", False)
    assert "was blocked" in desk.cerco("requests").stdout
    desk.cerco("approve", request["id"], "--save")
    assert desk.cerco("explain", "connect", "svc.test").returncode == 0


def test_a_callback_hears_only_of_what_was_asked_for(here, need):
    need("bwrap")
    seen = []
    with cerco.Sandbox(on_request=lambda request: not seen.append(request)) as box:
        assert box.run([need("curl"), "-sf", "http://svc.test/"]).denials
    assert (seen, listed(here)) == ([], [])


def test_what_no_approval_could_grant_leaves_no_request(office):
    front = office.open(Settings(allow_hosts=["svc.test"], deny_hosts=["admin.example.com"]))
    for target in ("admin.example.com:443", "svc.test:443", "*", ""):
        front.note_blocked(target)
    assert office.listed("--all") == []


def test_a_host_that_an_agent_does_without_is_a_request_only_from_another_program(office):
    front, host = office.open(), "raw.githubusercontent.com:443"
    front.note_blocked(host, "/opt/bin/codex")
    assert subjects(office) == []
    front.note_blocked(host, "/usr/bin/curl")
    assert subjects(office) == [(host, "")]


def test_a_flood_is_bounded_and_leaves_room_for_asking(office, desk):
    front = office.open()
    for number in range(2000):
        front.note_blocked(f"host-{number}.test:443")
    assert len(office.listed("--all")) == len(office.audited) == intake.MOST_AUTOMATIC_PER_RUN
    assert office.ask("write", desk.sibling).answer == "waiting"


def test_those_of_ended_runs_make_room_for_newer_ones(office):
    for run in range(5):
        front = office.open()
        for number in range(intake.MOST_AUTOMATIC_PER_RUN):
            front.note_blocked(f"host-{run}-{number}.test:443")
        front.close()
    targets = [each["target"] for each in office.listed()]
    assert (len(targets), targets[-1]) == (intake.MOST_AUTOMATIC, "host-4-9.test:443")


@pytest.mark.parametrize(
    ("blocked", "asked", "target"),
    [
        ("svc.test:443", "svc.test:443", "svc.test:443"),
        ("svc.test:443", "svc.test", "svc.test:443"),
        ("svc.test", "https://svc.test/x", "svc.test:443"),
        ("svc.test", "svc.test:22", "svc.test:22"),
    ],
)
def test_asking_for_a_blocked_host_leaves_one_request_with_the_reason(
    office, desk, blocked, asked, target
):
    front = office.open()
    front.note_blocked(blocked)
    token = office.send("connect", asked, "for the docs")
    front.note_blocked(blocked)
    assert subjects(office) == [(target, "for the docs")]
    desk.cerco("approve", office.reply(token).id, "--sandbox")
    assert office.answer(token).answer == "yes"
    assert office.applied == [("connect", target, "sandbox")]


def test_after_a_no_later_runs_do_not_bring_it_up_again_unless_the_agent_asks(office, desk):
    office.open().note_blocked("svc.test:443")
    desk.cerco("reject", office.listed()[0]["id"])
    office.receptions[-1].close()
    office.open().note_blocked("svc.test:443")
    assert subjects(office) == []
    assert office.ask("connect", "svc.test:443").answer == "waiting"


def test_a_host_that_was_approved_once_can_become_a_request_again(office, desk):
    front = office.open()
    front.note_blocked("svc.test:443")
    token = office.send("connect", "svc.test:443")
    desk.cerco("approve", office.reply(token).id)
    assert office.answer(token).answer == "yes"
    front.note_blocked("svc.test:443")
    assert subjects(office) == [("svc.test:443", "")]
