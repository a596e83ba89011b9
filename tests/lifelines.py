"""Processes that hold a file's lock for as long as they live."""

from desk import is_locked, wait_until


def holder(name):
    """A script that holds `name`.lock. It gives up by itself, should a test fail."""
    return f"flock {name}.lock sleep 120"


def daemon(name):
    """A script that leaves a holder with no parent, group or session in common with it."""
    return (
        f"(setsid sh -c 'trap \"\" TERM HUP INT; {holder(name)} &' </dev/null >/dev/null 2>&1 &); "
        f"while flock -n {name}.lock true; do sleep 0.01; done"
    )


def family(name):
    """A script that starts a daemon, and then waits."""
    return f"{daemon(name + '-daemon')}; {holder(name)}"


def is_alive(desk, name):
    path = desk.ws / f"{name}.lock"
    return path.exists() and is_locked(path)


def await_family(desk, name):
    assert wait_until(lambda: is_alive(desk, name))
    assert is_alive(desk, f"{name}-daemon")


def is_family_gone(desk, name):
    """False, too, if it never started."""
    names = (name, f"{name}-daemon")
    return all((desk.ws / f"{each}.lock").exists() and not is_alive(desk, each) for each in names)
