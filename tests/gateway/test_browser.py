"""The console and the chat in Chromium, and signing in through a real OIDC provider."""

import os
import shutil
import threading
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains

from desk import wait_until
from gateway.office import refund
from gateway.standins import PNG, add_model, answering, calling, chunk, do, streaming
from servers import free_port

pytestmark = pytest.mark.slow
PROVIDER, NODE = os.environ.get("CERCO_OIDC_PROVIDER"), shutil.which("node")
HOSTILE = "<script>document.title='owned'</script><img src=x>\u202e"


def test_an_operator_works_through_the_console(browser, office):
    add_model(office)
    office.connect_payments()
    user = office.start().visitor("billing-user")
    browser.sign_in(office.url, office.token("approver"))
    browser.sees("Nothing is waiting.")
    user.say("שלום עולם! 👩\u200d💻\n" + do(refund("A-1", 180), refund("A-2", 75)))
    user.call("refund", order="הזמנה 12 34 👍\u202ep\u0430y", amount=60)
    browser.sees("60", "article:nth-child(3)")
    assert browser.run("return [...document.querySelectorAll('mark')].map(x => x.innerText)")[
        :2
    ] == [
        *("\\u202e", "\\u0430"),
    ]
    browser.look("requests")

    clicks = ActionChains(browser.driver).double_click(browser.find("button[value=approve]"))
    clicks.pause(0.5).click().perform()
    browser.sees("done", ".outcome")
    assert office.received("/payments/refunds") == [{"order": "A-1", "amount": 180}]
    assert len(office.sql("SELECT 1 FROM approvals WHERE state = 'pending'")) == 2

    browser.driver.get(office.url)
    place = browser.find("article + article button[value=approve]").location
    office.world.routes["/payments/refunds"] = answering({"error": "card closed"}, 422)
    first = browser.find("article").get_attribute("id").removeprefix("request-")
    office.visitor("approver").post(f"/v1/approvals/{first}/approve")
    browser.find("article.gone button:disabled")
    assert browser.find("article + article button[value=approve]").location == place
    browser.find("article + article [name=reason]").send_keys("Not our order.\n")
    browser.sees("rejected Not our order.", ".outcome")

    user.say(HOSTILE)
    session = f"/console/sessions/{user.session}"
    for width in (1280, 360):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        user.call("refund", order=f"{width}-" + "x" * 30, amount=99)
        for page, words in (
            ("/console", "Approve"),
            ("/console/history", "declined by the service"),
            ("/console/sessions", "billing-user"),
            ("/console/agents", "scripted"),
            ("/console/audit", "approval_required"),
            (session, "שלום עולם! 👩\u200d💻"),
        ):
            browser.driver.get(office.url + page)
            browser.sees(words)
            browser.look(f"{width}-{page.split('/')[:3][-1]}")
    assert "<script>document.title" in browser.text() and "owned" not in browser.driver.title
    assert browser.driver.get_log("browser") == []


def test_the_chat_streams_and_carries_files(browser, office):
    released = threading.Event()

    def slowly():
        yield chunk(content="Here it ")
        released.wait(60)
        yield chunk("stop", content=f"is again. {HOSTILE}")

    def script(sent):
        if sent[-1]["role"] == "tool":
            return streaming(slowly())
        return calling(("send_file", {"path": "inbox/dot.png"}))

    add_model(office, script)
    browser.sign_in(f"{office.start().url}/chat", office.token("support-user"))
    browser.find("#files").send_keys(str(office.desk.write("dot.png", PNG)))
    browser.say("مرحبا, look")
    browser.sees("Here it", ".writing")
    released.set()
    browser.sees("is again. <script>")
    assert wait_until(
        lambda: browser.run("return document.querySelector('.file img')?.naturalWidth")
    )
    browser.driver.refresh()
    browser.sees("مرحبا, look")
    browser.driver.set_window_size(420, 800)
    browser.look("chat")
    browser.find("#new").click()
    browser.sees("This is a new conversation.")
    assert "look" not in browser.text("#turns") and browser.driver.get_log("browser") == []


def test_the_chat_and_the_console_sign_in_through_a_real_provider(browser, office, need):
    """It is on another site than the gateway, so the cookies meet the rules that real ones do."""
    if not PROVIDER:
        need("CERCO_OIDC_PROVIDER, a folder with npm's oidc-provider,")
    add_model(office)
    port = free_port()
    channel = {"kind": "oidc", "issuer": f"http://localhost:{port}", "audience": "gateway"}
    channel |= {"client_id": "gateway", "client_secret": office.secret("client")}
    channel |= {
        "account_claim": "groups",
        "accounts": {"staff": "support-user", "lead": "approver"},
    }
    route = {"account": "support-user", "channel": "company", "agent": "support"}
    office.configure(channels={"company": channel}, routes={"staff": route})
    script, callback = (
        Path(__file__).with_name("oidc_provider.mjs"),
        f"{office.start().url}/login/callback",
    )
    provider = office.desk.start(
        [NODE or need("node"), script, PROVIDER, str(port), callback, office.value_of("client")]
    )
    assert "ready\n" in iter(provider.stdout.readline, ""), provider.stderr.read()

    def sign_in(page, person):
        browser.driver.execute_cdp_cmd("Network.clearBrowserCookies", {})
        browser.driver.get(office.url + page)
        browser.find("a.button").click()
        browser.find("[name=login]").send_keys(person)
        browser.find("[name=password]").send_keys("any\n")
        browser.find("[name=prompt][value=consent] ~ button").click()

    sign_in("/chat", "staff-ana")
    browser.find("#text").send_keys("hello\n")
    browser.sees("heard hello")
    sign_in("/console", "staff-ana")
    browser.sees("not an approver")
    sign_in("/console/audit", "lead-bo")
    browser.sees("lead-bo", "header")
    assert office.http.get("/login/callback?code=x&state=y").status_code == 401
