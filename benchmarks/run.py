"""Measure Cerco against its targets. Exits 1 if one is missed. See docs/architecture.md."""

import argparse
import os
import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import cerco
import peers
from changes import changes, undo, undo_memory
from cluster import cluster
from explaining import explaining
from gateway import gateway
from held import git
from library import disposable, files
from microvm import microvm
from named import named, soak
from network import network
from terminal import terminal
from timing import (
    CERCO,
    Scoreboard,
    command,
    descendants,
    medians,
    repository,
    scratch_home,
    working,
)

BARE_BUBBLEWRAP = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc /bin/true"
TRUE = ["/bin/true"]


def warm(board, home):
    workspace = repository(home / "warm")
    with (
        cerco.Sandbox(workspace=workspace) as box,
        cerco.Sandbox(workspace=workspace, backend="landlock") as fallback,
    ):
        contenders = {
            "subprocess.run": lambda: subprocess.run(TRUE, capture_output=True, check=True),
            "Sandbox.run": lambda: box.run(TRUE, check=True),
            "Sandbox.run, landlock": lambda: fallback.run(TRUE, check=True),
        }
        times = medians(contenders, 1000)
    board.ratios("Warm run", times, "subprocess.run", dict.fromkeys(contenders, 1.2))
    # Apart, because they fork this process, and the page faults that follow slow their neighbours.
    if others := working(peers.library_peers(workspace)):
        times = medians({"subprocess.run": contenders["subprocess.run"], **others}, 200)
        board.ratios("Warm run, peers", times, "subprocess.run", {})


def cold(board, home):
    workspace = repository(home / "cold")
    contenders = {
        "bare bubblewrap": command(*BARE_BUBBLEWRAP.split()),
        "cerco.run": lambda: cerco.run(TRUE, workspace=workspace, check=True),
        "cerco.run, no checkpoint": lambda: cerco.run(
            TRUE, workspace=workspace, checkpoint=False, check=True
        ),
        "cerco.run, landlock": lambda: cerco.run(
            TRUE, workspace=workspace, backend="landlock", check=True
        ),
    }
    times = medians(contenders | working(peers.cold_peers(workspace)), 100)
    targets = dict.fromkeys(contenders, 6) | {"cerco.run, no checkpoint": 3}
    board.ratios("Cold run", times, "bare bubblewrap", targets)


def command_line(board, home):
    plain, configured = repository(home / "plain"), repository(home / "configured")
    command(CERCO, "init", cwd=configured)()
    contenders = {
        "python -c pass": command(sys.executable, "-c", "pass"),
        "cerco run": command(CERCO, "run", "--", "true", cwd=plain),
        "cerco run --no-checkpoint": command(
            CERCO, "run", "--no-checkpoint", "--", "true", cwd=plain
        ),
        "cerco run, after init": command(CERCO, "run", "--", "true", cwd=configured),
        "cerco run, landlock": command(
            CERCO, "run", "--backend", "landlock", "--", "true", cwd=plain
        ),
    }
    times = medians(contenders | working(peers.command_line_peers(plain)), 40)
    targets = dict.fromkeys(contenders, 8) | {"cerco run --no-checkpoint": 4}
    board.ratios("Command line", times, "python -c pass", targets)
    if "srt" in times:
        share = times["cerco run"] / times["srt"]
        board.row("cerco run, against srt", f"{share:20.2f}x", share, 0.25)


def mounts(board, home):
    """A start must grow no faster than the number of paths that it protects or hides."""
    empty, nested, hidden = (repository(home / name) for name in ("empty", "nested", "hidden"))
    for number in range(300):
        data = nested / f".git/modules/m{number}"
        for folder in ("objects", "refs", "hooks"):
            (data / folder).mkdir(parents=True)
        (data / "HEAD").write_text("ref: refs/heads/main\n")
        (data / "config").write_text(f"[core]\nworktree = ../../../m{number}\n")
        (nested / f"m{number}").mkdir()
        (nested / f"m{number}/.git").write_text(f"gitdir: ../.git/modules/m{number}\n")
    for number in range(5000):
        (folder := hidden / f"{number % 10}/{number}").mkdir(parents=True)
        (folder / ".env").touch()

    def start(workspace, *flags):
        return command(CERCO, "run", "--no-checkpoint", *flags, "--", "true", cwd=workspace)

    contenders = {
        "empty": start(empty),
        "300 submodules": start(nested),
        "500 glob matches": start(hidden, "--deny", "0/**/.env"),
        "5,000 glob matches": start(hidden, "--deny", "**/.env"),
    }
    board.ratios("Many mounts", medians(contenders, 9), "empty", {"300 submodules": 2})


def work(board, home):
    workspace = project(home / "work")
    for title, argv in (
        ("Compile", ["make", "-sB"]),
        ("Test suite", [sys.executable, "-m", "unittest", "-q", "test_files"]),
    ):
        inside = command(CERCO, "run", "--", *argv, cwd=workspace)
        times = medians({"outside": command(*argv, cwd=workspace), "inside": inside}, 9)
        board.ratios(f"{title}, start-up included", times, "outside", {"inside": 1.05})


def project(path):
    """C sources, and a test suite that makes many files and processes."""
    workspace = repository(path)
    headers = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string", "math"))
    for unit in range(60):
        body = (
            "double f{0}_{1}(int n) {{ double s = 0; while (n--) s += sin(n * {1}); return s; }}\n"
        )
        (workspace / f"u{unit}.c").write_text(
            headers + "".join(body.format(unit, n) for n in range(20))
        )
    (workspace / "Makefile").write_text("CFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    (workspace / "test_files.py").write_text(FILE_HEAVY_TESTS)
    return workspace


FILE_HEAVY_TESTS = """
import json, pathlib, subprocess, sys, tempfile, unittest

class Files(unittest.TestCase):
    def check(self):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for number in range(20):
                path = pathlib.Path(folder, f"{number}.json")
                path.write_text(json.dumps(list(range(500))))
                self.assertEqual(len(json.loads(path.read_text())), 500)
            subprocess.run([sys.executable, "-c", "import json"], check=True)

for number in range(150):
    setattr(Files, f"test_{number}", Files.check)
"""


def learn(board, home):
    workspace, calls = project(home / "learn"), 50_000
    loop = f"import os\nfor _ in range({calls}): os.close(os.open('/usr/include/stdio.h', 0))"
    for backend in ("bubblewrap", "landlock"):
        with (
            cerco.Sandbox(workspace=workspace, backend=backend) as plain,
            cerco.Sandbox(workspace=workspace, backend=backend, mode="learn") as watched,
        ):
            argv = [sys.executable, "-c", loop]
            boxes = {"enforce": plain, "learn": watched}
            times = medians(
                {name: partial(box.run, argv, check=True) for name, box in boxes.items()}, 3
            )
        print(f"Learn mode, {backend}")
        each = (times["learn"] - times["enforce"]) / calls * 1e6
        board.row("added to an observed call", f"{each:9.1f} us", each, 60)
        inside = (CERCO, "run", "--backend", backend, "--mode", "learn", "--", "make", "-sB")
        builds = {
            "outside": command("make", "-sB", cwd=workspace),
            "learn": command(*inside, cwd=workspace),
        }
        board.ratios("A compile", medians(builds, 3), "outside", {"learn": 1.5})


def large_repository(board, home):
    empty, large = repository(home / "empty"), repository(home / "large")
    for folder in (large / f"package{n // 100}/module{n % 100}" for n in range(3000)):
        folder.mkdir(parents=True)
        for number in range(100):
            os.mknod(folder / f"file{number}.py")
    os.sync()
    contenders = {
        name: lambda path=path: cerco.run(TRUE, workspace=path, check=True, checkpoint=False)
        for name, path in (("empty", empty), ("300,000 files", large))
    }
    board.ratios("Start in a repository", medians(contenders, 60), "empty", {"300,000 files": 1.2})


def memory(board, home):
    print("Memory of an idle sandbox's processes")
    workspace = repository(home / "memory")
    for backend in ("bubblewrap", "landlock"):
        with cerco.Sandbox(workspace=workspace, backend=backend) as box:
            box.run(TRUE, check=True)
            pids = descendants(os.getpid())
            resident, own = (sum(megabytes(pid, key) for pid in pids) for key in ("Rss:", "Pss:"))
        # Under landlock the init is a fork of its parent, so "resident" counts most pages twice.
        figures = f"{own:9.1f} MB proportional, {resident:.1f} MB resident"
        board.row(backend, figures, resident if backend == "bubblewrap" else own, 15)


def megabytes(pid, key):
    """The init cannot be traced, so for other users than root only its resident size shows."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except PermissionError:
        lines, key = Path(f"/proc/{pid}/status").read_text().splitlines(), "VmRSS:"
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


MEASURES = {
    each.__name__: each
    for each in (
        warm,
        cold,
        command_line,
        work,
        mounts,
        explaining,
        learn,
        large_repository,
        memory,
        network,
        terminal,
        named,
        soak,
        disposable,
        files,
        undo,
        undo_memory,
        changes,
        git,
        gateway,
        cluster,
        microvm,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="*", help=f"default: all of {', '.join(MEASURES)}")
    chosen = parser.parse_args().measure or list(MEASURES)
    if unknown := set(chosen) - set(MEASURES):
        parser.error(f"unknown: {', '.join(unknown)}")
    system = f"{platform.platform()}, {os.cpu_count()} cores"
    print(f"{system}, Python {platform.python_version()}, uid {os.getuid()}")
    board = Scoreboard()
    with scratch_home() as home:
        for name in chosen:
            MEASURES[name](board, home)
    return bool(board.misses)


if __name__ == "__main__":
    sys.exit(main())
