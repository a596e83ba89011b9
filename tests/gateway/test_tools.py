"""Grants, schemas, command templates and approvals."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.gateway.config.schemas import Schema
from gateway.office import Visitor, denial

SHOW = "import json, sys; print(json.dumps(sys.argv[1:]))"


def test_an_agent_sees_and_calls_only_its_own_tools(office):
    user, billing = office.start().visitor("support-user"), office.visitor("billing-user")
    listed = {x["name"]: x for x in user.get(f"/v1/sessions/{user.session}/tools").json()["tools"]}
    assert "refund" not in listed and listed["search_faq"]["effect"] == "read"
    theirs, nobodys = user.call("refund", order="1", amount=1), user.call("nothing")
    assert denial(theirs) == denial(nobodys) == (403, "tool", "not_granted")
    assert billing.call("refund", order="1", amount=1).status_code == 200


@pytest.mark.lengthy
def test_arguments_must_fit_the_schema(office):
    user = office.start().visitor("billing-user")
    for tool, arguments in (
        ("run", {}),
        ("run", {"argv": "ls"}),
        ("run", {"argv": []}),
        ("run", {"argv": [1]}),
        ("run", ["ls"]),
        ("read_file", {"path": 1}),
        ("refund", {"order": "1", "amount": "999"}),
        ("refund", {"order": "1", "amount": True}),
        ("refund", {"order": "1", "amount": 1, "approved": True}),
    ):
        refused = user.post(f"/v1/sessions/{user.session}/tools/{tool}", arguments)
        assert denial(refused) == (422, "tool", "invalid_arguments"), arguments


def schemas_of(inner):
    """Keywords that the quick check knows, some that it does not, and any of them on any type."""
    counts, names = st.integers(0, 2), st.sampled_from("ab")
    keywords = {
        **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), counts),
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
        "properties": st.dictionaries(names, inner),
        "required": st.lists(names, unique=True),
        "pattern": st.just("b"),
    }
    some = st.lists(st.sampled_from(sorted(keywords)), max_size=2)
    kinds = st.sampled_from(["string", "array", "object", "number", ["string", "null"]])
    return some.flatmap(
        lambda chosen: st.fixed_dictionaries({"type": kinds, **{x: keywords[x] for x in chosen}})
    )


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(schemas_of(schemas_of(st.booleans()) | st.just({"type": "string", "maxLength": 1})))
def test_the_quick_check_of_arguments_agrees_with_the_validator(document):
    texts = ["", "a", "ab", "aaa"]
    values = [*texts, None, 1, True, [], {}, ["a"] * 3, [1], [[]], {"a": "a", "b": "a"}, {"a": {}}]
    values += [each for text in texts for each in ([text], {"a": text}, {"b": text})]
    schema, validator = Schema(document), jsonschema.Draft202012Validator(document)
    for value in values:
        assert (schema.problem_with(value) is None) == validator.is_valid(value), value


@pytest.mark.lengthy
def test_a_value_stays_one_word_and_cannot_become_an_option(office):
    properties = {"a": {}, "b": {}, "more": {"type": "array"}}
    show = {"kind": "command", "effect": "read"}
    show["argv"] = ["python3", "-Ic", SHOW, "{a}", "--b={b}", "{a}.txt", "{more}"]
    show["schema"] = {"required": ["a", "more"], "properties": properties}
    office.add_tools("support", show=show)
    user = office.start().visitor("support-user")

    def argv(**arguments):
        return json.loads(user.call("show", **arguments).json()["stdout"])

    hostile = "$(id); `id` 'x' * {b} $AGENT_FILES\n"
    assert argv(a=hostile, more=[]) == [hostile, f"{hostile}.txt"]
    assert argv(a=7, b="-x", more=["y z", True]) == ["7", "--b=-x", "7.txt", "y z", "true"]
    for value in ("-rf", "--output=/x", "-", "+!id", "@args", -1):
        for arguments in ({"a": value, "more": []}, {"a": "x", "more": ["y", value]}):
            assert denial(user.call("show", **arguments)) == (422, "tool", "option_injection")
    for value in ("a\0b", {"x": 1}, None):
        assert denial(user.call("show", a=value, more=[]))[2] == "invalid_arguments"


def ask(user, order="1"):
    refused = user.call("cancel", order=order)
    assert denial(refused) == (403, "tool", "approval_required")
    return f"/v1/approvals/{refused.json()['approval']['id']}"


@pytest.mark.lengthy
def test_an_approval_is_for_one_exact_call_survives_a_restart_and_runs_once(office):
    office.connect_shop()
    user, approver = office.start().visitor("billing-user"), office.visitor("approver")
    request = ask(user)
    assert ask(user) == request
    office.restart()
    (pending,) = approver.get("/v1/approvals").json()["approvals"]
    assert (pending["tool"], pending["arguments"]) == ("cancel", {"order": "1"})
    assert approver.post(f"{request}/approve").json()["state"] == "approved"
    office.restart()
    assert ask(user, "2") != request and ask(office.visitor("billing-user")) != request
    assert denial(user.call("refund", order="1", amount=99))[2] == "approval_required"
    assert office.received("/shop/cancel") == []

    with ThreadPoolExecutor(8) as pool:
        statuses = sorted(pool.map(lambda _: user.call("cancel", order="1").status_code, range(8)))
    assert statuses[0] == 200 and set(statuses[1:]) <= {403, 409}
    assert office.received("/shop/cancel") == [{"order": "1"}]
    assert user.get(request).json()["state"] == "used"
    assert denial(approver.post(f"{request}/approve")) == (409, "tool", "approval_used")


def test_only_another_approver_of_that_agent_decides(office):
    office.connect_shop()
    accounts = {"billing-user": {"approves": ["billing"]}, "lead": {"approves": ["support"]}}
    office.configure(accounts=accounts)
    user = office.start().visitor("billing-user")
    request = ask(user)
    for account, refusal in (
        ("billing-user", (403, "tool", "own_request")),
        ("support-user", (403, "route", "not_an_approver")),
        ("lead", (404, "tool", "approval_not_found")),
    ):
        assert denial(office.visitor(account).post(f"{request}/approve")) == refusal
    lead = office.visitor("lead")
    assert lead.get("/v1/approvals").json() == {"approvals": []}
    assert "cancel" not in lead.get("/v1/audit").text
    assert denial(office.visitor("support-user").get(request))[0] == 404
    assert ask(user) == request
    approver = office.visitor("approver")
    assert "cancel" in approver.get(f"/v1/audit?session={user.session}").text
    approver.post(f"{request}/approve")
    assert user.call("cancel", order="1").status_code == 200


@pytest.mark.lengthy
def test_a_rejected_or_expired_request_never_runs(office):
    office.connect_shop()
    user, approver = office.start().visitor("billing-user"), office.visitor("approver")
    rejected, unanswered, approved = (ask(user, order) for order in "123")
    approver.post(f"{rejected}/reject")
    approver.post(f"{approved}/approve")
    assert denial(user.call("cancel", order="1")) == (403, "tool", "approval_rejected")
    assert denial(approver.post(f"{rejected}/approve"))[0] == 409
    office.sql("UPDATE approvals SET expires = expires - 3600")
    assert denial(approver.post(f"{unanswered}/approve")) == (409, "tool", "approval_expired")
    assert ask(user, "3") != approved
    assert office.received("/shop/cancel") == []
    codes = [denial(user.call("cancel", order=f"n{n}"))[2] for n in range(20)]
    assert codes == ["approval_required"] * 19 + ["too_many_approvals"]


def test_one_sender_cannot_flood_the_approvers_from_many_sessions(office):
    office.connect_shop()
    office.configure(limits={"approvals_per_sender": 2}, routes={"support": {"agent": "billing"}})
    token = office.start().token("billing-user")
    first, second, third = (Visitor(office, token) for _ in range(3))
    waiting = [ask(first, "1"), ask(second, "2")]
    assert denial(third.call("cancel", order="3")) == (429, "tool", "too_many_approvals")
    assert ask(first, "1") == waiting[0]
    assert ask(office.visitor("support-user"), "3") not in waiting
    office.visitor("approver").post(f"{waiting[0]}/reject")
    assert ask(third, "3") not in waiting


def test_a_built_in_tool_can_need_approval_by_its_arguments(office):
    rule = {"when": {"not": {"properties": {"argv": {"prefixItems": [{"const": "echo"}]}}}}}
    office.edit("agents/support/agent.toml", tools={"run": {"approval": rule}})
    user = office.start().visitor("support-user")
    assert user.call("run", argv=["echo", "x"]).json()["stdout"] == "x\n"
    assert denial(user.call("run", argv=["id"]))[2] == "approval_required"
