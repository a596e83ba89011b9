"""What filtering escape sequences costs output on its way to a terminal."""

import os
import subprocess
from functools import partial

from timing import CERCO, medians, repository

MEBIBYTES = 16
LINES = {
    "plain text": "src/package/module.py:120: in test_something, which passed, as it should\n",
    "coloured text": "\x1b[35msrc/a.py\x1b[m:\x1b[32m120\x1b[m: \u2713 a \x1b[1;31mmatch\x1b[m\n",
}


def on_terminal(argv, cwd):
    """The terminal draws nothing, so any real one hides more of the cost."""
    master, slave = os.openpty()
    with subprocess.Popen(argv, cwd=cwd, stdin=slave, stdout=slave, stderr=slave) as process:
        os.close(slave)
        try:
            while os.read(master, 1 << 16):
                pass
        except OSError:  # Linux's way to say that the last writer has gone
            os.close(master)
    if process.returncode:
        raise RuntimeError(f"{argv[0]} failed")


def terminal(board, home):
    workspace = repository(home / "terminal")
    (unfiltered := home / "unfiltered.toml").write_text('ui.terminal = ["all"]')
    (filtered := home / "filtered.toml").write_text("version = 1")
    for kind, line in LINES.items():
        (workspace / "text").write_text(line * ((MEBIBYTES << 20) // len(line)), "utf-8")
        contenders = {
            name: partial(
                on_terminal,
                [CERCO, "run", "--no-checkpoint", "--policy", policy, "--", "cat", "text"],
                workspace,
            )
            for name, policy in (("unfiltered", unfiltered), (kind, filtered))
        }
        title = f"{MEBIBYTES} MiB to a terminal"
        board.ratios(title, medians(contenders, 5), "unfiltered", {kind: 1.25})
