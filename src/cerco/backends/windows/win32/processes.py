"""Starting a process that is confined, and in its jobs, from its first instruction."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import structures as s
from cerco.backends.windows.win32.calls import buffer_of, call, close, with_size

# On the person's own console, a command could type into their shell.
_OWN_CONSOLE = c.CREATE_NO_WINDOW


class ProcessSpec(NamedTuple):
    program: str
    line: str
    environment: bytes
    folder: str
    stdio: Sequence[int]  # three distinct, inheritable handles
    jobs: Sequence[int]  # outermost first


class StartedProcess(NamedTuple):
    pid: int
    handle: int


def _startup(stdio: Sequence[int], desktop: str | None) -> Any:
    info = s.STARTUPINFOW(cb=ctypes.sizeof(s.STARTUPINFOW), lpDesktop=desktop)
    info.dwFlags = c.STARTF_USESTDHANDLES
    info.hStdInput, info.hStdOutput, info.hStdError = stdio
    return info


@contextmanager
def _attribute_list(attributes: Mapping[int, Any]) -> Iterator[int]:
    size = ctypes.c_size_t()
    arguments = (len(attributes), 0, ctypes.byref(size))
    call(
        "InitializeProcThreadAttributeList", None, *arguments, unless=(c.ERROR_INSUFFICIENT_BUFFER,)
    )
    buffer = ctypes.create_string_buffer(size.value)
    call("InitializeProcThreadAttributeList", buffer, *arguments)
    try:
        for key, value in attributes.items():
            call("UpdateProcThreadAttribute", buffer, 0, key, *with_size(value), None, None)
        yield ctypes.addressof(buffer)
    finally:
        call("DeleteProcThreadAttributeList", buffer)


def create(
    spec: ProcessSpec, desktop: str | None, token: int | None, container: Any = None
) -> StartedProcess:
    """`container` is a SECURITY_CAPABILITIES.

    A process with a restricted `token` is reported to die with 0xC0000142 if it has to make a
    console. So it shares the caller's, and only the runner, whose console is hidden, gives a token.
    """
    flags = c.CREATE_UNICODE_ENVIRONMENT | c.EXTENDED_STARTUPINFO_PRESENT
    if token is None:
        flags |= _OWN_CONSOLE
    attributes = {c.PROC_THREAD_ATTRIBUTE_HANDLE_LIST: (ctypes.c_void_p * 3)(*spec.stdio)}
    if jobs := spec.jobs:
        attributes[c.PROC_THREAD_ATTRIBUTE_JOB_LIST] = (ctypes.c_void_p * len(jobs))(*jobs)
    if container is not None:
        attributes[c.PROC_THREAD_ATTRIBUTE_SECURITY_CAPABILITIES] = container
    made = s.PROCESS_INFORMATION()
    with _attribute_list(attributes) as address:
        info = s.STARTUPINFOEXW(_startup(spec.stdio, desktop), address)
        info.StartupInfo.cb = ctypes.sizeof(info)
        line = ctypes.create_unicode_buffer(spec.line)
        what = (spec.program, line, None, None, True, flags, buffer_of(spec.environment))
        rest = (spec.folder, ctypes.byref(info), ctypes.byref(made))
        if token is None:
            call("CreateProcessW", *what, *rest)
        else:
            call("CreateProcessAsUserW", token, *what, *rest)
    close(made.hThread)
    return StartedProcess(made.dwProcessId, made.hProcess)


def create_as(name: str, password: str, spec: ProcessSpec, descriptor: bytes) -> StartedProcess:
    """Log on as a local account. `descriptor` says who may open the process and its thread."""
    info, made = _startup(spec.stdio, None), s.PROCESS_INFORMATION()
    info.dwFlags |= c.STARTF_USESHOWWINDOW  # hidden, as its console is new whatever the flags
    who = (name, ".", password, c.LOGON_WITH_PROFILE)
    flags = c.CREATE_UNICODE_ENVIRONMENT | c.CREATE_SUSPENDED | _OWN_CONSOLE
    what = (spec.program, ctypes.create_unicode_buffer(spec.line), flags)
    where = (buffer_of(spec.environment), spec.folder)
    call("CreateProcessWithLogonW", *who, *what, *where, ctypes.byref(info), ctypes.byref(made))
    try:
        security = buffer_of(descriptor)
        for handle in (made.hProcess, made.hThread):
            call("SetKernelObjectSecurity", handle, c.DACL_SECURITY_INFORMATION, security)
        call("ResumeThread", made.hThread)
    except BaseException:
        call("TerminateProcess", made.hProcess, 1)
        close(made.hProcess)
        raise
    finally:
        close(made.hThread)
    return StartedProcess(made.dwProcessId, made.hProcess)


def wait_for(process: int) -> int:
    """Returns its exit code."""
    code = ctypes.c_uint32()
    call("WaitForSingleObject", process, c.INFINITE)
    call("GetExitCodeProcess", process, ctypes.byref(code))
    return code.value
