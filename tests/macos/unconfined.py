"""The seatbelt backend's launcher on Linux, with nothing in the place of sandbox-exec.

It shows how commands are started and ended, and is the launcher that must fail the first-use proof.
It shows nothing about confinement. A variable stands in for the mark that a profile would carry.
"""

import functools

from cerco.api import first_use_proof
from cerco.backends.macos import client, seatbelt

SUPERVISOR = (
    client.LOAD_CERCO
    + """
def has_mark(pid, mark):
    try:
        with open(f"/proc/{pid}/environ", "rb") as variables:
            return f" {mark} ".encode() in variables.read()
    except OSError:
        return False
serve.main(has_mark)
"""
)


def prefix(plan, places, tag):
    return ["/usr/bin/env", f"TEST_MARKS= {' '.join(places.marks)} "]


def install(setattr=setattr, *, skips_proof=True):
    setattr(client, "PROGRAM", SUPERVISOR)
    setattr(seatbelt, "examine", functools.partial(str, "nothing"))
    setattr(seatbelt, "BACKEND", seatbelt.BACKEND._replace(examine=seatbelt.examine))
    setattr(seatbelt.SeatbeltPlan, "command_prefix", prefix)
    if skips_proof:
        setattr(first_use_proof, "require", lambda *_: None)


def launcher(desk, *, skips_proof=True):
    """Makes the desk's `cerco` command use it."""
    tests = __file__.rsplit("/", 2)[0]
    script = f"""\
        import sys
        sys.path.append({tests!r})
        from macos import unconfined
        unconfined.install(skips_proof={skips_proof})
        if __name__ == "__main__":
            from cerco.cli import main
            main()
    """
    path = desk.write(desk.root / "launch.py", script)
    desk.account, desk.backend = desk.account._replace(launcher=str(path)), "seatbelt"
    return desk
