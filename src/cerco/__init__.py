"""Run commands inside a perimeter that a policy sets and the operating system enforces.

Names are imported on first use, because the `cerco` command pays for every import.
"""

from cerco.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cerco.api.aio import AsyncProcess as AsyncProcess
    from cerco.api.aio import AsyncSandbox as AsyncSandbox
    from cerco.api.aio_files import AsyncFiles as AsyncFiles
    from cerco.api.aio_interpreter import AsyncInterpreter as AsyncInterpreter
    from cerco.api.files import FileInfo as FileInfo
    from cerco.api.files import Files as Files
    from cerco.api.interpreter import Interpreter as Interpreter
    from cerco.api.interpreter import PythonError as PythonError
    from cerco.api.interpreter import PythonResult as PythonResult
    from cerco.api.named.connection import AsyncNamedSandbox as AsyncNamedSandbox
    from cerco.api.named.connection import NamedSandbox as NamedSandbox
    from cerco.api.named.connection import connect as connect
    from cerco.api.named.connection import connect_async as connect_async
    from cerco.api.process import Process as Process
    from cerco.api.result import CommandError as CommandError
    from cerco.api.result import Result as Result
    from cerco.api.result import TimeoutExpired as TimeoutExpired
    from cerco.api.sync import Sandbox as Sandbox
    from cerco.api.sync import run as run
    from cerco.core.coverage import Coverage as Coverage
    from cerco.core.denials import Denial as Denial
    from cerco.core.policy.model import Policy as Policy
    from cerco.errors import BackendError as BackendError
    from cerco.errors import CercoError as CercoError
    from cerco.errors import ChangesError as ChangesError
    from cerco.errors import PolicyError as PolicyError
    from cerco.errors import SandboxClosedError as SandboxClosedError
    from cerco.errors import SandboxError as SandboxError
    from cerco.errors import TrustError as TrustError
    from cerco.errors import UsageError as UsageError
    from cerco.requests.request import Request as Request
    from cerco.undo.change import Change as Change
    from cerco.undo.errors import ConflictError as ConflictError
    from cerco.undo.handles import Changes as Changes
    from cerco.undo.handles import Checkpoint as Checkpoint

_MODULE_OF = {
    "AsyncFiles": "api.aio_files",
    "AsyncInterpreter": "api.aio_interpreter",
    "AsyncNamedSandbox": "api.named.connection",
    "AsyncProcess": "api.aio",
    "AsyncSandbox": "api.aio",
    "BackendError": "errors",
    "CercoError": "errors",
    "Change": "undo.change",
    "Changes": "undo.handles",
    "ChangesError": "errors",
    "Checkpoint": "undo.handles",
    "CommandError": "api.result",
    "ConflictError": "undo.errors",
    "Coverage": "core.coverage",
    "Denial": "core.denials",
    "FileInfo": "api.files",
    "Files": "api.files",
    "Interpreter": "api.interpreter",
    "NamedSandbox": "api.named.connection",
    "Policy": "core.policy.model",
    "PolicyError": "errors",
    "Process": "api.process",
    "PythonError": "api.interpreter",
    "PythonResult": "api.interpreter",
    "Request": "requests.request",
    "Result": "api.result",
    "Sandbox": "api.sync",
    "SandboxClosedError": "errors",
    "SandboxError": "errors",
    "TimeoutExpired": "api.result",
    "TrustError": "errors",
    "UsageError": "errors",
    "connect": "api.named.connection",
    "connect_async": "api.named.connection",
    "run": "api.sync",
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
