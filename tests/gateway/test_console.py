import re

import pytest

from cerco.gateway import safe_text
from desk import wait_until
from gateway.office import Visitor, csrf_in, denial, refund, sign_in
from gateway.standins import add_model, do

HOSTILE = "<script>document.title='owned'</script><img src=x>\u202e"
PAGES = ("/console", "/console/sessions", "/console/audit")


def test_only_an_approver_with_a_live_credential_is_signed_in(office):
    http = office.start().http
    assert {http.get(page).headers["location"] for page in PAGES} == {"/console/login"}
    token = office.token("approver")
    assert http.post("/console/login", data={"token": token}).status_code == 403
    assert sign_in(office, "wrong").status_code == 401
    assert "not an approver" in sign_in(office, office.token("support-user")).text
    cookie = sign_in(office, token).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and token not in cookie
    assert {http.get(page).status_code for page in PAGES} == {200}
    assert http.get("/v1/approvals", headers={"Cookie": cookie}).status_code == 401

    http.post("/console/logout", data={"csrf": csrf_in(http.get("/console"))})
    assert http.get("/console", headers={"Cookie": cookie}).status_code == 303
    sign_in(office, token)
    office.sql("UPDATE tokens SET revoked = 1")
    assert http.get("/console").status_code == 303


def test_a_decision_needs_the_forms_token_and_origin(office):
    user, http = office.start().visitor("billing-user"), office.http
    asked = user.call("refund", order="1", amount=99).json()["approval"]["id"]
    sign_in(office, office.token("approver"))
    path, form = f"/console/approvals/{asked}", {"verdict": "approve"}
    signed = form | {"csrf": csrf_in(http.get("/console"))}
    assert http.post(path, data=form).status_code == 403
    assert http.post(path, data=form | {"csrf": "é" * 64}).status_code == 403
    assert http.post(path, data=signed, headers={"Origin": "https://other.test"}).status_code == 403
    http.get(path, params=signed)
    assert user.call("refund", order="1", amount=99).status_code == 403
    assert http.post(path, data=signed, headers={"Origin": office.url}).status_code == 303
    assert user.call("refund", order="1", amount=99).status_code == 200


def test_users_text_stays_text_and_other_agents_stay_hidden(office):
    add_model(office)
    office.connect_shop()
    office.configure(accounts={"approver": {"approves": ["billing"]}})
    user, other = office.start().visitor("billing-user"), office.visitor("support-user")
    user.post("/v1/sessions", {"conversation": HOSTILE})
    user.call("cancel", order=HOSTILE)
    user.say(HOSTILE)
    other.call("search_faq", text="x")
    sign_in(office, office.token("approver"))
    for path in (*PAGES, f"/console/sessions/{user.session}"):
        page = office.http.get(path)
        assert "&lt;script&gt;" in page.text and "\\u202e" in page.text
        assert not re.search("<script>|<img|\u202e|search_faq|support-user", page.text)
        assert page.headers["content-security-policy"].startswith("default-src 'none';")
    assert office.http.get(f"/console/sessions/{other.session}").status_code == 404


@pytest.mark.lengthy
def test_a_second_click_and_an_ended_sign_in_are_told_truly(office):
    user, http = office.start().visitor("billing-user"), office.http
    first, second = (user.call("refund", order=x, amount=99).json()["approval"]["id"] for x in "12")
    sign_in(office, office.token("approver"))
    path, form = f"/console/approvals/{first}", {"csrf": csrf_in(http.get("/console"))}
    for _ in range(2):
        assert http.post(path, data=form | {"verdict": "approve"}).headers["location"] == path
        user.call("refund", order="1", amount=99)
    assert second not in http.get(path).text
    late = http.post(path, data=form | {"verdict": "reject"})
    assert late.status_code == 409 and "not recorded" in late.text and "badge done" in late.text
    office.sql("UPDATE logins SET expires = 1")
    ended = http.post(f"/console/approvals/{second}", data=form | {"verdict": "approve"})
    assert ended.status_code == 401 and "nothing was decided" in ended.text and second in ended.text


@pytest.mark.lengthy
def test_every_list_is_searched_filtered_and_paged(office):
    office.configure(limits={"approvals_per_sender": 200})
    office.connect_shop()
    token = office.start().token("billing-user")
    for number in range(55):
        Visitor(office, token).call("cancel", order=f"100%_{number}.")
    sign_in(office, office.token("approver"))

    def count(path):
        return len(re.findall(r"<article|<tr>\s*<td", office.http.get(path).text))

    for page in ("/console", "/console/sessions", "/console/history"):
        if page.endswith("history"):
            office.sql("UPDATE approvals SET expires = 1")
        assert (count(page), count(f"{page}?page=2")) == (50, 5)
        assert 'rel="next"' in office.http.get(page).text
        assert count(f"{page}?account=billing-user&agent=billing&from=2020-01-01&page=2") == 5
        for query in ("account=support-user", "agent=support", "to=2020-01-01", "q=' OR 1"):
            assert count(f"{page}?{query}") == 0
    assert count("/console/history?q=100%25_7.") == count("/console/audit?q=_7.") == 1
    assert count("/console/audit?page=3") == 11
    assert office.http.get("/console/audit?from=yesterday").status_code == 422


@pytest.mark.lengthy
def test_an_operator_pauses_an_agent_and_ends_a_session(office):
    add_model(office)
    office.configure(accounts={"approver": {"approves": ["billing"]}})
    user, http = office.start().visitor("billing-user"), office.http
    user.say(do(refund("1"), refund("2", 99)))
    sign_in(office, office.token("approver"))
    form = {"csrf": csrf_in(http.get("/console"))}
    timeline = http.get(f"/console/sessions/{user.session}").text.partition('id="timeline"')[2]
    assert re.search("said person.*Refund note.*held for approval.*said agent", timeline, re.S)

    assert http.post("/console/agents/support", data=form).status_code == 403
    http.post("/console/agents/billing", data=form | {"state": "paused"})
    assert denial(user.call("read_memory")) == (503, "route", "agent_paused")
    assert "paused me" in user.say("hello").json()["notice"]
    approve = f"/v1/approvals/{office.pending()}/approve"
    assert denial(office.visitor("approver").post(approve))[2] == "agent_paused"
    http.post("/console/agents/billing", data=form | {"state": "running"})
    assert user.call("read_memory").status_code == 200

    http.post(f"/console/sessions/{user.session}", data=form)
    assert denial(user.call("read_memory"))[2] == "expired"
    assert wait_until(lambda: "request expired" in user.history()[-1]["notice"])


def test_text_shows_as_written_and_disguises_are_marked():
    def marks(text, is_exact=True):
        return [piece for piece, is_mark in safe_text.runs(text, is_exact=is_exact) if is_mark]

    scotland = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
    for honest in (
        "שלום עולם",
        "می\u200cبینم",
        "👩🏽\u200d💻 ❤\ufe0f 1\ufe0f\u20e3",
        scotland,
        "Привет",
    ):
        assert marks(honest) == []
    for char in "\u202e\u2066\u200b\u200d\u200f\u3164\ufe0f\xad\xa0\U000e0041\u0430":
        assert marks(f"p{char}y") == [char.encode("unicode_escape").decode()]
    assert marks("a\u200f\xa0\u202e", is_exact=False) == ["\\u202e"]


def test_the_chats_cookie_reaches_the_api_only_with_its_pages_token(office):
    http = office.start().http
    assert http.get("/chat").headers["location"] == "/chat/login"
    form = {"csrf": csrf_in(http.get("/chat/login")), "token": office.token("support-user")}
    assert http.post("/chat/login?next=//other.test", data=form).headers["location"] == "/chat"
    page = {"X-CSRF-Token": csrf_in(http.get("/chat"))}
    assert http.post("/v1/sessions", headers=page).json()["agent"] == "support"
    for headers in ({}, {"X-CSRF-Token": ""}, page | {"Origin": "https://other.test"}):
        assert http.post("/v1/sessions", headers=headers).status_code in (401, 403)
    assert http.get("/console").status_code == 403
