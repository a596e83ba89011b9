"""What `forget` takes from other people's conversations, and what it leaves them."""

import json
import re
import threading

import pytest

from cerco.gateway.maintenance import forget as forgetting
from desk import wait_until
from gateway.office import refund
from gateway.standins import Telegram, add_model, do, obedient

pytestmark = pytest.mark.lengthy
CAROL, DAVE, APPROVER = "7001001", "7002002", "7009009"
GROUP = {"chat": {"id": -5, "type": "group"}}


def telegram(office, script=obedient, **accounts):
    add_model(office, script)
    office.connect_payments()
    accounts = {APPROVER: "approver", **accounts}
    return Telegram(office, "billing-user", "billing", accounts=accounts, answers="all")


def settle(office):
    busy = (
        "SELECT 1 FROM turns WHERE state != 'done' UNION SELECT 1 FROM outbox WHERE state != 'done'"
        " UNION SELECT 1 FROM approvals WHERE told != iif(state = 'pending', 'request', 'all')"
    )
    assert wait_until(lambda: not office.sql(busy))


def forget(gateway, office, sender):
    settle(office)
    status, said = gateway("forget", office.folder, "--sender", sender)
    assert status == 0 and gateway("verify", office.folder)[0] == 0
    return said


def holders(office, words):
    tables = [x["name"] for x in office.sql("SELECT name FROM sqlite_master WHERE type = 'table'")]
    return [x for x in tables if words in str(office.sql(f"SELECT * FROM {x}"))]


def ended(said):
    return [int(each) for each in re.findall(r"of others ended +(\d+)", said)]


def test_no_summary_keeps_what_the_person_said_in_a_group(gateway, office):
    def script(sent):
        return {"content": sent[-1]["content"] if "Summarise" in sent[0]["content"] else "Noted."}

    chat = telegram(office, script, **{DAVE: "support-user"})
    route = {"account": "support-user", "channel": "telegram", "agent": "support"}
    office.configure(routes={"others": route}, limits={"history_turns": 2})
    office.start()
    chat.deliver("my-illness", sender=DAVE, **GROUP)
    for number in range(5):
        chat.deliver(f"message {number}", sender=CAROL, **GROUP)
    settle(office)
    # The group's messages are deleted after eight days, and a summary may last longer.
    assert office.sql("SELECT 1 FROM summaries") and "summaries" not in holders(office, "illness")
    office.sql("UPDATE summaries SET text = text || 'my-illness'")
    forget(gateway, office, DAVE)
    assert holders(office, "my-illness") == holders(office, DAVE) == []
    chat.deliver("again", sender=CAROL, **GROUP)
    settle(office)
    asked = json.dumps(office.received("/llm/chat/completions")[-1])
    assert "message 0" in asked and "my-illness" not in asked


@pytest.mark.parametrize("names_session", [True, False])
def test_answers_to_approvers_go_with_the_requester(gateway, office, names_session):
    chat = telegram(office)
    office.start()
    chat.deliver(do(refund("my-order", 99)), sender=CAROL)
    verdict = f"approve {office.pending()}"
    for _ in range(2):
        chat.deliver(verdict, sender=APPROVER)
        settle(office)
    if not names_session:
        office.sql("UPDATE outbox SET session = NULL WHERE turn IS NULL AND approval IS NULL")
    assert len(chat.posts(APPROVER, "Done")) == 2
    forget(gateway, office, CAROL)
    assert holders(office, "my-order") == holders(office, CAROL) == []


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_an_approvers_name_and_reason_leave_the_requesters_conversation(gateway, office, verdict):
    chat = telegram(office)
    office.configure(accounts={"approver": {"notify": {"telegram": "-9"}}})
    office.start()
    chat.deliver(do(refund("A", 99)), sender=CAROL, **GROUP)
    chat.heard("-9", "asks the agent")
    chat.deliver(f'{verdict} {office.pending()} I "know" my-neighbour, ¡no!', sender=APPROVER)
    settle(office)
    chat.deliver(do(refund("A", 99)), sender=CAROL, **GROUP)
    assert gateway("forget", office.folder, "--sender", APPROVER, "--channel", "api")[0] == 1
    assert "turns" in holders(office, "my-neighbour")
    assert ended(forget(gateway, office, APPROVER)) == [0, 0]
    assert holders(office, "my-neighbour") == holders(office, APPROVER) == []
    chat.deliver("still here", sender=CAROL, **GROUP)
    chat.heard("-5", "still here")


def carol_works(office):
    chat = telegram(office)
    office.start()
    write = ["write_file", {"path": "plan", "content": "Carol's"}]
    chat.deliver(do(write, refund("A", 99)), sender=CAROL, **GROUP)
    chat.heard(APPROVER, "asks the agent")
    chat.deliver("/hello my-illness", sender=DAVE, **GROUP)
    return chat


def test_a_shared_session_goes_on_if_no_tool_was_called_since_the_person_spoke(gateway, office):
    chat = carol_works(office)
    assert ended(forget(gateway, office, DAVE)) == [0, 0]
    assert holders(office, "my-illness") == holders(office, DAVE) == []
    chat.press(APPROVER, f"approve {office.pending()}")
    for person in ("-5", APPROVER):
        chat.heard(person, "Done: refund of 99 EUR")
    assert list(office.folder.glob("state/sessions/*/plan"))


@pytest.mark.parametrize("is_serving", [True, False])
def test_a_shared_session_that_may_hold_their_data_ends_and_is_counted(gateway, office, is_serving):
    chat = carol_works(office)
    chat.deliver(do(["write_file", {"path": "minutes", "content": "x"}]), sender=CAROL, **GROUP)
    settle(office)
    if not is_serving:
        office.stop()
    assert ended(forget(gateway, office, DAVE)) == [1, 1]
    assert not list(office.folder.glob("state/sessions/*/*"))
    if not is_serving:
        office.start()
    chat.heard("-5", "The request expired")


def test_no_restore_opens_a_shared_session_that_forget_ended(gateway, office):
    chat = carol_works(office)
    settle(office)
    gateway("backup", office.folder, file := office.desk.root / "backup")
    chat.deliver(do(["write_file", {"path": "minutes", "content": "x"}]), sender=CAROL, **GROUP)
    forget(gateway, office, DAVE)
    office.stop()
    assert gateway("restore", file, office.folder)[0] == 0
    assert not office.sql("SELECT 1 FROM sessions WHERE state = 'open'")


def test_a_sender_who_keeps_reconnecting_is_erased_in_part_and_named(gateway, office, monkeypatch):
    monkeypatch.setattr(forgetting, "_PATIENCE", 4)
    add_model(office)
    user, stop = office.start().visitor("billing-user"), threading.Event()
    user.say("my-illness")

    def reconnect():
        while not stop.wait(0.05):
            user.post("/v1/sessions", {"conversation": "again"})

    (client := threading.Thread(target=reconnect)).start()
    try:
        status, said = gateway("forget", office.folder, "--sender", "billing-user")
    finally:
        stop.set()
        client.join()
    assert status == 125 and "still active" in said and "Revoke their token" in said
    assert holders(office, "my-illness") == []
    office.stop()
    forget(gateway, office, "billing-user")
    assert not office.sql("SELECT 1 FROM sessions")


@pytest.mark.parametrize("reason", ["no", "99"])
def test_a_short_reason_goes_only_from_where_the_gateway_put_it(gateway, office, reason):
    reply = "There is no refund of 99"

    def script(sent):
        return obedient(sent) if "DO " in sent[-1]["content"] else {"content": reply}

    chat = telegram(office, script)
    office.start()
    chat.deliver(do(refund("A", 99)), sender=CAROL, **GROUP)
    chat.deliver(f"reject {office.pending()} {reason}", sender=APPROVER)
    settle(office)
    chat.deliver(do(refund("A", 99)), sender=CAROL, **GROUP)
    settle(office)
    copies = (f"Reason: {reason}", f"reason: {reason}", f"this call. {reason}", f':"{reason}"')
    assert all(holders(office, copy) for copy in copies)
    forget(gateway, office, APPROVER)
    assert not any(holders(office, copy) for copy in copies)
    for turn in office.sql("SELECT * FROM turns"):
        assert turn["reply"] == reply and "refund of 99 EUR" in turn["notice"]
