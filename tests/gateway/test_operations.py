"""Reloading, checking, watching, and going through a company's proxy."""

import json
import os
import threading

import pytest

from desk import wait_until
from gateway.office import denial, refund
from gateway.standins import add_model, do, obedient
from servers import ProxyHandler, company_ca, serving


@pytest.mark.slow
def test_sighup_reloads_without_dropping_a_turn_and_keeps_what_works(office):
    released = threading.Event()
    add_model(office, lambda sent: released.wait(30) and obedient(sent))
    office.connect_payments()
    user = office.visitor("billing-user")
    office.start_process("--log-requests")
    user.sh("echo warm > /tmp/x")
    user.say(do(refund("1")), wait=False)
    assert wait_until(lambda: office.received("/llm/chat/completions"))
    (office.folder / "secrets/payments").write_text("a-rotated-secret")
    office.reload()
    released.set()
    assert wait_until(lambda: "Done" in (user.history()[0]["notice"] or ""))
    (sent,) = [headers for _, to, headers, _ in office.world.seen if to == "/payments/refunds"]
    assert sent["Authorization"] == "Bearer a-rotated-secret"
    assert denial(user.call("run", argv=[office.value_of("payments")]))[2] == "secret_in_arguments"

    office.edit("agents/billing/policy.toml", files={"write": ["~/code"]})
    office.reload("refused")
    assert user.sh("cat /tmp/x")["stdout"] == "warm\n"
    office.edit("agents/billing/policy.toml", files=None, env={"set": {"NEW": "policy"}})
    office.reload()
    assert user.sh("echo $NEW")["stdout"] == "policy\n"

    office.stop()
    logged = [json.loads(line) for line in office.process.stderr]
    assert any("sessions could reach" in x["message"] and x["level"] == "error" for x in logged)
    assert any(x.get("target") == "refund" and x["outcome"] == "done" for x in logged)


@pytest.mark.lengthy
def test_check_fails_on_what_serve_would_and_works_beside_it(gateway, office):
    office.start()
    assert gateway("check", office.folder)[0] == 0
    assert "cannot listen" in gateway("check", office.folder, "--port", office.world.port)[1]
    office.stop()
    record = office.desk.write(office.desk.state / "tenant", "globex")
    assert gateway("check", office.folder)[0] == 125
    record.unlink()
    os.environ["CERCO_BWRAP"] = "/bin/false"
    status, said = gateway("check", office.folder)
    assert status == 125 and "--backend landlock" in said
    office.sql("PRAGMA user_version = 99")
    assert "newer than this Cerco" in gateway("check", office.folder)[1]


@pytest.mark.lengthy
def test_metrics_are_open_to_this_host_only_and_health_can_fail(office):
    user = office.start().visitor("billing-user")
    user.call("refund", order="1", amount=99)
    assert office.metric("cerco_approvals_waiting") == office.metric("cerco_healthy") == 1
    assert office.metric('cerco_refusals_total{code="approval_required",layer="tool"}') == 1
    for headers in ({"X-Forwarded-For": "203.0.113.1"}, {"Host": "agents.example.com"}):
        assert office.http.get("/metrics", headers=headers).status_code == 401
        assert user.request("GET", "/metrics", headers=headers).status_code == 403
        assert office.visitor("approver").request("GET", "/metrics", headers=headers).is_success
    office.desk.write(office.desk.state / "tenant", "globex")
    assert wait_until(lambda: office.http.get("/healthz").json().get("failing") == ["tenant"])


@pytest.mark.lengthy
def test_connections_and_models_go_through_the_companys_proxy(office):
    os.environ["SSL_CERT_FILE"] = str(office.desk.write("ca.pem", company_ca().pem))
    with serving(tls="shop.test") as shop, serving(ProxyHandler) as proxy:
        add_model(office)
        shop.routes = office.world.routes
        office.connect_shop(url=f"https://shop.test:{shop.port}")
        office.desk.write(office.folder / "secrets/proxy", "user:p@ssword")
        office.configure(
            model={"url": f"https://shop.test:{shop.port}/llm"},
            proxy={"url": f"http://127.0.0.1:{proxy.port}", "login": "file:proxy"},
        )
        user = office.start().visitor("billing-user")
        assert "Done: ship" in user.say(do(["ship", {"order": "1"}])).json()["notice"]
        assert {(method, to) for method, to, *_ in proxy.seen} == {
            ("CONNECT", f"shop.test:{shop.port}")
        }
        assert proxy.seen[0][2]["Proxy-Authorization"] == "Basic dXNlcjpwQHNzd29yZA=="
