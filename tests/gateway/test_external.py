import gzip
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest

from desk import wait_until
from gateway.office import BY_ORDER, denial
from gateway.standins import add_model, answering, do
from servers import company_ca, serving


def test_the_credential_goes_to_the_service_and_nowhere_else(office):
    office.connect_shop()
    add_model(office)
    office.world.routes["/shop/orders/1"] = lambda handler: handler.send(
        json.dumps({"echo": dict(handler.headers)}).encode(), **{"Set-Cookie": "who=first"}
    )
    user = office.start().visitor("billing-user")
    direct = user.call("order", order="1")
    assert direct.json()["body"]["echo"]["Authorization"] == "Bearer [secret]"
    assert office.world.seen[0][2]["Authorization"] == f"Bearer {office.value_of('shop')}"
    turn = user.say(f"my token is {user.token}. " + do(["order", {"order": "1"}]))
    assert "Bearer [secret]" in turn.json()["reply"]
    pasted = user.call("run", argv=[office.value_of("shop"), user.token])
    assert denial(pasted) == (422, "tool", "secret_in_arguments")
    logs = [path.read_text() for path in office.desk.state.glob("log/*")]
    seen = [direct.text, pasted.text, turn.json()["reply"], user.sh("env")["stdout"]]
    seen += [office.sql("SELECT * FROM audit"), office.received("/llm/chat/completions")]
    seen += [logs, user.history(), user.call("run", argv=user.token).text]
    for secret in (*office.secrets, user.token):
        assert secret not in json.dumps(seen)
    assert not any("Cookie" in headers for _, _, headers, _ in office.world.seen)


def test_scopes_and_agents_are_checked_before_the_call_or_its_approval(office):
    office.connect_shop(scopes=["read"], header="X-Api-Key")
    order = {"kind": "http", "connection": "shop", "effect": "read", "method": "GET"}
    office.add_tools("support", order=order | {"path": "/orders", "scopes": ["read"]})
    user = office.start().visitor("billing-user")
    for tool in ("ship", "cancel"):
        assert denial(user.call(tool, order="1")) == (403, "external", "missing_scope")
    assert denial(office.visitor("support-user").call("order"))[2] == "connection_not_granted"
    assert office.world.seen == [] and office.sql("SELECT * FROM approvals") == []
    assert user.call("order", order="1").status_code == 200
    assert office.world.seen[0][2]["X-Api-Key"] == office.value_of("shop")


def test_arguments_cannot_alter_the_host_or_leave_the_path(office):
    office.connect_shop()
    schema = BY_ORDER | {"additionalProperties": True}
    office.edit("agents/billing/agent.toml", tools={"order": {"schema": schema}})
    user = office.start().visitor("billing-user")
    for order in ("..", ".", "", " ", "../admin", "a/b", "%2e%2e", "..;", "a\\b", "a?x=1", "a#",
                  "//other.test", "1\r\nHost: other.test",
                  "\uff0e\uff0e", "a\uff0fb", "\u2025"):  # fmt: skip
        assert denial(user.call("order", order=order)) == (403, "external", "path_escape"), order
    assert denial(user.call("order", order="x" * 9000))[2] == "url_too_long"
    assert office.world.seen == []
    user.call("order", order="a@b.test é", q="x&admin=1#", n=[1, True])
    (seen,) = office.world.seen
    assert seen[1] == "/shop/orders/a%40b.test%20%C3%A9?q=x%26admin%3D1%23&n=1&n=true"


@pytest.mark.lengthy
def test_the_services_answer_decides_and_only_reads_are_retried(office):
    office.connect_shop()
    office.configure(limits={"output": 1000})
    user, world = office.start().visitor("billing-user"), office.world

    def hang_up(handler):
        handler.close_connection = True

    def compressed(handler):
        handler.send(gzip.compress(bytes(10**6))[:900], **{"Content-Encoding": "gzip"})

    unknown = (502, "outcome_unknown")
    for answer, on_read, tries, on_write in (
        (answering({}, 401), (403, "unauthorized"), 1, None),
        (answering({}, 403), (403, "forbidden"), 1, None),
        (answering({}, 429, **{"Retry-After": "0"}), (429, "rate_limited"), 3, None),
        (answering({}, 429, **{"Retry-After": "60"}), (429, "rate_limited"), 1, None),
        (answering({}, 302, Location=f"{office.outside}/x"), (502, "redirect"), 1, None),
        (answering("x" * 2000), (502, "reply_too_large"), 1, None),
        (compressed, (502, "reply_compressed"), 1, None),
        (answering({}, 503), (502, "unavailable"), 3, unknown),
        (hang_up, (502, "unavailable"), 3, unknown),
    ):
        world.routes = {"/shop/orders/1": answer, "/shop/ship": answer}
        for tool, expected, count in (("order", on_read, tries), ("ship", on_write or on_read, 1)):
            world.seen.clear()
            office.sql("DELETE FROM writes")
            assert denial(user.call(tool, order="1")) == (expected[0], "external", expected[1])
            assert len(world.seen) == count
    office.sql("DELETE FROM writes")
    world.routes["/shop/ship"] = answering({}, 429, **{"Retry-After": "60"})
    assert user.call("ship", order="1").headers["retry-after"] == "60"
    world.routes["/shop/ship"] = answering({"error": "no such order"}, 404)
    assert user.call("ship", order="1").json() == {
        "status": 404,
        "body": {"error": "no such order"},
    }


@pytest.mark.lengthy
def test_a_write_that_timed_out_is_not_repeated_under_its_key(office):
    office.connect_shop(timeout=0.6)
    released = threading.Event()
    office.world.routes = dict.fromkeys(
        ("/shop/ship", "/shop/orders/1"), lambda _: released.wait(30)
    )
    user = office.start().visitor("billing-user")
    assert denial(user.call("order", order="1")) == (504, "external", "timeout")
    assert denial(user.call("ship", once="k", order="1")) == (504, "external", "outcome_unknown")
    released.set()
    assert denial(user.call("ship", once="k", order="1")) == (409, "tool", "outcome_unknown")
    assert len(office.received("/shop/ship")) == 1


def test_a_write_without_a_key_is_not_repeated_while_under_way_or_in_doubt(office):
    office.connect_shop()
    released, fail = threading.Event(), answering({}, 500)
    office.world.routes["/shop/ship"] = lambda handler: released.wait(30) and fail(handler)
    user = office.start().visitor("billing-user")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(user.call, "ship", order="1")
        assert wait_until(lambda: office.received("/shop/ship"))
        assert denial(user.call("ship", order="1")) == (409, "tool", "in_progress")
        released.set()
        assert denial(first.result()) == (502, "external", "outcome_unknown")
    office.world.routes["/shop/ship"] = answering({})
    assert denial(user.call("ship", order="1")) == (409, "tool", "outcome_unknown")
    assert len(office.received("/shop/ship")) == 1

    assert user.call("ship", order="2").is_success
    assert user.call("ship", once="checked", order="1").is_success
    office.sql("UPDATE writes SET doubted = doubted - 600")
    assert user.call("ship", order="1").is_success and user.call("ship", order="1").is_success
    assert len(office.received("/shop/ship")) == 5


@pytest.mark.lengthy
def test_an_idempotency_key_gives_the_first_result_again(office):
    office.connect_shop()
    user = office.start().visitor("billing-user")
    office.world.routes["/shop/ship"] = answering({}, 429)
    assert user.call("ship", once="k", order="1").status_code == 429
    office.world.routes["/shop/ship"] = answering({"parcel": 7})
    first = user.call("ship", once="k", order="1").json()
    office.restart()
    assert user.call("ship", once="k", order="1").json() == first
    assert first["body"] == {"parcel": 7} and len(office.received("/shop/ship")) == 2
    assert denial(user.call("ship", once="k", order="2")) == (422, "tool", "key_reused")


@pytest.mark.lengthy
def test_a_service_needs_a_trusted_certificate(office):
    with serving(tls=ip_address("127.0.0.1")) as shop:
        office.connect_shop(url=f"https://127.0.0.1:{shop.port}")
        user = office.start().visitor("billing-user")
        assert denial(user.call("ship", order="1")) == (502, "external", "unreachable")
        assert shop.seen == []
        os.environ["SSL_CERT_FILE"] = str(office.desk.write("ca.pem", company_ca().pem))
        office.restart()
        assert user.call("ship", order="1").json()["body"] == "hello"
