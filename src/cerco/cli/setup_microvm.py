"""`cerco setup microvm`, with its progress display."""

import argparse
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from cerco import terminal
from cerco.api import first_use_proof
from cerco.api.probes.findings import failures_by_rule
from cerco.api.session import Session
from cerco.cli import printing
from cerco.core.host.folders import Host
from cerco.core.host.text import printable
from cerco.errors import BackendError, UsageError

_STEPS = 4


def execute(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise UsageError("the microvm backend needs Linux. `cerco doctor` lists this system's.")
    from cerco.backends.microvm import image, setup

    if arguments.accept_weaker:
        raise UsageError(
            "`cerco setup microvm` takes no --accept-weaker, as it records no acceptance. Give "
            "the flag to each run: cerco run --backend microvm --accept-weaker virtualization"
        )
    if arguments.remove:
        printing.line("Removed the guest's kernel." if setup.remove() else "Nothing to remove.")
        return 0
    if arguments.kernel == "":
        raise UsageError("--kernel is empty. Name the folder of an unpacked kernel package.")
    with _steps() as begin:
        made = setup.prepare(arguments.kernel, begin)
        begin("Proving the backend in the guest")
        failed = failures_by_rule(first_use_proof.prove("microvm", Host.current(), Session))
    if failed:
        raise BackendError(f"these probes failed in the guest: {'; '.join(failed.values())}.")
    printing.line(f"Linux {made.release} is ready in {image.folder()}.")
    flag = " --accept-weaker virtualization" if made.without_kvm else ""
    if made.without_kvm:
        printing.line(f"The machine will be emulated: {made.without_kvm}.")
    printing.line(f"Try: cerco run --backend microvm{flag} -- uname -r")
    return 0


@contextlib.contextmanager
def _steps() -> Iterator[Callable[[str], None]]:
    """A line for each step. On a terminal, the current one counts its seconds."""
    is_terminal, is_over, lock = terminal.can_draw(), threading.Event(), threading.Lock()
    count, current, began = 0, "", 0.0

    def show(end: str) -> None:
        if current and is_terminal:
            terminal.draw(f"{current} ({time.monotonic() - began:.0f} s)")
            print(end=end, file=sys.stderr, flush=True)

    def begin(step: str) -> None:
        nonlocal count, current, began
        with lock:
            show("\n")
            count += 1
            current, began = f"[{count}/{_STEPS}] {printable(step)}", time.monotonic()
            if not is_terminal:
                print(current, file=sys.stderr, flush=True)

    def tick() -> None:
        while not is_over.wait(0.2):
            with lock:
                show("")

    clock = threading.Thread(target=tick, daemon=True)
    clock.start()
    try:
        yield begin
    finally:
        is_over.set()
        clock.join()
        show("\n")
