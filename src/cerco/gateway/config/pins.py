"""What MCP servers said of their tools when the operator last ran `cerco gateway pin`.

A server's descriptions and schemas reach the model, so a server that changes them could steer it.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cerco.core.host.text import printable
from cerco.gateway.config import reading

PINS_FILE = "pins.json"


class Pin(NamedTuple):
    description: str
    schema: dict[str, Any]


Pins = dict[str, dict[str, Pin]]  # by server, then by the tool's name there


class _Entry(msgspec.Struct):
    description: str
    schema: dict[str, Any]


class _File(msgspec.Struct):
    version: int
    servers: dict[str, dict[str, _Entry]]


def load_pins(folder: Path) -> Pins:
    if not (path := folder / PINS_FILE).exists():
        return {}
    try:
        file = msgspec.json.decode(reading.read_text(path), type=_File)
        problem = "" if file.version == 1 else "a newer Cerco wrote it"
    except (msgspec.MsgspecError, RecursionError) as error:
        problem = printable(str(error))
    if problem:
        raise reading.ConfigError(
            f"{printable(str(path))} cannot be used ({problem}). Run `cerco gateway pin` again."
        )
    return {
        server: {name: Pin(each.description, each.schema) for name, each in tools.items()}
        for server, tools in file.servers.items()
    }


def pins_as_text(pins: Pins) -> str:
    """Writes the pins in ASCII, so that whoever reviews them sees every character."""
    servers = {
        server: {name: pin._asdict() for name, pin in tools.items()}
        for server, tools in pins.items()
    }
    return json.dumps({"version": 1, "servers": servers}, indent=2, sort_keys=True) + "\n"
