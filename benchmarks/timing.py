"""Interleaved timing, and the scratch home that every benchmark runs in."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CERCO = str(Path(sys.executable).with_name("cerco"))


def medians(contenders, rounds):
    """Median seconds of each. They take turns in a shuffled order, so that drift hits all alike."""
    order, shuffle = list(contenders), random.Random(0).shuffle
    times = {name: [] for name in order}
    for _ in range(rounds + 1):
        shuffle(order)
        for name in order:
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def command(*argv, cwd=None):
    def run():
        done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed: {done.stderr.decode()[-300:]}")

    return run


def working(peers):
    """The peers that run on this machine."""
    usable = {}
    for name, run in peers.items():
        try:
            run()
            usable[name] = run
        except Exception as error:
            print(f"  ({name} is left out: {' '.join(str(error).split())[:100]})")
    return usable


class Scoreboard:
    def __init__(self):
        self.misses = []

    def ratios(self, title, times, base, targets):
        print(f"{title}\n  {base:38}{times[base] * 1000:9.2f} ms")
        for name in [name for name in times if name != base]:
            ratio = times[name] / times[base]
            self.row(name, f"{times[name] * 1000:9.2f} ms {ratio:7.2f}x", ratio, targets.get(name))

    def row(self, name, figures, value, most=None, least=None):
        verdict = ""
        if most is not None or least is not None:
            is_met = value <= most if most is not None else value >= least
            verdict = (
                f"  target {most if least is None else least}: {'met' if is_met else 'MISSED'}"
            )
            self.misses += [] if is_met else [name]
        print(f"  {name:38}{figures}{verdict}", flush=True)


@contextlib.contextmanager
def scratch_home():
    """A home with a laptop's clutter and some credential stores. Yields it."""
    with tempfile.TemporaryDirectory(prefix="cerco-bench-", dir="/var/tmp") as folder:
        home = Path(folder)
        clutter = [f"{top}/entry{n}/file" for top in (".", ".config") for n in range(40)]
        for name in (*clutter, ".ssh/key", ".aws/credentials", ".config/gh/hosts.yml", ".netrc"):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text("")
        path = os.environ["PATH"]
        os.environ.clear()
        os.environ.update(HOME=folder, PATH=f"/usr/bin:/bin:{path}", LANG="C.UTF-8")
        yield home
        os.chdir("/")


def repository(path):
    subprocess.run(["git", "init", "-q", path], check=True)
    return path


def descendants(pid):
    """Parents first."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]
