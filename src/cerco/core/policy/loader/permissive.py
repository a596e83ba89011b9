"""Builds the rules that permissive mode enforces: all is writable but the built-in protections."""

from collections.abc import Mapping, Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.paths import is_within
from cerco.core.policy.loader.table import TableBuilder, hold_locked_folders, override_grants
from cerco.core.policy.rules import SOCKETS, Rule, RuleTable

# The host runs it outside any sandbox.
_BUBBLEWRAP = ("/usr/bin/bwrap", "/usr/local/bin/bwrap")


def permissive_table(
    enforced: RuleTable, builder: TableBuilder, environ: Mapping[str, str], disk: Disk
) -> RuleTable:
    """`enforced` is the policy's own table. `builder` is one without the `strict` preset."""
    stores = builder.credential_stores()
    written = [rule for rule in enforced if not rule.is_built_in]
    lifted = [rule.path for rule in written if rule.is_readable and _is_in(rule.path, stores)]
    # A credential store opens only as far as the policy opens it, so its rules there stay.
    kept = [
        rule
        for rule in written
        if rule.level == "write" or rule.name == SOCKETS or _is_in(rule.path, lifted)
    ]
    if enforced.at("/") not in kept:
        kept.append(Rule("/", "write", "permissive"))
    table = builder.build(kept)
    # Where this table hides, a read rule is a grant, not a limit.
    shown = [r for r in written if r.level == "read" and not table.governing(r.path).is_readable]
    if shown:
        table = builder.build([*kept, *shown])
    override_grants([rule for rule in kept if rule.name == "files.globs"], table)

    named = environ.get("CERCO_BWRAP", "")
    for written_path in ("/sys", *_BUBBLEWRAP, *([named] if named.startswith("/") else [])):
        path, links = disk.resolve(written_path)
        if table.is_writable(path):
            table.put(Rule(path, "read", "kernel" if path == "/sys" else "launcher", links=links))
    hold_locked_folders(table, disk)
    return table


def _is_in(path: str, folders: Sequence[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)
