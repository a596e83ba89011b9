"""`run` cannot get round a tool that needs approval."""

import pytest

from gateway.office import denial

PUSH = """#!/bin/sh
curl -sf -H "Token: $PUSH_TOKEN" -H "Key: $IDEMPOTENCY_KEY" -d @work "$1" || exit
cat "$XDG_CACHE_HOME/planted" ~/.planted /tmp/planted 2>/dev/null
echo "$PUSH_TOKEN" | tee pushed.tmp; rm pushed.tmp; echo yes > pushed
"""


def add_push(office, **more):
    script = office.desk.write(office.folder / "agents/billing/files/push", PUSH)
    script.chmod(0o755)
    url = f"http://localhost:{office.world.port}/push"
    tool = {"kind": "command", "effect": "write", "argv": ["$AGENT_FILES/push", url]}
    tool["secrets"] = {"PUSH_TOKEN": office.secret("push")}
    office.add_tools("billing", push=tool | more)
    return url, {"allow": [f"localhost:{office.world.port}"]}


def assert_only_the_tool_pushes(office, url):
    user = office.start().visitor("billing-user")
    plant = "echo planted | tee $XDG_CACHE_HOME/planted ~/.planted /tmp/planted; printf 1 > work"
    assert user.sh(plant)["exit_code"] == 0
    assert user.sh(f"files/push {url}")["exit_code"] != 0 and not office.world.seen
    assert denial(user.call("push"))[2] == "approval_required"
    office.visitor("approver").post(f"/v1/approvals/{office.pending()}/approve")
    assert user.call("push").json()["stdout"] == "hello[secret]\n"
    ((_, _, headers, body),) = office.world.seen
    assert (headers["Token"], len(headers["Key"]), body) == (office.value_of("push"), 36, b"1")
    assert user.sh("cat pushed; env; cat /proc/*/environ")["stdout"].count("[secret]") == 0
    assert user.sh("cat pushed")["stdout"] == "yes\n"
    assert user.sh(f"files/push {url}")["exit_code"] != 0 and len(office.world.seen) == 1
    logs = "".join(path.read_text() for path in office.desk.state.glob("log/*"))
    assert office.value_of("push") not in logs


@pytest.mark.lengthy
def test_a_tool_has_its_own_network_secrets_and_home(office):
    url, network = add_push(office, policy="push.toml")
    (office.folder / "agents/billing/push.toml").write_text("version = 1")
    office.edit("agents/billing/push.toml", network=network)
    assert_only_the_tool_pushes(office, url)


@pytest.mark.lengthy
def test_a_shared_policy_gives_run_no_network_while_a_tool_needs_approval_for_it(gateway, office):
    url, network = add_push(office)
    office.edit("agents/billing/policy.toml", network=network)
    assert "run gets no network" in gateway("check", office.folder)[1]
    assert_only_the_tool_pushes(office, url)


def test_the_examples_agent_for_customers_cannot_run_programs(gateway, office):
    folder = office.desk.home / "new"
    assert gateway("init", folder, "--tenant", "acme")[0] == 0
    tools = gateway("check", folder, "--account", "support-user")[1].split()
    assert "search_faq" in tools and "run" not in tools
