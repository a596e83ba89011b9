"""One turn with the model. Each step is stored, so a turn goes on where a crash left it."""

from cerco.gateway import jsontext
from cerco.gateway.audit import Trail
from cerco.gateway.identity.caller import Caller
from cerco.gateway.layers.workspace import Workspace
from cerco.gateway.pipeline import Call, Pipeline
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.turns.inbox import Inbox, Turn
from cerco.gateway.turns.model import ChatModel

# In characters. A model's context is smaller than a command's output.
_LONGEST_RESULT = 32_000
_LONGEST_HISTORY = 200_000


class Dialogue:
    def __init__(self, pipeline: Pipeline, inbox: Inbox, model: ChatModel) -> None:
        self._pipeline, self._inbox, self._model = pipeline, inbox, model
        self._limits = pipeline.config.settings.limits

    async def answer(self, turn: Turn, trail: Trail) -> str:
        session, workspace = self._pipeline.enter(trail, turn.session)
        tools = self._pipeline.toolboxes[session.agent].tools.values()
        earlier = self._inbox.history(session.id, self._limits.history_turns, turn.id)
        opening = [_instructions(workspace, turn), *_recalled(earlier, is_shared=not session.owner)]
        while True:
            for call in _unanswered(turn.steps):
                result = jsontext.canonical(await self._call(turn, trail.caller, call))
                if len(result) > _LONGEST_RESULT:
                    result = result[:_LONGEST_RESULT] + " [cut]"
                turn.steps.append({"role": "tool", "tool_call_id": call["id"], "content": result})
                self._inbox.save(turn)
            if sum(step["role"] == "assistant" for step in turn.steps) >= self._limits.steps:
                reason = (
                    f"the model had not finished after {self._limits.steps} steps (limits.steps)."
                )
                raise Refusal("session", "too_many_steps", reason, 502)
            messages = opening + _transcript(turn, is_shared=not session.owner)
            proposal = await self._model.propose(messages, tools)
            if "tool_calls" not in proposal:
                trail.passed.add("external")
                return str(proposal["content"])
            turn.steps.append(proposal)
            self._inbox.save(turn)

    async def _call(self, turn: Turn, caller: Caller, call: Json) -> Json:
        """The caller is whoever sent the message. A refusal is the call's result."""
        name, written = call["function"]["name"], call["function"]["arguments"]
        try:
            arguments = jsontext.parse(written)
        except ValueError:
            arguments = written  # no schema takes it
        key = f"turn {turn.id}, step {len(turn.steps)}"
        approval = turn.approval if len(turn.steps) == 1 else None
        try:
            with self._pipeline.audit.following(Trail("call", caller=caller)) as trail:
                return await self._pipeline.call(
                    trail, Call(turn.session, name, arguments, key, turn.id, approval)
                )
        except Refusal as refusal:
            return refusal.body()


def _instructions(workspace: Workspace, turn: Turn) -> Json:
    files = workspace.resources(turn.resources).items()
    parts = [workspace.agent.instructions, *(f"# File: {name}\n\n{text}" for name, text in files)]
    return {"role": "system", "content": "\n\n".join(parts)}


def _recalled(earlier: list[Turn], *, is_shared: bool) -> list[Json]:
    """The newest turns that fit, each whole."""
    messages: list[Json] = []
    room = _LONGEST_HISTORY
    for turn in reversed(earlier):
        # Some endpoints refuse empty content, or a message that follows one without an answer.
        reply = {"role": "assistant", "content": turn.reply or "[no reply]"}
        transcript = [*_transcript(turn, is_shared=is_shared), reply]
        if (room := room - len(jsontext.canonical(transcript))) < 0:
            break
        messages[:0] = transcript
    return messages


def _transcript(turn: Turn, *, is_shared: bool) -> list[Json]:
    text = f"{turn.sender}: {turn.text}" if is_shared and not turn.approval else turn.text
    # Endpoints reject a call without its result, which a turn that failed may have left.
    steps = [] if _unanswered(turn.steps) else turn.steps
    return [{"role": "user", "content": text}, *steps]


def _unanswered(steps: list[Json]) -> list[Json]:
    for results, step in enumerate(reversed(steps)):
        if step["role"] == "assistant":
            return list(step["tool_calls"][results:])
    return []
