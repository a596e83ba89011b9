"""Following the system log for one sandbox, in learn mode."""

import itertools
import os
import sys
import threading
import time

from cerco.backends.macos.instance import SupervisedInstance
from cerco.backends.macos.lines import LineReader
from cerco.backends.macos.system_log import judge, parse
from cerco.core.backend import Observation
from cerco.core.host.files import Descriptor
from cerco.core.host.text import printable, say
from cerco.errors import BackendError

if sys.platform == "win32":
    raise ImportError("the seatbelt launcher needs a POSIX system")

_LONGEST_LINE = 1 << 16
_START_SECONDS, _CATCH_UP_SECONDS, _RETRY_SECONDS = 10, 2, 0.25


def stream_of(tag: str) -> list[str]:
    predicate = f'sender == "Sandbox" AND eventMessage ENDSWITH "{tag}"'
    return ["/usr/bin/log", "stream", "--style", "ndjson", "--predicate", predicate]


def watch(instance: SupervisedInstance, observation: Observation) -> None:
    watcher = SystemLogWatcher(instance, observation)
    if not watcher.catch_up(_START_SECONDS):
        raise BackendError(
            "learn mode reads denials from the system log, and none arrived"
            f"{f' ({printable(watcher.complaint)})' if watcher.complaint else ''}. `log stream` "
            "may need an administrator's account; otherwise use --mode enforce."
        )
    instance.on_command_end = lambda: watcher.catch_up(_CATCH_UP_SECONDS)
    say("macOS leaves some denials out of its log, so the list from this run may be incomplete")


class SystemLogWatcher:
    def __init__(self, instance: SupervisedInstance, observation: Observation) -> None:
        self.complaint = ""
        self._instance, self._observation = instance, observation
        self._sentinel, self._numbers = f"{instance.files_folder}/sentinel-", itertools.count(1)
        self._latest, self._arrival = 0, threading.Condition()
        pipe, output = os.pipe()
        instance.closing.callback(LineReader(pipe, _LONGEST_LINE, self._take).close)
        with Descriptor(output):
            instance.assist(stream_of(instance.tag), output)

    def catch_up(self, seconds: float) -> bool:
        """The log lags. So cause a denial, and wait until that one has come through."""
        deadline, first = time.monotonic() + seconds, next(self._numbers)
        while time.monotonic() < deadline:
            self._instance.run_own("/bin/mkdir", f"{self._sentinel}{next(self._numbers)}")
            with self._arrival:
                if self._arrival.wait_for(lambda: self._latest > first, _RETRY_SECONDS):
                    return True
        return False

    def _take(self, line: bytes) -> None:
        if line.startswith(b"log:"):
            self.complaint = line.decode(errors="replace")[:200]
        if (report := parse(line, self._instance.tag)) is None:
            return
        number = report.target.removeprefix(self._sentinel)
        if number != report.target and number.isdecimal() and len(number) < 10:
            with self._arrival:
                self._latest = max(self._latest, int(number))
                self._arrival.notify_all()
        elif denial := judge(report, self._observation.policy):
            self._observation.record(denial)
