"""What explaining refusals adds to everyday work, by default and in `learn`."""

import io
import os
import subprocess
import tarfile
from functools import partial
from itertools import count
from unittest import mock

import cerco
from cerco.api.launch import Launch
from timing import medians, repository

FILES = 10_000
SOURCE = '#include <stdio.h>\n#include <stdlib.h>\nint f{0}(void) {{ return puts("{0}"); }}\n'
# Each with the target for the default, and the rounds that it needs for a steady median.
WORK = {
    "git status": ("git status --short", 1.1, 15),
    "grep -r": ("grep -rc needle tree > /dev/null || test $? = 1", 1.1, 7),
    "a compile": ("cd c && cc -c *.c", 1.1, 5),
    "unpacking 10,000 files": ("mkdir out/{0} && cd out/{0} && tar xf ../../tree.tar", 1.3, 5),
}


def project(path):
    workspace = repository(path)
    with tarfile.open(workspace / "tree.tar", "w") as archive:
        for number in range(FILES):
            entry = tarfile.TarInfo(f"tree/folder{number // 20}/file{number}.js")
            content = os.urandom(2000).hex().encode()
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    for folder in ("c", "out"):
        (workspace / folder).mkdir()
    for number in range(10):
        (workspace / f"c/unit{number}.c").write_text(SOURCE.format(number))
    (workspace / ".gitignore").write_text("out\n*.tar\n*.o\n")
    commit = "git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm first"
    subprocess.run(
        f"tar xf tree.tar && git add . && {commit}", shell=True, cwd=workspace, check=True
    )
    return workspace


def explaining(board, home, backends=("bubblewrap", "landlock")):
    """The base is the same sandbox with no observer, which no option gives."""
    workspace, numbers = project(home / "explaining"), count()
    for backend in backends:
        start = partial(cerco.Sandbox, workspace=workspace, backend=backend, checkpoint=False)
        for title, (script, target, rounds) in WORK.items():
            with (
                mock.patch.object(Launch, "_observation", lambda _: None),
                # Under landlock, loopback and terminals are served by the observer's listener.
                mock.patch("cerco.core.linux.emulation.plan.obstacle", lambda _: "it is unwatched"),
            ):
                unwatched = start()
            with unwatched, start() as default, start(mode="learn") as learning:

                def run(box, script=script):
                    box.run(script.format(next(numbers)), shell=True, check=True)

                boxes = {"unwatched": unwatched, "default": default, "learn": learning}
                times = medians({name: partial(run, box) for name, box in boxes.items()}, rounds)
            board.ratios(f"{title}, {backend}", times, "unwatched", {"default": target})
            subprocess.run("rm -rf out/*", shell=True, cwd=workspace, check=True)
