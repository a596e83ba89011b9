"""Exit statuses, and how long ending a command may take."""

from __future__ import annotations

TIMEOUT_STATUS = 124
KILLED_STATUS = 137
# How long a command gets to tidy up after SIGTERM or SIGHUP, before it is killed.
GRACE_SECONDS = 3
# How long a killed command gets to be reported dead, before the whole sandbox is ended.
KILL_SECONDS = 5
# In place of a program's name, it stands for `file_worker`.
FILE_WORKER = "cerco:files"
LAST_WORDS_BYTES = 1 << 15  # of a failed command's output, in which to look for hidden paths


def exit_status(number: int) -> int:
    """An "exited" event's number, as a shell would give it."""
    return number if number >= 0 else 128 - number
