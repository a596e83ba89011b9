import signal

import cerco
from cerco.audit import log as audit
from cerco.watch.progress import ChangeFollower
from cerco.watch.sandboxes import WatchedSandboxes
from desk import wait_until


def test_a_sandbox_is_listed_from_its_start_until_it_is_killed(any_desk):
    desk, sandboxes = any_desk, WatchedSandboxes(str(any_desk.state))
    assert sandboxes.running(()) == []
    process = desk.background("read line", "--no-checkpoint")
    assert wait_until(lambda: "read line" in sandboxes.running(())[0].command)
    assert [each.workspace for each in sandboxes.running(())] == [str(desk.ws)]
    process.send_signal(signal.SIGKILL)
    assert wait_until(lambda: sandboxes.running(()) == [])


def test_refusals_are_followed_across_segments_and_counted_once(here, need, monkeypatch):
    need("bwrap")
    monkeypatch.setattr(audit, "SEGMENT_BYTES", 2000)
    sandboxes = WatchedSandboxes(str(here.state))
    with cerco.Sandbox() as box:
        assert [each.workspace for each in sandboxes.running(())] == [str(here.ws)]
        for number in range(4):
            box.run([need("curl"), "-s", f"http://host-{number}.test/"])
            (followed,) = sandboxes.running(())
        assert WatchedSandboxes(str(here.state)).running(()) == [followed]
    assert len(list((here.state / "log").glob("*.jsonl"))) > 1
    targets = [each.denial.target for each in followed.refusals]
    assert targets == [f"host-{number}.test:80" for number in range(4)]


def test_following_the_changes_leaves_the_undo_whole(desk):
    process = desk.background("rm README; echo x > new; echo done; read line")
    assert process.stdout.readline() == "done\n"
    follower, (sandbox,) = (
        ChangeFollower(str(desk.state)),
        WatchedSandboxes(str(desk.state)).running(()),
    )
    assert wait_until(lambda: follower.follow([sandbox]) or follower.found)
    assert follower.found[sandbox.run].summary == "1 added, 1 deleted"
    process.communicate("\n", 20)
    assert desk.cerco("undo").returncode == 0
    assert [path.name for path in desk.ws.iterdir()] == ["README"]
