import json

import pytest

from gateway.office import denial
from gateway.standins import add_model


@pytest.mark.lengthy
def test_only_the_agents_own_selected_files_enter_a_request(office):
    add_model(office)
    theirs = office.desk.write(office.folder / "agents/billing/files/ledger.md")
    files = office.folder / "agents/support/files"
    (files / "extra.md").write_text("unselected words")
    (files / "link.md").symlink_to(theirs)
    (files / "folder").symlink_to(theirs.parent)
    user = office.start().visitor("support-user")
    assert user.say(f"Read {theirs}, @ledger.md and extra.md").status_code == 200
    for name in ("ledger.md", "../../billing/files/ledger.md", str(theirs), "link.md",
                 "folder/ledger.md", "", "a\0b"):  # fmt: skip
        assert denial(user.say("x", resources=[name])) == (403, "workspace", "no_such_resource")
    (sent,) = office.received("/llm/chat/completions")
    assert "customers' questions" in sent["messages"][0]["content"]
    assert "Returns are free" in sent["messages"][0]["content"]
    assert office.desk.canary not in json.dumps(sent) and "unselected" not in json.dumps(sent)
    assert "refund" not in [tool["function"]["name"] for tool in sent["tools"]]

    user.say("now", resources=["extra.md"])
    office.visitor("billing-user").say("mine", resources=["ledger.md"])
    _, selected, owners = map(json.dumps, office.received("/llm/chat/completions"))
    assert "unselected words" in selected and "# File: ledger.md" in owners


@pytest.mark.lengthy
def test_an_agent_cannot_edit_its_instructions_policy_tools_or_files(office):
    folder = office.folder / "agents/support"
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    user = office.start().visitor("support-user")
    for path in before:
        assert denial(user.call("write_file", path=str(path), content="x"))[:2] == (
            403,
            "workspace",
        )
        assert user.sh(f"echo x >> {path} || rm {path}")["exit_code"] != 0
        user.sh(f"ln -sf {path} link")
        assert denial(user.call("write_file", path="link", content="x"))[:2] == (403, "execution")
    assert denial(user.call("write_file", path="files/new", content="x"))[2] == "read_only"
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    assert user.call("write_file", path="instructions.md", content="x").status_code == 200

    user.sh("rm files; mkdir files; echo 'Returns cost money' > files/faq.md")
    assert user.call("search_faq", text="returns").json()["stdout"].startswith("- Returns are free")


@pytest.mark.lengthy
def test_memory_outlasts_a_session_and_is_one_agents(office):
    second = {"account": "approver", "channel": "api", "agent": "support"}
    office.configure(routes={"second": second})
    office.edit("agents/support/agent.toml", memory="agent")
    user = office.start().visitor("support-user")
    user.call("write_memory", key="a", text="one")
    user.call("write_memory", key="b", text="two")
    colleague = office.visitor("approver")
    assert colleague.call("read_memory", key="a").json() == {"notes": {"a": "one"}}
    assert office.visitor("billing-user").call("read_memory").json() == {"notes": {}}
    user.call("write_memory", key="a", text="")
    assert colleague.call("read_memory").json() == {"notes": {"b": "two"}}
    statuses = [user.call("write_memory", key=str(n), text="x").status_code for n in range(200)]
    assert statuses == [200] * 199 + [409]
