"""`backup`, `restore` and `forget`."""

import io
import shutil
import tarfile

import pytest

from desk import wait_until
from gateway.office import denial, refund
from gateway.standins import Slack, add_model, do

REFUNDS = "/payments/refunds"


def after_the_backup(gateway, office):
    """A refund is approved, backed up and then paid, and a token is then revoked."""
    add_model(office)
    office.connect_payments()
    slack = Slack(office, "billing-user", "billing")
    user, leaver = office.start().visitor("billing-user"), office.visitor("billing-user")
    approver = office.visitor("approver")
    user.sh(f"echo kept > work; ln -s {office.desk.sibling} out; mkfifo pipe")
    user.call("refund", order="api", amount=99)
    approver.post(f"/v1/approvals/{office.pending()}/approve")
    slack.deliver(do(refund("chat", 99)))
    slack.heard("101", "Waiting")
    file = office.desk.root / "backup"
    assert gateway("backup", office.folder, file)[0] == 0
    assert user.call("refund", order="api", amount=99).status_code == 200
    approver.post(f"/v1/approvals/{office.pending()}/approve")
    slack.heard("101", "Done")
    gateway("token", office.folder, "--revoke", leaver.token)
    assert "Stop it first" in gateway("restore", file, office.folder)[1]
    user.sh("echo spoiled > work")
    office.visitor("billing-user").sh("touch $XDG_CACHE_HOME/of-a-later-session")
    office.stop()
    return file, slack, user, leaver


@pytest.mark.lengthy
def test_a_restore_in_place_takes_over_what_happened_since(gateway, office):
    file, slack, user, leaver = after_the_backup(gateway, office)
    with tarfile.open(file) as archive:
        assert "notes.txt" not in " ".join(archive.getnames()) and file.stat().st_mode & 0o077 == 0
    assert list(office.desk.home.rglob("of-a-later-session"))
    assert gateway("restore", file, office.folder)[0] == 0
    assert not list(office.desk.home.rglob("of-a-later-session"))
    office.start()
    assert user.sh("cat work")["stdout"] == "kept\n"
    assert denial(leaver.post("/v1/sessions"))[2] == "token_revoked"
    assert not office.sql("SELECT 1 FROM approvals WHERE outcome IS NOT 'done'")
    assert denial(user.call("refund", order="api", amount=99))[2] == "approval_required"
    slack.deliver("hello")
    slack.heard("101", "hello")
    assert len(office.received(REFUNDS)) == 2 and gateway("verify", office.folder)[0] == 0


@pytest.mark.lengthy
def test_a_restore_after_the_disk_is_lost_assumes_the_worst(gateway, office):
    file, slack, user, _ = after_the_backup(gateway, office)
    shutil.rmtree(office.folder)
    office.folder = office.desk.home / "elsewhere"
    status, said = gateway("restore", file, office.folder)
    assert status == 0 and "Tokens revoked: 3" in said and "unknown': 2" in said
    office.start()
    assert denial(user.post("/v1/sessions"))[2] == "token_revoked"
    user.token = office.token("billing-user")
    assert user.sh("cat work files/refunds.md")["stdout"].startswith("kept\n- A refund")
    slack.heard("101", "may or may not have been done: refund of 99 EUR on order chat")
    slack.deliver(do(refund("redelivered")), age=60)
    slack.heard("101", "restored from a backup")
    assert denial(user.call("refund", order="api", amount=99))[2] == "outcome_unknown"
    assert len(office.received(REFUNDS)) == 2

    office.sql("UPDATE writes SET doubted = doubted - 600")
    user.call("refund", order="api", amount=99)
    office.visitor("approver").post(f"/v1/approvals/{office.pending()}/approve")
    user.call("refund", order="api", amount=99)
    keys = [headers["Idempotency-Key"] for _, to, headers, _ in office.world.seen if to == REFUNDS]
    assert keys[2] == keys[0] != keys[1]


def test_links_among_the_agents_files_come_back_as_links(gateway, office):
    links = ("agents/.notes", "agents/billing/README.md", "agents/billing/files/more.md")
    for link in links:
        (office.folder / link).symlink_to("elsewhere")
    office.token("approver")
    file, folder = office.desk.root / "backup", office.desk.home / "restored"
    assert gateway("backup", office.folder, file)[0] == 0
    assert "file first" in gateway("restore", office.folder, file)[1]
    assert gateway("restore", file, folder)[0] == 0
    assert [str((folder / link).readlink()) for link in links] == ["elsewhere"] * 3


@pytest.mark.lengthy
def test_a_restore_counts_no_request_of_someone_who_is_forgotten(gateway, office):
    office.start().visitor("billing-user").call("refund", order="1", amount=99)
    office.stop()
    gateway("backup", office.folder, file := office.desk.root / "backup")
    gateway("forget", office.folder, "--sender", "billing-user")
    assert "outcome unknown" not in gateway("restore", file, office.folder)[1]
    assert "outcome unknown': 1" in gateway("restore", file, office.desk.home / "new")[1]


def test_a_file_that_is_no_whole_backup_changes_nothing(gateway, office):
    office.token("approver")
    gateway("backup", office.folder, good := office.desk.root / "good")
    escaping = io.BytesIO()
    with tarfile.open(good) as source, tarfile.open(fileobj=escaping, mode="w:gz") as archive:
        archive.addfile(first := source.next(), source.extractfile(first))
        archive.addfile(tarfile.TarInfo("state/../../../escaped"))
    whole = good.read_bytes()
    for content in (
        b"",
        b"text",
        whole[: len(whole) // 2],
        whole[:-8] + bytes(8),
        escaping.getvalue(),
    ):
        status, said = gateway("restore", office.desk.write("bad", content), office.folder)
        assert status == 125 and "Nothing was changed" in said
    assert len(office.sql("SELECT 1 FROM tokens WHERE revoked IS NULL")) == 1
    assert not list(office.desk.root.rglob("escaped")) + list(office.folder.glob("state/re*"))
    assert "neither empty nor" in gateway("restore", good, office.desk.ws)[1]


@pytest.mark.lengthy
def test_a_forgotten_person_is_in_no_file_and_stays_forgotten_through_a_restore(gateway, office):
    def traces():
        roots = (office.folder / "state", office.desk.home / ".cache")
        files = [x for root in roots for x in root.rglob("*") if x.is_file()]
        return [x for x in files if b"U0ANA" in x.read_bytes() or b"my-illness" in x.read_bytes()]

    add_model(office)
    slack = Slack(office, "billing-user", "billing", accounts={"900": "approver"})
    office.start()
    note = ["write_memory", {"key": "k", "text": "my-illness"}]
    write = ["write_file", {"path": "a", "content": "my-illness"}]
    slack.deliver(do(note, write, refund("my-illness", 99)), sender="U0ANA")
    slack.deliver("<@UBOT> my-illness", sender="U0ANA", channel="C1", ts="1.1")
    slack.deliver("someone else stays", channel="C1", thread_ts="1.1")
    assert wait_until(lambda: len(slack.replies()) == 4) and traces()
    gateway("backup", office.folder, file := office.desk.root / "backup")

    assert gateway("forget", office.folder, "--sender", "U0ANA")[0] == 0
    assert traces() == [] and gateway("verify", office.folder)[0] == 0
    assert office.sql("SELECT text FROM turns") == [{"text": "someone else stays"}]
    assert gateway("forget", office.folder, "--sender", "U0ANA")[0] == 1
    office.stop()
    gateway("restore", file, office.folder)
    shutil.rmtree(*office.folder.glob("state/replaced-*"))
    assert traces() == []
