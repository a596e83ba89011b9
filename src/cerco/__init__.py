"""Run commands inside a perimeter that a policy sets and the operating system enforces.

Names are imported on first use, because the `cerco` command pays for every import.
"""

from cerco.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cerco.activity.denials import Denial as Denial
    from cerco.approvals.request import Request as Request
    from cerco.backends.coverage import Coverage as Coverage
    from cerco.changes.change import Change as Change
    from cerco.changes.errors import ChangesError as ChangesError
    from cerco.changes.errors import ConflictError as ConflictError
    from cerco.changes.handles import Changes as Changes
    from cerco.changes.handles import Checkpoint as Checkpoint
    from cerco.errors import BackendError as BackendError
    from cerco.errors import CercoError as CercoError
    from cerco.errors import PolicyError as PolicyError
    from cerco.errors import SandboxClosedError as SandboxClosedError
    from cerco.errors import SandboxError as SandboxError
    from cerco.errors import TrustError as TrustError
    from cerco.errors import UsageError as UsageError
    from cerco.named.connection import AsyncNamedSandbox as AsyncNamedSandbox
    from cerco.named.connection import NamedSandbox as NamedSandbox
    from cerco.named.connection import connect as connect
    from cerco.named.connection import connect_async as connect_async
    from cerco.policy.model import Policy as Policy
    from cerco.sandbox.aio import AsyncProcess as AsyncProcess
    from cerco.sandbox.aio import AsyncSandbox as AsyncSandbox
    from cerco.sandbox.aio_files import AsyncFiles as AsyncFiles
    from cerco.sandbox.aio_interpreter import AsyncInterpreter as AsyncInterpreter
    from cerco.sandbox.files import FileInfo as FileInfo
    from cerco.sandbox.files import Files as Files
    from cerco.sandbox.interpreter import Interpreter as Interpreter
    from cerco.sandbox.interpreter import PythonError as PythonError
    from cerco.sandbox.interpreter import PythonResult as PythonResult
    from cerco.sandbox.process import Process as Process
    from cerco.sandbox.result import CommandError as CommandError
    from cerco.sandbox.result import Result as Result
    from cerco.sandbox.result import TimeoutExpired as TimeoutExpired
    from cerco.sandbox.sync import Sandbox as Sandbox
    from cerco.sandbox.sync import run as run

_MODULE_OF = {
    "AsyncFiles": "sandbox.aio_files",
    "AsyncInterpreter": "sandbox.aio_interpreter",
    "AsyncNamedSandbox": "named.connection",
    "AsyncProcess": "sandbox.aio",
    "AsyncSandbox": "sandbox.aio",
    "BackendError": "errors",
    "CercoError": "errors",
    "Change": "changes.change",
    "Changes": "changes.handles",
    "ChangesError": "changes.errors",
    "Checkpoint": "changes.handles",
    "CommandError": "sandbox.result",
    "ConflictError": "changes.errors",
    "Coverage": "backends.coverage",
    "Denial": "activity.denials",
    "FileInfo": "sandbox.files",
    "Files": "sandbox.files",
    "Interpreter": "sandbox.interpreter",
    "NamedSandbox": "named.connection",
    "Policy": "policy.model",
    "PolicyError": "errors",
    "Process": "sandbox.process",
    "PythonError": "sandbox.interpreter",
    "PythonResult": "sandbox.interpreter",
    "Request": "approvals.request",
    "Result": "sandbox.result",
    "Sandbox": "sandbox.sync",
    "SandboxClosedError": "errors",
    "SandboxError": "errors",
    "TimeoutExpired": "sandbox.result",
    "TrustError": "errors",
    "UsageError": "errors",
    "connect": "named.connection",
    "connect_async": "named.connection",
    "run": "sandbox.sync",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'cerco' has no attribute {name!r}")
        value = getattr(__import__(f"cerco.{_MODULE_OF[name]}", fromlist=[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
