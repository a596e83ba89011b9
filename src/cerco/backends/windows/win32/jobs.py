"""Job objects. No flag that lets a process break away is ever set."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import (
    INVALID_HANDLE,
    THIS_PROCESS,
    Win32Error,
    call,
    close,
    closing,
    duplicate,
    with_size,
)

_HITS = {
    c.JOB_OBJECT_MSG_JOB_MEMORY_LIMIT: "memory",
    c.JOB_OBJECT_MSG_ACTIVE_PROCESS_LIMIT: "processes",
}
_WHOLE_MACHINE = 10_000  # the unit of a CPU rate
_TICKS = 1e7  # in a second


class JobObject:
    def __init__(self, handle: int = 0) -> None:
        self.handle = handle or call("CreateJobObjectW", None, None)
        self._port = 0

    @classmethod
    def limited(cls, limits: Mapping[str, float], ui_limits: int = 0) -> "JobObject":
        """Its processes share `limits`, and end when its last handle closes."""
        job = cls()
        try:
            job._limit(limits)
            if ui_limits:
                restrictions = s.JOBOBJECT_BASIC_UI_RESTRICTIONS(ui_limits)
                job._set(c.JobObjectBasicUIRestrictions, restrictions)
        except BaseException:
            job.close()
            raise
        return job

    def copy(self) -> "JobObject":
        return JobObject(duplicate(self.handle, THIS_PROCESS, THIS_PROCESS))

    def _limit(self, limits: Mapping[str, float]) -> None:
        extended = s.JOBOBJECT_EXTENDED_LIMIT_INFORMATION()
        basic = extended.BasicLimitInformation
        basic.LimitFlags = c.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        basic.LimitFlags |= c.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION  # no unseen dialog
        if "memory" in limits:
            basic.LimitFlags |= c.JOB_OBJECT_LIMIT_JOB_MEMORY
            extended.JobMemoryLimit = int(limits["memory"])
        if "processes" in limits:
            basic.LimitFlags |= c.JOB_OBJECT_LIMIT_ACTIVE_PROCESS
            basic.ActiveProcessLimit = int(limits["processes"])
        self._set(c.JobObjectExtendedLimitInformation, extended)
        if "cpu" in limits:
            rate = int(_WHOLE_MACHINE * min(1, limits["cpu"] / (os.cpu_count() or 1)))
            flags = c.JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | c.JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP
            control = s.JOBOBJECT_CPU_RATE_CONTROL_INFORMATION(flags, max(1, rate))
            self._set(c.JobObjectCpuRateControlInformation, control)
        if limits:
            self._port = call("CreateIoCompletionPort", INVALID_HANDLE, None, 0, 1)
            link = s.JOBOBJECT_ASSOCIATE_COMPLETION_PORT(None, self._port)
            self._set(c.JobObjectAssociateCompletionPortInformation, link)

    def limit_hit(self) -> str | None:
        """Returns the limit that was reached last, of those since the previous call."""
        hit = None
        message, key, detail = ctypes.c_uint32(), ctypes.c_size_t(), ctypes.c_void_p()
        outputs = [ctypes.byref(each) for each in (message, key, detail)]
        with contextlib.suppress(Win32Error):  # no message is left
            while self._port:
                call("GetQueuedCompletionStatus", self._port, *outputs, 0)
                hit = _HITS.get(message.value, hit)
        return hit

    def count(self) -> int:
        return int(self._accounts().ActiveProcesses)

    def cpu_time(self) -> float:
        accounts = self._accounts()
        return float(accounts.TotalUserTime + accounts.TotalKernelTime) / _TICKS

    def peak_memory(self) -> int:
        extended = s.JOBOBJECT_EXTENDED_LIMIT_INFORMATION()
        return int(self._get(c.JobObjectExtendedLimitInformation, extended).PeakJobMemoryUsed)

    def memory(self) -> int:
        total, counters = 0, s.PROCESS_MEMORY_COUNTERS()
        for process in self._processes():
            with contextlib.suppress(Win32Error):
                call("K32GetProcessMemoryInfo", process, *with_size(counters))
                total += counters.PagefileUsage
        return total

    def pause(self) -> None:
        for process in self._processes():
            call("NtSuspendProcess", process)

    def resume(self) -> None:
        for process in self._processes():
            call("NtResumeProcess", process)

    def kill(self, exit_code: int) -> None:
        call("TerminateJobObject", self.handle, exit_code)

    def wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.count() and time.monotonic() < deadline:
            time.sleep(0.002)

    def close(self) -> None:
        for handle in filter(None, (self.handle, self._port)):
            close(handle)
        self.handle = self._port = 0

    def _processes(self) -> Iterator[int]:
        room = self.count() + 1024
        listing = s.JOBOBJECT_BASIC_PROCESS_ID_LIST
        buffer = self._get(c.JobObjectBasicProcessIdList, (ctypes.c_size_t * (room + 1))())
        count = listing.from_buffer(buffer).NumberOfProcessIdsInList
        access = c.PROCESS_SUSPEND_RESUME | c.PROCESS_QUERY_LIMITED_INFORMATION
        for pid in (ctypes.c_size_t * count).from_buffer(buffer, listing.ProcessIdList.offset):
            is_ours = ctypes.c_uint32()  # its number may have passed to another
            with (
                contextlib.suppress(Win32Error),
                closing(call("OpenProcess", access, False, pid)) as process,
            ):
                call("IsProcessInJob", process, self.handle, ctypes.byref(is_ours))
                if is_ours.value:
                    yield process

    def _accounts(self) -> Any:
        accounts = s.JOBOBJECT_BASIC_ACCOUNTING_INFORMATION()
        return self._get(c.JobObjectBasicAccountingInformation, accounts)

    def _get(self, kind: int, value: Any) -> Any:
        # A null handle would mean the job that this process is in.
        handle = self.handle or INVALID_HANDLE
        call("QueryInformationJobObject", handle, kind, *with_size(value), None)
        return value

    def _set(self, kind: int, value: Any) -> None:
        call("SetInformationJobObject", self.handle, kind, *with_size(value))
