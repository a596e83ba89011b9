"""Which git command a process in the sandbox is running, by its command line.

A process can lie about that, so it only ever keeps honest work from going wrong. No protection
rests on it.
"""

import os

_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")


def git_command_of(pid: int) -> list[str]:
    """As `git_words`; also if the process has gone."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return git_words(os.fsdecode(file.read()).split("\0"))
    except OSError:
        return [""]


def git_words(argv: list[str]) -> list[str]:
    """From git's command on. The first is empty if there is none."""
    at = 1 if os.path.basename(argv[0]) == "git" else len(argv)
    while at < len(argv) and argv[at].startswith("-"):
        at += 2 if argv[at] in _OPTIONS_WITH_VALUES else 1
    return argv[at:] or [""]
