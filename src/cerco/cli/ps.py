"""List the named sandboxes that are running, and clean up after any that crashed."""

import argparse
import contextlib
from typing import Any

from cerco.api.named import client, registry
from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.core.host.folders import Host
from cerco.core.host.paths import abbreviate
from cerco.core.host.text import say
from cerco.core.policy.limits import shown_limit, shown_size
from cerco.errors import SandboxError

_ANSWER_SECONDS = 3
_HEADINGS = ("NAME", "UPTIME", "IDLE", "MEMORY", "PROCESSES", "POLICY", "BACKEND", "WORKSPACE")


def configure(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def execute(arguments: argparse.Namespace) -> int:
    host = registry.outside_host()
    found = [_status(host, name) for name in registry.running(host)]
    if arguments.json:
        printing.as_json(found)
    elif found:
        printing.table([_HEADINGS, *(_row(each, host) for each in found)], indent="")
    else:
        say("no named sandbox is running. `cerco start NAME` starts one.")
    return 0


def _status(host: Host, name: str) -> dict[str, Any]:
    try:
        with contextlib.closing(client.call(host, name, "status")) as keeper:
            status = client.answer(keeper, name, _ANSWER_SECONDS)[0]
    except client.NotRunningError:
        return {"name": name, "state": "starting or stopping"}
    except SandboxError as error:
        say(str(error))
        return {"name": name, "state": "not answering"}
    return {"name": name, "state": "running", **status}


def _row(status: dict[str, Any], host: Host) -> tuple[str, ...]:
    if status["state"] != "running":
        return (status["name"], status["state"], *["-"] * (len(_HEADINGS) - 2))
    limits, workspace = status["limits"], status["workspace"]

    def of(name: str) -> str:
        return f" of {shown_limit(name, limits[name])}" if name in limits else ""

    home = host.folders.home
    sources = [abbreviate(source, workspace, home) for source in status["policy"]]
    policy = ", ".join(["strict"] * ("strict" in status["presets"]) + sources) or "default"
    return (
        status["name"],
        _shown_time(status["uptime"]),
        _shown_time(status["idle"]),
        shown_size(status["memory"]) + of("memory"),
        f"{status['processes']}{of('processes')}",
        policy + ("" if status["mode"] == "enforce" else f" ({status['mode']})"),
        status["backend"],
        abbreviate(workspace, "\0", home),
    )


def _shown_time(seconds: float) -> str:
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if days:
        return f"{days}d{hours % 24}h"
    return f"{hours}h{minutes % 60}m" if hours else f"{minutes}m" if minutes else f"{int(seconds)}s"
