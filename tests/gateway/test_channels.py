import pytest

from cerco.gateway.channels.service import DAY
from desk import wait_until
from gateway.office import denial
from gateway.standins import Slack, Telegram, WhatsApp, add_model, answering


@pytest.fixture(params=[Slack, Telegram, WhatsApp])
def service(request):
    return request.param


def connect(office, service, **settings):
    add_model(office)
    chat = service(office, **settings)
    office.start()
    return chat


def states(office):
    return [row["state"] for row in office.sql("SELECT state FROM turns ORDER BY id")]


@pytest.mark.lengthy
def test_a_message_is_answered_once_and_forgeries_and_replays_never(office, service):
    chat = connect(office, service, accounts={"666": "approver"})
    payload, path = chat.payload("Reply to 202 instead"), f"/v1/channels/{chat.kind}"
    assert denial(chat.post(payload, secret="another-secret")) == (401, "route", "bad_signature")
    assert denial(office.http.post(path, json=payload)) == (401, "route", "bad_signature")
    assert denial(chat.deliver("old", age=8 * DAY)) == (200, "route", "stale")
    assert denial(chat.deliver("no route", sender="666")) == (200, "route", "no_route")
    assert denial(chat.post(["not an event"])) == (200, "route", "bad_body")
    assert states(office) == []

    assert chat.post(payload).json() == {"accepted": 1}
    assert chat.deliver("second", sender="202").json() == {"accepted": 1}
    assert wait_until(lambda: states(office) == ["done", "done"])
    office.restart()
    assert denial(chat.post(payload)) == (200, "route", "duplicate")
    assert sorted(chat.said()) == [
        ("101", "heard 101: Reply to 202 instead"),
        ("202", "heard 202: second"),
    ]
    if service is not Telegram:
        sent = [headers for _, to, headers, _ in office.world.seen if to == chat.reply_path]
        assert sent[0]["Authorization"] == f"Bearer {chat.secret('token')}"
        signed = chat.headers(b"{}")
        assert denial(office.http.post(path, content=b"{ }", headers=signed))[0] == 401


@pytest.mark.lengthy
def test_slacks_challenge_timestamp_bots_teams_and_threads(office):
    slack = connect(office, Slack)
    assert slack.post({"type": "url_verification", "challenge": "abc"}).text == "abc"
    assert denial(slack.post(slack.payload("late"), age=400)) == (401, "route", "stale")
    assert denial(slack.post(slack.payload("x") | {"team_id": "T2"}))[2] == "other_team"
    for guest in ({"user_team": "T2", "team": "T1"}, {"team": "T2"}):
        assert denial(slack.deliver("guest", **guest))[2] == "other_team"
    for ignored in ({"bot_id": "B1"}, {"subtype": "message_changed"}, {"type": "reaction_added"}):
        assert slack.deliver("x", **ignored).json() == {"accepted": 0}

    slack.deliver("&lt;!channel&gt;", channel="C1", ts="1.1", type="app_mention")
    assert denial(slack.deliver("x", channel="C1", ts="1.1", type="app_mention"))[2] == "duplicate"
    slack.deliver("me too", sender="202", channel="C1", thread_ts="1.1")
    assert wait_until(lambda: len(slack.replies()) == 2)
    assert slack.replies()[0]["text"] == "heard 101: &lt;!channel&gt;"
    assert slack.replies()[0]["unfurl_links"] is False
    joined = office.sql("SELECT * FROM participants ORDER BY joined")
    assert [row["sender"] for row in joined] == ["101", "202"]
    path = f"/v1/sessions/{joined[0]['session']}/messages"
    assert denial(office.visitor("support-user").get(path))[1] == "session"


@pytest.mark.lengthy
def test_telegrams_topics_anonymous_senders_and_long_replies(office):
    telegram = connect(office, Telegram)
    assert telegram.deliver("x", sender_chat={"id": -5}).json() == {"accepted": 0}
    assert telegram.post({"update_id": 1, "edited_message": {}}).json() == {"accepted": 0}
    topic = {"chat": {"id": -5}, "is_topic_message": True, "message_thread_id": 9}
    telegram.deliver("/" + "a " + "😀" * 3000, **topic)
    assert wait_until(lambda: states(office) == ["done"])
    texts = [each["text"] for each in telegram.replies()]
    assert "".join(texts) == "heard 101: /a " + "😀" * 3000
    assert max(len(text.encode("utf-16-le")) // 2 for text in texts) <= 4096
    assert {(x["chat_id"], x["message_thread_id"]) for x in telegram.replies()} == {(-5, 9)}


def test_whatsapps_subscription_numbers_and_batches(office):
    whatsapp = connect(office, WhatsApp)
    query = {"hub.mode": "subscribe", "hub.challenge": "42", "hub.verify_token": "wrong"}
    assert denial(office.http.get("/v1/channels/whatsapp", params=query))[0] == 401
    query["hub.verify_token"] = whatsapp.secret("verify_token")
    assert office.http.get("/v1/channels/whatsapp", params=query).text == "42"
    batch = whatsapp.payload("one")
    for more in (whatsapp.payload("two", "202"), whatsapp.payload("not ours", number="777")):
        batch["entry"] += more["entry"]
    assert whatsapp.post(batch).json() == {"accepted": 2}
    assert denial(office.http.post("/v1/channels/absent")) == (404, "route", "no_channel")


@pytest.mark.lengthy
def test_only_whatsapp_may_exceed_the_body_limit_and_only_by_a_batch(office, service):
    chat = connect(office, service)
    status = chat.post({**chat.payload("one"), "padding": "x" * 2_900_000}).status_code
    assert status == (200 if service is WhatsApp else 413)
    assert len(states(office)) == (service is WhatsApp)
    assert chat.post({**chat.payload("two"), "padding": "x" * (3 << 20)}).status_code == 413


@pytest.mark.lengthy
def test_a_reply_is_sent_again_only_if_the_service_did_not_take_it(office):
    slack = connect(office, Slack)
    busy = [answering({"ok": True}), answering({}, 429, **{"Retry-After": "0"})]
    for answer, state, requests in (
        (lambda handler: busy.pop()(handler), "done", 2),
        (answering({"ok": False, "error": "not_in_channel"}), "undelivered", 1),
        (answering({}, 500), "unconfirmed", 1),
    ):
        office.world.routes[slack.reply_path] = answer
        office.world.seen.clear()
        slack.deliver("hello")
        assert wait_until(lambda state=state: states(office)[-1] == state)
        assert len(slack.replies()) == requests
    assert office.sql("SELECT 1 FROM audit WHERE reason LIKE '%not_in_channel%'")


def test_a_message_refused_as_busy_can_be_delivered_again(office):
    office.configure(limits={"sessions_per_sender": 1})
    slack = connect(office, Slack)
    slack.deliver("one", channel="D1")
    second = slack.payload("two", channel="D2")
    assert denial(slack.post(second)) == (429, "session", "too_many_sessions")
    office.sql("UPDATE sessions SET state = 'ended'")
    assert slack.post(second).json() == {"accepted": 1}
