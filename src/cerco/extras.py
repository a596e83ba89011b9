"""The optional parts of Cerco, and how to install one that is missing."""

import importlib.util
import os
import re
import sys

from cerco.errors import UsageError

_MODULES = {
    "cluster": ("cloudpickle", "ray"),
    "deepagents": ("deepagents",),
    "gateway": (
        *("anthropic", "fastapi", "httpx2", "jinja2", "jsonschema", "jwt", "mcp", "openai"),
        *("httptools", "prometheus_client", "uvicorn", "websockets"),
    ),
    "harbor": ("harbor",),
    "inspect": ("inspect_ai",),
    "mcp": ("mcp",),
    "openai-agents": ("agents",),
    "pydantic-ai": ("pydantic_ai",),
    "python": ("ipykernel",),
}


class _MissingExtraError(UsageError, ImportError):
    """Callers look for an optional part with `except ImportError`."""


def require_extra(extra: str, user: str) -> None:
    if missing := [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]:
        problem = f"{', '.join(missing)} not installed"
    elif "mcp" in _MODULES[extra] and not _has_usable_sdk():
        problem = "the mcp that is installed is not version 2.4 or a later 2.x"
    else:
        return
    raise _MissingExtraError(
        f"{user} needs the {extra} extra ({problem}). "
        f'In a copy of Cerco\'s source, run: {_installer()} ".[{extra}]"'
    )


def _installer() -> str:
    """pipx and uv each leave a record in the environment that they make for a tool."""
    for record, tool in (("pipx_metadata.json", "pipx"), ("uv-receipt.toml", "uv tool")):
        if os.path.exists(os.path.join(sys.prefix, record)):
            return f"{tool} install --force"
    return "pip install"


def _has_usable_sdk() -> bool:
    """Many agent frameworks bring version 1, whose interface is another."""
    from importlib import metadata

    try:
        found = re.match(r"2\.(\d+)", metadata.version("mcp"))
    except metadata.PackageNotFoundError:
        return False  # a folder that happens to have the name
    return found is not None and int(found[1]) >= 4
