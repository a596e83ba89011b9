"""Approvals that wait for a workspace's next run. With none, this costs a start one system call."""

from __future__ import annotations

import contextlib
import os
import time

from cerco.core.host import fs
from cerco.core.host.folders import Host
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.requests import places

if TYPE_CHECKING:
    from cerco.requests.grant import Grant


def take_pending_grants(host: Host, workspace: str) -> list[Grant]:
    """Marks the waiting approvals as used and returns them, so that only one run gets each."""
    marker = places.marker(host, workspace)
    if not fs.access(marker, os.F_OK):
        return []
    from cerco.requests.assessment import has_moved
    from cerco.requests.store import RequestStore

    grants, is_needed = [], False
    with RequestStore(host) as store, store.transaction():
        for request in store.find(workspace=workspace, status="approved"):
            is_unclaimed = request.effect is None and request.scope == "once"
            is_left = request.effect == "next run" and request.scope != "policy"
            if not (is_unclaimed or is_left):
                continue
            if request.expires <= time.time():
                store.put(request._replace(effect="never", note="no run used it in time"))
            elif is_unclaimed and places.is_present(host, request.run):
                is_needed = True
            elif has_moved(request.target):
                store.put(request._replace(effect="never", note="its path has become a link"))
            else:
                store.put(request._replace(effect="used"))
                grants.append(request.grant._replace(scope="once"))
        if not is_needed:
            with contextlib.suppress(FileNotFoundError):
                fs.unlink(marker)
    return list(dict.fromkeys(grants))
