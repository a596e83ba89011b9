"""The threads that do an event loop's blocking work."""

import threading

import pytest

from cerco.api import threads
from desk import PATIENCE, wait_until


@pytest.mark.lengthy
def test_a_thread_is_used_again_and_ends_when_no_work_comes():
    used = [threads.in_thread(threading.current_thread).result(PATIENCE) for _ in range(100)]
    assert len(set(used)) < 100
    assert wait_until(lambda: not any(each.is_alive() for each in used))


@pytest.mark.lengthy
def test_no_work_is_lost_to_a_thread_that_is_just_ending(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    for number in range(300):
        assert threads.in_thread(number.__neg__).result(PATIENCE) == -number
    with pytest.raises(ZeroDivisionError):
        threads.in_thread(lambda: 1 / 0).result(PATIENCE)
