"""One turn with the model. Each step is stored, so a turn goes on where a crash left it."""

import base64
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from cerco.gateway import jsontext, outcomes
from cerco.gateway.audit import Trail
from cerco.gateway.channels.chats import Chats
from cerco.gateway.config.settings import Model
from cerco.gateway.files import MOST_FILES, File
from cerco.gateway.layers.session import SessionRecord
from cerco.gateway.layers.workspace import Workspace
from cerco.gateway.models.client import BYTES_PER_TOKEN, BudgetOwner, Models, prompt_size
from cerco.gateway.models.exchange import ModelAnswer, Prompt
from cerco.gateway.pipeline import Call, Pipeline
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.turns.context import LONGEST_RESULT, ModelContext, is_final, unanswered
from cerco.gateway.turns.inbox import NEW, Inbox, Turn

_MOST_CALLS = 16  # in one step
_USUAL_ROOM = 240_000  # in bytes, for a model whose context is not given
_MOST_SHRINKINGS = 8
_MOST_ROOMS = 10_000
_LARGEST_PICTURE = 3_700_000  # 5 MB in base64, which is the most that every API takes
_WAITING = {"approval_required": "waiting", "approval_rejected": "rejected"}

log = logging.getLogger(__name__)

Drafting = Callable[[str], None] | None


class Dialogue:
    """Alternates between the model and the tools until a turn has its reply."""

    def __init__(
        self, pipeline: Pipeline, inbox: Inbox, context: ModelContext, models: Models, chats: Chats
    ) -> None:
        self._pipeline, self._inbox, self._context = pipeline, inbox, context
        self._models, self._chats = models, chats
        self._rooms: dict[tuple[str, str], int] = {}  # what fitted, by session and model

    async def answer(self, turn: Turn, trail: Trail, on_draft: Drafting) -> str | None:
        """Runs the turn, and gives the model's reply, or None if it has nothing to answer."""
        session, workspace = self._enter(turn, trail)
        if turn.text == NEW:
            self._context.start_afresh(session)
            return None
        await self._fetch_attachments(turn, session, workspace)
        if not turn.text and not any("path" in each for each in turn.attachments):
            return None
        while not (turn.steps and is_final(turn.steps[-1])):
            while unanswered(turn.steps):
                await self._call(turn, session)
                self._inbox.save(turn)
            steps = self._pipeline.current.limits.steps
            if sum(step["role"] == "assistant" for step in turn.steps) >= steps:
                reason = f"the model had not finished after {steps} steps (limits.steps)."
                raise Refusal("session", "too_many_steps", reason, 502)
            turn.steps.append(_usable(await self._propose(turn, trail, on_draft)))
            self._inbox.save(turn)
        trail.passed.add("external")
        return str(turn.steps[-1]["content"])

    def note_unanswered_call(self, turn: Turn, session: SessionRecord, why: str) -> None:
        """Accounts for a call that a failed turn left without a result."""
        if calls := unanswered(turn.steps):
            result = self._recorded(turn, session, calls[0])
            if result is None and _carries_approval(turn):
                self._note(turn, session, calls[0], Refusal("session", "turn_failed", why))

    def _enter(self, turn: Turn, trail: Trail) -> tuple[SessionRecord, Workspace]:
        """Checks the layers anew, since an operator or a reload may have stepped in."""
        session, workspace = self._pipeline.enter(trail, turn.session)
        self._pipeline.pauses.check(session.agent)
        return session, workspace

    async def _fetch_attachments(
        self, turn: Turn, session: SessionRecord, workspace: Workspace
    ) -> None:
        for number, each in enumerate(turn.attachments):
            if "source" not in each:
                continue
            largest = self._pipeline.current.limits.file_size
            try:
                if each["size"] > largest:
                    each["problem"] = "file_too_large"
                elif not each["source"] or number >= MOST_FILES:
                    each["problem"] = "file_unread"
                else:
                    service = self._chats.named(session.channel)
                    file = File(each["name"], await service.download(each["source"], largest))
                    self._pipeline.sessions.check(
                        session.caller(turn.sender), session.agent, session.id
                    )
                    each["path"] = self._pipeline.files.receive(workspace, file)
            except Refusal as refusal:
                log.warning("a file from %s was not fetched: %s", session.channel, refusal.reason)
                is_too_large = refusal.code == "reply_too_large"
                each["problem"] = "file_too_large" if is_too_large else "file_unread"
            del each["source"]
            self._inbox.save(turn)

    async def _propose(self, turn: Turn, trail: Trail, on_draft: Drafting) -> ModelAnswer:
        session, _ = self._enter(turn, trail)
        *first, last = self._models.of(session.agent)
        for model in first:
            try:
                return await self._ask(model, turn, trail, on_draft)
            except Refusal as refusal:
                if refusal.layer != "external" or refusal.code == "budget_exceeded":
                    raise
                log.warning("%s failed, so its fallback is asked: %s", model.name, refusal.reason)
        return await self._ask(last, turn, trail, on_draft)

    async def _ask(self, model: Model, turn: Turn, trail: Trail, on_draft: Drafting) -> ModelAnswer:
        """Asks one model, and sends less each time that it says the prompt is too long."""
        session, workspace = self._enter(turn, trail)
        budget_owner = BudgetOwner(session.agent, session.account)

        async def summarise(prompt: Prompt) -> str:
            with contextlib.suppress(Refusal):
                summary = await self._models.ask(budget_owner, model, prompt)
                return str(summary.step["content"] or "")
            return ""

        # A quarter of the context is left for the answer.
        given = model.context * BYTES_PER_TOKEN * 3 // 4 if model.context else _USUAL_ROOM
        room = min(given, self._rooms.get((session.id, model.name), given))
        pictures, refused_sizes = self._pictures(turn, workspace), list[int]()
        while True:
            prompt = await self._context.prompt(session, workspace, turn, pictures, room, summarise)
            try:
                answer = await self._models.ask(budget_owner, model, prompt, on_draft)
                break
            except Refusal as refusal:
                size = prompt_size(prompt)
                is_overflow = refusal.code == "context_exceeded"
                has_shrunk = not refused_sizes or size < refused_sizes[-1]
                if is_overflow and has_shrunk and len(refused_sizes) < _MOST_SHRINKINGS:
                    refused_sizes.append(size)
                    room = min(room, size) * 3 // 5
                elif pictures and (is_overflow or _may_be_about_pictures(refusal)):
                    pictures = []
                    for each in turn.attachments:
                        each["is_unseen"] = True
                else:
                    raise
        if refused_sizes:
            if len(self._rooms) >= _MOST_ROOMS:
                self._rooms.clear()
            self._rooms[session.id, model.name] = room
        return answer

    def _pictures(self, turn: Turn, workspace: Workspace) -> list[Json]:
        pictures = []
        for each in turn.attachments:
            if "path" not in each or each.get("is_unseen"):
                continue
            with contextlib.suppress(Refusal):  # the agent may have moved it
                file = self._pipeline.files.received(workspace, each["path"])
                if file.picture_type and len(file.content) > _LARGEST_PICTURE:
                    each["is_unseen"] = True
                elif file.picture_type:
                    data = base64.b64encode(file.content).decode()
                    pictures.append({"type": file.picture_type, "data": data})
        return pictures

    async def _call(self, turn: Turn, session: SessionRecord) -> None:
        """Makes the model's next call as the message's sender. A refusal becomes its result."""
        call = unanswered(turn.steps)[0]
        if self._recorded(turn, session, call) is not None:
            return
        approval = turn.approval if _carries_approval(turn) else None
        arguments = _arguments(call)
        if approval:  # which holds for its own spelling alone
            arguments = jsontext.parse_own(self._pipeline.approvals.get(approval).arguments)
        asked = Call(
            turn.session, call["function"]["name"], arguments, _key(turn), turn.id, approval
        )
        trail = Trail("call", caller=session.caller(turn.sender))
        try:
            with self._pipeline.audit.following(trail):
                result: Json | Refusal = await self._pipeline.call(trail, asked)
        except Refusal as refusal:
            result = refusal
        self._note(turn, session, call, result)

    def _recorded(self, turn: Turn, session: SessionRecord, call: Json) -> Json | Refusal | None:
        """Notes what became of the call before a crash, which no refusal now may hide."""
        result = self._pipeline.journal.recorded(turn.session, _key(turn))
        if result is not None:
            self._note(turn, session, call, result, is_write=True)
        return result

    def _note(
        self,
        turn: Turn,
        session: SessionRecord,
        call: Json,
        result: Json | Refusal,
        *,
        is_write: bool = False,
    ) -> None:
        """Adds the call's result for the model, and its outcome for the person."""
        name, arguments = call["function"]["name"], _arguments(call)
        approvals = self._pipeline.approvals
        toolbox = self._pipeline.toolboxes.get(session.agent)
        tool = toolbox.tools.get(name) if toolbox else None
        code = result.code if isinstance(result, Refusal) else ""
        action = {"tool": name, "arguments": arguments if isinstance(arguments, dict) else {}}
        if turn.approval and _carries_approval(turn):
            if isinstance(result, Refusal):
                approvals.give_up(turn.approval, result.reason)
            self._pipeline.database.catch_up()
            _add_action(turn, approvals.get(turn.approval).action())
        elif code in _WAITING:
            _add_action(turn, action | {"outcome": _WAITING[code]})
        elif code != "already_done" and (tool.is_outward_write if tool else is_write):
            if isinstance(result, Refusal):
                _add_action(turn, action | {"outcome": outcomes.of_error(result)[0], "code": code})
            else:
                _add_action(turn, action | {"outcome": outcomes.of_result(result)[0]})
        body = result.body() if isinstance(result, Refusal) else result
        text = jsontext.canonical(self._pipeline.current.secrets.redact(body))
        if len(text) > LONGEST_RESULT:
            text = text[:LONGEST_RESULT] + " [cut]"
        turn.steps.append({"role": "tool", "tool_call_id": call["id"], "content": text})


def _usable(answer: ModelAnswer) -> Json:
    """Gives the step, or refuses a stopped answer. A call that was cut off could say 10 for 100."""
    step, calls = answer.step, answer.step.get("tool_calls", ())
    if answer.ending == "refused":
        raise Refusal("external", "model_refused", "the model's provider withheld the answer.", 502)
    if answer.ending == "cut_off":
        if calls or not step["content"].strip():
            reason = "the model ran out of output tokens, so none of its last calls was run."
            raise Refusal("external", "cut_off", reason, 502)
        return {key: value for key, value in step.items() if key != "native"} | {"is_cut_off": True}
    if len(calls) > _MOST_CALLS:
        reason = f"the model proposed more than {_MOST_CALLS} calls at once; none was run."
        raise Refusal("session", "too_many_steps", reason, 502)
    return step


def _add_action(turn: Turn, action: Json) -> None:
    """Adds a receipt, in place of any attempt that the model has corrected or only repeated."""

    def is_superseded(earlier: Json) -> bool:
        if earlier.get("code") == "invalid_arguments":
            return bool(earlier["tool"] == action["tool"])
        same = all(earlier[key] == action[key] for key in ("tool", "arguments", "outcome"))
        return same and action["outcome"] not in ("done", "failed")

    turn.actions = [*(each for each in turn.actions if not is_superseded(each)), action]


def _may_be_about_pictures(refusal: Refusal) -> bool:
    """llama.cpp answers 500 for a model without vision, and the others 400."""
    return refusal.code == "bad_completion" or refusal.service_status == 500


def _carries_approval(turn: Turn) -> bool:
    """Whether its next call is the one that an approver has allowed."""
    return turn.approval is not None and len(turn.steps) == 1 and not turn.actions


def _key(turn: Turn) -> str:
    return f"turn {turn.id}, step {len(turn.steps)}"


def _arguments(call: Json) -> Any:
    try:
        return jsontext.with_whole_numbers(jsontext.parse(call["function"]["arguments"]))
    except ValueError:
        return call["function"]["arguments"]  # no schema takes it
