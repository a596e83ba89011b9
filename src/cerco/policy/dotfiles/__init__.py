"""The person's settings that tools need, as copies without their secrets.

Each kind is a module here with a function `copies(sources, home, read)`. It returns the text of
each file for the private home, by its path there. `read` gives a host file's text, or None if it is
missing or the policy denies it. A module keeps only what it knows to be harmless. It may also have
`merged(path, old, own, new)`, to keep what was changed inside when the person's file changes.
"""

from collections.abc import Callable
from typing import NamedTuple

Reader = Callable[[str], str | None]

# Each kind's files, written as `presets` describes, in the order in which its tool reads them.
SOURCES = {
    "git": "$config/git/config ~/.gitconfig $GIT_CONFIG_GLOBAL",
}


class Dotfile(NamedTuple):
    kind: str
    sources: tuple[str, ...]  # those that exist
