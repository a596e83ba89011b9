"""The hard links that tools make do not lead a command into a store, or another repository."""

import os

import pytest

LAYOUTS = {
    "pnpm": ("node_modules/.pnpm/a@1/node_modules/a", "package.json"),
    "bun": ("web/node_modules/@scope/a", "package.json"),
    "uv": ("api/.venv/lib/python3.12/site-packages/a-1.dist-info", "METADATA"),
    "conda": (".pixi/envs/default/lib", "liba.so"),
}


def install(d, folder, name):
    stored = d.write(d.root / "store" / folder / name, "good\n")
    stored.chmod(0o750)
    (d.ws / folder).mkdir(parents=True, exist_ok=True)
    os.link(stored, d.ws / folder / name)
    return stored


def test_edit_of_an_installed_file_stays_in_the_workspace(any_desk):
    d = any_desk
    d.write(".pixi/envs/default/conda-meta/history", "")
    stored = {"/".join(place): install(d, *place) for place in LAYOUTS.values()}
    result = d.sh("\n".join(f"echo bad >> {path}" for path in stored))
    assert result.stderr == ""
    for path, original in stored.items():
        assert original.read_text() == "good\n"
        assert (d.ws / path).read_text() == "good\nbad\n"
        assert (d.ws / path).stat().st_mode == original.stat().st_mode


def test_a_large_copy_is_announced_and_made_once(desk):
    os.truncate(install(desk, *LAYOUTS["pnpm"]), 3_000_000)
    assert "copying 3 MB of hard-linked files in node_modules" in desk.sh("true").stderr
    assert desk.sh("true").stderr == ""


def test_a_part_that_was_read_only_is_copied_once_it_is_writable(desk):
    folder, name = LAYOUTS["pnpm"]
    stored = install(desk, folder, name)
    desk.sh("true", "--read", folder)
    desk.sh(f"echo bad >> {folder}/{name}")
    assert (desk.ws / folder / name).read_text() == "good\nbad\n"
    assert stored.read_text() == "good\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("tool", ["pnpm", "bun", "uv"])
def test_later_install_on_the_host_is_copied_too(desk, tool):
    folder, name = LAYOUTS[tool]
    install(desk, folder, name)
    desk.sh("true")
    later = folder.replace("/a", "/b")
    stored = install(desk, later, name)
    desk.sh(f"echo bad >> {later}/{name}")
    assert stored.read_text() == "good\n"


def test_other_links_are_left_as_they_are(desk):
    """Those of the person's own making, those within the packages, and those that are read-only."""
    install(desk, "data", "shared.csv")
    tool = desk.write("node_modules/.pnpm/a@1/tool")
    os.link(tool, tool.with_name("same"))
    install(desk, *LAYOUTS["uv"])
    assert desk.sh("true", "--read", "api").stderr == ""
    for path in ("data/shared.csv", tool, "/".join(LAYOUTS["uv"])):
        assert (desk.ws / path).stat().st_nlink == 2


def test_run_is_refused_if_the_copies_do_not_fit(desk):
    stored = install(desk, *LAYOUTS["pnpm"])
    room = os.statvfs(desk.ws)
    os.truncate(stored, room.f_bavail * room.f_frsize)  # a hole, which takes no space
    refused = desk.cerco("run", "--", "true")
    assert refused.returncode == 125
    assert "--read node_modules" in refused.stderr
    assert desk.sh("true", "--read", "node_modules").returncode == 0
