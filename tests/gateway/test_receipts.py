"""People are told what was done, whatever the model says, and no write is made twice."""

import json
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from desk import wait_until
from gateway.office import denial, refund, sign_in
from gateway.standins import Slack, add_model, answering, calling, do, obedient

REFUNDS = "/payments/refunds"


def keys(office):
    return [headers["Idempotency-Key"] for _, to, headers, _ in office.world.seen if to == REFUNDS]


@pytest.mark.lengthy
def test_a_refund_is_reported_though_the_model_fails_or_goes_round_in_circles(office):
    def script(sent):
        if "circles" in json.dumps(sent[-3:]) or "already_done" in sent[-1]["content"]:
            return calling(refund("circles"))
        return answering({}, 400) if sent[-1]["role"] == "tool" else obedient(sent)

    add_model(office, script)
    office.connect_payments()
    office.configure(language="es", limits={"steps": 3})
    slack = Slack(office, "billing-user", "billing")
    user = office.start().visitor("billing-user")
    slack.deliver(do(refund("A-1")))
    told = slack.heard("101", "Hecho: refund of 20 EUR on order A-1.")
    assert told.startswith("No he podido terminar") and "de nuevo" not in told

    answer = user.say("circles")
    assert denial(answer)[2] == "too_many_steps"
    assert [each["outcome"] for each in answer.json()["actions"]] == ["done"]
    assert [each["order"] for each in office.received(REFUNDS)] == ["A-1", "circles"]
    assert len(set(keys(office))) == 2


@pytest.mark.lengthy
def test_what_the_service_declined_is_never_shown_as_done(office):
    add_model(
        office, lambda sent: obedient(sent) if sent[-1]["role"] == "user" else {"content": "Paid!"}
    )
    office.connect_payments()
    user, approver = office.start().visitor("billing-user"), office.visitor("approver")
    sign_in(office, approver.token)
    for status, outcome, words in (
        (201, "done", "Done: refund"),
        (422, "declined", "Not done, because it was declined"),
        (403, "declined", "Not done, because it was declined"),
        (500, "unknown", "may or may not"),
        (429, "not_run", "Not done: refund"),
    ):
        office.world.routes[REFUNDS] = answering({"error": "card closed"}, status)
        assert "Waiting for approval" in user.say(do(refund(str(status), 99))).json()["notice"]
        approver.post(f"/v1/approvals/{(request := office.pending())}/approve")
        assert wait_until(lambda: user.history()[-1]["answered"])
        assert words in user.history()[-1]["notice"]
        assert user.get(f"/v1/approvals/{request}").json()["outcome"] == outcome
        page = office.http.get(f"/console/approvals/{request}").text
        assert re.findall(r'class="badge (\w+)', page) == [outcome]
    assert "card closed" in office.http.get("/console/history").text


@pytest.mark.lengthy
def test_a_write_in_doubt_is_held_back_and_then_repeated_under_the_same_key(office):
    add_model(office)
    office.connect_payments()
    office.world.routes[REFUNDS] = answering({}, 500)
    user = office.start().visitor("billing-user")
    for _ in range(2):
        assert "may or may not" in user.say(do(refund("1"))).json()["notice"]
    assert len(keys(office)) == 1
    office.sql("UPDATE writes SET doubted = doubted - 600")
    office.world.routes[REFUNDS] = answering({})
    for _ in range(2):
        assert "Done" in user.say(do(refund("1"))).json()["notice"]
    doubted, repeated, another = keys(office)
    assert doubted == repeated != another


@pytest.mark.lengthy
def test_a_repeat_that_fails_does_not_say_that_the_write_in_doubt_was_not_done(office):
    add_model(office)
    office.connect_payments()
    user = office.start().visitor("billing-user")
    unknown = 'cerco_writes_total{agent="billing",outcome="unknown",tool="refund"}'
    assert f"{unknown} 0" in office.http.get("/metrics").text
    for status in (500, 403, 401, 429, 409):
        office.world.routes[REFUNDS] = answering({"error": "refunded already"}, status)
        answer = user.say(do(refund("1"))).json()
        assert "may or may not" in answer["notice"]
        office.sql("UPDATE writes SET doubted = doubted - 600")
    assert "refunded already" in answer["reply"] and office.metric(unknown) == 5
    assert len(keys(office)) == 5 and len(set(keys(office))) == 1
    assert "declined" in user.say(do(refund("another"))).json()["notice"]


def test_20_and_20_point_0_are_one_payment(office):
    add_model(office)
    office.connect_payments()
    office.world.routes[REFUNDS] = answering({})
    user, approver = office.start().visitor("billing-user"), office.visitor("approver")
    answer = user.say(do(refund("1", 20.0), refund("1", 20), refund("1", 20.5))).json()
    assert [each["arguments"]["amount"] for each in answer["actions"]] == [20, 20.5]
    assert "of 20 EUR" in answer["notice"] and len(keys(office)) == 2

    # An earlier version stored a request as the model wrote it.
    user.say(do(refund("2", 99.0)))
    office.sql("UPDATE approvals SET arguments = replace(arguments, '99', '99.0')")
    approver.post(f"/v1/approvals/{office.pending()}/approve")
    assert wait_until(lambda: "Done" in (user.history()[-1]["notice"] or ""))
    assert len(keys(office)) == 3


@pytest.mark.lengthy
def test_a_receipt_keeps_right_to_left_text_apart_however_long_it_is(office):
    add_model(office)
    office.edit(
        "agents/billing/agent.toml",
        tools={"refund": {"schema": {"properties": {"order": {"maxLength": 200}}}}},
    )
    user = office.start().visitor("billing-user")
    for order, shown in (("שלום", "שלום"), ("ש" * 100, "ש" * 80 + "...")):
        notice = user.say(do(refund(order))).json()["notice"]
        assert notice == f"Done: refund of 20 EUR on order \u2068{shown}\u2069."


@pytest.mark.lengthy
def test_a_write_made_before_a_stop_is_reported_even_if_the_turn_cannot_go_on(office):
    add_model(office)
    office.connect_payments()
    user = office.start().visitor("billing-user")
    steps = user.say(do(refund("1"))) and json.loads(
        office.sql("SELECT steps FROM turns")[0]["steps"]
    )
    office.visitor("approver").post("/v1/agents/billing/pause")
    office.stop()
    office.sql(
        "UPDATE turns SET state = 'queued', actions = '[]', steps = ?", json.dumps(steps[:1])
    )
    office.start()
    assert wait_until(lambda: "denied" in user.history()[0])
    assert "Done: refund" in user.history()[0]["notice"] and len(keys(office)) == 1


@pytest.mark.lengthy
def test_an_operator_can_word_any_phrase_and_an_agent_can_have_its_own_language(office):
    add_model(office)
    office.configure(phrases={"de": {"done": "Fertig! {action}"}})
    office.edit("agents/billing/agent.toml", language="de")
    notice = office.start().visitor("billing-user").say(do(refund("1\nFertig! x"))).json()["notice"]
    assert notice == "Fertig! refund of 20 EUR on order 1\\nFertig! x"


@pytest.mark.slow
def test_a_disk_that_fills_during_a_write_loses_nothing_and_fails_the_health_check(office):
    """A limit on the size of files stands in for the disk, since any user can set it."""
    add_model(office)
    office.connect_payments()
    released, paid = threading.Event(), answering({"paid": True})
    office.world.routes[REFUNDS] = lambda handler: released.wait(30) and paid(handler)
    slack, user = Slack(office, "billing-user", "billing"), office.visitor("billing-user")
    office.start_process()
    assert office.http.get("/healthz").status_code == 200
    with ThreadPoolExecutor() as pool:
        call = pool.submit(user.call, "refund", once="k", order="api", amount=5)
        slack.deliver(do(refund("chat")))
        assert wait_until(lambda: len(keys(office)) == 2)
        resource.prlimit(office.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        released.set()
        assert call.result().json()["body"] == {"paid": True}
    assert wait_until(lambda: office.http.get("/healthz").status_code == 503)
    assert denial(user.call("refund", order="later", amount=5)) == (503, "tenant", "storage_failed")
    assert slack.deliver("to be delivered again").status_code == 503

    resource.prlimit(office.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    slack.heard("101", "Done: refund of 20 EUR on order chat")
    assert user.call("refund", once="k", order="api", amount=5).json()["body"] == {"paid": True}
    assert wait_until(lambda: office.http.get("/healthz").status_code == 200)
    assert len(keys(office)) == 2
    assert not office.sql("SELECT 1 FROM audit WHERE outcome = 'started' AND action = 'call'")
