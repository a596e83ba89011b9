"""Showing, letting in and dropping the changes that are held for the person."""

import argparse
import os
from collections.abc import Iterator

from cerco.cli import past_runs, printing
from cerco.cli.parser import Parser
from cerco.core.git.checkouts import tops_above
from cerco.core.held import Held, HeldChanges, version_of
from cerco.core.host.disk import Disk, real_path
from cerco.core.host.homes import kept_homes
from cerco.core.host.paths import abbreviate, is_within, name_of, parent_of
from cerco.core.host.text import printable, say, shell_word
from cerco.errors import ChangesError, UsageError
from cerco.undo.lines import hunks

_STILL_IN_GIT = " Git has that version, so the file shows as changed. Committing it reverts that."


def add_flag(parser: Parser, verb: str) -> None:
    meaning = f"{verb} what is held because git, an editor or an agent would run it unasked"
    parser.add_argument("--held", action="store_true", help=meaning)


class ChosenHeldChanges:
    """What is held in the workspace, or at the paths on the command line."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        host, disk = past_runs.recovered_host(), Disk()
        self._workspace = past_runs.workspace_of(arguments, host)
        state, tops = real_path(host.state_folder), tops_above(self._workspace, host, disk)
        # A sandbox may have had another folder of this repository for its workspace.
        others = (home.workspace for home in kept_homes(host) if tops)
        workspaces = [self._workspace, *(each for each in others if is_within(each, tops[0]))]
        stores = (HeldChanges(state, each) for each in dict.fromkeys(workspaces))
        self._store_of = {held: changes for changes in stores for held in changes.all()}
        named = [past_runs.absolute(word, self._workspace).rstrip("/") for word in arguments.words]
        # What is held may be a link, or lie where one is now.
        paths = [f"{disk.resolve(parent_of(path)).path}/{name_of(path)}" for path in named]
        paths += [disk.resolve(path).path for path in named if path]
        self.held = [
            each
            for each in sorted(self._store_of, key=lambda held: held.path)
            if not named or any(is_within(each.path, path) for path in paths)
        ]
        if named and arguments.held and not self.held:
            raise UsageError(
                f"nothing is held at {printable(arguments.words[0])}. See `cerco diff`."
            )

    def show(self, *, in_full: bool, is_output: bool) -> None:
        """Beside a patch it goes to standard error, so that the patch can still be applied."""
        write = printing.line if is_output else say
        for line in self._lines(in_full):
            write(line)
        for each in self.held if in_full else ():
            self._store_of[each].note_as_read(each)

    def as_data(self) -> list[dict[str, object]]:
        return [
            {"path": self._short(each), "reason": each.reason, "kept": each.kept}
            for each in self.held
        ]

    def admit(self) -> int:
        """One that cannot be let in does not keep the others out."""
        problems = []
        for each in self.held:
            try:
                self._store_of[each].admit(each)
                printing.line(f"Let in {printable(self._short(each))}.")
            except ChangesError as error:
                problems.append(str(error))
        if problems:
            raise ChangesError("\n".join(problems))
        return self._conclude()

    def drop(self) -> int:
        for each in self.held:
            is_in_git = self._store_of[each].dismiss(each.path)
            remark = _STILL_IN_GIT if is_in_git else ""
            printing.line(f"Dropped {printable(self._short(each))}.{remark}")
        return self._conclude()

    def _conclude(self) -> int:
        if not self.held:
            printing.line("Nothing is held.")
        return 0

    def _lines(self, in_full: bool) -> Iterator[str]:
        for each in self.held:
            yield printable(f"held {self._short(each)}: {each.reason}")
            if not in_full:
                continue
            if (version := version_of(each)) is None:
                yield printable(f"  It cannot be shown. It is kept as {each.kept}")
            elif version.kind == "link":
                yield printable(f"  a link to {os.fsdecode(version.content)}")
            else:
                texts = (os.fsencode(each.left or ""), version.content)
                for line in hunks(*(text.splitlines(keepends=True) for text in texts)):
                    yield printable(line[:-1].decode("utf-8", "surrogateescape").expandtabs(4))
        if self.held:
            path = shell_word(self._short(self.held[0])) if len(self.held) == 1 else "[PATH...]"
            yield printable(f"To let it in: cerco apply --held {path}")
            yield printable(f"To drop it: cerco discard --held {path}")

    def _short(self, held: Held) -> str:
        return abbreviate(held.path, self._workspace, "/")
