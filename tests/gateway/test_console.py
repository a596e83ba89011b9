import os
import re
from pathlib import Path

import pytest

from desk import PATIENCE, wait_until
from gateway.office import csrf_in, sign_in
from gateway.standins import Slack, add_model, do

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
    assert http.get(path, params=signed).status_code == 405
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
        assert not re.search("<script|<img|\u202e|search_faq|support-user", page.text)
        assert page.headers["content-security-policy"].startswith("default-src 'none';")
    assert office.http.get(f"/console/sessions/{other.session}").status_code == 404


@pytest.fixture
def browser(desk, need):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --no-proxy-server
        --window-size=1280,1000"""
    for flag in (*flags.split(), *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument(f"--user-data-dir={desk.root}/browser")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(need("chromedriver"), env=desk.env)
    with webdriver.Chrome(options, service) as driver:
        driver.implicitly_wait(PATIENCE)
        yield driver


@pytest.mark.slow
def test_an_approver_works_through_the_console_in_chromium(browser, office, tmp_path):
    """The screenshots are left in pytest's temporary folder."""

    def find(selector):
        return browser.find_element("css selector", selector)

    def look(name, selector):
        text = find(selector).text
        browser.save_screenshot(Path(tmp_path, f"{name}.png"))
        return text

    add_model(office)
    office.connect_shop()
    slack = Slack(office, "billing-user", "billing")
    user = office.start().visitor("billing-user")
    user.call("run", argv=["ls", "files/"])
    user.call("read_file", path="../../gateway.sqlite3")
    user.call("order", order="A-1042")
    user.call("cancel", order=HOSTILE)
    slack.deliver(do(["refund", {"order": "A-1042", "amount": 180}]), sender="U024BE7LH")
    assert wait_until(slack.replies)

    browser.get(office.url)
    look("login", "#token")
    find("#token").send_keys(office.token("approver") + "\n")
    assert '"amount": 180' in look("requests", "article pre")
    assert "<script>document.title" in find("article + article pre").text
    assert find("button.primary").value_of_css_property("background-color") != "rgba(0, 0, 0, 0)"
    assert browser.title.startswith("Requests")
    find("button[value=approve]").click()
    assert wait_until(lambda: len(slack.replies()) == 2)
    assert "Refund note: 180" in slack.replies()[1]["text"]
    find("table")
    find("button[value=reject]").click()
    assert look("decided", ".empty") == "Nothing is waiting."

    find("nav a[href$=audit]").click()
    assert look("audit", ".way .refused") == "tool"
    find("nav a[href$=sessions]").click()
    look("sessions", ".badge.open")
    find("td a").click()
    assert "A-1042" in look("session", ".chat")
    browser.set_window_size(420, 800)
    user.call("refund", order="A-7", amount=60)
    browser.get(office.url)
    look("narrow", "article")
    assert browser.execute_script("return document.body.scrollWidth <= window.innerWidth")
    assert browser.get_log("browser") == []
    find("header button").click()
    find("#token")
