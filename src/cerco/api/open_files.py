"""Room for many sandboxes in one process, whose soft limit on open files is usually 1,024."""

import contextlib
import sys
import threading
import weakref

# An idle sandbox holds about 12 descriptors, its proxy as many again, and each command 4 or more.
_EACH = 64
_sandboxes: "weakref.WeakSet[object]" = weakref.WeakSet()
_counting = threading.Lock()


def make_room_for(sandbox: object) -> None:
    """Call it before the sandbox starts, since hundreds may be starting at once.

    The limit stays as it is while sandboxes take less than half of it, because `select` fails on a
    higher descriptor, and the program around us may use it.
    """
    if sys.platform != "win32":
        import resource

        with _counting:
            _sandboxes.add(sandbox)
            wanted = 2 * _EACH * len(_sandboxes)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if 0 <= soft < wanted:
                wanted = wanted if hard < 0 else min(wanted, hard)
                with contextlib.suppress(OSError, ValueError):  # macOS has a lower bound still
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
