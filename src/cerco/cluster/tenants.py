"""Whom this machine serves, and the Ray label that says so."""

import re
from collections.abc import Iterable

from cerco.cluster.errors import ClusterError
from cerco.core.host.folders import Host, digest
from cerco.core.host.text import printable, quoted
from cerco.tenancy import HOST_RECORD, NAME, account_record, tenant_in

LABEL = "cerco/tenant"
# Ray cannot ask for the absence of a label, only of a value. With this one, a waiting job also
# avoids a tenant whose first node joins after the job was sent.
_TAKEN = "cerco/has-tenant"


def served_here(host: Host) -> str | None:
    """Reads this machine's tenant from the gateway's records, which no job can change."""
    found: dict[str, str] = {}
    for record in (HOST_RECORD, account_record(host)):
        try:
            name = tenant_in(record)
        except OSError as error:
            raise ClusterError(
                f"cannot tell whom this machine serves: {printable(record)}: {error.strerror}."
            ) from None
        if name is not None:
            if not re.fullmatch(NAME, name):
                raise ClusterError(f"{printable(record)} must hold one tenant's name. Correct it.")
            found[name] = printable(record)
    if len(found) > 1:
        raise ClusterError(f"{' and '.join(found.values())} name different tenants. Remove one.")
    return next(iter(found), None)


def label_of(tenant: str) -> str:
    """Ray's values have at most 63 characters, and end in a letter or a digit."""
    return tenant if len(tenant) <= 63 and tenant[-1].isalnum() else f"x.{digest(tenant)}"


def labels_for(tenant: str | None) -> dict[str, str]:
    return {LABEL: label_of(tenant), _TAKEN: "yes"} if tenant else {}


def selector_for(label: str | None, known: Iterable[str]) -> dict[str, str]:
    """`known` are the cluster's labels, which `ray start` may have set without the second."""
    if label:
        return {LABEL: label}
    others = ",".join(sorted(known))
    return {_TAKEN: "!yes", **({LABEL: f"!in({others})"} if others else {})}


def described(tenant: str | None) -> str:
    return "no tenant" if tenant is None else f"the tenant {quoted(tenant)}"
