"""What a harness pays for: `files.read` beside a warm command."""

import argparse
import sys

import cerco
from timing import Scoreboard, medians, scratch_home


def reading(board, workspace, backend, rounds):
    with cerco.Sandbox(workspace=workspace, backend=backend) as box:
        box.files.write("small", b"x" * 1000)
        contenders = {
            "a warm command": lambda: box.run(["true"], check=True),
            "files.read, 1 kB": lambda: box.files.read("small"),
            "files.write, 1 kB": lambda: box.files.write("small", b"x" * 1000),
        }
        times = medians(contenders, rounds)
    board.ratios(backend, times, "a warm command", {"files.read, 1 kB": 2})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    arguments, board = parser.parse_args(), Scoreboard()
    with scratch_home() as home:
        (workspace := home / "project").mkdir()
        for backend in ("bubblewrap", "landlock"):
            reading(board, workspace, backend, arguments.rounds)
    return bool(board.misses)


if __name__ == "__main__":
    sys.exit(main())
