"""Named sandboxes: `cerco exec` against `cerco run`, and a soak."""

import contextlib
import json
import os
import random
import select
import signal
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import CERCO, command, descendants, medians, repository

SANDBOXES, COMMANDS, KILLED, WAVES = 50, 10_000, 8, 10
# A background server, a counter in /tmp, and then commands that end in different ways.
FIRST = "sleep 3600 & echo 0 > ${TMPDIR:-/tmp}/count; echo $CERCO_SANDBOX $TMPDIR"
COUNT = "cd ${TMPDIR:-/tmp}; read n < count; echo $((n + 1)) | tee count; "
ENDINGS = {"": 0, "exit 3": 3, "kill -9 $$": 137, "(sleep 0.05 &)": 0, "cat >&2": 0}


def cerco(*args, **options):
    return subprocess.run([CERCO, *args], capture_output=True, text=True, timeout=300, **options)


def named(board, home):
    workspace = repository(home / "named")
    cerco("start", "bench", cwd=workspace, check=True)
    try:
        contenders = {
            "cerco run": command(CERCO, "run", "--", "true", cwd=workspace),
            "cerco exec": command(CERCO, "exec", "bench", "--", "true", cwd=workspace),
        }
        board.ratios("A named sandbox", medians(contenders, 100), "cerco run", {"cerco exec": 1})
    finally:
        cerco("stop", "bench")


class Box:
    def __init__(self, number, home):
        self.name, self.count, self.is_killed = f"soak{number}", 0, False
        self.failures, self._random = [], random.Random(number)
        workspace = repository(home / self.name)
        if number % 2:
            (workspace / "cerco.toml").write_text('process = { memory = "256MiB", processes = 64 }')
        backend = "landlock" if number % 5 == 4 else "bubblewrap"
        cerco("start", self.name, "--backend", backend, "--idle", "20m", cwd=workspace, check=True)
        self.run, *self.scratch = cerco("exec", self.name, "--", "sh", "-c", FIRST).stdout.split()

    def work(self, commands):
        for _ in range(commands):
            ending, status = self._random.choice(list(ENDINGS.items()))
            done = cerco("exec", self.name, "--", "sh", "-c", COUNT + ending, input="in\n")
            if (done.returncode, done.stdout) == (status, f"{self.count + 1}\n"):
                self.count += 1
            elif self.is_killed:
                return
            else:
                self.failures.append(done)
                return


def soak(board, home):
    print(f"Soak: {COMMANDS:,} commands in {SANDBOXES} sandboxes, {KILLED} killed on the way")
    chance = random.Random(0)
    with ThreadPoolExecutor(SANDBOXES) as pool, contextlib.ExitStack() as stack:
        stack.callback(cerco, "stop", *(f"soak{number}" for number in range(SANDBOXES)))
        boxes = list(pool.map(lambda number: Box(number, home), range(SANDBOXES)))
        statuses = {each["name"]: each for each in json.loads(cerco("ps", "--json").stdout)}
        keepers = {box: statuses[box.name]["pid"] for box in boxes}
        # The keeper, its init and the server, by descriptors that no reused number can fool.
        handles = [os.pidfd_open(p) for pid in keepers.values() for p in (pid, *descendants(pid))]
        doomed, readings = chance.sample(boxes, KILLED), []
        survivors = [box for box in boxes if box not in doomed]
        each_wave = -(-COMMANDS // (WAVES * len(survivors)))
        for wave in range(WAVES):
            running = [pool.submit(box.work, each_wave) for box in boxes if not box.is_killed]
            for box in doomed[wave::WAVES]:
                time.sleep(chance.uniform(0, 3))
                box.is_killed = True
                os.kill(chance.choice([keepers[box], descendants(keepers[box])[1]]), signal.SIGKILL)
            for future in running:
                future.result()
            time.sleep(1)
            readings.append([holdings(keepers[box]) for box in survivors])
        listed = {each["name"] for each in json.loads(cerco("ps", "--json").stdout)}
    cerco("run", "--", "true", cwd=home / "soak0", check=True)  # a start finishes crashed runs

    failures = [failure for box in survivors for failure in box.failures]
    for failure in failures[:3]:
        print(f"  {failure}")
    done = sum(box.count for box in survivors)
    board.row("commands done by the survivors", f"{done:9}", done, least=COMMANDS)
    # The first waves warm the allocator up.
    (first_mb, first_fds, first_pids), (mb, fds, pids) = (
        [statistics.mean(column) for column in zip(*readings[wave], strict=True)]
        for wave in (1, -1)
    )
    for name, count in (
        ("failed among them", len(failures)),
        ("wrongly listed or missing in ps", len(listed ^ {box.name for box in survivors})),
        ("descriptors gained, each", fds - first_fds),
        ("processes gained, each", pids - first_pids),
        ("processes left at the end", sum(map(is_alive, handles))),
        ("folders and cgroups left", len(leftovers(home, boxes))),
    ):
        board.row(name, f"{count:9.3g}", count, 0)
    board.row(
        "memory of each, last wave to second",
        f"{mb:6.1f} MB {mb / first_mb:7.3f}x",
        mb / first_mb,
        1.03,
    )


def holdings(keeper):
    """Resident megabytes, descriptors and processes. Only root can count the init's descriptors."""
    pids = [keeper, *descendants(keeper)]
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    fds = sum(
        len(os.listdir(path)) for pid in pids if os.access(path := f"/proc/{pid}/fd", os.R_OK)
    )
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, fds, len(pids)


def is_alive(handle):
    poll = select.poll()
    poll.register(handle, select.POLLIN)
    return not poll.poll(5000)


def leftovers(home, boxes):
    state, runs = home / ".local/state/cerco", tuple(f"cerco-{box.run}" for box in boxes)
    cgroups = [
        path for path in Path("/sys/fs/cgroup").glob("**/cerco-*") if path.name.startswith(runs)
    ]
    scratch = [path for box in boxes for path in box.scratch if os.path.exists(path)]
    return [*state.glob("runs/*"), *state.glob("sandboxes/*"), *cgroups, *scratch]
