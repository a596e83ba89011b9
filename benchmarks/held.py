"""Git's protections: the window before a repair, and the cost of the supervisor."""

import statistics
import subprocess

import cerco
from timing import repository

PLANT = """
import os, sys, time
for number in range(30):
    os.makedirs(folder := f"{sys.argv[1]}/{number}/a/b/.git")
    time.sleep(0.002 * (number % 2))
    with open(f"{folder}/config", "w") as file:
        file.write("[core]\\nfsmonitor = x\\n")
    written = time.perf_counter()
    while os.path.exists(f"{folder}/config") and "fsmonitor" in open(f"{folder}/config").read():
        time.sleep(0.0005)
    print(time.perf_counter() - written)
"""
CHURN = """
import os, time
names = [f"churn{number}" for number in range(2000)]
for name in names:
    open(name, "w").close()
began = time.perf_counter()
for name in names:
    os.unlink(name)
print((time.perf_counter() - began) / len(names))
"""


def git(board, home):
    workspace = repository(home / "git")
    print("A bad config in a new nested repository, until it is gone")
    for backend in ("bubblewrap", "landlock"):
        argv = ["python3", "-c", PLANT, backend]
        result = cerco.run(argv, workspace=workspace, backend=backend, check=True)
        windows = [float(line) * 1000 for line in result.stdout.split()]
        figures = f"{statistics.median(windows):9.2f} ms, at most {max(windows):.1f}"
        board.row(backend, figures, max(windows), 50)
    argv = ["python3", "-c", CHURN]
    with cerco.Sandbox(workspace=workspace, checkpoint=False) as box:
        pairs = [
            (box.run(argv).stdout, subprocess.check_output(argv, cwd=workspace)) for _ in range(7)
        ]
    inside, outside = (
        statistics.median(map(float, side)) * 1e6 for side in zip(*pairs, strict=True)
    )
    print("Removing a file in a repository")
    board.row("outside", f"{outside:9.1f} µs", outside)
    board.row("inside", f"{inside:9.1f} µs", inside)
