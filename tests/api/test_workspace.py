"""A workspace that the host swaps under a running sandbox."""

import shutil

import pytest

import cerco
from desk import wait_until

SWAPS = {
    "removed": shutil.rmtree,
    "moved": lambda folder: folder.rename(folder.with_name("old")),
    "its parent moved": lambda folder: folder.parent.rename(folder.parent.with_name("old")),
}


@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
def test_a_replaced_workspace_ends_the_sandbox_with_the_reason(here, box, swap, is_busy):
    box.run("sleep 120 >/dev/null 2>&1 &" if is_busy else "true", shell=True, check=True)
    SWAPS[swap](here.ws)
    here.write("fresh")

    def refusal():
        try:
            box.run(["true"])
        except cerco.SandboxError as error:
            return f"its workspace, {here.ws}, was replaced" in str(error)

    assert wait_until(refusal)
    box.close()
    assert [path.name for path in here.ws.iterdir()] == ["fresh"]


def test_a_workspace_whose_content_is_replaced_goes_on(here, box):
    box.run(["touch", "a"], check=True)
    for path in here.ws.iterdir():
        path.unlink()
    here.write("fresh")
    assert box.run("touch b; ls", shell=True, text=True).stdout == "b\nfresh\n"
