"""List the images that Cerco has unpacked for disposable sandboxes, with their sizes.

An image is fetched once. Remove it to free its space, or to have its tag looked up again."""

import argparse
import os

from cerco.cli import printing
from cerco.cli.parser import Parser
from cerco.core.host.folders import Host
from cerco.core.host.text import quoted, say
from cerco.core.policy.limits import shown_size
from cerco.errors import UsageError
from cerco.images.store import ImageStore

_SHORT_ID = 12


def configure(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--remove", metavar="IMAGE", help="free the one with this name or id")


def execute(arguments: argparse.Namespace) -> int:
    store = ImageStore(Host.current().state_folder)
    if arguments.remove is not None:
        _remove(store, arguments.remove)
        return 0
    found = sorted((record.name, each[:_SHORT_ID], record.size) for each, record in store.all())
    if arguments.json:
        printing.as_json([{"name": name, "id": each, "size": size} for name, each, size in found])
    elif found:
        rows = [(each, shown_size(size), name) for name, each, size in found]
        printing.table([("ID", "SIZE", "NAME"), *rows], indent="")
    else:
        say("there is no image yet. A disposable sandbox fetches its own when it first starts.")
    return 0


def _remove(store: ImageStore, given: str) -> None:
    names = {given, os.path.realpath(given)}
    chosen = [each for each in store.all() if names & {each.record.name, each[0][:_SHORT_ID]}]
    if not chosen:
        raise UsageError(f"there is no image {quoted(given)}. `cerco images` lists them.")
    for each in chosen:
        store.remove(each)
        printing.line(f"Removed {each.record.name}.")
