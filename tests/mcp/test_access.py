import json
import re

import pytest

from desk import PATIENCE, wait_until
from servers import serving


def call_in(text):
    """The request_access call that a model would copy from the text."""
    call = json.loads(re.search(r"call request_access with (\{.*?\})\.", text)[1])
    return {name: value for name, value in call.items() if name != "why"}


@pytest.mark.lengthy
@pytest.mark.parametrize("flags", [("--mode", "learn"), ()], ids=["watched", "inferred"])
def test_a_denial_names_the_request_that_makes_the_command_work(site, connect, flags):
    key = site.write(site.home / ".ssh/key")
    agent = connect(*flags)
    for script, rule, ask in (
        ("mkdir ../other/out", "default", {"operation": "write", "target": str(site.sibling)}),
        ("cat ~/.ssh/key", "credentials", {"operation": "read", "target": str(key)}),
    ):
        result = agent.sh(script)
        [denial] = result["denials"]
        is_inferred = not flags and ask["operation"] == "read"
        assert (result["exit_code"], denial["rule"], denial["inferred"]) == (1, rule, is_inferred)
        assert denial["request_access"] == call_in(result["text"]) == ask
        assert f"rule {rule}" in result["text"]
        assert agent.get_approved(ask, "--sandbox")["granted"]
        assert agent.call("explain", **ask)["allowed"]
        assert agent.call("request_access", **ask, why="again")["status"] == "allowed"
        result = agent.sh(script)
        assert (result["exit_code"], result["denials"]) == (0, [])
    assert agent.sh("cat absent/file /no/such/file")["denials"] == []


@pytest.mark.lengthy
def test_a_request_waits_for_a_person_and_one_use_is_one_use(site, connect):
    agent, script = connect(), "echo more >> ../other/notes.txt"
    ask = agent.sh(script)["denials"][0]["request_access"]
    request = agent.call("request_access", **ask, why="to \x1b[2Jlog", wait=0.2)
    assert request["status"] == "pending"
    assert f"cerco approve {request['id']}" in request["text"]
    assert agent.call("request_access", **ask, why="please")["id"] == request["id"]
    assert agent.sh(f"cerco approve {request['id']}")["exit_code"] == 125
    assert agent.sh(script)["exit_code"] == 1
    [listed] = json.loads(site.cerco("requests", "--json").stdout)
    assert (listed["id"], listed["why"]) == (request["id"], r"to \x1b[2Jlog")
    waiting = agent.begin("request_access", id=request["id"], wait=PATIENCE)
    site.cerco("approve", request["id"])
    assert waiting.result(PATIENCE).structured_content["granted"]
    assert [agent.sh(script)["exit_code"] for _ in range(2)] == [0, 1]
    again = agent.call("request_access", **ask, why="once more")
    site.cerco("reject", again["id"], "--why", "use the workspace")
    answer = agent.call("request_access", id=again["id"], wait=PATIENCE)
    assert (answer["status"], answer["granted"]) == ("rejected", False)
    assert "use the workspace" in answer["text"]


def test_what_no_approval_can_grant_is_not_offered(agent):
    site = agent.desk
    for target in (str(site.state), "~", "cerco.toml"):
        [denial] = agent.call("explain", operation="write", target=target)["denials"]
        assert denial["request_access"] is None
        assert "No approval can grant" in denial["advice"]
    refused = agent.call("request_access", operation="write", target="~", why="x", wait=PATIENCE)
    assert (refused["status"], refused["granted"]) == ("refused", False)


@pytest.mark.slow
def test_many_denials_take_few_lines_and_odd_names_stay_text(agent):
    site = agent.desk
    [denial] = agent.sh("touch ../other/{1..200}")["denials"]
    assert (denial["count"], denial["request_access"]["target"]) == (200, str(site.sibling))
    result = agent.sh(r"touch ../other/$'a\xff\n\e' 2>/dev/null")
    assert result["denials"][0]["target"].endswith(r"a\xff\n\x1b")


@pytest.mark.parametrize("flags", [("--mode", "learn"), ()], ids=["watched", "inferred"])
def test_an_approved_host_is_reached_at_once(site, connect, need, flags):
    policy = site.write(site.home / "p.toml", 'network.hosts = { "api.test" = "127.0.0.1" }')
    weaker = ("--accept-weaker", "network") if site.backend == "landlock" else ()
    with serving() as server:
        agent = connect("--policy", policy, *weaker, *flags)
        url = f"http://api.test:{server.port}/"
        result = agent.sh(f"{need('curl')} -qfsS {url}")
        ask = {"operation": "connect", "target": f"api.test:{server.port}"}
        assert (call_in(result["text"]), server.seen) == (ask, [])
        assert call_in(agent.call("explain", operation="connect", target=url)["text"]) == ask
        assert agent.get_approved({**ask, "target": url}, "--sandbox")["granted"]
        assert agent.sh(f"curl -qfsS {url}")["stdout"] == "hello"


@pytest.mark.slow
def test_a_sandbox_without_a_proxy_does_not_pretend_to_grant_a_host(desk, desk_on, launcher):
    with desk_on(desk.account, "landlock") as site:
        site.env["CERCO_LANDLOCK_ABI"] = "3"
        agent = launcher.within_this_process(site, ())
        ask = {"operation": "connect", "target": "api.test"}
        assert "--accept-weaker network" in agent.call("explain", **ask)["text"]
        answer = agent.get_approved(ask)
        assert (answer["status"], answer["granted"]) == ("approved", False)
        launcher.close()


@pytest.mark.slow
def test_with_ask_a_blocked_connection_waits_for_the_person(site, connect, need):
    policy = site.write(site.home / "p.toml", 'network.hosts = { "api.test" = "127.0.0.1" }')
    weaker = ("--accept-weaker", "network") if site.backend == "landlock" else ()

    def waiting():
        return json.loads(site.cerco("requests", "--json").stdout)

    with serving() as server:
        agent = connect("--policy", policy, "--ask", *weaker)
        call = agent.begin("run", command=[need("curl"), "-qfsS", f"http://api.test:{server.port}"])
        assert wait_until(waiting)
        assert server.seen == []
        site.cerco("approve", waiting()[0]["id"])
        assert call.result(PATIENCE).structured_content["stdout"] == "hello"
