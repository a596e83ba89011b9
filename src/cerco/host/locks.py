"""Advisory locks on whole files, which last no longer than the process that holds them."""

import sys

if sys.platform == "win32":
    from cerco.host.windows.locking import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock
else:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock

__all__ = ["LOCK_EX", "LOCK_NB", "LOCK_SH", "LOCK_UN", "flock"]
