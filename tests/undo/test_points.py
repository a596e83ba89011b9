"""Restore points: taken as a run goes on, thinned with age, and returned to."""

import json
import os
import time
from pathlib import Path

import pytest

import cerco
from cerco.undo import point_timer, points
from cerco.undo.points import AFTER_A_LOSS, BY_HAND, TIMED, Point, worth_keeping
from desk import wait_until
from undo.trees import picture

SECOND = 1_000_000_000
COMMIT = "echo work > work; git add work; git commit -qm work; echo draft > draft"


def listed_points(desk):
    return [each["id"] for each in json.loads(desk.cerco("runs", "--json").stdout)[0]["points"]]


def test_work_that_a_run_made_and_then_wrecked_comes_back(here, backend, monkeypatch):
    monkeypatch.setattr(point_timer, "INTERVAL", 0.05)
    monkeypatch.setattr(point_timer, "SHARE_OF_A_CORE", 1)
    here.make_repository()
    with cerco.Sandbox(backend=backend) as box:
        box.run(["sh", "-ec", COMMIT], check=True)
        good = picture(here.ws)

        def has_a_point_of_it():
            found = listed_points(here)
            return found and "nothing has changed" in here.cerco("diff", found[-1]).stderr

        assert wait_until(has_a_point_of_it)
        point = listed_points(here)[-1]
        box.run(["sh", "-c", "rm -rf .git *"])
    assert "deleted  draft" in here.cerco("diff", "--stat", "--to", point).stdout
    assert f"  {point}" in here.cerco("runs").stdout
    wrecked = picture(here.ws)
    assert here.cerco("undo", "--to", point).stdout.startswith(f"Went back to {point}: ")
    assert picture(here.ws) == good
    assert here.git("log", "-1", "--format=%s") == "work"
    here.cerco("undo")
    assert picture(here.ws) == wrecked


@pytest.mark.slow
def test_a_plain_run_takes_a_point_that_outlasts_a_kill(desk):
    desk.make_repository()
    process = desk.background(f"{COMMIT}; read go; rm -rf .git *; echo done; sleep 30")
    assert wait_until(lambda: time.sleep(1) or listed_points(desk))
    good = picture(desk.ws)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"
    process.kill()
    process.communicate()
    assert desk.cerco("undo", "--to", listed_points(desk)[0]).returncode == 0
    assert picture(desk.ws) == good


def test_a_point_by_hand_brings_back_exactly_that_moment(desk):
    desk.make_repository()
    desk.write(".git/index.lock")
    point = json.loads(desk.cerco("checkpoint", "--json").stdout)["id"]
    (desk.ws / ".git/index.lock").unlink()
    original = picture(desk.ws)
    desk.sh("echo agent > README")
    desk.host("sh", "-c", "rm -rf .git; echo mine > mine")
    assert desk.cerco("undo", "--to", point, "README").returncode == 0
    assert "\n  mine\n" in desk.cerco("undo", "--to", point).stderr
    assert picture(desk.ws) == original, "and without the lock that git held"
    assert 'there is no point "0badf00d"' in desk.cerco("undo", "--to", "0badf00d").stderr


def test_a_point_by_hand_joins_a_live_run(desk):
    process = desk.background("echo work > work; echo done; read go; rm work")
    assert process.stdout.readline() == "done\n"
    point = desk.cerco("checkpoint").stdout.split()[-1]
    process.communicate("\n")
    assert listed_points(desk) == [point]
    desk.cerco("undo", "--to", point)
    assert (desk.ws / "work").read_text() == "work\n"


def test_no_point_is_taken_of_an_unchanged_workspace(own_site):
    own_site.write("file")
    tracker = own_site.tracker(checkpoint=None)
    counts = []
    for script in ("true", "echo a > file", "touch file", "rm file"):
        own_site.sh(script)
        tracker.take_point()
        counts.append(len(points.points_of(own_site.store, own_site.store.runs()[0].id)))
    assert counts == [0, 1, 1, 2]


def test_a_point_in_the_background_opens_up_nothing_that_is_closed(site):
    tracker = site.tracker(checkpoint=None)
    site.sh("mkdir shut; touch file; chmod 0 shut file")
    before = [os.stat(site.ws / name).st_ctime_ns for name in ("shut", "file")]
    time.sleep(0.02)
    tracker.take_point()
    assert [os.stat(site.ws / name).st_ctime_ns for name in ("shut", "file")] == before
    assert len(tracker.changes()) == 2


def test_looking_takes_no_more_than_a_fiftieth_of_a_core():
    assert [point_timer.wait_after(cost) for cost in (0.001, 0.4, 3)] == [20, 20, 150]


def test_points_are_thinned_with_age_but_not_the_last_before_a_loss():
    kinds, kept = {100: BY_HAND, 500: AFTER_A_LOSS}, []
    for number in range(day := 86400 // 20):
        now = number * 20 * SECOND
        kept = worth_keeping([*kept, Point(str(number), now, kinds.get(number, TIMED), "")], now)
    numbers = [int(point.id) for point in kept]
    assert {100, 499, *range(day - 15, day)} <= set(numbers)
    assert len(numbers) < 70
    for earlier, later in zip(numbers, numbers[1:], strict=False):  # noqa: RUF007
        assert later - earlier <= 1 + 0.2 * (day - earlier)


def test_a_point_stays_if_the_workspace_stayed_like_that_for_long():
    moments = (0, 20, 40, 3600, 3620)
    kept = worth_keeping([Point(str(n), n * SECOND, TIMED, "") for n in moments], 3620 * SECOND)
    assert [point.id for point in kept] == ["0", "40", "3600", "3620"]


def test_many_checkpoints_leave_few_packs_and_a_record_of_one_size(own_site):
    tracker, marks = own_site.tracker(), []
    (record,) = Path(own_site.store.folder, "runs").iterdir()
    size = record.stat().st_size
    for number in range(150):
        path = own_site.write("file", str(number))
        marks.append(tracker.checkpoint())
    assert len(os.listdir(own_site.store.objects.packs)) <= 25
    assert record.stat().st_size == size
    marks[7].undo()
    assert path.read_text() == "7"


def test_looks_go_on_after_one_that_the_state_folder_refused(monkeypatch):
    monkeypatch.setattr(point_timer, "INTERVAL", 0.01)
    looks = []

    def look():
        looks.append(None)
        raise cerco.SandboxError("cannot create the state folder")

    paced = point_timer.PointTimer(look)
    try:
        assert wait_until(lambda: len(looks) > 1)
    finally:
        paced.stop()
