"""Checkpoints and reviews, as whole `cerco run` commands: each scans the workspace twice."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time

import cerco
from timing import CERCO, command, medians

CHECKPOINT = (CERCO, "run", "--checkpoint", "--", "true")
REVIEW = (CERCO, "run", "--review", "--", "true")
FILES_IN_A_FOLDER = 10


def changes(board, home, counts=(10_000, 100_000)):
    for count in counts:
        scratch = home / f"changes-{count}"
        workspace, empty = source_tree(scratch / "tree", count), scratch / "empty"
        empty.mkdir()
        first_checkpoint(board, home, workspace, count)
        repeat(board, workspace, count)
        contenders = {
            "an empty workspace": command(*REVIEW, cwd=empty),
            f"{count:,} files": command(*REVIEW, cwd=workspace),
        }
        times = medians(contenders, 15)
        board.ratios("A run under --review", times, "an empty workspace", dict.fromkeys(times, 1.2))
        shutil.rmtree(scratch)
    large_file(board, home)


def source_tree(path, count):
    """Every file differs. Their sizes are log-normal: a median of 3 KB, and a mean of 8 KB."""
    chance = random.Random(0)
    for number in range(count):
        folder = number // FILES_IN_A_FOLDER
        file = path / f"package{folder // 30}/module{folder % 30}/file{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(chance.randbytes(int(chance.lognormvariate(8, 1.4))))
    return path


def first_checkpoint(board, home, workspace, count):
    """Nothing is deleted between rounds: ext4 is slow to reuse inodes, which would slow `cp`."""
    times = {"cp -a": [], "cerco run --checkpoint": []}
    store = home / ".local/state/cerco/changes"
    for number in range(3):
        if store.exists():
            store.rename(workspace.with_name(f"store{number}"))
        copy = command("cp", "-a", workspace, workspace.with_name(f"copy{number}"))
        for each, run in zip(
            times.values(), (copy, command(*CHECKPOINT, cwd=workspace)), strict=True
        ):
            os.sync()
            start = time.perf_counter()
            run()
            each.append(time.perf_counter() - start)
    os.sync()
    middle = {name: statistics.median(each) for name, each in times.items()}
    board.ratios(f"First checkpoint, {count:,} files", middle, "cp -a", dict.fromkeys(times, 1.5))


def repeat(board, workspace, count):
    find = ("find", "-printf", r"%s %C@\n")
    contenders = {
        "find": lambda: subprocess.run(find, cwd=workspace, stdout=subprocess.DEVNULL, check=True),
        "start-up": command(CERCO, "run", "--workspace", ".", "--", "true", cwd=workspace),
        "checkpoint": command(*CHECKPOINT, cwd=workspace),
    }
    with cerco.Sandbox(workspace=workspace) as box:
        times = medians(contenders | {"Sandbox.checkpoint": box.checkpoint}, 15)
    name = "cerco run --checkpoint, less start-up"
    compared = {each: times[each] for each in ("find", "Sandbox.checkpoint")}
    compared[name] = times["checkpoint"] - times["start-up"]
    title = f"Repeat, {count:,} files (start-up: {times['start-up'] * 1000:.0f} ms)"
    board.ratios(title, compared, "find", dict.fromkeys(compared, 3))


def large_file(board, home):
    print("Peak memory of a checkpoint, a diff and an undo")
    peaks = []
    for mebibytes in (8, 1024):
        workspace = home / f"file-{mebibytes}"
        workspace.mkdir()
        with (workspace / "data").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(mebibytes))
        steps = ((*CHECKPOINT[:-1], "rm", "data"), (CERCO, "diff", "--stat"), (CERCO, "undo"))
        peaks.append(max(peak_megabytes(argv, workspace) for argv in steps))
        most = 1.1 * peaks[0] if peaks[1:] else None
        board.row(
            f"a file of {mebibytes} MiB", f"{peaks[-1]:9.1f} MB", peaks[-1], most and round(most, 1)
        )
        shutil.rmtree(workspace)


def peak_megabytes(argv, cwd):
    """Through a small parent, since a process's peak starts at that of the one that forked it."""
    done = subprocess.run(
        [sys.executable, "-IS", "-c", PEAK, *argv], cwd=cwd, capture_output=True, check=True
    )
    return int(done.stdout.split()[-1]) * 1024 / 1e6


PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""
