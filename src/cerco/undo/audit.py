"""The audit log's entry for an apply, an undo or a discard."""

import contextlib

from cerco.audit.log import AuditLog
from cerco.errors import CercoError
from cerco.undo.store import CheckpointStore


def log_action(store: CheckpointStore, event: str, run_id: str, **fields: object) -> None:
    """Never fails, since the action is done, and a discard may be the way out of a full disk."""
    with contextlib.suppress(CercoError), contextlib.closing(AuditLog(store.state_folder)) as log:
        log.append(event, run=run_id, workspace=store.workspace, **fields)
