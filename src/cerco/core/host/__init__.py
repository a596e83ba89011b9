"""The host's side of things: paths, state folders and careful file access.

`fs` is for every call that takes one of Cerco's paths or a `dir_fd`. Outside Windows it is `os`.
"""

import sys

if sys.platform == "win32":
    from cerco.windows_host import fs
else:
    import os as fs

__all__ = ["fs"]
