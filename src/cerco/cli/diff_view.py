"""A run's changes, for a person to read. Names and contents are made printable here."""

import os
import stat
import sys
from collections.abc import Sequence

from cerco.core.host.text import printable
from cerco.core.policy.limits import shown_size
from cerco.undo.boundary import Boundary
from cerco.undo.change import Change, implied_folders, is_git_data, kind_of, tally
from cerco.undo.entries import Edit, Entry, is_file, is_link
from cerco.undo.lines import differences, hunks
from cerco.undo.objects import Objects
from cerco.undo.patch import texts_of
from cerco.undo.runs import RunRecord

_BOLD, _DIM, _RED, _GREEN, _YELLOW, _CYAN = "1", "2", "31", "32", "33", "36"
_BY_MARK = {"+": _GREEN, "-": _RED, "@": _CYAN, "\\": _DIM}
_BY_STATUS = {"added": _GREEN, "deleted": _RED, "modified": _CYAN}
_WIDEST_NAME = 50

Pairs = Sequence[tuple[Edit, Change]]


class DiffView:
    def __init__(
        self, boundary: Boundary, objects: Objects, *, is_coloured: bool, shows_git: bool
    ) -> None:
        self._shows_git = shows_git
        self._boundary, self._objects, self._is_coloured = boundary, objects, is_coloured

    def in_full(self, run: RunRecord, pairs: Pairs) -> None:
        for edit, change in self._worth_showing(pairs):
            texts = self._texts(edit)
            details = self._details(edit, is_text=texts is not None)
            self._print(
                (f"{change.status} {_name(change)}", _BOLD), (details and f" ({details})", "")
            )
            if change.warning:
                self._print((f"! {change.warning}", _YELLOW))
            for line in hunks(*texts) if texts else ():
                text = line[:-1].decode("utf-8", "surrogateescape")
                self._print((text[0] + text[1:].expandtabs(4), _BY_MARK.get(text[0], "")))
            self._print()
        self._conclude(run, [change for _, change in pairs])

    def summary(self, run: RunRecord, pairs: Pairs) -> None:
        shown = self._worth_showing(pairs)
        width = min(_WIDEST_NAME, max((len(_name(change)) for _, change in shown), default=0))
        for edit, change in shown:
            counts = self.line_counts(edit)
            added, removed = counts or (0, 0)
            details = self._details(edit, is_text=counts is not None)
            self._print(
                (f"{change.status:9}", _BY_STATUS[change.status]),
                (_name(change).ljust(width if added or removed or details else 0), ""),
                (f" +{added}" if added else "", _GREEN),
                (f" -{removed}" if removed else "", _RED),
                (details and f" {details}", _DIM),
            )
        self._conclude(run, [change for _, change in pairs])

    def line_counts(self, edit: Edit) -> tuple[int, int] | None:
        """Returns the number of lines added and removed, or None for what is not text."""
        texts = self._texts(edit)
        if texts is None:
            return None
        spans = differences(*texts)
        return sum(span[3] - span[2] for span in spans), sum(span[1] - span[0] for span in spans)

    def _worth_showing(self, pairs: Pairs) -> Pairs:
        implied = implied_folders([change for _, change in pairs])
        return [
            (edit, change)
            for edit, change in pairs
            if change.path not in implied and (self._shows_git or not is_git_data(change))
        ]

    def _texts(self, edit: Edit) -> tuple[list[bytes], list[bytes]] | None:
        before, after = (side if is_file(side) else None for side in edit[1:3])
        if not (before or after) or self._boundary.is_secret(edit.path):
            return None
        return texts_of(Edit(edit.path, before, after), self._objects)

    def _details(self, edit: Edit, *, is_text: bool) -> str:
        """Describes the part of a change that its lines do not show, such as the mode."""
        before, after = edit.before, edit.after
        sides = [side for side in (before, after) if side]
        details = []
        if len({kind_of(side) for side in sides}) > 1 or not is_file(sides[0]):
            kinds = dict.fromkeys(self._spelled(side) for side in sides)
            if list(kinds) != ["folder"]:
                details.append(" => ".join(kinds))
        if before and after and before.mode != after.mode and kind_of(before) == kind_of(after):
            details.append(f"mode {stat.S_IMODE(before.mode):o} => {stat.S_IMODE(after.mode):o}")
        attributes = {side.attributes for side in sides}
        if len(attributes) > 1 and None not in attributes:
            details.append("ACL or extended attributes")
        sizes = [shown_size(side.size) for side in sides if is_file(side)]
        if sizes and self._boundary.is_secret(edit.path):
            details.append("not shown, as the policy denies it")
        elif sizes and not is_text:
            details.append(f"binary or large, {' => '.join(sizes)}")
        return ", ".join(details)

    def _spelled(self, entry: Entry) -> str:
        if is_link(entry):
            return f"link to {os.fsdecode(self._objects.get(entry.digest))}"
        return kind_of(entry)

    def _conclude(self, run: RunRecord, changes: Sequence[Change]) -> None:
        command = run.command and f" ({run.short_command})"
        self._print((f"{run.id}: {tally(changes)}", _BOLD), (command, ""))
        if risky := [change for change in changes if change.warning]:
            self._print(("The host may later run these:", _YELLOW))
            for change in risky:
                self._print((f"  {_name(change)}", _YELLOW), (f": {change.warning}", ""))
        if protected := [change for change in changes if change.protected]:
            self._print(("Protected, so apply and undo hold these back:", _YELLOW))
            for change in protected:
                self._print((f"  {_name(change)}", _YELLOW))

    def _print(self, *pieces: tuple[str, str]) -> None:
        line = "".join(
            f"\x1b[{style}m{printable(text)}\x1b[m"
            if self._is_coloured and style
            else printable(text)
            for text, style in pieces
            if text
        )
        sys.stdout.buffer.write(line.encode(sys.stdout.encoding, "backslashreplace") + b"\n")


def _name(change: Change) -> str:
    return printable(change.path) + ("/" if change.kind == "folder" else "")
