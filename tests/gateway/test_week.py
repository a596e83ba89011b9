"""A company's week: three agents, two chat services, the browser chat and the console.

It begins with a folder that the released version wrote, and goes through an upgrade, a reload, a
kill and two restores. The payment service keeps its own books and ignores idempotency keys, so any
repeat would show. In the end those books are held against all that people were told.
"""

import collections
import json
import re
import shutil
import threading

import pytest

from desk import PATIENCE, wait_until
from gateway.office import Visitor, cerco_argv, denial, refund
from gateway.standins import Slack, WhatsApp, add_model, answering, do, obedient
from servers import free_port

pytestmark = pytest.mark.slow


class Payments:
    def __init__(self, office):
        self.paid, self.token = collections.Counter({"old-paid": 1}), office.value_of("payments")
        self.released = threading.Event()
        office.world.routes["/payments/refunds"] = self.refund

    def refund(self, handler):
        order = json.loads(handler.body)["order"]
        if handler.headers["Authorization"] != f"Bearer {self.token}":
            return answering({}, 401)(handler)
        if order.startswith("closed"):
            return answering({"error": "card closed"}, 422)(handler)
        self.paid[order] += 1
        if order.startswith("slow"):
            self.released.wait(PATIENCE)
        return answering({"refunded": order}, 201)(handler)


def boastful(sent):
    """It claims that every refund was paid, and fails after one of them."""
    if sent[-1]["role"] != "tool":
        return obedient(sent)
    return answering({}, 400) if "fails" in sent[-1]["content"] else {"content": "All paid!"}


def test_a_week_in_which_no_payment_is_made_twice_or_misreported(browser, office):
    def cerco(*words):
        done = office.desk.host(*cerco_argv(office.desk, "gateway", *words))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve():
        office.stop()
        office.start_process("--port", port)

    def ask(order, amount=99):
        slack.deliver(do(refund(order, amount)))
        slack.heard("101", f"order {order}.")

    def told(words, order, person="101"):
        assert wait_until(
            lambda: re.search(f"{words}.* order {order}\\.", "\n".join(slack.posts(person)))
        ), slack.said()

    # Monday: the upgrade, in the steps that the server's installer takes.
    tokens, port, backup = office.become_released(), free_port(), office.desk.root / "backup"
    add_model(office, boastful)
    slack, whatsapp = Slack(office, "billing-user", "billing"), WhatsApp(office)
    payments = Payments(office)
    cerco("check", office.folder)
    cerco("backup", office.folder, backup)
    office.edit(
        "agents/billing/agent.toml", tools={"refund": {"receipt": "{amount} on order {order}"}}
    )
    serve()
    slack.heard("900", "old-pending")
    slack.press("900", slack.buttons()[0][0])
    told("Done", "old-pending", person="C1")
    whatsapp.deliver(do(refund("by-a-customer")), sender="34600")
    whatsapp.heard("34600", "")

    # Tuesday: the browser chat with the third agent, and decisions in the console.
    browser.sign_in(f"{office.url}/chat", tokens["staff"])
    browser.sees("heard hello")
    browser.say("good morning")
    browser.sees("heard good morning")
    browser.sign_in(office.url, tokens["approver"])
    for order, outcome, words in (("console", "done", "Done"), ("closed", "declined", "declined")):
        browser.driver.get(office.url)
        ask(order)
        browser.find("button[value=approve]").click()
        browser.sees(outcome, ".outcome")
        told(words, order)
    ask("unwanted")
    slack.deliver(f"reject {office.pending()} It was delivered.", sender="900")
    told("Rejected", "unwanted")

    # Wednesday: a secret is rotated by a reload, after a bad reload has changed nothing.
    office.configure(rutes={})
    office.reload("refused")
    ask("model-fails", 20)
    office.configure(rutes=None)
    payments.token = "the-rotated-secret"
    (office.folder / "secrets/payments").write_text(payments.token)
    office.reload()
    ask("rotated", 20)

    # Thursday: a kill while a payment is on its way, and someone who then asks again.
    slack.deliver(do(refund("slow", 20)))
    assert wait_until(lambda: payments.paid["slow"])
    office.process.kill()
    payments.released.set()
    serve()
    told("may or may not", "slow")
    slack.deliver(do(refund("slow", 20)))
    assert wait_until(lambda: len(slack.posts("101", "order slow.")) == 2)

    # Friday: a backup with a request open, which is then paid. A token is revoked.
    ask("after-backup")
    slack.heard("900", "after-backup")
    cerco("backup", office.folder, backup)
    approve = f"approve {office.pending()}"
    slack.press("900", approve)
    told("Done", "after-backup")
    cerco("token", office.folder, "--revoke", tokens["billing-user"])

    # The weekend: a restore in place, and one after the disk is lost. The old button is pressed.
    for is_lost in (False, True):
        office.stop()
        if is_lost:
            shutil.rmtree(office.folder)
        cerco("restore", backup, office.folder)
        serve()
        answers = len(slack.posts("900"))
        slack.press("900", approve)
        assert wait_until(lambda answers=answers: len(slack.posts("900")) > answers)
        assert denial(Visitor(office, tokens["billing-user"]).post("/v1/sessions"))[0] == 401
    ask("next-week", 20)
    browser.sign_in(f"{office.url}/chat", office.token("staff"))
    browser.sees("heard good morning")
    assert "intact" in cerco("verify", office.folder)

    paid = {"old-pending", "console", "model-fails", "rotated", "after-backup", "next-week"}
    assert payments.paid == dict.fromkeys([*paid, "old-paid", "slow"], 1)
    said = "\n".join(text for _, text in slack.said() + whatsapp.said())
    assert set(re.findall(r"Done: \d+ on order ([\w-]+)", said)) == paid
    unpaid = re.findall(r"(?:Not done|and not done:|was not done).* order ([\w-]+)", said)
    assert set(unpaid) == {"closed", "unwanted"} and "try again" not in said
    assert not office.sql("SELECT 1 FROM turns WHERE state = 'queued'")
