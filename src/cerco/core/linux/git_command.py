"""Which git command a process in the sandbox is running, by its command line.

A process can lie about that, so it only ever keeps honest work from going wrong. No protection
rests on it.
"""

from __future__ import annotations

import os

_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")


def command_line_of(pid: int) -> bytes:
    """Returns the first 64 KiB, or nothing if the process has gone."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read(1 << 16)
    except OSError:
        return b""


def git_command_of(pid: int) -> list[str]:
    return git_words(os.fsdecode(command_line_of(pid)).split("\0"))


def parent_of_process(pid: int) -> int:
    """Returns 0 if the process has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def git_words(argv: list[str]) -> list[str]:
    """The arguments from git's subcommand on. The first is empty if there is no subcommand."""
    at = 1 if os.path.basename(argv[0]) == "git" else len(argv)
    while at < len(argv) and argv[at].startswith("-"):
        at += 2 if argv[at] in _OPTIONS_WITH_VALUES else 1
    return argv[at:] or [""]
