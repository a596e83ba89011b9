import contextlib
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cerco.requests import decisions, intake, places, store
from cerco.requests.grant import Grant
from cerco.requests.pending import take_pending_grants
from cerco.requests.store import RequestStore, StoreError


def load(office, script):
    path = Path(places.database(office.host))
    path.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def left_behind(office, target):
    request_handler = office.open()
    identifier = office.ask("write", target).id
    request_handler.close()
    return identifier


def approve(office, identifier, record=bool):
    with RequestStore(office.host) as opened:
        return decisions.approve(opened, identifier, "once", "dev", record)


def skip(monkeypatch, seconds):
    later = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: later)


def test_format_1_is_still_read(office):
    load(office, Path(__file__).with_name("requests-v1.sql").read_text())
    request = approve(office, "0123abcd")
    assert request.grant == Grant("write", "/srv/data", "once")
    assert (request.agent, request.warnings, request.times) == ("builder", ("a warning",), 2)


def test_newer_format_is_refused_and_the_asker_hears_no(office):
    load(office, "PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="Upgrade Cerco"):
        RequestStore(office.host)
    office.open()
    assert office.ask("write", office.desk.sibling).answer == "no"


def test_approval_after_the_run_serves_one_next_run_of_that_workspace(office, desk):
    approve(office, left_behind(office, desk.sibling))
    assert take_pending_grants(office.host, str(desk.sibling)) == []
    assert take_pending_grants(office.host, str(desk.ws)) == [("write", str(desk.sibling), "once")]
    assert take_pending_grants(office.host, str(desk.ws)) == []


def test_unanswered_request_expires(office, desk, monkeypatch):
    identifier = left_behind(office, desk.sibling)
    skip(monkeypatch, intake.PENDING_SECONDS + 1)
    with pytest.raises(decisions.DecisionError, match="expired"):
        approve(office, identifier)


def test_unused_approval_expires(office, desk, monkeypatch):
    approve(office, left_behind(office, desk.sibling))
    skip(monkeypatch, decisions.UNUSED_SECONDS + 1)
    assert take_pending_grants(office.host, str(desk.ws)) == []


def test_path_that_becomes_a_link_is_not_granted(office, desk):
    early, late = desk.root / "early", desk.root / "late"
    identifier = left_behind(office, early)
    approve(office, left_behind(office, late))
    early.symlink_to(desk.sibling)
    late.symlink_to(desk.sibling)
    with pytest.raises(decisions.DecisionError, match="link"):
        approve(office, identifier)
    assert take_pending_grants(office.host, str(desk.ws)) == []


def test_approval_that_cannot_be_audited_is_not_given(office, desk):
    def fail(_):
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        approve(office, left_behind(office, desk.sibling), fail)
    assert take_pending_grants(office.host, str(desk.ws)) == []


def test_concurrent_answers_have_one_winner(office, desk):
    identifier, recorded = left_behind(office, desk.sibling), []

    def answer(number):
        decide, detail = (decisions.approve, "once") if number % 2 else (decisions.reject, "")
        with RequestStore(office.host) as opened, contextlib.suppress(decisions.DecisionError):
            decide(opened, identifier, detail, "dev", recorded.append)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(answer, range(8)))
    with RequestStore(office.host) as opened:
        assert recorded == [opened.get(identifier)]


def test_later_run_takes_over_the_same_request(office, desk):
    assert left_behind(office, desk.sibling) == left_behind(office, desk.sibling)


def test_only_closed_requests_are_forgotten(office, desk, monkeypatch):
    monkeypatch.setattr(store, "MOST_CLOSED", 2)
    office.open()
    office.send("write", desk.sibling)
    for number in range(5):
        office.send("read", desk.state / str(number))
    with RequestStore(office.host) as opened:
        assert [each.status for each in opened.find()] == ["pending", "refused", "refused"]


def test_start_with_nothing_pending_imports_no_database(desk):
    code = """if True:
        import os, sys; sys.path.insert(0, os.path.dirname(sys.argv[1]))
        from cerco.requests.pending import Host, take_pending_grants
        grants = take_pending_grants(Host.current(), os.getcwd())
        print(grants, {"sqlite3", "json"} & {*sys.modules})
    """
    result = desk.host(desk.account.python, "-I", "-S", "-c", code, desk.account.launcher)
    assert result.stdout == "[] set()\n", result.stderr
