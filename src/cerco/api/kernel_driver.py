"""Drives a Jupyter kernel from inside a sandbox, so that the host parses nothing but JSON.

It runs as `python -c`, on whichever Python the sandbox has, so it keeps to that of 3.8. Its
arguments are folders in which to look for packages last. Each line of stdin is a cell, or an
interrupt for one, and each cell gets one line on stdout.
"""

from __future__ import annotations

import json
import os
import queue
import re
import shutil
import sys
import tempfile
import threading
import time
from typing import Any

_START_SECONDS = 120
_INTERRUPT_SECONDS = 5  # then the kernel is replaced
_LOOK_SECONDS = 0.05
_MOST_DISPLAYED = 32 << 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# The working folder is left out while the kernel loads, or a project's `random.py` would break it.
_LAUNCH = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + {!r}; "
    "from ipykernel import kernelapp; kernelapp.launch_new_instance()"
)


class Text:
    """Keeps the head and the tail of a stream."""

    def __init__(self, most: int) -> None:
        self._most, self._kept, self.cut = most, "", 0

    def add(self, text: str) -> None:
        self._kept += text
        if (over := len(self._kept) - self._most) > 0:
            head = self._most // 2
            self._kept = self._kept[:head] + self._kept[head + over :]
            self.cut += over

    def __str__(self) -> str:
        head, mark = self._most // 2, f"\n[... {self.cut} characters cut ...]\n"
        return self._kept[:head] + mark + self._kept[head:] if self.cut else self._kept


class CellOutput:
    """What one cell gave."""

    def __init__(self, most: int) -> None:
        self._texts = {name: Text(most) for name in ("stdout", "stderr", "value", "why", "trace")}
        self._displays: list[dict[str, Any]] = []
        self._room, self._has_value = _MOST_DISPLAYED, False
        self.error = ""
        self.timed_out = self.restarted = False

    def take(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "stream":
            self._texts[content["name"]].add(content["text"])
        elif kind == "error":
            self.fail(content["ename"], content["evalue"])
            self._texts["trace"].add(_COLOURS.sub("", "\n".join(content["traceback"])))
        elif kind in ("execute_result", "display_data"):
            data = content["data"]
            if kind == "execute_result":
                self._has_value = True
                self._texts["value"].add(data.get("text/plain", ""))
            if kind == "display_data" or set(data) - {"text/plain"}:
                self._room -= len(json.dumps(data))
                self._displays += [data] if self._room >= 0 else []

    def fail(self, name: str, why: str) -> None:
        if not self.error:
            self.error = name
            self._texts["why"].add(why)

    def answer(self) -> dict[str, Any]:
        texts = {name: str(text) for name, text in self._texts.items()}
        error = {"name": self.error, "message": texts["why"], "traceback": texts["trace"]}
        return {
            "stdout": texts["stdout"],
            "stderr": texts["stderr"],
            "value": texts["value"] if self._has_value else None,
            "displays": self._displays,
            "error": error if self.error else None,
            "timed_out": self.timed_out,
            "restarted": self.restarted,
            "truncated": self._room < 0 or any(text.cut for text in self._texts.values()),
        }


class JupyterKernel:
    def __init__(self, folder: str, packages: list[str]) -> None:
        self._folder, self._packages = folder, packages
        self.interrupted = -1  # the number of the last cell for which that was asked
        self._start()

    def _start(self) -> None:
        from jupyter_client.kernelspec import KernelSpec
        from jupyter_client.manager import KernelManager

        launch = [sys.executable, "-c", _LAUNCH.format(self._packages)]
        argv = [*launch, "-f", "{connection_file}", "--HistoryManager.enabled=False"]
        own = tempfile.mkdtemp(dir=self._folder)
        address = {} if os.name == "nt" else {"transport": "ipc", "ip": f"{own}/k"}
        self._manager: Any = KernelManager(connection_file=f"{own}/kernel.json", **address)
        self._manager._kernel_spec = KernelSpec(argv=argv, language="python")
        # The kernel repeats a child's output on its own streams, and ours carry the answers.
        with open(os.devnull, "wb") as nowhere:
            env = {"IPYTHONDIR": own, **os.environ}
            self._manager.start_kernel(stdout=nowhere, stderr=nowhere, env=env)
        self._client = self._manager.client()
        self._client.start_channels(stdin=False, hb=False)
        self._client.wait_for_ready(_START_SECONDS)

    def stop(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def run(self, number: int, code: str, timeout: float | None, most: int) -> dict[str, Any]:
        output = CellOutput(most)
        if not self._manager.is_alive():
            self._replace(output)
        if problem := self._follow(number, code, timeout, output):
            output.fail("KernelDied", f"{problem}, so a new one was started, with no variables")
            self._replace(output)
        while self._client.shell_channel.msg_ready():
            self._client.get_shell_msg()
        return output.answer()

    def _replace(self, output: CellOutput) -> None:
        output.restarted = True
        self.stop()
        self._start()

    def _follow(
        self, number: int, code: str, timeout: float | None, output: CellOutput
    ) -> str | None:
        """Returns what became of the kernel, if the cell did not end."""
        sent = self._client.execute(code, allow_stdin=False, stop_on_error=False)
        deadline = time.monotonic() + (timeout or float("inf"))
        has_begun, patience = False, None
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=_LOOK_SECONDS)
            except queue.Empty:
                if not self._manager.is_alive():
                    return "the kernel ended"
            else:
                if message["parent_header"].get("msg_id") == sent:
                    if message["content"].get("execution_state") == "idle":
                        return None
                    has_begun |= message["msg_type"] == "execute_input"
                    output.take(message["msg_type"], message["content"])
                    if message["msg_type"] == "execute_input":
                        continue  # an interrupt now could come before the cell's own code
            is_late = time.monotonic() > deadline
            if patience is None and (is_late or (has_begun and self.interrupted == number)):
                output.timed_out, patience = is_late, time.monotonic() + _INTERRUPT_SECONDS
                self._manager.interrupt_kernel()
            if patience is not None and time.monotonic() > patience:
                return "the kernel did not heed an interrupt"


def _say(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)


def _listen(kernel: JupyterKernel, cells: queue.SimpleQueue[dict[str, Any] | None]) -> None:
    for line in sys.stdin:
        order = json.loads(line)
        if "interrupt" in order:
            kernel.interrupted = order["interrupt"]
        else:
            cells.put(order)
    cells.put(None)


def main(packages: list[str]) -> None:
    sys.path += packages
    try:
        import ipykernel.kernelapp  # noqa: F401
    except ImportError as error:
        _say({"problem": str(error), "tmp": tempfile.gettempdir()})
        return
    folder = tempfile.mkdtemp(prefix="kernel-")
    try:
        kernel = JupyterKernel(folder, packages)
        cells: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(kernel, cells), daemon=True).start()
        _say({})
        while cell := cells.get():
            _say(kernel.run(**cell))
        kernel.stop()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1:])
