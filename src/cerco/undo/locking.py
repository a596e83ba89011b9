"""Taking a store's lock, and first finishing whatever a killed process left undone there.

Every run comes through here, so the code for a recovery is imported only when there is one to make.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from cerco.core.host import fs
from cerco.core.host.files import remove_tree
from cerco.core.host.text import printable
from cerco.errors import ChangesError
from cerco.undo import markers, system
from cerco.undo.errors import BusyError, explain
from cerco.undo.store import CheckpointStore

# How long work that nobody asked for waits for the lock. Its holder may have been stopped.
PATIENCE = 30.0


@contextlib.contextmanager
def working_on(
    store: CheckpointStore, task: str, patience: float | None = None
) -> Iterator[list[str]]:
    """Lock the store and finish what was cut short. Yields what to say about that."""
    try:
        with store.locked(patience):
            _notice_a_restart(store)
            yield _recover(store)
    except OSError as error:
        raise ChangesError(f"cannot {task} {explain(error)}, and try again.") from None


def recover_workspace(state_folder: str, workspace: str) -> list[str]:
    """One workspace's trouble must not stop a command in another, so this raises nothing."""
    try:
        with working_on(
            CheckpointStore(state_folder, workspace), "finish what was cut short", 1
        ) as lines:
            pass
    except BusyError:
        return []  # whoever has the lock sees to it
    except ChangesError as error:
        lines = [str(error)]
    return [f"in {printable(workspace)}: {line}" for line in lines[:1]] + lines[1:]


def _notice_a_restart(store: CheckpointStore) -> None:
    boot = system.boot_id().encode()
    with contextlib.suppress(FileNotFoundError):
        if store.read("boot") == boot:
            return
    if not store.is_new:
        from cerco.undo.packing import check_after_restart

        check_after_restart(store)
    store.write("boot", boot)


def _recover(store: CheckpointStore) -> list[str]:
    lines = []
    if fs.listdir(f"{store.folder}/journal"):
        from cerco.undo import journal

        lines += journal.recover(store)
    for run_id, ended in markers.abandoned(store).items():
        from cerco.undo.run_recording import conclude

        run = store.find(run_id)
        try:
            if run and run.state == "running" and conclude(store, run, ended).paths:
                lines.append(f"the run {run_id} was cut short. Its changes: cerco diff {run_id}")
            remove_tree(store.overlay(run_id))
            markers.clear(store, run_id)
        except OSError as error:
            # Pruning or discarding may be the way to make room, so this must not stop them.
            store.objects.close()
            is_review = run and run.kind == "review"
            way = f", or drop what is large: cerco discard {run_id} PATH" if is_review else ""
            lines.append(f"cannot record the changes of {run_id} {explain(error)} first{way}.")
    return lines
