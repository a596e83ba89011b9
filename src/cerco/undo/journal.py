"""Changing a workspace completely or not at all.

The journal is one file, whose name is the phase that was reached:

    staging    new versions are being written beside the tree; to recover, remove them
    swapping   renames put them in place, and the old ones aside; to recover, reverse those
    done       to recover, remove the old versions, file the records and hold what is to be held

Only the first phase needs space. What a step did shows on the disk, so steps are not logged.
"""

import contextlib
import errno
import json
import os
import stat
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

from cerco.core.host import fs
from cerco.core.host.files import list_folder, open_folder
from cerco.errors import ChangesError
from cerco.undo import attributes, holding, system
from cerco.undo.cursor import NO_FOLDER, TreeCursor
from cerco.undo.entries import Edit, Entry, is_folder, is_same
from cerco.undo.errors import ConflictError, explain, shown
from cerco.undo.planner import EditPlan, stable_stamp
from cerco.undo.progress import ProgressBar
from cerco.undo.reader import Reader
from cerco.undo.runs import RunRecord
from cerco.undo.staging import Staging, new_name, old_name, only_for_its_group
from cerco.undo.store import CheckpointStore

STAGING, SWAPPING, DONE = "staging", "swapping", "done"
_STEPS = ("loosen", "out", "in", "mode")


def carry_out(
    store: CheckpointStore, plan: EditPlan, record: RunRecord, *others: RunRecord
) -> None:
    """Make the edits that `record` stands for, and with them save all these records."""
    try:
        for each in (record, *others):
            store.write(f"journal/{each.id}.json", each.as_json())
        store.write(f"journal/{STAGING}", json.dumps([record.id, record.edits]).encode())
        with _Swap(store, record.id, plan.edits) as swap:
            swap.stage()
            _advance(store, STAGING, SWAPPING)
            swap.forward(plan.stamps)
        _advance(store, SWAPPING, DONE)
    except BaseException as error:
        recover(store)
        if isinstance(error, OSError):
            raise ChangesError(f"nothing was changed {explain(error)}, and try again.") from None
        raise
    recover(store)


def _advance(store: CheckpointStore, phase: str, to: str) -> None:
    store.forget_loans()  # from here on, a mode that looks lent may be the new one
    fs.rename(f"{store.folder}/journal/{phase}", f"{store.folder}/journal/{to}")


def recover(store: CheckpointStore) -> list[str]:
    """End the change in the journal, if there is one, in the old tree or the new one."""
    folder = f"{store.folder}/journal"
    names = fs.listdir(folder)
    phase = next((name for name in names if name in (STAGING, SWAPPING, DONE)), None)
    lines = []
    try:
        if phase:
            run_id, edits = json.loads(store.read(f"journal/{phase}"))
            with _Swap(store, run_id, store.objects.edits(edits)) as swap:
                if phase == SWAPPING:
                    lines += [f"  left as it is now: {shown(path)}" for path in swap.backward()]
                    _advance(store, SWAPPING, STAGING)
                    phase = STAGING
                swap.staging.clear()
        for name in [name for name in names if name.endswith(".json")]:
            if phase == DONE:
                fs.rename(f"{folder}/{name}", f"{store.folder}/runs/{name}")
            else:
                fs.unlink(f"{folder}/{name}")
        if phase is None:
            return []
        if phase == DONE and (record := store.find(run_id)):
            holding.take_steps(store, record)
        fs.unlink(f"{folder}/{phase}")
    except OSError as error:
        state = "the files are changed, but tidying up" if phase == DONE else "taking a change back"
        raise ChangesError(
            f"{state} failed {explain(error)}; the next command will finish it."
        ) from None
    outcome = "completed" if phase == DONE else "taken back"
    return [f"an apply or undo that was cut short has been {outcome}", *lines]


def _named(steps: Iterable[int]) -> Iterator[tuple[str, int]]:
    return ((_STEPS[step % len(_STEPS)], step // len(_STEPS)) for step in steps)


class _Swap:
    """Puts staged versions in place by renames, each of which can be reversed."""

    def __init__(self, store: CheckpointStore, run_id: str, edits: Sequence[Edit]) -> None:
        self._store, self._edits = store, edits
        self._cursor: TreeCursor = store.cursor()
        self.staging = Staging(self._cursor, edits, run_id)

    def __enter__(self) -> "_Swap":
        return self

    def __exit__(self, *_: object) -> None:
        self.staging.close()
        self._cursor.close()

    def stage(self) -> None:
        with ProgressBar("writing", len(self._edits)) as progress:
            self.staging.fill(self._store.objects, progress)
        self._cursor.close()

    def _steps(self) -> Sequence[int]:
        """Orders removals from the bottom up, the rest from the top down, and then folders' modes.

        Each step is one number, to save memory, and `_named` reads it.
        """
        loosen, out, into, mode = range(len(_STEPS))
        removals, others, modes = array("Q"), array("Q"), array("Q")
        for number, (_, before, after, _) in enumerate(self._edits):
            base = number * len(_STEPS)
            if is_folder(before) and not is_folder(after):
                removals.extend((base + out, base + loosen))
            elif after is None:
                removals.append(base + out)
            elif before and not is_folder(before):
                others.append(base + out)
            if after and not (is_folder(before) and is_folder(after)):
                others.append(base + into)
            if is_folder(after):
                modes.append(base + mode)
        return removals[::-1] + others + modes[::-1]

    def forward(self, stamps: Sequence[int]) -> None:
        steps = self._steps()
        with ProgressBar("putting in place", len(steps)) as progress:
            for step, number in _named(steps):
                progress.advance()
                path = self._edits[number].path
                try:
                    is_undisturbed = self._take(step, number, stamps)
                except OSError as error:
                    if error.errno not in (*NO_FOLDER, errno.EEXIST):
                        raise OSError(error.errno, error.strerror, path) from None
                    is_undisturbed = False
                if not is_undisturbed:
                    raise ConflictError([os.fsdecode(path)])

    def _take(self, step: str, number: int, stamps: Sequence[int]) -> bool:
        """Returns False if what it moved aside has changed since the plan was made."""
        path, before, after, _ = self._edits[number]
        if step == "mode" and after:
            self._finish_folder(path, after, is_new=not is_folder(before))
        elif step == "loosen" and before and before.mode & 0o700 != 0o700:
            self._cursor.set_mode(path, before.mode | 0o700)  # moving a folder rewrites its ".."
        elif step == "in":
            self._move_in(number, new_name(number))
        elif step == "out":
            name = old_name(number)
            stage = self._move_out(number, name)
            if is_folder(before):
                with open_folder(name.decode(), root=stage) as folder:
                    return not list_folder(folder)
            return stable_stamp(fs.lstat(name, dir_fd=stage)) == stamps[number]
        return True

    def _finish_folder(self, path: bytes, entry: Entry, *, is_new: bool) -> None:
        mode, fd = entry.mode, self._cursor.go(path, writing=True)
        if is_new and fs.fstat(fd).st_gid != entry.gid:
            mode &= ~only_for_its_group(mode)
        if entry.attributes is not None and entry.attributes != attributes.read(fd):
            mode &= ~attributes.write(fd, entry.attributes)
        self._cursor.set_mode(path, mode)

    def backward(self) -> list[bytes]:
        """Returns the paths that someone has changed since, which stay as they are."""
        left = set()
        for step, number in _named(reversed(self._steps())):
            try:
                is_reversed = self._take_back(step, number)
            except OSError as error:
                if error.errno not in (*NO_FOLDER, errno.EEXIST):
                    raise
                is_reversed = False
            if not is_reversed:
                left.add(self._edits[number].path)
        self._cursor.close()
        return sorted(left)

    def _take_back(self, step: str, number: int) -> bool:
        path, before, after, _ = self._edits[number]
        if step == "mode" and after:
            mode = before.mode if before and is_folder(before) else 0o700
            if before and is_folder(before) and before.attributes != after.attributes:
                self._finish_folder(path, before, is_new=False)
            elif is_folder(before) or not self._is_staged(number, new_name):
                self._swap_mode(path, after.mode, mode)
        elif step == "loosen" and before:
            self._swap_mode(path, before.mode | 0o700, before.mode)
        elif step == "out" and self._is_staged(number, old_name):
            self._move_in(number, old_name(number))
        elif step == "in" and not self._is_staged(number, new_name):
            now, _ = Reader(self._cursor, None, lambda size: None).observe(path)
            if is_folder(now) and is_folder(after):
                is_ours = not self._cursor.names(path)
            else:
                is_ours = is_same(now, after)
            if not is_ours:
                return False
            self._move_out(number, new_name(number))
        return True

    def _swap_mode(self, path: bytes, expected: int, mode: int) -> None:
        status = self._cursor.look(path)
        if status and status.st_mode == expected and stat.S_IMODE(mode) != stat.S_IMODE(expected):
            self._cursor.set_mode(path, mode)

    def _is_staged(self, number: int, naming: Callable[[int], bytes]) -> bool:
        stage = self.staging.folder(number)
        with contextlib.suppress(FileNotFoundError):
            return bool(fs.lstat(naming(number), dir_fd=stage))
        return False

    def _move_in(self, number: int, staged: bytes) -> None:
        folder, _, name = self._edits[number].path.rpartition(b"/")
        stage = self.staging.folder(number)
        system.rename_new(stage, staged, self._cursor.go(folder, writing=True), name)

    def _move_out(self, number: int, staged: bytes) -> int:
        folder, _, name = self._edits[number].path.rpartition(b"/")
        stage = self.staging.folder(number)
        system.rename_new(self._cursor.go(folder, writing=True), name, stage, staged)
        return stage
