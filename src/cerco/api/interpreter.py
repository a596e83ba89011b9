"""`box.python()`: a Jupyter kernel inside the sandbox, reached through `kernel_driver`."""

import base64
import contextlib
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import msgspec

from cerco.api import call
from cerco.api.call import BYTES, Spawner
from cerco.api.files import Files
from cerco.api.process import Process
from cerco.core.host import runtime
from cerco.core.host.paths import system_path
from cerco.core.host.text import printable
from cerco.errors import SandboxError, UsageError
from cerco.extras import require_extra

MAX_TEXT = 1 << 20
_LONGEST_ANSWER = 1 << 28
_START_SECONDS = 150  # which also covers replacing a kernel that is stuck
# The working folder must not be searched for the modules that the driver imports.
_PREAMBLE = "import sys; sys.path[:] = filter(None, sys.path); exec(sys.argv.pop(1))"
_NEEDLESS = ("debugpy", "jedi")  # large, and only for an editor

Shape = TypeVar("Shape")


@dataclass(frozen=True, slots=True)
class PythonError:
    name: str
    message: str
    traceback: str


@dataclass(frozen=True, slots=True)
class PythonResult:
    stdout: str
    stderr: str
    #: The last expression as a notebook would print it, or None.
    value: str | None
    #: Plots, tables and the like, each by media type, as Jupyter has them.
    displays: list[dict[str, Any]]
    error: PythonError | None
    timed_out: bool
    #: Whether the kernel had to be replaced, so that its variables are gone.
    restarted: bool
    truncated: bool

    @property
    def images(self) -> list[bytes]:
        """The displays that are PNG or JPEG pictures."""
        images = []
        for display in self.displays:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                text = display.get("image/png") or display["image/jpeg"]
                images.append(base64.b64decode(text))
        return images


@dataclass(frozen=True, slots=True)
class _Greeting:
    problem: str = ""
    tmp: str = ""


class Interpreter:
    """Variables last from one `run` to the next. Cells from several threads take turns."""

    def __init__(self, sandbox: object, session: Spawner, executable: str | None) -> None:
        self._sandbox = sandbox  # which would be closed if it were collected
        self._session, self._executable = session, executable
        self._driver: Process | None = None
        self._packages = ""  # inside, once the host's kernel has been copied there
        self._turn, self._sending = threading.Lock(), threading.Lock()
        self._cells = 0
        self._running: object = None

    def start(self) -> None:
        """The first `run` does this too."""
        with self._turn:
            self._running_driver()

    def run(
        self, code: str, *, timeout: float | str | None = None, max_output: int = MAX_TEXT
    ) -> PythonResult:
        """Run a cell. Its exception is in the result. At the timeout it is interrupted."""
        return self._run(code, timeout, max_output, threading.Event())

    def _run(
        self, code: str, timeout: float | str | None, max_output: int, unwanted: threading.Event
    ) -> PythonResult:
        if not isinstance(code, str):
            raise UsageError(f"code must be text, not {type(code).__name__}.")
        if type(max_output) is not int or not 0 <= max_output <= 4 * MAX_TEXT:
            raise UsageError("max_output must be a number of characters, up to 4,194,304.")
        seconds = self._session.timeout_for(call.seconds_of(timeout))
        with self._turn:
            earlier, driver = self._driver, self._running_driver()
            self._cells += 1
            self._running = unwanted
            code = "" if unwanted.is_set() else code
            self._send(
                {"number": self._cells, "code": code, "timeout": seconds, "most": max_output}
            )
            result = self._answer(driver, PythonResult, seconds)
        was_lost = earlier is not None and earlier is not driver
        return replace(result, restarted=True) if was_lost else result

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the cell that is running, if one is. From any thread."""
        self._send({"interrupt": self._cells})

    def _withdraw(self, unwanted: threading.Event) -> None:
        """Cancels one cell, whether it is running or still waits for its turn."""
        unwanted.set()
        if self._running is unwanted:
            self.interrupt()

    def close(self) -> None:
        """End the kernel. Another `run` starts a new one."""
        with self._sending:
            driver, self._driver = self._driver, None
        if driver:
            driver.kill()
            driver.wait()
            with self._turn:  # a cell that was running has stopped reading by then
                driver.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, order: dict[str, object]) -> None:
        with self._sending, contextlib.suppress(BrokenPipeError, ValueError):  # reading tells why
            if self._driver and self._driver.stdin:
                self._driver.stdin.write(json.dumps(order).encode() + b"\n")
                self._driver.stdin.flush()

    def _answer(self, driver: Process, shape: type[Shape], seconds: float | None) -> Shape:
        """Reads one bounded answer, since code inside can stop the driver or speak for it."""
        assert driver.stdout is not None
        patience = min((seconds or math.inf) + _START_SECONDS, threading.TIMEOUT_MAX)
        watchdog = threading.Timer(patience, driver.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            return msgspec.convert(json.loads(driver.stdout.readline(_LONGEST_ANSWER)), shape)
        except BaseException as error:
            driver.kill()
            said = driver.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            if not isinstance(error, ValueError | RecursionError | msgspec.ValidationError):
                raise
            call.require_running(self._session)
            why = driver.limit_hit and f"the {driver.limit_hit} limit was reached"
            why = why or printable(said[-300:]) or "it was killed"
            raise SandboxError(f"the interpreter ended: {why}. Run a cell for a new one.") from None
        finally:
            watchdog.cancel()

    def _running_driver(self) -> Process:
        if self._driver and self._driver.returncode is None:
            return self._driver
        if self._driver:
            self._driver.__exit__(None)
        pythons = [self._executable] if self._executable else ["python3", sys.executable]
        greeting = self._try_each(pythons, [])
        if greeting.problem and greeting.tmp:
            self._packages = self._packages or self._copy_kernel_to(greeting.tmp)
            others = [] if self._executable else [system_path(runtime.interpreter())]
            greeting = self._try_each([*pythons, *others], [self._packages])
        if greeting.problem or self._driver is None:
            raise SandboxError(
                f"no Python in the sandbox can run Jupyter's kernel ({printable(greeting.problem)})"
                ". Install Python and ipykernel there."
            )
        return self._driver

    def _try_each(self, pythons: Sequence[str], packages: Sequence[str]) -> _Greeting:
        """Returns the greeting of the Python that started, or else of the first that ran."""
        with open(f"{runtime.PACKAGE_FOLDER}/api/kernel_driver.py", encoding="utf-8") as file:
            source = file.read()
        failures = []
        for python in pythons:
            argv, streams = [python, "-c", _PREAMBLE, source, *packages], [subprocess.PIPE] * 3
            started = call.start(self._session, argv, {}, streams, wants_pid=True)
            # The policy's timeout is each cell's. Only the ceiling's bounds the kernel's life.
            life = self._session.timeout_for(math.inf)
            started = started._replace(timeout=None if life == math.inf else life)
            driver = Process(None, self._session, argv, started, BYTES)
            try:
                greeting = self._answer(driver, _Greeting, 1)
            except SandboxError:
                if driver.returncode not in (126, 127):
                    raise
                greeting = _Greeting(f"{python} cannot be run")
            if not greeting.problem:
                self._driver = driver
                return greeting
            driver.__exit__(None)
            failures.append(greeting)
        return next((each for each in failures if each.tmp), failures[0])

    def _copy_kernel_to(self, tmp: str) -> str:
        """The sandbox seldom sees the environment that Cerco is in, and an image never does."""
        require_extra("python", "box.python(), where the sandbox has no ipykernel,")
        folder, files = f"{tmp}/cerco-kernel-{os.urandom(4).hex()}", Files(None, self._session)
        for name, path in dict(_installed_parts("ipykernel", set(_NEEDLESS))).items():
            files.upload(path, f"{folder}/{name}")
        return folder


def _installed_parts(package: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """The files and folders at the top of a package and of all it needs, by name."""
    from importlib import metadata

    from packaging.requirements import Requirement

    if package in seen:
        return
    seen.add(package)
    try:
        found = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return  # a distribution's packager may have done without it
    for top in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
        if os.path.exists(path := str(found.locate_file(top))):
            yield top, path
    for needed in map(Requirement, found.requires or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            yield from _installed_parts(needed.name.lower(), seen)
