"""Cerco's own compiled code, taken straight from Python's cache.

Imports are the largest cost of `cerco run`. For each module, Python's own search asks three other
finders, keeps a listing of the folder, and works out the name of the compiled file twice. Going
straight to that file takes a tenth off a start. What is not compiled yet, or has changed since, is
left to Python.
"""

from __future__ import annotations

import marshal
import os
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# This module's own compiled file, which Python has just checked, shows how the others look.
_OWN_FILE = __spec__.cached or ""
_ENDING = _OWN_FILE.partition("/__pycache__/bytecode")[2]
_USUAL_MOST = 1 << 16  # bytes in a compiled file; asking for each one's size would take longer


def marshalled(source: str) -> bytes:
    """The code of the module at this path."""
    name = source.rpartition("/")[2]
    return _cached(source) or marshal.dumps(SourceFileLoader(name, source).get_code(name))


class OwnFinder:
    """For `sys.meta_path`, in a process that is Cerco's own."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if not path or not name.startswith("cerco."):
            return None
        stem = f"{path[0]}/{name.rpartition('.')[2]}"
        for source, inner_path in ((f"{stem}.py", None), (f"{stem}/__init__.py", [stem])):
            if code := _cached(source):
                spec = ModuleSpec(name, _Loader(name, source, code), origin=source)
                spec.has_location, spec.cached = True, _cache_file(source)
                spec.submodule_search_locations = inner_path
                return spec
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: str, code: bytes) -> None:
        super().__init__(name, source)
        self._code: CodeType = marshal.loads(code)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """Python would set these too, but only after an error for each that is missing."""
        module = ModuleType(spec.name)
        module.__dict__.update(__file__=spec.origin, __cached__=spec.cached)
        return module

    def get_code(self, fullname: str) -> CodeType:
        return self._code


def _cached(source: str) -> bytes | None:
    """By PEP 552, the file starts with a magic number, flags, and the source's time and size."""
    if not _ENDING:
        return None
    try:
        status = os.stat(source)
        fields = (int(status.st_mtime) & 0xFFFFFFFF) << 32 | status.st_size << 64
        header = _magic_number() + fields.to_bytes(12, "little")
        content = _read(_cache_file(source))
    except OSError:
        return None
    return content[len(header) :] if content.startswith(header) else None


def _cache_file(source: str) -> str:
    folder, _, name = source.rpartition("/")
    return f"{folder}/__pycache__/{name.removesuffix('.py')}{_ENDING}"


@cache
def _magic_number() -> bytes:
    return _read(_OWN_FILE)[:4]


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        start = os.read(fd, _USUAL_MOST)
        return start if len(start) < _USUAL_MOST else start + os.read(fd, os.fstat(fd).st_size)
    finally:
        os.close(fd)
