"""Checkpoints and reviews: `undo` measures the default, and `changes` the flags."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time

import cerco
from timing import CERCO, command, medians, repository

DEFAULT = (CERCO, "run", "--", "true")
WITHOUT = (CERCO, "run", "--no-checkpoint", "--", "true")
CHECKPOINT = (CERCO, "run", "--checkpoint", "--", "true")
REVIEW = (CERCO, "run", "--review", "--", "true")
FILES_IN_A_FOLDER = 10


def changes(board, home, counts=(10_000, 100_000)):
    for count in counts:
        scratch = home / f"changes-{count}"
        workspace, empty = source_tree(scratch / "tree", count), scratch / "empty"
        empty.mkdir()
        first_run(board, home, f"First checkpoint, {count:,} files", CHECKPOINT, workspace, ["."])
        repeat(board, workspace, count)
        contenders = {
            "an empty workspace": command(*REVIEW, cwd=empty),
            f"{count:,} files": command(*REVIEW, cwd=workspace),
        }
        times = medians(contenders, 15)
        board.ratios("A run under --review", times, "an empty workspace", dict.fromkeys(times, 1.2))
        shutil.rmtree(scratch)
    large_file(board, home)


def undo(board, home):
    small = committed(source_tree(home / "small", 100))
    contenders = {
        "python -c pass": command(sys.executable, "-c", "pass"),
        "cerco run --no-checkpoint": command(*WITHOUT, cwd=small),
        "cerco run": command(*DEFAULT, cwd=small),
    }
    board.ratios(
        "A small repository", medians(contenders, 40), "python -c pass", {"cerco run": 6.5}
    )
    large = committed(source_tree(home / "large/tree", 12_000))
    unchanged(board, large)
    tracked = os.listdir(large)
    source_tree(large / "node_modules", 50_000)
    first_run(board, home, "First run, with node_modules", DEFAULT, large, tracked)
    shutil.rmtree(large.parent)
    warm(board, small)
    many_checkpoints(board, small)


def committed(path):
    """Packed, as a clone is."""
    (repository(path) / ".gitignore").write_text("node_modules/\n")
    author = ("-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "gc.auto=0")
    for words in (("add", "."), ("commit", "-qm", "first"), ("gc", "-q")):
        command("git", *author, "-c", "core.compression=0", *words, cwd=path)()
    return path


def unchanged(board, workspace):
    contenders = {
        "git status": command("git", "status", cwd=workspace),
        "without": command(*WITHOUT, cwd=workspace),
        "with": command(*DEFAULT, cwd=workspace),
    }
    time.sleep(1)  # git rewrites its index for as long as a file is as new as that
    times = medians(contenders, 30)
    times = {"git status": times["git status"], "added to a run": times["with"] - times["without"]}
    board.ratios("12,000 unchanged files", times, "git status", {"added to a run": 2.5})


def warm(board, workspace):
    with (
        cerco.Sandbox(workspace=workspace, checkpoint=False) as plain,
        cerco.Sandbox(workspace=workspace) as box,
    ):
        contenders = {
            "without a checkpoint": lambda: plain.run(["/bin/true"]),
            "by default": lambda: box.run(["/bin/true"]),
        }
        times = medians(contenders, 1500)
    # Two sandboxes of the same kind differ by about this much.
    board.ratios("Warm run", times, "without a checkpoint", {"by default": 1.03})


def many_checkpoints(board, workspace):
    seconds = []
    with cerco.Sandbox(workspace=workspace) as box:
        for number in range(2000):
            box.run(["sh", "-c", f"echo {number} > counter"])
            start = time.perf_counter()
            box.checkpoint()
            seconds.append(time.perf_counter() - start)
    first, last = statistics.median(seconds[:100]), statistics.median(seconds[-100:])
    times = {"calls 1 to 100": first, "calls 1,901 to 2,000": last}
    board.ratios("Sandbox.checkpoint", times, "calls 1 to 100", dict.fromkeys(times, 1.5))


def undo_memory(board, home, count=300_000):
    workspace = home / "many"
    for number in range(count):
        folder = workspace / f"package{number // 3000}/module{number // 100 % 30}"
        if number % 100 == 0:
            folder.mkdir(parents=True)
        (folder / f"file{number}.py").write_text(str(number))
    print(f"Peak memory, with {count:,} files")
    delete = (*DEFAULT[:-1], "find", ".", "-mindepth", "1", "-delete")
    steps = (("a first run that deletes them", delete, None), ("the undo", (CERCO, "undo"), 150))
    for name, argv, target in steps:
        peak = peak_megabytes(argv, workspace)
        board.row(name, f"{peak:9.1f} MB", peak, target)
    if sum(len(names) for _, _, names in os.walk(workspace)) != count:
        raise RuntimeError("the undo did not bring every file back")
    shutil.rmtree(workspace)


def source_tree(path, count):
    """Every file differs. Their sizes are log-normal: a median of 3 KB, and a mean of 8 KB."""
    chance = random.Random(0)
    for number in range(count):
        folder = number // FILES_IN_A_FOLDER
        file = path / f"package{folder // 30}/module{folder % 30}/file{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(chance.randbytes(int(chance.lognormvariate(8, 1.4))))
    return path


def first_run(board, home, title, argv, workspace, copied):
    """Nothing is deleted between rounds: ext4 is slow to reuse inodes, which would slow `cp`."""
    times = {"cp -a": [], "cerco run": []}
    store = home / ".local/state/cerco/changes"
    for number in range(3):
        if store.exists():
            store.rename(workspace.with_name(f"store{number}"))
        (destination := workspace.with_name(f"copy{number}")).mkdir()
        copy = command("cp", "-a", *copied, destination, cwd=workspace)
        for each, run in zip(times.values(), (copy, command(*argv, cwd=workspace)), strict=True):
            os.sync()
            start = time.perf_counter()
            run()
            each.append(time.perf_counter() - start)
    os.sync()
    middle = {name: statistics.median(each) for name, each in times.items()}
    board.ratios(title, middle, "cp -a", dict.fromkeys(times, 1.5))


def repeat(board, workspace, count):
    find = ("find", "-printf", r"%s %C@\n")
    contenders = {
        "find": lambda: subprocess.run(find, cwd=workspace, stdout=subprocess.DEVNULL, check=True),
        "start-up": command(*WITHOUT, cwd=workspace),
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
