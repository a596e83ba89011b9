import time

from hypothesis import given, settings
from hypothesis import strategies as st
from prompt_toolkit.utils import get_cwidth

from cerco.core.denials import Denial
from cerco.requests.request import Request
from cerco.undo.change import Change
from cerco.watch.cursor import WaitingRequest
from cerco.watch.drawing import StyledLine, ViewState, draw
from cerco.watch.progress import ChangesSoFar
from cerco.watch.sandboxes import TimedDenial, WatchedSandbox

TEXT = st.text("a /\n\x1b\x9b\u202e\u0301界", max_size=150)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(TEXT, st.integers(1, 130), st.integers(1, 50), st.integers(0, 12), st.integers(0, 12))
def test_any_text_fits_any_window_and_a_whole_request_shows_its_whole_target(
    text, width, height, requests, running
):
    runs = [f"20300101-000000-{number:08}" for number in range(running)]
    fields = ("write", f"/{text}END", text, text, ("A WARNING",), f"/{text}", "run", text, "", None)
    waiting = [
        WaitingRequest(Request(f"{n:08}", *fields, True, 0, 0), True) for n in range(requests)
    ]
    refusal = TimedDenial(
        time.time(), Denial("file", "write", f"/{text}", text, True, 1, text, text)
    )
    sandboxes = [WatchedSandbox(run, f"/{text}", text, text, (refusal,) * 3, 3) for run in runs]
    progress = dict.fromkeys(runs, ChangesSoFar("", (Change(text, "added", "file", None, False),)))
    selected = waiting[-1] if waiting else None
    scene = ViewState("/home", waiting, selected, sandboxes, progress, StyledLine("", text), True)
    lines, is_whole = draw(scene, width, height)
    assert len(lines) <= height
    assert all(line.text.isprintable() and get_cwidth(line.text) <= width for line in lines)
    if selected and is_whole:
        shown = "".join(line.text for line in lines).replace(" ", "")
        assert "ENDwarningAWARNINGworkspace" in shown
