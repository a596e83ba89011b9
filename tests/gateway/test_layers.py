"""For each layer, a call that passes all the earlier ones is refused there."""

import pytest

from gateway.office import Visitor, denial
from gateway.standins import answering

ORDER = ["tenant", "route", "session", "workspace", "execution", "tool", "external"]


@pytest.mark.lengthy
def test_each_layer_refuses_what_the_earlier_ones_passed(office):
    office.connect_shop()
    office.world.routes["/shop/orders/theirs"] = answering({}, 403)
    billing = office.start().visitor("billing-user")
    support = office.visitor("support-user")
    foreign = Visitor(office, billing.token.replace("acme", "globex"))
    path, echo = f"/v1/sessions/{billing.session}/tools/run", {"argv": ["echo"]}
    others = str(office.folder / "agents/support/files/faq.md")
    attempts = {
        "tenant": (lambda: foreign.post(path, echo), 401, "other_tenant"),
        "route": (lambda: office.visitor("approver").post(path, echo), 403, "no_route"),
        "session": (lambda: support.post(path, echo), 404, "not_found"),
        "workspace": (lambda: billing.call("read_file", path=others), 403, "outside_workspace"),
        "execution": (
            lambda: billing.call("read_file", path=str(office.desk.ws / "README")),
            *(403, "file_refused"),
        ),
        "tool": (lambda: billing.call("refund", order="7", amount=51), 403, "approval_required"),
        "external": (lambda: billing.call("order", order="theirs"), 403, "forbidden"),
    }
    for layer, (attempt, status, code) in attempts.items():
        assert denial(attempt()) == (status, layer, code)
        entry, earlier = office.last_audit(), ORDER[: ORDER.index(layer)]
        assert (entry["outcome"], entry["layer"], entry["code"]) == ("refused", layer, code)
        if layer == "external":
            earlier.remove("execution")  # an HTTP call needs no sandbox
        assert entry["passed"].split()[: len(earlier)] == earlier
        assert layer not in entry["passed"]

    assert billing.post(path, echo).json()["exit_code"] == 0
    assert "Refund no more" in billing.call("read_file", path="files/refunds.md").text
    assert "Refund note: 50" in billing.call("refund", order="7", amount=50).json()["stdout"]
    assert billing.call("order", order="ours").json() == {"status": 200, "body": "hello"}
    assert office.last_audit()["passed"].endswith("tool external")
