"""Writing an approved rule into the policy.

A sandbox's guard undoes a change to the workspace's policy, since it cannot tell who made it. So
such a rule waits in the store until no sandbox is left in that workspace.
"""

import contextlib
import os

from cerco.approvals.judge import has_moved
from cerco.approvals.request import Request
from cerco.approvals.store import Store
from cerco.errors import CercoError, PolicyError
from cerco.host.disk import Disk
from cerco.host.folders import Host, digest
from cerco.host.paths import abbreviate
from cerco.host.text import printable, say


def save_or_postpone(host: Host, request: Request) -> Request:
    from cerco.policy.loader.trust import TrustStore

    if request.policy_file is None:
        raise PolicyError(
            "that sandbox's policy was built in code, so there is no file to save into. "
            "Approve it once, or for the sandbox."
        )
    is_guarded = TrustStore(request.workspace, host, Disk()).is_in_workspace(request.policy_file)
    if is_guarded and _has_sandbox(host, request.workspace):
        return request._replace(is_unsaved=True)
    _save(host, request)
    return request


def save_postponed(store: Store, workspace: str) -> bool:
    """Only within a transaction. Returns whether any rule still waits."""
    waiting = [each for each in store.find(workspace=workspace) if each.is_unsaved]
    if waiting and _has_sandbox(store.host, workspace):
        return True
    for request in waiting:
        note = request.note
        try:
            _save(store.host, request)
        except CercoError as error:
            say(note := f"request {request.id} was not saved: {error}")
        store.put(request._replace(is_unsaved=False, note=note))
    return False


def _has_sandbox(host: Host, workspace: str) -> bool:
    """Each run's journal holds a file that is named after its workspace."""
    runs, name = f"{host.state_folder}/runs", f"busy-{digest(workspace)}"
    with contextlib.suppress(FileNotFoundError):
        return any(os.path.exists(f"{runs}/{run}/{name}") for run in os.listdir(runs))
    return False


def _save(host: Host, request: Request) -> None:
    from cerco.policy.loader.saving import save_rules

    assert request.policy_file is not None
    if has_moved(request.target):
        raise PolicyError(f"{printable(request.target)} has become a link. Check it.")
    grant, home = request.grant, os.path.realpath(host.folders.home)
    value = grant.target if grant.is_network else abbreviate(grant.target, request.workspace, home)
    comment = printable(f"request {request.id}: {request.why[:100]}")
    save_rules(request.policy_file, [(grant.policy_key, value, comment)], request.workspace, host)
