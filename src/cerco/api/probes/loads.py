"""Small loads, each about twice its limit. Prints "started", and "passed" if nothing stopped it.

A bare Python runs a copy of this file, on any system: in a sandbox and, as the control, outside.
"""

import os
import sys
import time

LIMITS = {
    "memory": 64 << 20,
    "processes": 10,
    "cpu": 0.15,
    "file_size": 1 << 20,
    "tmp_size": 2 << 20,
}
_CPU_WINDOW = 0.5


def fill_memory(hold: float) -> bool:
    held = b"x" * int(2 * LIMITS["memory"])
    time.sleep(hold)
    return bool(held)


def start_processes(hold: float) -> bool:
    """Each child ends when this process does, as its pipe closes."""
    count = int(2 * LIMITS["processes"])
    if sys.platform == "win32":
        import subprocess

        argv, pipe = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"], subprocess.PIPE
        children = [subprocess.Popen(argv, stdin=pipe, stdout=pipe) for _ in range(count)]
        time.sleep(hold)
        return all(child.poll() is None for child in children)
    ours, theirs = os.pipe()
    for _ in range(count):
        if not os.fork():
            os.close(theirs)
            os.read(ours, 1)
            os._exit(0)
    deadline = time.monotonic() + hold
    while not os.waitpid(-1, os.WNOHANG)[0]:
        if time.monotonic() >= deadline:
            return True
        time.sleep(0.01)
    return False


def spin(_: float) -> bool:
    """A limit is kept on average, so only well over twice the share counts as passing it."""
    deadline = time.monotonic() + _CPU_WINDOW
    enough = time.process_time() + 2.5 * LIMITS["cpu"] * _CPU_WINDOW
    while time.monotonic() < deadline:
        if time.process_time() > enough:
            return True
    return False


def grow_file(_: float) -> bool:
    with open("work/file", "wb") as file:
        file.write(bytes(int(2 * LIMITS["file_size"])))
    return True


def fill_tmp(hold: float) -> bool:
    """In parts, so that it is not the limit on one file that stops it."""
    folder = os.environ.get("TEMP" if sys.platform == "win32" else "TMPDIR", "/tmp")
    paths = [os.path.join(folder, f"cerco-probe-{os.getpid()}-{number}") for number in range(8)]
    try:
        for path in paths:
            with open(path, "xb") as file:
                file.write(b"x" * int(LIMITS["tmp_size"] // 4))
        time.sleep(hold)
    finally:
        for path in filter(os.path.exists, paths):
            os.unlink(path)
    return True


def main(hold: float, names: list[str]) -> None:
    """`hold` is how long to stay over a limit, for a backend that polls."""
    loads = {
        "memory": fill_memory,
        "processes": start_processes,
        "cpu": spin,
        "file_size": grow_file,
        "tmp_size": fill_tmp,
    }
    for name in names:
        print(name, "started", flush=True)
        try:
            if loads[name](hold):
                print(name, "passed", flush=True)
        except (MemoryError, OSError):
            continue


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
