"""The `explain` and `request_access` tools. Neither can grant anything."""

import anyio
import anyio.to_thread

from cerco import Request, UsageError
from cerco.core.host.disk import Disk
from cerco.core.host.text import printable, quoted, say
from cerco.core.policy.loader import access
from cerco.mcp import denials
from cerco.mcp.box import Box
from cerco.mcp.shapes import Explain, Explained, RequestAccess, Requested
from cerco.requests.assessment import assess
from cerco.requests.replies import CARRY_ON, reply_for

_POLL_SECONDS = 0.1


async def explain(box: Box, asked: Explain) -> Explained:
    perimeter, operation, target = await box.perimeter(), asked.operation, asked.target
    _refuse_nul(target)
    disk = Disk()
    judged, decision = access.explain(operation, target, perimeter, disk)
    answer = Explained(decision.allowed, decision.rule, printable(decision.reason))
    if not decision.allowed:
        name = judged.target
        if access.names_a_path(operation, target):
            name = denials.name_for(access.path_from(target, perimeter), perimeter, disk)
        denial = denials.denial_from(operation, name, decision)
        answer.denials, _ = denials.present([denial], perimeter, has_proxy=box.control.has_proxy)
    return answer


async def request_access(box: Box, asked: RequestAccess) -> Requested:
    if asked.id and (asked.operation or asked.target):
        raise UsageError("pass either the id of an earlier request, or an operation and a target.")
    request = await (_look_up(box, asked.id) if asked.id else _submit(box, asked))
    if request is None:
        return Requested("allowed", True, None, "That is already allowed.")
    deadline = anyio.current_time() + asked.wait
    while request.status == "pending" and anyio.current_time() < deadline:
        await anyio.sleep(_POLL_SECONDS)
        request = await _look_up(box, request.id)
    return _answer_for(request)


async def _submit(box: Box, asked: RequestAccess) -> Request | None:
    operation, target, why = asked.operation, asked.target, asked.why.strip()
    if not (operation and target and why):
        raise UsageError(
            "a request needs an operation, a target and a why, which a person reads. "
            "To check an earlier request, pass its id."
        )
    _refuse_nul(target)
    perimeter = await box.perimeter()
    if access.names_a_path(operation, target):
        target = access.path_from(target, perimeter)
    else:
        # Raises for a mistyped host. A refusal would tell the model to give up.
        access.explain(operation, target, perimeter, Disk())
    # The request handler does not count an approval that waits for the next command.
    if assess(perimeter, operation, target).outcome == "allowed":
        return None
    request = await anyio.to_thread.run_sync(
        box.control.request_handler().submit, operation, target, why
    )
    if request and request.status == "pending" and request.times == 1:
        say(f"the agent asks to {operation} {printable(request.target)}. See `cerco requests`")
    return request


async def _look_up(box: Box, identifier: str) -> Request:
    request = await anyio.to_thread.run_sync(box.control.request_handler().look_up, identifier)
    if request is None:
        raise UsageError(f"this sandbox has made no request {quoted(identifier)}.")
    return request


def _answer_for(request: Request) -> Requested:
    words = printable(reply_for(request).words)
    is_granted = request.status == "approved" and request.effect in ("now", "next command")
    if request.effect == "next command":
        words += " It opens once no process is running, and /tmp then starts empty."
    if request.status == "pending":
        words += (
            f" Tell the user, who can run `cerco approve {request.id}` (for one use; with "
            f"--sandbox, until this server ends) or `cerco reject {request.id}` in a terminal. "
            f'For the answer, call request_access with {{"id": "{request.id}", "wait": 30}}.'
        )
    elif is_granted and request.scope == "once" and not request.grant.is_network:
        words += " Your next command or file call uses it up."
    elif request.effect == "next run":
        words += f" This server's sandbox does not have it. {CARRY_ON}"
    return Requested(request.status, is_granted, request.id, words)


def _refuse_nul(target: str) -> None:
    if "\0" in target:
        raise UsageError("the target holds a NUL character. Name a path or a host.")
