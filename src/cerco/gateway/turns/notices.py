"""What the gateway adds to a reply in its own words: receipts, and whatever went wrong."""

from cerco.core.policy.limits import shown_size
from cerco.gateway import outcomes
from cerco.gateway.config.folder import Config
from cerco.gateway.config.wording import Wording
from cerco.gateway.files import plain_name
from cerco.gateway.turns.inbox import NEW, Turn

_EXPLAINED = ("model_refused", "context_exceeded", "budget_exceeded", "agent_paused", "restored")


def notice_for(config: Config, agent: str, turn: Turn, *, has_files: bool) -> str | None:
    say = config.wording(agent)
    receipts = [outcomes.receipt(config, agent, action, say) for action in turn.actions]
    lines = [*_about_files(config, turn, say), *_about_the_answer(turn, say, has_files), *receipts]
    return "\n".join(lines) or None


def _about_files(config: Config, turn: Turn, say: Wording) -> list[str]:
    limit = shown_size(config.settings.limits.file_size)
    lines = [
        say(each["problem"], name=plain_name(each["name"]), limit=limit)
        for each in turn.attachments
        if "problem" in each
    ]
    is_unseen = any(each.get("is_unseen") for each in turn.attachments)
    return [*lines, say("pictures_unseen")] if is_unseen and not turn.refusal else lines


def _about_the_answer(turn: Turn, say: Wording, has_files: bool) -> list[str]:
    if turn.refusal is None:
        if turn.reply is None:
            return [say("new")] if turn.text == NEW else []
        if turn.steps and turn.steps[-1].get("is_cut_off"):
            return [say("cut_off")]
        if turn.reply.strip() or turn.actions or has_files:
            return []
    refusal = turn.refusal or {}
    code = refusal["denied"]["code"] if refusal else ""
    # Whoever is asked to try again would, and so would repeat what has been done.
    if turn.actions:
        cause = [say(code, **refusal)] if code in ("budget_exceeded", "restored") else []
        return [*cause, say("unfinished")]
    if _ran_commands(turn) and code != "restored":
        return [say("unfinished_commands")]
    return [say(code, **refusal) if code in _EXPLAINED else say("unanswered")]


def _ran_commands(turn: Turn) -> bool:
    """The gateway cannot tell what they did, if their sandbox has a network."""
    calls = (call for step in turn.steps for call in step.get("tool_calls", ()))
    return any(call["function"]["name"] == "run" for call in calls)
