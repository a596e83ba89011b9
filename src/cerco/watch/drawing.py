"""The screen of `cerco watch`, as lines of styled text.

Every piece of text becomes part of a line through `_fitted` or `_wrapped`, which make it printable.
None is ever read as markup.
"""

import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from prompt_toolkit.utils import get_cwidth

from cerco.core.host.paths import abbreviate, as_written
from cerco.core.host.text import printable
from cerco.requests.request import details_of, subject_of
from cerco.watch.cursor import WaitingRequest
from cerco.watch.progress import ChangesSoFar
from cerco.watch.sandboxes import TimedDenial, WatchedSandbox

BOLD, DIM, SELECTED = "bold", "fg:ansibrightblack", "reverse"
ALARM, CAUTION = "bold fg:ansired", "fg:ansiyellow"

_LABEL = 13  # columns, before the value of a detail
_LEAST_HEIGHT = 8
_MOST_ROWS = 6  # of the list of requests


class StyledLine(NamedTuple):
    style: str
    text: str


class ViewState(NamedTuple):
    home: str
    waiting: Sequence[WaitingRequest]
    selected: WaitingRequest | None
    sandboxes: Sequence[WatchedSandbox]
    progress: Mapping[str, ChangesSoFar]
    message: StyledLine
    is_ready: bool  # whether a key would answer


class Frame(NamedTuple):
    lines: list[StyledLine]
    is_whole: bool  # whether the selected request's target and warnings are all in it


def draw(scene: ViewState, width: int, height: int) -> Frame:
    if width <= 2 * _LABEL or height < _LEAST_HEIGHT:
        return Frame([StyledLine("", "The window is too small"[:width])], False)
    width -= 1  # some terminals wrap as soon as the last column is written
    top = [StyledLine(BOLD, _title(scene)), StyledLine("", "")]
    message = textwrap.wrap(printable(scene.message.text), width, max_lines=3, placeholder="...")
    bottom = [*(StyledLine(scene.message.style, text) for text in message), _keys(scene)]
    # The message's place is kept free, so that one does not push a request off the screen.
    room = height - len(top) - 4
    requests, needed = _requests(scene, width, room)
    is_whole = needed <= room
    if not is_whole:
        bottom[-1] = StyledLine(
            ALARM, "This request does not fit. Enlarge the window, or press n or q."
        )
    lines = [*top, *requests[:room]]
    lines += _sandboxes(scene, height - len(lines) - len(bottom))
    lines += [StyledLine("", "")] * (height - len(lines) - len(bottom))
    return Frame([StyledLine(s, _fitted(text, width)) for s, text in (*lines, *bottom)], is_whole)


def _title(scene: ViewState) -> str:
    running, waiting = len(scene.sandboxes), len(scene.waiting)
    sandboxes = "1 sandbox is" if running == 1 else f"{running} sandboxes are"
    requests = "1 request waits" if waiting == 1 else f"{waiting} requests wait"
    return f"cerco watch: {sandboxes} running, and {requests}"


def _keys(scene: ViewState) -> StyledLine:
    if scene.selected is None:
        return StyledLine(DIM, "q quit")
    if not scene.is_ready:
        return StyledLine(DIM, "Read the request first...   up/down choose   q quit")
    request, is_running = scene.selected
    once = "o one connection" if request.grant.is_network else "o once"
    keys = [once, "s this sandbox"] if is_running else ["o the next run"]
    keys += ["g for good"] if request.policy_file else []
    return StyledLine(BOLD, "  ".join([*keys, "n reject", "up/down choose", "q quit"]))


def _requests(scene: ViewState, width: int, room: int) -> tuple[list[StyledLine], int]:
    """The lines, and how many of them a person must see before answering."""
    if scene.selected is None:
        return [], 0
    request, is_running = scene.selected
    rows = [("grants", subject_of(request))]
    rows += details_of(request._replace(asked_as=request.target), is_running=is_running)
    details, essential = [], 0
    for label, value in rows:
        style = {"grants": BOLD, "warning": ALARM}.get(label, "")
        if label in ("run", "asked"):
            continue  # the list and the sandboxes say as much
        for number, text in enumerate(_wrapped(value, width - _LABEL)):
            details.append(StyledLine(style, f"  {'' if number else label}".ljust(_LABEL) + text))
        if label in ("grants", "warning", "workspace"):
            essential = len(details)
    most = max(1, min(_MOST_ROWS, room - essential - 3))
    first = max(0, scene.waiting.index(scene.selected) - most + 1)
    listed = [_row(each, scene) for each in scene.waiting[first : first + most]]
    if unlisted := len(scene.waiting) - len(listed):
        listed.append(StyledLine(DIM, f"  and {unlisted} more"))
    return [*listed, StyledLine("", ""), *details, StyledLine("", "")], len(listed) + 1 + essential


def _row(waiting: WaitingRequest, scene: ViewState) -> StyledLine:
    request, is_selected = waiting.request, waiting == scene.selected
    state = "ended" if not waiting.is_running else "blocked" if request.is_automatic else "asks"
    mark = "!" if request.warnings else " "
    target = _short(request.target, "\0", scene.home)
    text = f"{request.id} {_age(request.created):>4}  {state:7} {mark} {request.operation} {target}"
    style = SELECTED if is_selected else "" if waiting.is_running else DIM
    return StyledLine(style, f"{'>' if is_selected else ' '} {text}")


def _sandboxes(scene: ViewState, room: int) -> list[StyledLine]:
    """They share the room. The one whose request is selected comes first."""
    if room <= 0:
        return []
    if not scene.sandboxes:
        return [StyledLine(DIM, "No sandbox is running. Start one with `cerco run -- COMMAND`.")]
    asking = scene.selected.request.run if scene.selected else None
    sandboxes = sorted(scene.sandboxes, key=lambda each: each.run != asking)
    if len(sandboxes) > room:
        titles = [_sandbox(each, scene, 1)[0] for each in sandboxes[: room - 1]]
        return [*titles, StyledLine(DIM, f"and {len(sandboxes) - len(titles)} more sandboxes")]
    blocks = {each.run: _sandbox(each, scene, room) for each in sandboxes}
    # The shortest first, so that what they leave goes to the others.
    for number, sandbox in enumerate(sorted(sandboxes, key=lambda each: len(blocks[each.run]))):
        blocks[sandbox.run] = _sandbox(sandbox, scene, room // (len(sandboxes) - number))
        room -= len(blocks[sandbox.run])
    return [line for block in blocks.values() for line in block]


def _sandbox(sandbox: WatchedSandbox, scene: ViewState, room: int) -> list[StyledLine]:
    progress = scene.progress.get(sandbox.run, ChangesSoFar())
    place = _short(sandbox.workspace, "\0", scene.home) or sandbox.run
    words = (place, _age(sandbox.started), sandbox.agent, sandbox.command or "no command yet")
    review = " (under review)" if progress.is_review else ""
    counts = f"  refused: {sandbox.refused}   changes{review}: {progress.summary or 'none'}"
    held = [
        StyledLine(
            CAUTION, f"  held      {_short(path, sandbox.workspace, scene.home)}: see `cerco diff`"
        )
        for path in progress.held
    ]
    changes = [
        StyledLine(CAUTION, f"  {each.status:9} {each.path} ({each.warning})")
        if each.warning
        else StyledLine("", f"  {each.status:9} {each.path}")
        for each in progress.changes
    ]
    changes, spare = [*held, *changes], max(0, room - 3)
    shown = max(spare - len(changes), (spare + 1) // 2)
    refusals = [_refusal(each, sandbox, scene.home) for each in sandbox.refusals[::-1][:shown]]
    lines = [StyledLine(BOLD, "  ".join(filter(None, words))), StyledLine(DIM, counts), *refusals]
    return [*lines, *changes[: spare - len(refusals)], StyledLine("", "")][:room]


def _refusal(refusal: TimedDenial, sandbox: WatchedSandbox, home: str) -> StyledLine:
    denial, moment = refusal.denial, time.strftime("%H:%M:%S", time.localtime(refusal.time))
    words = denial._replace(suggestion=None) if denial.blocked else denial
    target = _short(denial.target, sandbox.workspace, home)
    return StyledLine(CAUTION, f"  {moment}  {words.describe(target)}")


def _short(target: str, workspace: str, home: str) -> str:
    return as_written(abbreviate(target, workspace, home)) if target.startswith("/") else target


def _age(since: float) -> str:
    seconds = max(0, int(time.time() - since))
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def _fitted(text: str, width: int) -> str:
    """A sandbox chooses the length, so no more is looked at than could be shown."""
    if len(_wrapped(text[: width + 1], width)) == 1 and len(text) <= width:
        return printable(text)
    return _wrapped(text[:width], width - 3)[0] + "..."


def _wrapped(text: str, width: int) -> list[str]:
    """Broken anywhere, and with no space dropped, since a path must be shown exactly."""
    lines, used = [""], 0
    for character in printable(text):
        # One that takes no column could otherwise be piled up without limit.
        columns = max(1, get_cwidth(character))
        if used + columns > width:
            lines.append("")
            used = 0
        lines[-1] += character
        used += columns
    return lines
