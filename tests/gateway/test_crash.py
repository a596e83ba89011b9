"""SIGKILL loses nothing that was acknowledged, and repeats no write."""

import collections
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from desk import PATIENCE, wait_until
from gateway.office import Office, denial
from gateway.standins import Slack, add_model, do

pytestmark = pytest.mark.slow


@pytest.fixture
def company(bubblewrap_desk, world):
    office = Office(bubblewrap_desk, world)
    add_model(office)
    office.connect_shop()
    yield office
    office.stop()


def kill(office):
    office.process.kill()
    office.process.wait(PATIENCE)


def unfinished(office):
    return office.sql("SELECT 1 FROM turns WHERE state IN ('queued', 'answered', 'sending')")


def test_a_write_or_reply_in_flight_is_reported_and_not_repeated(company):
    slack, released = Slack(company, "billing-user", "billing"), threading.Event()
    user = company.visitor("billing-user")
    company.world.routes |= dict.fromkeys(
        ("/shop/ship", slack.reply_path), lambda _: released.wait(30)
    )
    company.start_process()
    user.say(do(["ship", {"order": "1"}]), wait=False)
    slack.deliver("hello")
    with ThreadPoolExecutor() as pool:
        pool.submit(user.call, "ship", order="2")
        assert wait_until(lambda: len(company.received("/shop/ship")) == 2 and slack.replies())
        kill(company)
    released.set()
    company.start_process()
    assert wait_until(lambda: user.history()[0]["reply"])
    assert "outcome_unknown" in user.history()[0]["reply"]
    assert denial(user.call("ship", order="2")) == (409, "tool", "outcome_unknown")
    assert (len(company.received("/shop/ship")), len(slack.replies())) == (2, 1)
    states = company.sql("SELECT state FROM turns ORDER BY id")
    assert states == [{"state": "done"}, {"state": "unconfirmed"}]
    assert company.metric('cerco_writes_total{agent="billing",outcome="unknown",tool="ship"}') == 2


def test_kills_under_load(company):
    slack, numbers = Slack(company, "billing-user", "billing"), itertools.count()
    users = [company.visitor("billing-user") for _ in range(3)]
    approver = company.visitor("approver")
    messages, asked, approved, calls = [], [], [], []

    def chat(sender):
        order = f"m{next(numbers)}"
        if slack.deliver(do(["ship", {"order": order}]), sender=sender).status_code == 200:
            messages.append(order)

    def cancel(user):
        order = f"a{next(numbers)}"
        asked.append(
            request := user.call("cancel", once=order, order=order).json()["approval"]["id"]
        )
        assert approver.post(f"/v1/approvals/{request}/approve").status_code == 200
        approved.append((user, order, request))
        assert user.call("cancel", once=order, order=order).status_code == 200

    def append(user):
        calls.append((user, order := f"r{next(numbers)}"))
        user.call("run", once=order, argv=["tee", "-a", "log"], stdin=f"{order}\n")

    def repeat(step, who):
        with contextlib.suppress(httpx.TransportError):
            for _ in range(2000):
                step(who)

    for goal in range(15, 76, 15):
        company.start_process()
        jobs = [
            (chat, "101"),
            (chat, "102"),
            (cancel, users[0]),
            (cancel, users[1]),
            (append, users[2]),
        ]
        with ThreadPoolExecutor(len(jobs)) as pool:
            running = [pool.submit(repeat, *job) for job in jobs]
            reached = wait_until(lambda goal=goal: min(len(messages), len(approved)) >= goal)
            kill(company)
        assert [each.result() for each in running] and reached

    company.start_process()
    assert wait_until(lambda: not unfinished(company))
    for user, order, request in approved:
        assert user.get(f"/v1/approvals/{request}").json()["state"] in ("approved", "used")
        again = user.call("cancel", once=order, order=order)
        assert again.status_code == 200 or denial(again)[2] == "outcome_unknown"
    for user, order in calls:
        user.call("run", once=order, argv=["tee", "-a", "log"], stdin=f"{order}\n")
    assert set(asked) <= {row["id"] for row in company.sql("SELECT id FROM approvals")}

    sent = company.received("/shop/ship") + company.received("/shop/cancel")
    writes = collections.Counter(
        [each["order"] for each in sent] + users[2].sh("cat log")["stdout"].split()
    )
    assert max(writes.values()) == 1
    turns = company.sql("SELECT * FROM turns")
    for order in messages:
        (turn,) = [each for each in turns if f'"{order}"' in each["text"]]
        assert writes[order] == 1 or "outcome_unknown" in turn["reply"]
    states = collections.Counter(turn["state"] for turn in turns)
    assert (
        states["done"]
        <= len(slack.replies())
        <= states["done"] + states["unconfirmed"]
        == len(turns)
    )
