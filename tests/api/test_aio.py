"""`AsyncSandbox`."""

import asyncio
from subprocess import PIPE

import pytest

import cerco
from lifelines import await_family, family, is_family_gone


@pytest.fixture
def in_sandbox(here, backend):
    def run(scenario):
        async def main():
            async with asyncio.timeout(30), cerco.AsyncSandbox(backend=backend) as box:
                await scenario(box)

        asyncio.run(main())

    return run


def test_run_takes_the_same_options(in_sandbox):
    async def scenario(box):
        assert (await box.run(["cat"], input="ñ", text=True)).stdout == "ñ"
        assert (await box.run(["sleep", "60"], timeout=0.01)).returncode == 124
        with pytest.raises(cerco.CommandError):
            await box.run(["false"], check=True)
        with pytest.raises(cerco.UsageError):
            await box.run([])

    in_sandbox(scenario)


def test_more_commands_than_an_executor_has_threads_run_at_once(in_sandbox):
    async def scenario(box):
        script = "touch at-$0; until set -- at-*; [ $# = 40 ]; do sleep 0.1; done; echo $0"
        results = await asyncio.gather(*(box.run([script, str(n)], shell=True) for n in range(40)))
        assert [int(result.stdout) for result in results] == list(range(40))

    in_sandbox(scenario)


def test_cancelling_ends_one_command_and_spares_the_sandbox(in_sandbox, here):
    async def scenario(box):
        task = asyncio.create_task(box.run(family("a"), shell=True))
        await asyncio.to_thread(await_family, here, "a")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert is_family_gone(here, "a")
        await box.run(["true"], check=True)

    in_sandbox(scenario)


def test_the_denials_of_a_cancelled_command_come_with_the_next_result(in_sandbox, here):
    async def scenario(box):
        refused = str(here.sibling / "refused")
        task = asyncio.create_task(box.run(f"touch {refused}; {family('a')}", shell=True))
        await asyncio.to_thread(await_family, here, "a")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert refused in [each.target for each in (await box.run(["true"])).denials]
        assert (await box.run(["true"])).denials == []

    in_sandbox(scenario)


def test_process_holds_a_conversation(in_sandbox):
    async def scenario(box):
        process = await box.popen(["cat"], stdin=PIPE, stdout=PIPE)
        process.stdin.write(b"one\n")
        assert await process.stdout.readline() == b"one\n"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.wait(), 0.01)
        with pytest.raises(cerco.UsageError):
            await process.communicate("text")
        assert await process.communicate(bytes(1 << 20)) == (bytes(1 << 20), None)
        assert process.returncode == 0

    in_sandbox(scenario)


def test_closing_ends_processes_and_refuses_more(in_sandbox):
    async def scenario(box):
        process = await box.popen(["sleep", "60"])
        await box.close()
        assert await process.wait() == 137
        with pytest.raises(cerco.SandboxError, match="closed"):
            await box.run(["true"])

    in_sandbox(scenario)


def test_sandbox_starts_with_its_first_command_unless_it_was_closed(here):
    async def main():
        used, unused = cerco.AsyncSandbox(), cerco.AsyncSandbox()
        await asyncio.gather(used.run(["true"], check=True), used.run(["true"], check=True))
        await used.close()
        await unused.close()
        with pytest.raises(cerco.SandboxError, match="closed"):
            await unused.run(["true"])

    asyncio.run(main())
