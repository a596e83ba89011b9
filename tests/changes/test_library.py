"""`checkpoint()` and `changes()` on real sandboxes."""

import asyncio

import cerco
from changes.trees import picture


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


def test_an_async_sandbox_has_the_same(overlay, here):
    async def main():
        async with cerco.AsyncSandbox(review=True) as box:
            await box.run(["touch", "new"])
        return await box.changes()

    changes = asyncio.run(main())
    assert not (here.ws / "new").exists()
    changes.apply()
    assert (here.ws / "new").exists()
