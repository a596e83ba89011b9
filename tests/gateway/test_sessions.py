import pytest

from desk import wait_until
from gateway.office import denial
from gateway.standins import add_model


@pytest.mark.lengthy
def test_a_conversation_keeps_its_session_history_and_files_across_a_restart(office):
    add_model(office)
    user = office.start().visitor("support-user")
    conversation = user.get(f"/v1/sessions/{user.session}").json()["conversation"]
    user.say("first")
    user.call("write_file", path="note", content="kept")
    office.restart()
    assert user.post("/v1/sessions", {"conversation": conversation}).json()["id"] == user.session
    assert user.post("/v1/sessions", {}).json()["id"] != user.session
    billing = office.visitor("billing-user")
    assert billing.post("/v1/sessions", {"conversation": conversation}).json()["id"] != user.session
    assert user.call("read_file", path="note").json()["content"] == "kept"
    user.say("second")
    sent = office.received("/llm/chat/completions")[-1]["messages"][1:]
    assert [each["content"] for each in sent] == ["first", "heard first", "second"]
    first, second = user.history()
    assert first["received"] <= first["answered"] <= second["received"]


@pytest.mark.lengthy
def test_an_expired_session_is_refused_and_its_files_are_deleted(office):
    office.configure(limits={"sandbox_idle": 0.05})
    user = office.start().visitor("billing-user")
    asked = user.call("refund", order="1", amount=99).json()["approval"]["id"]
    user.sh("mkdir -p a/b; chmod 0 a; echo x > $XDG_CACHE_HOME/x")
    conversation = user.get(f"/v1/sessions/{user.session}").json()["conversation"]
    office.sql("UPDATE sessions SET active = active - 24 * 3600")
    assert denial(user.call("run", argv=["true"])) == (410, "session", "expired")
    assert user.post("/v1/sessions", {"conversation": conversation}).json()["id"] != user.session
    assert wait_until(lambda: office.sql("SELECT 1 FROM sessions WHERE state = 'cleared'"))
    assert not list(office.folder.glob("state/sessions/*"))
    assert not list(office.desk.home.glob(".local/state/cerco/homes/*"))
    assert user.get(f"/v1/approvals/{asked}").json()["state"] == "expired"
    assert user.get(f"/v1/sessions/{user.session}").json()["state"] == "ended"


def test_a_sender_has_a_limited_number_of_open_sessions(office):
    office.configure(limits={"sessions_per_sender": 1})
    user = office.start().visitor("support-user")
    path = f"/v1/sessions/{user.session}"
    assert denial(user.post("/v1/sessions")) == (429, "session", "too_many_sessions")
    assert denial(office.visitor("billing-user").request("DELETE", path))[0] == 404
    assert user.request("DELETE", path).json()["state"] == "ended"
    assert user.post("/v1/sessions").status_code == 200


@pytest.mark.lengthy
def test_what_is_older_than_the_retention_is_forgotten(office):
    add_model(office)
    old, recent = office.start().visitor("support-user"), office.visitor("support-user")
    old.say("old")
    office.stop()
    office.sql("UPDATE sessions SET active = 1")
    office.configure(limits={"retention": "1ms"})
    office.start()
    assert wait_until(lambda: not office.sql("SELECT 1 FROM audit"))
    office.sql("UPDATE sessions SET state = 'cleared'")
    office.restart()
    recent.say("recent")
    assert wait_until(lambda: office.sql("SELECT text FROM turns") == [{"text": "recent"}])
    assert {row["session"] for row in office.sql("SELECT * FROM audit")} == {recent.session}
