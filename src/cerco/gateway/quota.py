"""How much disk sessions take. It is measured now and then, so a session can overshoot."""

import asyncio
import os
import subprocess
from collections.abc import Mapping, Sequence

from cerco.core.host.files import BY_DESCRIPTOR, split_descriptor


async def oversized(folders: Mapping[str, Sequence[str]], limit: int) -> list[str]:
    """The sessions whose folders together take more than `limit` bytes."""
    if not folders:
        return []
    # `du` follows no link, copes with any depth, and leaves the interpreter to the calls.
    paths = [path for each in folders.values() for path in each]
    done = await asyncio.to_thread(
        subprocess.run,
        ["/usr/bin/du", "-sk", "--", *paths],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={},
        pass_fds=[split_descriptor(path)[0] for path in paths if path.startswith(BY_DESCRIPTOR)],
    )

    def size(path: str) -> int:
        before, found, _ = done.stdout.partition(b"\t%b\n" % os.fsencode(path))
        return int(before.rpartition(b"\n")[2]) << 10 if found else 0

    return [session for session, each in folders.items() if sum(map(size, each)) > limit]
