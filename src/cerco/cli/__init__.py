"""The `cerco` command."""

from __future__ import annotations

import gc
import os
import sys

from cerco.core.host.bytecode import OwnFinder
from cerco.errors import CercoError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

REFUSED = 125
# These do without argparse, which would add a tenth to their time. Each has its `checkpoint`.
_QUICK_RUNS: dict[tuple[str, ...], bool | None] = {
    ("run",): None,
    ("run", "--no-checkpoint"): False,
}


def main() -> NoReturn:
    gc.set_threshold(100_000)  # start-up makes many objects, and no garbage
    sys.meta_path.insert(0, OwnFinder())
    from cerco.core.host.text import say

    _fill_closed_streams()
    if sys.platform == "win32":
        from cerco.windows_host.console import allow_colours

        allow_colours()
    try:
        status = _dispatch(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except CercoError as error:
        say(str(error))
        status = REFUSED
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    except OSError as error:
        say(f"{error.filename or 'the system refused'}: {error.strerror or error}")
        status = REFUSED
    # Nothing is left to tidy, and the interpreter's own shutdown takes several milliseconds.
    os._exit(status if status < 1 << 31 else status - (1 << 32))  # Windows' codes have 32 bits


def _dispatch(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else 0
    before, command = tuple(arguments[:split]), arguments[split + 1 :]
    _begin_early_start(before)
    if before in _QUICK_RUNS and any(command[:1]):
        from cerco.api.options import Options
        from cerco.cli.run_main import run

        return run(command, Options(checkpoint=_QUICK_RUNS[before]))
    is_quick_exec = len(before) == 2 and before[0] == "exec" and not before[1].startswith("-")
    if is_quick_exec and any(command[:1]) and sys.platform == "linux":
        from cerco.cli.exec_main import run_in_named_sandbox

        return run_in_named_sandbox(before[1], command)
    from cerco.cli.commands import command_named, overview

    name = arguments[0] if arguments else "--help"
    if name == "--version":
        from cerco.version import __version__

        print(f"cerco {__version__}")
        return 0
    if name in ("-h", "--help", "help"):
        print(overview(), file=sys.stdout if arguments else sys.stderr, flush=True)
        return 0 if arguments else REFUSED
    module, parser = command_named(name)
    status: int = module.execute(parser.parse_args(arguments[1:]))
    return status


def _begin_early_start(words: tuple[str, ...]) -> None:
    """The sandbox boots while the rest of Cerco is imported. `words` stand before the command."""
    is_usual_run = words[:1] == ("run",) and not any(each.startswith("--backend") for each in words)
    if sys.platform == "linux" and is_usual_run:
        from cerco.core.linux import early_start

        early_start.begin()


def _fill_closed_streams() -> None:
    """Opens the null device for a closed standard stream, or the next file would become that."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
