import contextlib
import sqlite3
from pathlib import Path

import pytest

from cerco.gateway import database
from cerco.gateway.database import Database, StateError
from desk import wait_until
from gateway.office import Visitor, denial
from gateway.standins import add_model


@pytest.mark.lengthy
def test_a_version_1_folder_keeps_working(office):
    """The fixture was cut off with a message queued, a write under way and an approval unused."""
    (file := office.folder / "state/gateway.sqlite3").unlink()
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript(Path(__file__).with_name("gateway-v1.sql").read_text())
    add_model(office)
    user = Visitor(office.start(), "cerco_acme_" + "0" * 64)
    user._session = "s1"
    assert wait_until(lambda: [turn["reply"] for turn in user.history()] == ["hi", "heard queued"])
    assert user.call("read_memory").json() == {"notes": {"k": "v"}}
    assert denial(user.call("run", once="k", argv=["true"]))[2] == "outcome_unknown"
    assert user.call("refund", order="1", amount=99).status_code == 200
    assert office.sql("SELECT outcome FROM audit WHERE id = 1") == [{"outcome": "interrupted"}]


def test_migrations_apply_in_one_step_and_a_newer_file_is_refused(office, monkeypatch):
    known = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", (*known, "CREATE TABLE more (x); nonsense"))
    with pytest.raises(StateError):
        Database(office.folder)
    assert office.sql("PRAGMA user_version") == [{"user_version": len(known)}]
    monkeypatch.setattr(database, "MIGRATIONS", (*known, "CREATE TABLE more (x)"))
    Database(office.folder).close()
    assert office.sql("SELECT * FROM more") == []
    assert office.sql("PRAGMA journal_mode") == [{"journal_mode": "wal"}]
    monkeypatch.undo()
    with pytest.raises(StateError, match="newer than this Cerco understands"):
        Database(office.folder)


def test_a_damaged_file_is_named(office):
    (office.folder / "state/gateway.sqlite3").write_text("not a database" * 100)
    with pytest.raises(StateError, match=r"gateway\.sqlite3.*backup"):
        Database(office.folder)


@pytest.mark.lengthy
def test_a_released_folder_opens_whole_and_check_leaves_it_to_its_release(gateway, office):
    tokens = office.become_released()
    add_model(office)
    tables = (
        "tokens",
        "sessions",
        "participants",
        "turns",
        "approvals",
        "writes",
        "memory",
        "audit",
    )
    before = {table: office.sql(f"SELECT * FROM {table}") for table in tables}
    assert gateway("check", office.folder)[0] == 0
    assert office.sql("PRAGMA user_version") == [{"user_version": 2}]
    assert gateway("verify", office.folder)[0] == 0
    for table, rows in before.items():
        assert rows and office.sql(f"SELECT {', '.join(rows[0])} FROM {table}") == rows
    assert office.sql("SELECT conversation FROM sessions WHERE is_group") == [
        {"conversation": "C1/1.1"}
    ]
    staff = Visitor(office.start(), tokens["staff"])
    staff._session = staff.post("/v1/sessions", {"conversation": "chat"}).json()["id"]
    assert staff.sh("cat report.txt")["stdout"] == "last week's figures"
    staff.say("again")
    sent = office.received("/llm/chat/completions")[-1]["messages"][1:]
    assert [each["content"] for each in sent] == ["hello", "heard hello", "again"]
    assert denial(Visitor(office, tokens["revoked"]).post("/v1/sessions"))[2] == "token_revoked"
