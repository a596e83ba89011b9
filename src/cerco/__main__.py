"""`python -m cerco`."""

import os
import sys

if __name__ == "__main__":
    # `-m` searches the current folder first, and an agent may have left modules there.
    if not sys.flags.safe_path and sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from cerco.cli import main

    main()
