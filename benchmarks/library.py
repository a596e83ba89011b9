"""What a harness pays for: a disposable sandbox's start and fork, and `files.read`."""

import itertools
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import cerco
from timing import command, medians, working

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from images import busybox_layer, write_layout

TRUE = ["/bin/sh", "-c", ""]


def files(board, home):
    (workspace := home / "files").mkdir()
    for backend in ("bubblewrap", "landlock"):
        with cerco.Sandbox(workspace=workspace, backend=backend) as box:
            box.files.write("small", b"x" * 1000)
            contenders = {
                "a warm command": partial(box.run, ["true"], check=True),
                "files.read, 1 kB": partial(box.files.read, "small"),
                "files.write, 1 kB": partial(box.files.write, "small", b"x" * 1000),
            }
            times = medians(contenders, 300)
        board.ratios(f"Files, {backend}", times, "a warm command", {"files.read, 1 kB": 2})


def disposable(board, home):
    empty, large = home / "nothing", home / "large"
    empty.mkdir()
    for number in range(10_000):
        (folder := large / str(number % 100) / str(number)).mkdir(parents=True)
        for name in "abcdefghij":
            (folder / name).write_text(name)
    image = write_layout(home / "layout", [busybox_layer(shutil.which("busybox"))])

    def start(**options):
        with cerco.Sandbox(**options) as box:
            box.run(TRUE, check=True)

    def fork():
        with origin.fork() as other:
            other.run(TRUE, check=True)

    with cerco.Sandbox(workspace=large, disposable=True) as origin:
        origin.run("for n in 1 2 3 4 5; do echo > $n/$n/a; done", shell=True, check=True)
        contenders = {
            "a cold start, empty": lambda: start(workspace=empty),
            "disposable, empty": lambda: start(workspace=empty, disposable=True),
            "disposable, 100,000 files": lambda: start(workspace=large, disposable=True),
            "disposable, a cached image": lambda: start(
                workspace=empty, disposable=True, image=image
            ),
            "a fork, five changes": fork,
        }
        contenders["disposable, a cached image"]()
        times = medians(contenders | working({"crun": crun(home)}), 40)
    targets = dict.fromkeys(contenders, 1.5) | {"a fork, five changes": 2}
    board.ratios("Disposable sandboxes", times, "a cold start, empty", targets)

    def copy_and_start():
        subprocess.run(["cp", "-a", large, copy := home / f"copy-{next(copies)}"], check=True)
        start(workspace=copy, checkpoint=False)

    copies, name = itertools.count(), "disposable, 100,000 files"
    times = medians({"cp -a and a cold start": copy_and_start, name: contenders[name]}, 2)
    board.ratios("Disposable sandboxes, against a copy", times, "cp -a and a cold start", {})


def crun(home):
    """A container on the same root, read-only, with no workspace and no network."""
    (root,) = home.glob(".local/state/cerco/images/roots/*/root")
    shutil.copytree(root, home / "bundle/rootfs", symlinks=True)
    if shutil.which("crun"):
        subprocess.run(["crun", "spec", "--rootless"], cwd=home / "bundle", check=True)
        config = json.loads((home / "bundle/config.json").read_text())
        config["process"] |= {"args": TRUE, "terminal": False}
        (home / "bundle/config.json").write_text(json.dumps(config))
    options = [f"--root={home}/crun", "--cgroup-manager=disabled"]
    return command("crun", *options, "run", "bench", cwd=home / "bundle")
