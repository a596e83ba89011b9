"""List the requests for more access that wait for your answer, from all your sandboxes."""

import argparse

from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.core.host import fs
from cerco.core.host.folders import Host
from cerco.core.host.text import quoted
from cerco.errors import UsageError
from cerco.requests import places
from cerco.requests.places import is_present
from cerco.requests.request import Request, details_of, moment, subject_of, with_written_paths
from cerco.requests.store import RequestStore


def configure(parser: Parser) -> None:
    parser.add_argument("--all", action="store_true", help="include answered and expired ones")
    parser.add_argument("--json", action="store_true", help="print them as a JSON list")


def execute(arguments: argparse.Namespace) -> int:
    host = outside_host()
    requests = find() if arguments.all else find(status="pending")
    if arguments.json:
        printing.as_json([_as_data(request, host) for request in requests])
        return 0
    for request in requests:
        show(request, host)
        printing.line()
    if any(request.status == "pending" for request in requests):
        printing.line(
            "Answer with: cerco approve ID [--once | --sandbox | --save], cerco reject ID"
        )
        printing.line("Or with one key, in `cerco watch`.")
    else:
        printing.line("No request is waiting.")
    return 0


def outside_host() -> Host:
    """A courtesy: what keeps a sandbox from answering is that it cannot reach the store."""
    host = Host.current()
    if host.is_sandboxed:
        raise UsageError(
            "requests cannot be listed or answered from inside a sandbox. Ask a person to run this."
        )
    return host


def find(**wanted: str) -> list[Request]:
    host = outside_host()
    if not fs.path.exists(places.database(host)):
        return []
    with RequestStore(host) as store:
        return store.find(**wanted)


def store_with(identifier: str) -> RequestStore:
    host = outside_host()
    if not fs.path.exists(places.database(host)):
        raise UsageError(f"there is no request {quoted(identifier)}. See `cerco requests`.")
    return RequestStore(host)


def show(request: Request, host: Host) -> None:
    printing.line(f"{request.id}  {subject_of(request)}")
    printing.table(details_of(request, is_running=is_present(host, request.run)))


def _as_data(request: Request, host: Host) -> dict[str, object]:
    moments = {"created": moment(request.created), "expires": moment(request.expires)}
    return {
        **with_written_paths(request)._asdict(),
        **moments,
        "running": is_present(host, request.run),
    }
