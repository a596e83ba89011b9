"""The three APIs, through their SDKs, against stand-ins that refuse what the real ones refuse."""

import json
import os
import threading

import pytest

from desk import wait_until
from gateway.office import denial, refund
from gateway.standins import (
    add_model,
    answering,
    calling,
    chunk,
    completion,
    do,
    events_of,
    obedient,
    streaming,
)

COMPLETIONS = "/llm/chat/completions"
ARGUMENTS = {"order": "1", "amount": 99}


def error(message, status=400):
    return answering({"error": {"message": message, "type": "invalid_request_error"}}, status)


def approve_a_refund(office):
    user = office.start().visitor("billing-user")
    assert user.say("refund it").json()["reply"] == "ok"
    office.visitor("approver").post(f"/v1/approvals/{office.pending()}/approve")
    assert wait_until(lambda: user.history()[-1]["answered"])
    assert (user.history()[-1]["reply"], user.history()[-1]["actions"][0]["outcome"]) == (
        "ok",
        "done",
    )
    return user


@pytest.mark.lengthy
def test_responses_is_used_once_chat_completions_refuses_tools(office):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "refund"}
    call["arguments"] = json.dumps(ARGUMENTS)
    text = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "ok"}],
    }

    def respond(handler):
        body = json.loads(handler.body)
        output = [reasoning, call] if body["input"][-1].get("content") == "refund it" else [text]
        usage = {"input_tokens": 7, "output_tokens": 3}
        response = {"status": "completed", "output": output, "usage": usage}
        delta = {"type": "response.output_text.delta", "delta": "ok"}
        done = {"type": "response.completed", "response": response}
        (streaming([delta, done]) if body.get("stream") else answering(response))(handler)

    add_model(office, lambda _: error("To use function tools, use /v1/responses or set ..."))
    office.world.routes["/llm/responses"] = respond
    os.environ["OPENAI_ORG_ID"] = "not-for-this-endpoint"
    user = approve_a_refund(office)
    first, second, _ = office.received("/llm/responses")
    assert len(office.received(COMPLETIONS)) == 1
    assert (first["store"], first["tools"][0]["strict"]) == (False, False)
    assert second["input"][1:3] == [reasoning, call] and second["input"][3]["call_id"] == "c1"
    assert "not-for-this" not in str([dict(each[2]) for each in office.world.seen])
    drafts, turn = events_of(user, "hello")
    assert (drafts[-1], turn["reply"]) == ("ok", "ok")


@pytest.mark.slow
def test_anthropic_gets_its_signed_thoughts_back_and_alternating_roles(office):
    thought = {"type": "thinking", "thinking": "hm", "signature": "signed"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": ARGUMENTS}

    def respond(handler):
        body = json.loads(handler.body)
        sent = body["messages"]
        assert [each["role"] for each in sent] == ["user", "assistant"] * (len(sent) // 2) + [
            "user"
        ]
        if sent[-1]["content"][0]["type"] == "tool_result":
            assert sent[-2]["content"] == [thought, use]
        message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
        message["usage"] = {"input_tokens": 7, "output_tokens": 3, "cache_read_input_tokens": 5}
        if body.get("stream"):
            block = {"index": 0, "content_block": {"type": "text", "text": ""}}
            delta = {"index": 0, "delta": {"type": "text_delta", "text": "ok"}}
            end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}}
            return streaming(
                [
                    {"type": "message_start", "message": message},
                    {"type": "content_block_start", **block},
                    {"type": "content_block_delta", **delta},
                    {"type": "content_block_stop", "index": 0},
                    {"type": "message_delta", **end},
                    {"type": "message_stop"},
                ]
            )(handler)
        if len(sent) == 1:
            return answering(message | {"content": [thought, use], "stop_reason": "tool_use"})(
                handler
            )
        text = [{"type": "text", "text": "ok"}]
        return answering(message | {"content": text, "stop_reason": "end_turn"})(handler)

    office.world.routes["/v1/messages"] = respond
    model = {
        "url": f"{office.outside}/v1",
        "api": "anthropic",
        "name": "m",
        "key": office.secret("vendor"),
    }
    office.configure(models={"big": model})
    thinking = {"thinking": {"type": "adaptive"}, "max_tokens": 500}
    office.edit("agents/billing/agent.toml", model="big", parameters=thinking)
    user = approve_a_refund(office)
    last = office.received("/v1/messages")[-1]
    assert last["max_tokens"] == 500 and "Refund note" in json.dumps(last["messages"][-1])
    assert office.world.seen[0][2]["x-api-key"] == office.value_of("vendor")
    assert office.sql("SELECT input, output FROM usage") == [{"input": 36, "output": 9}]
    drafts, turn = events_of(user, "hello")
    assert (drafts[-1], turn["reply"]) == ("ok", "ok")


@pytest.mark.lengthy
def test_deepseek_gets_reasoning_back_on_every_answer(office):
    def script(sent):
        if any(each["role"] == "assistant" and "reasoning_content" not in each for each in sent):
            return error(
                "The `reasoning_content` in the thinking mode must be passed back to the API."
            )
        if sent[-1]["content"] == "fail":
            return error("no")
        return obedient(sent) | {"reasoning_content": f"thought {len(sent)}"}

    add_model(office, script)
    user = office.start().visitor("billing-user")
    statuses = [user.say(x).status_code for x in ("fail", "hi", do(["read_memory", {}]), "bye")]
    assert statuses == [502, 200, 200, 200]
    sent = office.received(COMPLETIONS)[-1]["messages"]
    thoughts = [each["reasoning_content"] for each in sent if each["role"] == "assistant"]
    assert thoughts == ["", "thought 4", "thought 6", "thought 8"]


@pytest.mark.lengthy
def test_a_stream_is_shown_as_it_comes_and_never_part_of_a_secret(office):
    released = threading.Event()

    def pieces():
        yield chunk(content=f"the key is {office.value_of('model')[:-3]}")
        released.wait(30)
        yield chunk("stop", content=office.value_of("model")[-3:])

    def script(sent):
        if sent[-1]["role"] == "tool":
            return streaming(pieces())
        start = {"index": 0, "id": "c", "function": {"name": "read_memory", "arguments": "{"}}
        rest = {"index": 0, "function": {"arguments": "}"}}
        return streaming([chunk(tool_calls=[start]), chunk("tool_calls", tool_calls=[rest])])

    add_model(office, script)
    drafts, turn = events_of(office.start().visitor("billing-user"), "go", released)
    assert (drafts[0], turn["reply"]) == ("the key is ", "the key is [secret]")
    assert office.received(COMPLETIONS)[1]["messages"][-1]["content"] == '{"notes":{}}'


def test_finish_reason_is_honoured(office):
    answers = [
        completion(calling(refund("1", 10)), "length"),
        completion({"content": "half a sen"}, "length"),
        completion({"content": ""}, "content_filter"),
    ]
    add_model(office, lambda _: answers.pop(0))
    user = office.start().visitor("billing-user")
    assert denial(user.say("pay 100"))[2] == "cut_off"
    assert not office.sql("SELECT 1 FROM audit WHERE action = 'call'")
    cut = user.say("talk").json()
    assert cut["reply"] == "half a sen" and "cut off" in cut["notice"]
    assert user.say("no").json()["notice"] == "I cannot answer that."


@pytest.mark.lengthy
def test_an_agent_has_its_own_model_parameters_and_fallback(office):
    add_model(office)
    first = {"url": f"{office.outside}/first", "name": "a", "parameters": {"seed": 1, "top_p": 1}}
    office.configure(
        models={"first": first, "spare": {"url": f"{office.outside}/llm", "name": "b"}}
    )
    office.edit(
        "agents/billing/agent.toml", model="first", fallback="spare", parameters={"seed": 2}
    )
    answers = [completion(calling(refund("1")) | {"reasoning_content": "mine"}), error("down")]
    office.world.routes["/first/chat/completions"] = lambda handler: answers.pop(0)(handler)
    assert "Refund note" in office.start().visitor("billing-user").say("go").json()["reply"]
    asked, (spare,) = office.received("/first/chat/completions")[0], office.received(COMPLETIONS)
    assert (asked["model"], asked["seed"], asked["top_p"]) == ("a", 2, 1)
    assert spare["model"] == "b" and "seed" not in spare and "mine" not in json.dumps(spare)
    assert "Authorization" not in office.world.seen[-1][2]


@pytest.mark.lengthy
def test_a_small_context_survives_a_large_result_and_a_long_conversation(office):
    def small(sent):
        if len(json.dumps(sent)) > 4000:
            return error("the request exceeds the available context size")
        if sent[0]["content"].startswith("Summarise"):
            return {
                "content": "They are called Ana." if "Ana" in sent[1]["content"] else "Nothing."
            }
        return {"content": "fine " * 40} if sent[-1]["role"] == "tool" else obedient(sent)

    add_model(office, small)
    (office.folder / "agents/billing/files/big").write_text("x" * 100_000)
    user = office.start().visitor("billing-user")
    user.call("write_memory", key="likes", text="short answers")
    messages = ["I am Ana", do(refund("A-7")), do(["read_file", {"path": "files/big"}])]
    for text in (*messages, *(f"message {n} " * 15 for n in range(12))):
        assert user.say(text).status_code == 200
    system, *rest = office.received(COMPLETIONS)[-1]["messages"]
    assert len(rest) > 2 and "short answers" in system["content"]
    assert "called Ana" in system["content"] and "done: refund" in system["content"]

    assert denial(user.say("y" * 9000))[2] == "context_exceeded"
    assert user.say("shorter").json()["reply"] == "heard shorter"
    assert user.say(" /New").json()["notice"] == "This is a new conversation."
    user.say("who am I")
    system, *rest = office.received(COMPLETIONS)[-1]["messages"]
    assert len(rest) == 1 and "Ana" not in system["content"]


@pytest.mark.lengthy
def test_tokens_and_cost_are_counted_and_a_budget_refuses_in_words(gateway, office):
    add_model(office)
    office.configure(
        model={"price": {"input": 10_000, "output": 100_000}},
        budgets={"team": {"per": "month", "account": "billing-user", "cost": 3}},
    )
    user = office.start().visitor("billing-user")
    assert [user.say("hi").status_code for _ in range(2)] == [200, 200]
    refused = office.restart() and user.say("hi")
    assert denial(refused) == (429, "external", "budget_exceeded")
    assert (
        "budget is used up" in refused.json()["notice"] and len(office.received(COMPLETIONS)) == 2
    )
    assert office.visitor("support-user").say("hi").status_code == 200
    assert office.metric('cerco_model_cost_total{account="support-user",agent="support"}') == 2
    row = gateway("usage", office.folder)[1].splitlines()[1].split()
    assert row == ["billing", "billing-user", "2", "200", "20", "4.0000"]
    assert len(office.visitor("approver").get("/v1/usage?agent=support").json()["usage"]) == 1
