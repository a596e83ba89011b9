"""Layer 1: one customer to a data folder, and one to a host."""

import os
from collections.abc import Sequence
from pathlib import Path

from cerco import CercoError
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.text import printable, quoted
from cerco.gateway.database import Database
from cerco.gateway.identity.tokens import TOKEN
from cerco.gateway.refusal import Refusal
from cerco.tenancy import HOST_RECORD as HOST_RECORD
from cerco.tenancy import account_record, tenant_in


class TenantError(CercoError):
    """The data folder or the host belongs to another tenant."""


def claim_folder(database: Database, tenant: str) -> None:
    with database.transaction(synced=True):
        if (row := database.one("SELECT tenant FROM owner")) is None:
            database.insert("owner", tenant=tenant)
        elif row["tenant"] != tenant:
            raise TenantError(
                f'gateway.toml: "tenant" is {quoted(tenant)}, but this folder holds the data of '
                f"{quoted(row['tenant'])}. Make another folder with `cerco gateway init`."
            )


class Tenant:
    def __init__(self, name: str, host_records: Sequence[str] = (HOST_RECORD,)) -> None:
        self.name = name
        self._own_record = Path(account_record(Host.current()))
        self._records = (*host_records, str(self._own_record))

    def claim_host(self) -> None:
        """The first gateway that an account starts decides whom it serves."""
        self.check_host()
        make_own_folder(str(self._own_record.parent), "XDG_STATE_HOME")
        draft = self._own_record.with_name(f"tenant.{os.urandom(6).hex()}")
        draft.write_text(f"{self.name}\n")
        try:
            os.link(draft, self._own_record)  # of two at once, one wins
        except FileExistsError:
            self.check_host()
        finally:
            draft.unlink()

    def check_host(self) -> None:
        for record in self._records:
            try:
                served = tenant_in(record)
            except OSError as error:
                raise TenantError(
                    f"cannot tell whom this host serves: {printable(record)}: {error.strerror}."
                ) from None
            if served is not None and served != self.name:
                raise TenantError(
                    f"this host serves the tenant {quoted(served)}, so it cannot serve "
                    f"{quoted(self.name)}. Use another host; or, once the other tenant's gateway "
                    f"and data are gone, delete {printable(record)}."
                )

    def check(self, credential: str = "") -> None:
        """Refuses a request if the host, or the token that it brings, is another tenant's."""
        try:
            self.check_host()
        except TenantError:
            reason = "this host no longer serves this tenant. Run `cerco gateway check` on it."
            raise Refusal("tenant", "host_reassigned", reason, 503) from None
        if (token := TOKEN.fullmatch(credential)) and token[1] != self.name:
            reason = "this token is another tenant's. Send it to that tenant's gateway."
            raise Refusal("tenant", "other_tenant", reason, 401)
