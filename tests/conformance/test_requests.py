"""Requests from real sandboxes."""

import asyncio
import json

import pytest

import cerco
from desk import wait_until
from servers import serving

ASK = "cerco request write ../other --why 'to build' --wait 20s"


@pytest.fixture
def on(desk, backend):
    desk.backend = backend
    return desk


def pending(desk):
    found = []

    def look():
        found[:] = json.loads(desk.cerco("requests", "--json").stdout)
        return found

    assert wait_until(look, 10)
    return found[0]["id"]


def write(box, path):
    return box.run(["sh", "-c", 'echo x > "$0"', path]).returncode == 0


@pytest.mark.lengthy
def test_approval_reaches_the_running_command_and_no_later_run(bubblewrap_desk):
    desk = bubblewrap_desk
    asking = desk.background(f"echo kept > /tmp/mine; {ASK} && cat /tmp/mine > ../other/first")
    assert "now" in desk.cerco("approve", pending(desk)).stdout
    asking.communicate(timeout=20)
    assert (desk.sibling / "first").read_text() == "kept\n"
    desk.sh("touch ../other/second")
    assert not (desk.sibling / "second").exists()


@pytest.mark.lengthy
def test_without_mounts_an_approval_under_cerco_run_serves_the_next_run_only(landlock_desk):
    desk = landlock_desk
    asking = desk.background(ASK)
    assert "next run" in desk.cerco("approve", pending(desk)).stdout
    assert "next run" in asking.communicate(timeout=20)[0]
    assert asking.returncode == 0
    desk.sh("touch ../other/first ../beside")
    desk.sh("touch ../other/second")
    assert sorted(path.name for path in desk.sibling.iterdir()) == ["first", "notes.txt"]
    assert not (desk.sibling.parent / "beside").exists()


@pytest.mark.lengthy
def test_sandbox_cannot_answer_its_own_request(on):
    on.sh(f"{ASK} --wait 0")
    identifier = pending(on)
    script = f"""
        for command in requests 'approve {identifier}' 'reject {identifier}'; do
            cerco $command; echo $?
        done
        env -u CERCO_SANDBOX cerco approve {identifier}; echo $?
    """
    assert on.sh(script).stdout.split() == ["125"] * 4
    assert pending(on) == identifier


@pytest.mark.lengthy
def test_saved_approval_lasts(on):
    asking = on.background(ASK)
    result = on.cerco("approve", pending(on), "--save")
    assert result.returncode == 0, result.stderr
    assert asking.wait(20) == 0
    assert "to build" in (on.ws / "cerco.toml").read_text()
    assert on.sh("touch ../other/new").returncode == 0


@pytest.mark.lengthy
def test_saved_approval_outlasts_a_busy_neighbour(on):
    on.sh(f"{ASK} --wait 0")
    neighbour = on.background("read line")
    assert "Added to" in on.cerco("approve", pending(on), "--save").stdout
    neighbour.communicate("\n", 20)
    assert [on.sh("touch ../other/new").returncode for _ in range(2)] == [0, 0]


@pytest.mark.lengthy
def test_approval_is_saved_at_once_when_nothing_runs(desk):
    desk.sh(f"{ASK} --wait 0")
    assert "Added to files.write" in desk.cerco("approve", pending(desk), "--save").stdout
    assert desk.sh("touch ../other/new").returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize(("answer", "output"), [("approve", "hello"), ("reject", "")])
def test_ask_flag_holds_a_connection_for_a_person(bubblewrap_desk, need, answer, output):
    desk = bubblewrap_desk
    policy = desk.write(desk.root / "p.toml", '[network]\nhosts = { "svc.test" = "127.0.0.1" }')
    with serving() as server:
        fetch = f"{need('curl')} -sf http://svc.test:{server.port}/"
        waiting = desk.background(fetch, "--ask", "--policy", policy)
        assert desk.cerco(answer, pending(desk)).returncode == 0
        assert waiting.communicate(timeout=20)[0] == output


def test_garbage_on_the_pipe_does_not_stop_a_request(on):
    flood = '{ head -c 300000 /dev/urandom; yes {} | head -9999; } > "$CERCO_SHARED/requests"'
    result = on.sh(f"{flood}; {ASK} --wait 0")
    assert (result.returncode, pending(on) in result.stdout) == (1, True)


@pytest.mark.lengthy
@pytest.mark.parametrize(("scope", "lasts"), [(True, False), ("sandbox", True)])
def test_file_grant_lasts_for_the_next_command_or_the_sandbox(here, backend, scope, lasts):
    policy, seen = cerco.Policy(extends=["strict"]), []

    def on_request(request):
        seen.append((request.target, request.why, request.agent))
        return scope

    with cerco.Sandbox(policy, backend=backend, on_request=on_request, agent="builder") as box:
        assert not write(box, here.sibling / "new")
        result = box.run(f"{ASK} && touch ../other/at-once", shell=True, text=True)
        assert "approved" in result.stdout
        assert (here.sibling / "at-once").exists() == (backend != "landlock")
        assert write(box, here.sibling / "new")
        assert write(box, here.sibling / "newer") == lasts
        box.run(["touch", here.sibling.parent / "beside"])
    assert not (here.sibling.parent / "beside").exists()
    assert seen == [(str(here.sibling), "to build", "builder")]


def test_async_callback_runs_on_the_callers_loop(here):
    async def main():
        loop = asyncio.get_running_loop()

        async def on_request(_):
            return asyncio.get_running_loop() is loop

        with pytest.raises(cerco.UsageError, match="AsyncSandbox"):
            cerco.Sandbox(on_request=on_request)
        async with cerco.AsyncSandbox(on_request=on_request) as box:
            return await box.run(ASK, shell=True)

    assert asyncio.run(main()).returncode == 0


def with_network(backend, **options):
    hosts = dict.fromkeys(("svc.test", "other.test"), "127.0.0.1")
    policy = cerco.Policy(network={"allow": ["other.test"], "hosts": hosts})
    weaker = ["network"] if backend == "landlock" else []
    return cerco.Sandbox(policy, backend=backend, accept_weaker=weaker, **options)


def test_network_grant_applies_at_once(here, backend, need):
    with serving() as server, with_network(backend, on_request=lambda _: "sandbox") as box:
        url = f"http://svc.test:{server.port}/"
        fetch = f"{need('curl')} -sf {url}"
        script = f"! {fetch} && cerco request connect {url} --why docs >&2 && {fetch}"
        result = box.run(script, shell=True, timeout=20)
    assert (result.stdout, len(server.seen)) == (b"hello", 1), result.stderr


def test_blocked_connection_waits_for_its_own_answer(here, backend, need):
    answers = iter([True, False])
    options = {"ask": True, "on_request": lambda _: next(answers)}
    with serving() as server, with_network(backend, **options) as box:
        fetch = [need("curl"), "-sf", f"http://svc.test:{server.port}/"]
        assert [box.run(fetch, timeout=20).stdout for _ in range(2)] == [b"hello", b""]


def ask_and_go_on(box, desk, path):
    """The new request's id."""
    path.mkdir(exist_ok=True)
    box.run(["cerco", "request", "write", path, "--why", "to build", "--wait", "0"])
    listed = json.loads(desk.cerco("requests", "--json").stdout)
    return next(each["id"] for each in listed if each["target"] == str(path))


@pytest.mark.lengthy
def test_without_mounts_a_grant_waits_for_the_running_processes(here):
    first, second = here.root / "first", here.root / "second"
    with cerco.Sandbox(backend="landlock") as box:
        waiting = [ask_and_go_on(box, here, path) for path in (first, second)]
        for identifier, path in zip(waiting, (first, second), strict=True):
            with box.popen(["cat"], stdin=-1):
                assert here.cerco("approve", identifier, "--sandbox").returncode == 0
                assert box.run(["touch", path / "new"]).returncode != 0
            assert box.run(["touch", path / "new"]).returncode == 0
        assert len(list((here.state / "runs").iterdir())) == 1


@pytest.mark.lengthy
def test_approval_left_for_the_next_sandbox_serves_one_command(here, backend):
    with cerco.Sandbox(backend=backend) as box:
        identifier = ask_and_go_on(box, here, here.sibling)
    here.cerco("approve", identifier, "--once")
    with cerco.Sandbox(backend=backend) as box:
        assert [box.run(["mkdir", f"../other/{name}"]).returncode for name in "ab"] == [0, 1]


def test_grant_waits_while_the_policy_cannot_be_read(here, backend):
    policy = here.write(here.root / "p.toml", "version = 1")
    with cerco.Sandbox(policy, backend=backend) as box:
        asked = ask_and_go_on(box, here, here.sibling)
        policy.write_text("[broken")
        here.cerco("approve", asked, "--sandbox")
        with pytest.raises(cerco.PolicyError):
            box.run(["true"])
        policy.write_text("version = 1")
        assert box.run(["touch", "../other/new"]).returncode == 0
