from cerco.requests.request import Request
from cerco.watch.cursor import READING_SECONDS, RequestCursor, WaitingRequest

LATER = READING_SECONDS + 1


def waiting(name, *, why="needed", is_running=True, created=0):
    fields = (name, "write", f"/{name}", why, f"/{name}", (), "/ws", "run", "", "", None, True)
    return WaitingRequest(Request(*fields, created, 1e12), is_running)


def resting_on(*requests):
    """A cursor whose first request has been on the screen since the time 0."""
    cursor = RequestCursor()
    cursor.update(requests)
    cursor.note_drawn(0, is_whole=True)
    assert (cursor.is_ready(READING_SECONDS / 2), cursor.is_ready(LATER)) == (False, True)
    return cursor


def test_a_request_that_takes_anothers_row_does_not_take_the_cursor():
    cursor = resting_on(waiting("read", created=5))
    cursor.update([waiting("older"), waiting("read", created=5)])
    assert (cursor.selected.request.id, cursor.is_ready(LATER)) == ("read", True)


def test_one_that_slides_under_the_cursor_must_be_drawn_and_then_read():
    cursor = resting_on(waiting("read"), waiting("next", created=1))
    cursor.update([waiting("next", created=1)])
    assert not cursor.is_ready(LATER)
    cursor.note_drawn(LATER, is_whole=True)
    assert (cursor.is_ready(LATER), cursor.is_ready(2 * LATER)) == (False, True)


def test_the_cursor_leaves_a_blocked_host_for_a_request_unless_the_person_chose_it():
    blocked, asked = waiting("blocked", why=""), waiting("asked", created=1)
    left, chosen = resting_on(blocked), resting_on(blocked)
    chosen.move(1)
    for cursor in (left, chosen):
        cursor.update([blocked, asked])
    assert (left.selected, left.is_ready(LATER)) == (asked, False)
    assert (chosen.selected, chosen.is_ready(LATER)) == (blocked, True)


def test_a_request_whose_text_changes_must_be_read_again():
    cursor = resting_on(waiting("host", why=""))
    cursor.update([waiting("host")])
    assert not cursor.is_ready(LATER)
