"""Limits on requests, and the OpenAPI document."""

import contextlib
import http.client
import re
import socket

import jsonschema
import pytest

from cerco.gateway import audit
from cerco.gateway.web import connection
from desk import PATIENCE
from gateway.office import denial
from gateway.standins import add_model


def test_bodies_are_limited_in_size_and_depth_and_must_be_json(office):
    office.configure(limits={"body": 200_000})
    user = office.start().visitor("support-user")
    path = f"/v1/sessions/{user.session}/tools/run"
    for content in ("{", b"\xff", '{"a": NaN}', '{"a": 1e999}', '"\\ud800"', "9" * 9000,
                    "[" * 33 + "]" * 33, "[" * 100_000, str([1] * 10_000)):  # fmt: skip
        assert denial(user.post(path, content=content)) == (400, "route", "bad_body"), content[:9]
    assert denial(user.post(path, content="[" * 32 + "]" * 32))[1] == "tool"
    assert user.post(path, content=b'\xef\xbb\xbf{"argv": ["true"]}').status_code == 200
    assert denial(user.post(path, content=iter([b" " * 150_000] * 2)))[0] == 413
    for body in ([], {"conversation": 5}, {"conversation": "x" * 201}):
        assert denial(user.post("/v1/sessions", body)) == (422, "session", "invalid_request")
    assert denial(user.get(f"/v1/sessions/{user.session}/messages?before=x"))[0] == 422
    assert denial(user.get("/v1/sessions/%ff%00/tools"))[0] == 404
    assert denial(user.get("/nothing")) == (404, "route", "no_endpoint")

    unsent = http.client.HTTPConnection(office.url.removeprefix("http://"), timeout=30)
    headers = {"Authorization": f"Bearer {user.token}", "Content-Length": str(10**12)}
    unsent.request("POST", path, headers=headers)
    assert unsent.getresponse().status == 413
    unsent.close()


def answers_to(office, request):
    """All that comes back until the gateway closes the connection."""
    address, received = office.http.base_url, b""
    with socket.create_connection((address.host, address.port), PATIENCE) as peer:
        with contextlib.suppress(ConnectionError):
            peer.sendall(request)
        with contextlib.suppress(ConnectionError):
            while chunk := peer.recv(1 << 16):
                received += chunk
    return received


def test_a_head_that_is_too_long_or_malformed_is_refused(office):
    office.start()
    start, end = b"GET /healthz HTTP/1.1\r\nHost: x\r\n", b"Connection: close\r\n\r\n"
    assert b" 200 " in answers_to(office, start + b"A: %b\r\n" % (b"a" * 60_000) + end)
    assert answers_to(office, (start + b"\r\n") * 3 + start + end).count(b" 200 ") == 4
    assert b" 200 " in answers_to(office, b"GET /healthz HTTP/1.0\r\n\r\n")
    for request in (
        start + b"A: %b\r\n" % (b"a" * 70_000) + end,
        start + b"A: " + b"a" * 70_000,
        start + b"Host: y\r\n" + end,
        start + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n" + end,
        b"GET /healthz HTTP/1.1\r\n" + end,
        b"CONNECT x:1 HTTP/1.1\r\nHost: x\r\n" + end,
        (start + b"\r\n") * 100,
    ):
        assert answers_to(office, request).startswith(b"HTTP/1.1 400 "), request[:70]


def test_a_body_arrives_though_an_upgrade_is_offered_and_a_trailer_is_no_header(office):
    user = office.start().visitor("support-user")
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for name in ("first", "second"):
        opened = user.post("/v1/sessions", {"conversation": name}, headers=offer)
        assert opened.json()["conversation"] == name
    head = "POST /v1/sessions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    chunked, key = "Transfer-Encoding: chunked\r\n", f"Authorization: Bearer {user.token}\r\n"
    for before, after, status in ((key, "", b" 200 "), ("", key, b" 401 ")):
        request = f"{head}{chunked}{before}\r\n2\r\n{{}}\r\n0\r\n{after}\r\n"
        assert status in answers_to(office, request.encode())


def test_rates_are_limited_for_each_sender_and_floods_do_not_fill_the_audit(office):
    office.configure(limits={"requests_per_second": 1})
    user = office.start().visitor("support-user")
    answers = [user.post("/v1/sessions") for _ in range(30)]
    limited = [each for each in answers if each.status_code != 200]
    assert answers[0].status_code == 200 and limited[0].headers["retry-after"] == "1"
    assert {denial(each) for each in limited} == {(429, "route", "rate_limited")}
    assert 0 < len(office.sql("SELECT 1 FROM audit WHERE code = 'rate_limited'")) < len(limited)
    assert any(office.http.post("/v1/sessions").status_code == 429 for _ in range(2000))
    assert office.visitor("billing-user").post("/v1/sessions").status_code == 200


@pytest.mark.lengthy
def test_strangers_cannot_push_a_known_callers_rows_out_of_the_audit(office, monkeypatch):
    monkeypatch.setattr(audit, "_MOST_OF_STRANGERS", 2)
    office.start().visitor("support-user").post("/v1/sessions")
    for _ in range(5):
        office.http.post("/v1/sessions")
    office.restart().http.get("/healthz")
    rows = office.sql("SELECT account FROM audit ORDER BY id")
    assert [row["account"] for row in rows] == ["support-user", "", ""]


def test_openapi_describes_the_real_answers_and_every_route_needs_a_credential(office):
    add_model(office)
    user, approver = office.start().visitor("billing-user"), office.visitor("approver")
    document = office.http.get("/openapi.json").json()
    for path, method, response in (
        ("/v1/sessions", "post", user.post("/v1/sessions")),
        ("/v1/sessions/{id}/messages", "post", user.say("hello")),
        ("/v1/sessions/{id}/messages", "get", user.get(f"/v1/sessions/{user.session}/messages")),
        ("/v1/sessions/{id}/tools/{name}", "post", user.call("refund", order="1", amount=99)),
        ("/v1/approvals", "get", approver.get("/v1/approvals")),
    ):
        answers = document["paths"][path][method]["responses"]
        answer = answers.get(str(response.status_code), answers["default"])
        schema = answer["content"]["application/json"]["schema"]
        assert "$ref" in schema
        jsonschema.validate(response.json(), {**schema, "components": document["components"]})
    guarded = [
        path for path in document["paths"] if not re.match("/healthz|/metrics|/v1/channels", path)
    ]
    assert len(guarded) == 16
    for path in guarded:
        for method in document["paths"][path]:
            assert denial(office.http.request(method, path))[0] == 401


@pytest.mark.slow
def test_an_unfinished_request_loses_its_connection_and_a_long_call_does_not(office, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 1)
    user, address = office.start().visitor("support-user"), office.http.base_url
    with contextlib.ExitStack() as stack:
        held = []
        for answered, unfinished in (
            (b"", b""),
            (b"", b"GET /healthz HTTP/1.1\r\nHo"),
            (b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n", b"GET /he"),
            (b"POST /v1/sessions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n", b"{"),
        ):
            peer = socket.create_connection((address.host, address.port), PATIENCE)
            held.append(stack.enter_context(peer))
            if answered:
                peer.sendall(answered)
                with http.client.HTTPResponse(peer) as answer:
                    answer.begin()
                    assert answer.read()
            peer.sendall(unfinished)
        assert user.sh("sleep 1.5")["exit_code"] == 0
        assert [peer.recv(1) for peer in held] == [b""] * 4
