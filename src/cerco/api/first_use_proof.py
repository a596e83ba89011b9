"""The first-use proof: an experimental backend runs nothing until its probes have held here.

Some systems, such as Wine, report success for calls that enforce nothing. Only a probe can tell.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cerco.api.probes import record
from cerco.api.probes.findings import Finding, Need, failures_by_rule
from cerco.core.backend import RuledOutError, UnavailableError
from cerco.core.host.folders import Host
from cerco.core.host.text import say
from cerco.errors import BackendError, CercoError

if TYPE_CHECKING:
    from cerco.api.probes.runner import SessionFactory


def require(backend: str, host: Host, start: "SessionFactory") -> None:
    """Raises UnavailableError if the backend cannot run here, and BackendError if it must not."""
    if record.is_being_probed(host) or record.holds(backend, record.circumstances(backend), host):
        return
    say(f"the {backend} backend is experimental, so it is being proved on this system first")
    refusal = f"nothing was run: the {backend} backend has not proved that it confines anything"
    try:
        found = failures_by_rule(prove(backend, host, start))
    except (UnavailableError, RuledOutError):
        raise
    except CercoError as error:
        raise BackendError(
            f"{refusal} here: {str(error).rstrip('.')}. Run `cerco doctor` for details."
        ) from None
    if found:
        listed = "".join(f"\n  {objection}" for objection in found.values())
        raise BackendError(
            f"{refusal} here. These probes failed:{listed}\n"
            "No flag overrides this. `cerco doctor --all` shows every probe and backend."
        )
    for name, need in needs_of(backend, start).items():
        if need.is_surprise:
            say(f"programs that need {name} will fail under {backend} here: {need.complaint}")


def needs_of(backend: str, start: "SessionFactory") -> Mapping[str, Need]:
    """What everyday programs need. A proved backend runs, whatever this finds."""
    from cerco.api.probes.runner import probe_needs

    try:
        return probe_needs(backend, start)
    except CercoError as error:
        return {"everything": Need("not testable", complaint=str(error))}


def prove(backend: str, host: Host, start: "SessionFactory") -> Mapping[str, Finding]:
    """Runs the probes now. Anything but a pass takes an earlier proof away."""
    from cerco.api.probes.runner import probe

    now = record.circumstances(backend)
    try:
        findings = probe(backend, start)
    except Exception:
        record.revoke(backend, host)
        raise
    if failures_by_rule(findings):
        record.revoke(backend, host)
    else:
        record.write(backend, now, {name: each.seen for name, each in findings.items()}, host)
    return findings
