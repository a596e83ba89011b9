"""`checkpoint()` and `changes()` on real sandboxes."""

import asyncio

import pytest

import cerco
from desk import wait_until
from undo.trees import picture


def test_a_warm_sandbox_returns_to_a_checkpoint_and_carries_on(here, backend):
    here.make_repository()
    with cerco.Sandbox(backend=backend) as box:
        box.run(["touch", "kept"])
        mark, before = box.checkpoint(), picture(here.ws)
        box.run(["sh", "-c", "rm -rf .git *; touch junk"])
        assert cerco.Change("junk", "added", "file", None, False) in list(mark.changes())
        mark.undo()
        assert picture(here.ws) == before
        result = box.run(["git", "status", "--short"], text=True)
        assert (result.stdout, result.denials) == ("?? kept\n", [])


def test_a_single_run_brings_its_changes(here):
    changes = cerco.run(["rm", "README"], checkpoint=True).changes
    assert changes.patch().endswith(b"@@ -1 +0,0 @@\n-hello\n")
    changes.discard()
    assert (here.ws / "README").read_text() == "hello\n"


def test_an_async_sandbox_has_the_same(here):
    async def main():
        async with cerco.AsyncSandbox(review=True) as box:
            await box.run(["touch", "new"])
        return await box.changes()

    changes = asyncio.run(main())
    assert not (here.ws / "new").exists()
    changes.apply()
    assert (here.ws / "new").exists()


CHURN = """
    touch started
    while :; do
        mkdir -p x/y; echo a > x/y/f; chmod 0 x/y; chmod 700 x/y; rm -r x; ln -s "$1" x; rm x
        mkfifo x; rm x; echo b > x; rm x
    done 2> /dev/null
"""


@pytest.mark.lengthy
@pytest.mark.parametrize("flag", ["checkpoint", "review"])
def test_a_command_that_swaps_paths_meanwhile_neither_stalls_nor_misleads(here, flag):
    here.write(here.sibling / "y/f")
    with cerco.Sandbox(**{flag: True}) as box:
        box.popen(["sh", "-c", CHURN, "sh", str(here.sibling)])
        assert wait_until(box.changes)
        patches = [box.changes().patch() for _ in range(100)]
    assert len(set(patches)) > 1
    assert not any(here.canary.encode() in patch for patch in patches)
