"""What `restore` keeps of the time after the backup."""

import shutil

import pytest

from desk import wait_until
from gateway.office import Visitor, denial, refund
from gateway.standins import Telegram, add_model, do

pytestmark = pytest.mark.lengthy
REFUNDS = "/payments/refunds"


def back_up(gateway, office, name="backup"):
    file = office.desk.root / name
    assert gateway("backup", office.folder, file)[0] == 0
    return file


def restore(gateway, office, file):
    office.stop()
    status, said = gateway("restore", file, office.folder)
    assert status == 0, said
    return said


def pay(user):
    session = user.post("/v1/sessions", {"conversation": "order-7"}).json()["id"]
    path, key = f"/v1/sessions/{session}/tools/refund", {"Idempotency-Key": "k7"}
    assert user.post(path, {"order": "7", "amount": 20}, headers=key).status_code == 200


def expire(office):
    office.stop()
    office.sql("UPDATE sessions SET active = active - 200000")
    office.start()
    assert wait_until(lambda: not office.sql("SELECT 1 FROM sessions WHERE state != 'cleared'"))


def lose_database(office):
    office.stop()
    for file in office.folder.glob("state/gateway.sqlite3*"):
        file.unlink()


def test_later_sessions_keep_their_writes_and_requests_through_two_restores(gateway, office):
    add_model(office)
    office.connect_payments()
    chat = Telegram(office, "billing-user", "billing", accounts={"900": "approver"})
    user = office.start().visitor("billing-user")
    first = back_up(gateway, office, "first")
    user.call("write_memory", key="k", text="v")
    second = back_up(gateway, office, "second")
    pay(user)
    chat.deliver(do(refund("chat", 99)))
    chat.heard("900", "asks the agent")
    for file in (first, second):
        assert "taken over" in restore(gateway, office, file)
        office.start()
        pay(user)
        assert len(office.received(REFUNDS)) == 1
    chat.press("900", f"approve {office.pending()}")
    chat.heard("101", "Done: refund of 99 EUR")
    assert gateway("verify", office.folder)[0] == 0


def test_a_database_begun_after_a_loss_vouches_for_nothing_but_keeps_its_writes(gateway, office):
    office.connect_payments()
    user = office.start().visitor("billing-user")
    user.post("/v1/sessions", {"conversation": "order-7"})
    file = back_up(gateway, office)
    lose_database(office)
    pay(later := office.start().visitor("billing-user"))
    later.call("refund", order="8", amount=99)
    said = restore(gateway, office, file)
    assert "worst is assumed" in said and "outcome unknown': 1" in said
    pay(office.start().visitor("billing-user"))
    assert len(office.received(REFUNDS)) == 1
    assert denial(user.post("/v1/sessions"))[2] == "token_revoked"


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_old_backup_expires_no_session_that_is_in_use(gateway, office, is_lost):
    user = office.start().visitor("billing-user")
    user.sh("echo kept > work")
    user.call("refund", order="1", amount=99)
    office.stop()
    office.sql("UPDATE sessions SET active = active - 200000")
    file = back_up(gateway, office)
    office.sql("UPDATE sessions SET active = active + 200000")
    if is_lost:
        lose_database(office)
    restore(gateway, office, file)
    user.token = office.start().token("billing-user")
    assert user.sh("cat work")["stdout"] == "kept\n"
    waiting = office.visitor("approver").get("/v1/approvals").json()["approvals"]
    assert len(waiting) == (0 if is_lost else 1)


def test_a_session_that_was_ended_stays_ended_without_its_files(gateway, office):
    user = office.start().visitor("billing-user")
    user.sh("echo deleted > work")
    user.call("send_file", path="work")
    file = back_up(gateway, office)
    user.request("DELETE", f"/v1/sessions/{user.session}")
    restore(gateway, office, file)
    assert not list(office.folder.glob("state/sessions/*/work"))
    assert not office.sql("SELECT 1 FROM files")
    office.start()
    assert denial(user.call("read_file", path="work"))[2] == "expired"


@pytest.mark.parametrize("loss", ["nothing", "database", "database and key"])
def test_a_second_restore_brings_back_nobody_who_was_forgotten(gateway, office, loss):
    user = office.start().visitor("billing-user")
    user.call("write_memory", key="k", text="my-illness")
    first = back_up(gateway, office, "first")
    Visitor(office, user.token).call("write_memory", key="l", text="my-illness")
    second = back_up(gateway, office, "second")
    if loss == "database and key":
        office.stop()
        shutil.rmtree(office.folder / "state")
    else:
        if loss == "database":
            lose_database(office)
        restore(gateway, office, first)
    gateway("forget", office.folder, "--sender", "billing-user")
    restore(gateway, office, second)
    assert b"my-illness" not in (office.folder / "state/gateway.sqlite3").read_bytes()
    assert not office.sql("SELECT 1 FROM sessions") and gateway("verify", office.folder)[0] == 0


def test_a_backup_from_before_the_audit_key_brings_back_nobody_who_was_forgotten(gateway, office):
    office.become_released()
    file = back_up(gateway, office)
    sender = office.sql("SELECT sender FROM participants")[0]["sender"]
    assert gateway("forget", office.folder, "--sender", sender)[0] == 0
    for _ in range(2):
        restore(gateway, office, file)
        for table in ("participants", "audit"):
            assert not office.sql(f"SELECT 1 FROM {table} WHERE sender = ?", sender)
    assert gateway("verify", office.folder)[0] == 0


def test_someone_who_returns_after_being_forgotten_is_not_paid_twice(gateway, office):
    office.connect_payments()
    user = office.start().visitor("billing-user")
    user.call("write_memory", key="k", text="my-illness")
    office.stop()
    file = back_up(gateway, office)
    gateway("forget", office.folder, "--sender", "billing-user")
    office.start()
    pay(user)
    restore(gateway, office, file)
    office.start()
    pay(user)
    assert len(office.received(REFUNDS)) == 1 and not office.sql("SELECT 1 FROM memory")


@pytest.mark.parametrize("tables", ["turns", "writes", "sessions", "writes participants sessions"])
def test_deleted_rows_come_back_and_no_write_is_repeated(gateway, office, tables):
    add_model(office)
    office.connect_payments()
    user = office.start().visitor("billing-user")
    user.say("precious")
    pay(user)
    file = back_up(gateway, office)
    office.visitor("support-user").say("later")
    office.stop()
    for table in tables.split():
        office.sql(f"DELETE FROM {table}")
    restore(gateway, office, file)
    assert not office.sql("PRAGMA foreign_key_check")
    office.start()
    pay(user)
    assert len(office.received(REFUNDS)) == 1 and user.history()[0]["text"] == "precious"


def test_a_deleted_request_comes_back_closed(gateway, office):
    office.start().visitor("billing-user").call("refund", order="1", amount=99)
    office.stop()
    file = back_up(gateway, office)
    office.sql("DELETE FROM approvals")
    assert "outcome unknown': 1" in restore(gateway, office, file)


@pytest.mark.parametrize("is_old_copy", [False, True])
def test_a_session_that_only_expired_gets_its_files_back(gateway, office, is_old_copy):
    office.connect_payments()
    user = office.start().visitor("billing-user")
    session = user.post("/v1/sessions", {"conversation": "order-7"}).json()["id"]
    tools, state = f"/v1/sessions/{session}/tools", office.folder / "state"
    office.stop()
    shutil.copytree(state, office.desk.root / "old")
    office.start()
    user.post(f"{tools}/write_file", {"path": "work", "content": "kept"})
    office.stop()
    file = back_up(gateway, office)
    if is_old_copy:
        shutil.rmtree(state)
        shutil.copytree(office.desk.root / "old", state)
    expire(office)
    if is_old_copy:
        pay(user)
    restore(gateway, office, file)
    user.token = office.start().token("billing-user")
    assert "kept" in user.post(f"{tools}/read_file", {"path": "work"}).text
    pay(user)
    assert len(office.received(REFUNDS)) == 1


def test_an_end_on_purpose_outlasts_two_restores_and_is_reported(gateway, office, caplog):
    user = office.start().visitor("billing-user")
    user.call("write_file", path="work", content="deleted")
    file = back_up(gateway, office)
    user.request("DELETE", f"/v1/sessions/{user.session}")
    for _ in range(2):
        caplog.clear()
        restore(gateway, office, file)
        assert not list(office.folder.glob("state/sessions/*/work"))
        assert "backup: 1. Restoring into a new folder" in caplog.text
    gateway("restore", file, folder := office.desk.home / "new")
    assert list(folder.glob("state/sessions/*/work"))


def test_a_database_that_gave_out_a_turns_number_again_does_not_continue(gateway, office):
    add_model(office)
    user = office.start().visitor("billing-user")
    user.say("one")
    first = back_up(gateway, office, "first")
    user.say("precious")
    second = back_up(gateway, office, "second")
    lose_database(office)
    restore(gateway, office, first)
    user.token = office.start().token("billing-user")
    user.say("other")
    assert "worst is assumed" in restore(gateway, office, second)
    assert [x["text"] for x in office.sql("SELECT text FROM turns")] == ["one", "precious"]


def test_a_session_that_an_mcp_client_ended_stays_ended(gateway, office):
    user, headers = office.start().visitor("billing-user"), {"Mcp-Session-Id": "a" * 32}
    call = {"name": "write_file", "arguments": {"path": "work", "content": "deleted"}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    user.post("/mcp", message, headers={**headers, "Accept": "application/json, text/event-stream"})
    assert list(office.folder.glob("state/sessions/*/work"))
    file = back_up(gateway, office)
    assert user.request("DELETE", "/mcp", headers=headers).status_code == 204
    restore(gateway, office, file)
    assert not list(office.folder.glob("state/sessions/*/work"))


def test_a_conversation_that_went_on_after_an_expiry_is_not_paid_twice(gateway, office):
    office.connect_payments()
    user = office.start().visitor("billing-user")
    user.post("/v1/sessions", {"conversation": "order-7"})
    first = back_up(gateway, office, "first")
    expire(office)
    pay(user)
    second = back_up(gateway, office, "second")
    for file in (first, second):
        restore(gateway, office, file)
        office.start()
        pay(user)
    assert len(office.received(REFUNDS)) == 1


def test_a_backup_made_after_a_forget_takes_the_person_from_no_older_database(gateway, office):
    add_model(office)
    office.start().visitor("billing-user").say("my-illness")
    office.stop()
    first = back_up(gateway, office, "first")
    assert gateway("forget", office.folder, "--sender", "billing-user")[0] == 0
    second = back_up(gateway, office, "second")
    lose_database(office)
    restore(gateway, office, first)
    assert "my-illness" in str(office.sql("SELECT * FROM turns"))
    restore(gateway, office, second)
    assert "my-illness" not in str(office.sql("SELECT * FROM turns"))
