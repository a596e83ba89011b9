"""The audit trail's chain."""

import shutil

import pytest

from cerco.gateway import audit
from desk import wait_until
from gateway.office import sign_in


@pytest.mark.lengthy
def test_every_kind_of_tampering_is_noticed(gateway, office):
    user = office.start().visitor("billing-user")
    for number in range(4):
        user.call("write_memory", key="k", text=str(number))
        office.http.post("/v1/sessions")
    office.stop()
    status, said = gateway("verify", office.folder)
    assert status == 0 and "intact: 9 entries" in said
    file = office.folder / "state/gateway.sqlite3"
    good = shutil.copy(file, office.desk.root)
    for tampering in (
        ["UPDATE audit SET arguments = '{}' WHERE id = 4"],
        ["UPDATE audit SET outcome = 'refused' WHERE id = 4"],
        ["UPDATE audit SET time = time + 1 WHERE id = 4"],
        ["UPDATE audit SET account = '' WHERE id = 4"],
        *([f"DELETE FROM audit WHERE id = {n}"] for n in (1, 3, 4, 8, 9)),
        ["DELETE FROM audit"],
        ["DELETE FROM audit", "UPDATE audit_chains SET start = head"],
        ["DELETE FROM audit", "DELETE FROM audit_chains"],
        ["DELETE FROM audit_chains", "UPDATE audit SET link = '', seal = ''"],
    ):
        for statement in tampering:
            office.sql(statement)
        assert gateway("verify", office.folder)[0] == 1, tampering
        shutil.copy(good, file)

    office.sql("DELETE FROM audit WHERE id = 8")
    sign_in(office.start(), office.token("approver"))
    assert wait_until(lambda: "tampered with" in office.http.get("/console").text)
    assert gateway("verify", office.folder)[0] == 1, "later entries must not heal it"


@pytest.mark.lengthy
def test_pruning_keeps_the_chain_and_reports_rows_that_were_back_dated(
    gateway, office, monkeypatch
):
    monkeypatch.setattr(audit, "_MOST_OF_STRANGERS", 1)
    user = office.start().visitor("billing-user")
    for _ in range(3):
        user.post("/v1/sessions")
        office.http.post("/v1/sessions")
    office.restart()
    assert wait_until(lambda: len(office.sql("SELECT 1 FROM audit")) == 4)
    assert gateway("verify", office.folder)[0] == 0
    office.sql("UPDATE audit SET time = 1 WHERE id = 1")
    office.restart()
    assert wait_until(lambda: not office.sql("SELECT 1 FROM audit WHERE id = 1"))
    status, said = gateway("verify", office.folder)
    assert status == 1 and "since pruned" in said
