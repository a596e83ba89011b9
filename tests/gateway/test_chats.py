"""Approvals, files, groups and delivery, in the three chat services."""

import json
import queue
import threading
import time
from functools import partial

import pytest
from websockets.sync.server import serve

from desk import PATIENCE, wait_until
from gateway.office import denial, refund
from gateway.standins import PNG, Slack, Telegram, WhatsApp, add_model, answering, do, obedient

COMPLETIONS = "/llm/chat/completions"
EVERY_SERVICE = pytest.mark.parametrize("service", [Slack, Telegram, WhatsApp])


def finance(office, service, **more):
    """900 approves, 800 is on the requester's account, and everyone else asks."""
    add_model(office)
    office.connect_payments()
    office.configure(accounts={"billing-user": {"approves": ["billing"]}})
    accounts = {"900": "approver", "800": "billing-user", "700": "support-user"}
    return service(office, "billing-user", "billing", accounts=accounts, **more)


def last_request(office):
    return json.dumps(office.received(COMPLETIONS)[-1])


@pytest.mark.lengthy
@EVERY_SERVICE
def test_approvers_are_asked_and_decide_with_buttons(office, service):
    chat = finance(office, service)
    office.start()
    chat.deliver(do(refund("A\u202e1", 99)))
    assert 'order": "A\\u202e1"' in chat.heard("900", "asks the agent billing")
    ((approve, reject),) = chat.buttons()
    for stranger, why in (
        ("101", "own account"),
        ("800", "own account"),
        ("700", "not an approver"),
    ):
        chat.press(stranger, approve)
        assert why in chat.heard(stranger, "Nothing was decided")
    assert not office.received("/payments/refunds") and not chat.posts("800", "asks the agent")

    for value in (approve, approve, reject):
        assert chat.press("900", value).status_code == 200
    chat.heard("101", "Done: refund of 99 EUR")
    chat.heard("900", "Done: refund of 99 EUR")
    assert len(office.received("/payments/refunds")) == 1 and not chat.posts("900", "Rejected")

    chat.deliver(do(refund("B", 99)))
    chat.deliver(f"reject {office.pending()} The parcel arrived.", sender="900")
    chat.heard("101", "order B. Reason: The parcel arrived.")
    chat.deliver(do(refund("C", 99)))
    chat.heard("900", '"C"')
    office.sql("UPDATE approvals SET expires = 1 WHERE state = 'pending'")
    for person in ("101", "900"):
        chat.heard(person, "The request expired, and was not done: refund of 99 EUR on order C")
    assert len(chat.posts("900", "Reason: The parcel arrived.")) == 1
    assert len(office.received("/payments/refunds")) == 1


@pytest.mark.lengthy
def test_a_request_can_go_to_a_room_and_a_guest_cannot_decide_there(office):
    slack = finance(office, Slack)
    office.configure(accounts={"approver": {"notify": {"slack": "C9"}}})
    office.edit("agents/billing/agent.toml", tools={"run": {"approval": "always"}})
    user = office.start().visitor("billing-user")
    user.call("run", argv=["echo", "x" * 4000])
    slack.heard("C9", "too long to show")
    assert slack.buttons() == [[f"reject {office.pending()}"]] and not slack.posts("900")
    assert denial(slack.press("900", f"approve {office.pending()}", team="T2"))[2] == "other_team"


def test_a_group_shares_its_thread_and_nobodys_private_notes_or_results(office):
    slack = finance(office, Slack)
    route = {"account": "support-user", "channel": "slack", "agent": "support"}
    office.configure(routes={"others": route})
    office.start()
    slack.deliver(do(["write_memory", {"key": "k", "text": "my diagnosis"}]))
    slack.deliver("again")
    slack.heard("101", "again")
    assert "# Your notes" in last_request(office)

    office.world.seen.clear()
    thread = {"channel": "C1", "thread_ts": "1.1"}
    assert slack.deliver("the order is A-9", channel="C1", ts="1.1").json() == {"accepted": 0}
    assert slack.deliver("not for the bot", **thread).json() == {"accepted": 0}
    slack.deliver("<@UBOT> " + do(["read_memory", {}]), **thread)
    assert slack.heard("C1", "notes") == '[{"notes": {}}]'
    assert slack.deliver("<@U2> lunch?", **thread).json() == {"accepted": 0}
    add_model(office, lambda sent: {"content": sent[-1]["content"]})
    slack.deliver("what did they ask?", sender="700", **thread)
    slack.heard("C1", "700: what did they ask?")
    asked = office.received(COMPLETIONS)[-1]["messages"]
    assert "customers' questions" in asked[0]["content"] and len(asked) == 2
    for words in ("A-9", "read_memory", "the agent billing: "):
        assert words in asked[1]["content"]
    assert "diagnosis" not in json.dumps(office.received(COMPLETIONS))


def test_one_bot_serves_several_agents_by_chat_and_answers_a_group_when_addressed(office):
    add_model(office)
    telegram = Telegram(office)
    finance_room = {"account": "support-user", "channel": "telegram", "agent": "billing"}
    office.configure(routes={"room": finance_room | {"chats": ["-5"]}})
    me = answering({"ok": True, "result": {"username": "acme_bot"}})
    office.world.routes[telegram.reply_path.replace("sendMessage", "getMe")] = me
    office.start()
    for text in ("hello all", "@acme_bot_2 hello", "/new@other_bot"):
        assert telegram.deliver(text, chat={"id": -5}).json() == {"accepted": 0}
    for room in (-5, -6):
        telegram.deliver("@Acme_Bot hello", chat={"id": room})
        telegram.heard(str(room), "101: hello")
    agents = office.sql("SELECT conversation, agent FROM sessions ORDER BY created")
    assert [tuple(each.values()) for each in agents] == [("-5", "billing"), ("-6", "support")]


def attach(office, chat, caption, size=None):
    """Delivers a picture as each service does, and serves the rest of its API for files."""
    routes, here, path = office.world.routes, office.outside, chat.reply_path
    routes["/picture"] = PNG * (size or 1)
    if isinstance(chat, Slack):
        place = {"ok": True, "upload_url": f"{here}/upload", "file_id": "F1"}
        routes["/slack/files.getUploadURLExternal"] = answering(place)
        routes["/slack/files.completeUploadExternal"] = answering({"ok": True})
        file = {"name": "../photo.jpg", "url_private_download": f"{here}/picture"}
        return chat.deliver(caption, subtype="file_share", files=[file])
    if isinstance(chat, Telegram):
        routes[path.replace("sendMessage", "getFile")] = answering({"result": {"file_path": "p"}})
        routes[path.replace("/bot", "/file/bot").replace("sendMessage", "p")] = routes["/picture"]
        return chat.deliver("", caption=caption, photo=[{"file_id": "small"}, {"file_id": "big"}])
    routes["/whatsapp/M1"] = answering({"url": f"{here}/picture"})
    routes["/whatsapp/555/media"] = answering({"id": "M2"})
    image = {"id": "M1", "mime_type": "image/jpeg", "caption": caption}
    return chat.deliver("", type="image", text=None, image=image)


@pytest.mark.lengthy
@EVERY_SERVICE
def test_a_picture_goes_in_and_out_and_one_that_is_too_large_is_named(office, service):
    def script(sent):
        if isinstance(parts := sent[-1]["content"], list):
            assert parts[1]["image_url"]["url"].startswith("data:image/png;base64,")
            path = parts[0]["text"].rpartition(" ")[2].rstrip("]")
            return obedient([{"role": "user", "content": do(["send_file", {"path": path}])}])
        return obedient(sent)

    add_model(office, script)
    chat = service(office)
    office.configure(limits={"file_size": "1KiB"})
    office.start()
    attach(office, chat, "is this broken?")
    assert wait_until(lambda: office.sql("SELECT 1 FROM turns WHERE state = 'done'")), chat.said()
    (stored,) = office.folder.glob("state/sessions/*/inbox/*")
    assert stored.read_bytes() == PNG and "is this broken?" in last_request(office)
    assert len([body for *_, body in office.world.seen if PNG in body]) == 1
    attach(office, chat, "and this?", size=100)
    assert "and this?" in chat.heard("101", "because it is over 1 KiB")


def test_what_cannot_be_read_or_seen_is_said_and_a_token_goes_to_no_other_host(office):
    add_model(
        office, lambda x: answering({}, 400) if isinstance(x[-1]["content"], list) else obedient(x)
    )
    slack, whatsapp = Slack(office), WhatsApp(office)
    office.start()
    elsewhere = f"http://localhost:{office.world.port}/elsewhere"
    slack.deliver("", files=[{"name": "a.pdf", "url_private_download": elsewhere}])
    assert slack.heard("101", "a.pdf") == "I could not read a.pdf."
    assert [path for _, path, *_ in office.world.seen] == [slack.reply_path]
    attach(office, slack, "look")
    assert "inbox/photo.jpg" in slack.heard("101", "I cannot look at pictures.")

    hidden = {"from": None, "from_user_id": "US.1349"}
    whatsapp.deliver("", type="unsupported", text=None, **hidden)
    whatsapp.heard("US.1349", "I could not read")
    assert "to" not in whatsapp.replies()[0]


def test_a_session_cannot_lead_an_upload_or_send_file_out_of_its_folder(office):
    user = office.start().visitor("billing-user")
    files = f"/v1/sessions/{user.session}/files"
    names = [user.post(f"{files}?name=../.envrc", content=b"x").json()["path"] for _ in range(2)]
    assert names[0] == "inbox/envrc" != names[1]
    user.sh(f"rm -r inbox; ln -s {office.desk.sibling} inbox; ln -s {office.folder}/gateway.toml a")
    assert denial(user.post(f"{files}?name=planted", content=b"x"))[2] == "file_not_stored"
    assert denial(user.say("x", files=["inbox/notes.txt"]))[2] == "no_such_file"
    assert denial(user.call("send_file", path="a"))[1] == "execution"
    sent = user.call("send_file", path="files/refunds.md").json()["id"]
    download = user.get(f"{files}/{sent}")
    assert "card" in download.text and download.headers["content-disposition"].startswith(
        "attachment"
    )
    other = office.visitor("billing-user")
    assert denial(other.get(f"/v1/sessions/{other.session}/files/{sent}"))[0] == 404


@pytest.mark.lengthy
def test_a_reply_waits_as_long_as_it_is_told_and_outlasts_a_restart(office):
    slack = finance(office, Slack)
    office.world.routes[slack.reply_path] = answering({}, 429, **{"Retry-After": "600"})
    office.start()
    for text in ("first", "second"):
        slack.deliver(text)
    assert wait_until(lambda: len(office.sql("SELECT 1 FROM outbox WHERE state = 'queued'")) == 2)
    assert wait_until(lambda: office.sql("SELECT 1 FROM outbox WHERE due > ?", time.time() + 500))
    office.world.routes[slack.reply_path] = answering({"ok": True})
    office.restart()
    assert len(slack.replies()) == 1
    office.sql("UPDATE outbox SET due = 0")
    slack.heard("101", "second")
    assert slack.posts("101")[1:] == ["heard 101: first", "heard 101: second"]


def test_slacks_errors_that_come_with_status_200_lose_and_repeat_no_reply(office):
    slack = finance(office, Slack)
    office.start()
    for sender, error, state in (
        ("101", "service_unavailable", "queued"),
        ("102", "internal_error", "unconfirmed"),
        ("103", "channel_not_found", "undelivered"),
    ):
        office.world.routes[slack.reply_path] = answering({"ok": False, "error": error})
        slack.deliver("hello", sender=sender)
        sql = "SELECT 1 FROM outbox WHERE instr(address, ?) AND instr(problem, ?) AND state = ?"
        assert wait_until(partial(office.sql, sql, sender, error, state))


@pytest.mark.lengthy
def test_whatsapps_failed_statuses_retry_hold_or_end_a_reply(office):
    whatsapp = finance(office, WhatsApp)
    office.world.routes[whatsapp.reply_path] = answering({"messages": [{"id": "wamid.X"}]})
    office.start()

    def fail(code, then):
        assert wait_until(
            lambda: office.sql("SELECT 1 FROM outbox WHERE id = 1 AND state = 'done'")
        )
        status = {"id": "wamid.X", "status": "failed", "errors": [{"code": code, "title": "no"}]}
        whatsapp.post(whatsapp.notification(statuses=[status]))
        assert office.sql("SELECT state FROM outbox WHERE id = 1") == [{"state": then}]

    whatsapp.deliver("hello")
    fail(130429, "queued")
    fail(131047, "held")
    whatsapp.deliver("I am back")
    whatsapp.heard("101", "I am back")
    fail(131026, "undelivered")
    assert len(whatsapp.posts("101", "hello")) == 3
    assert office.sql("SELECT state FROM turns WHERE id = 1") == [{"state": "undelivered"}]


@pytest.mark.lengthy
def test_telegram_is_polled_without_a_public_address(office):
    telegram = finance(office, Telegram, polling=True)
    office.configure(channels={"telegram": {"secret_token": None}})
    update, path = (
        telegram.payload("hello"),
        telegram.reply_path.replace("sendMessage", "getUpdates"),
    )

    def updates(handler):
        waiting = (
            []
            if any(x["offset"] > update["update_id"] for x in office.received(path))
            else [update]
        )
        answering({"ok": True, "result": waiting})(handler)

    office.world.routes[path] = updates
    office.start()
    telegram.heard("101", "hello")
    assert wait_until(lambda: len(office.received(path)) > 2) and len(telegram.replies()) == 1
    assert denial(telegram.deliver("forged"))[2] == "no_channel"


@pytest.mark.lengthy
def test_one_senders_excess_does_not_hold_up_the_polling(office):
    telegram = finance(office, Telegram, polling=True)
    office.configure(limits={"sessions_per_sender": 1})
    excess = telegram.payload("/more", chat={"id": -5})
    batches = [[telegram.payload("one"), excess, telegram.payload("mine", sender="202")]]
    path = telegram.reply_path.replace("sendMessage", "getUpdates")
    office.world.routes[path] = lambda handler: answering(
        {"result": batches.pop() if batches else []}
    )(handler)
    office.start()
    telegram.heard("202", "mine")
    telegram.heard("-5", "try again later")


def test_slacks_socket_mode_acknowledges_and_reconnects(office):
    slack, acknowledged = finance(office, Slack, app_token=office.secret("app")), queue.Queue()
    frames = [slack.payload("second"), slack.payload("first")]

    def talk(socket):
        socket.send(json.dumps({"type": "hello"}))
        if frames:
            number = f"e{len(frames)}"
            socket.send(
                json.dumps({"type": "events_api", "envelope_id": number, "payload": frames.pop()})
            )
            acknowledged.put(json.loads(socket.recv())["envelope_id"])
            socket.send(json.dumps({"type": "disconnect"}))
        list(socket)

    with serve(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}/link"
        office.world.routes["/slack/apps.connections.open"] = answering({"ok": True, "url": url})
        office.start()
        assert [acknowledged.get(timeout=PATIENCE) for _ in range(2)] == ["e2", "e1"]
        slack.heard("101", "second")
        assert office.world.seen[0][2]["Authorization"] == f"Bearer {office.value_of('app')}"
        office.stop()
