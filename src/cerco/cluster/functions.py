"""A job that is a Python function, which runs in the worker and drives a sandbox of its own."""

import asyncio
import contextlib
import inspect
import sys
import sysconfig
import traceback
from typing import Any, NamedTuple

import msgspec

from cerco import Sandbox
from cerco.api.hosting import as_async


class Returned(NamedTuple):
    value: Any = None
    failure: bytes = b""


def pickled(function: Any, args: Any) -> bytes:
    """Pickles the function with its arguments. Every mistake is a ValueError."""
    import cloudpickle

    if not callable(function):
        raise ValueError('"function" must be a function that takes a sandbox, so it needs Python')
    if not isinstance(args, list | tuple):
        raise ValueError('"args" must be a list')
    # The nodes have what is installed, but not the harness's own module.
    module = sys.modules.get(getattr(function, "__module__", ""))
    installed = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
    with contextlib.ExitStack() as undo:
        if not (getattr(module, "__file__", None) or installed[0]).startswith(installed):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps((function, tuple(args))))
        except Exception as error:
            raise ValueError(
                f"the function or its args cannot be sent to a node ({error}). Make such objects "
                "inside the function"
            ) from None


def call(data: bytes, box: Sandbox, most: int) -> Returned:
    """Calls the pickled function. Its value may take `most` bytes as JSON."""
    import cloudpickle

    try:
        function, args = cloudpickle.loads(data)
        if inspect.iscoroutinefunction(function):
            value = asyncio.run(_call_async(function, box, args))
        else:
            value = function(box, *args)
        text = msgspec.json.encode(value)
        if len(text) > max(most, len("null")):
            raise ValueError("the function's value is larger than max_output. Raise that.")
        return Returned(msgspec.json.decode(text))
    except (Exception, SystemExit):
        return Returned(None, traceback.format_exc().encode(errors="replace"))


async def _call_async(function: Any, box: Sandbox, args: tuple[Any, ...]) -> Any:
    return await function(await as_async(box).__aenter__(), *args)
