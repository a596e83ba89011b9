"""The options of a disposable sandbox that are not in its policy, such as its image and user."""

from collections.abc import Mapping
from typing import NamedTuple

# The source of the rule by which the loader judges an image that is a folder of the host's.
IMAGE = "the image"


class Image(NamedTuple):
    root: str  # a folder on the host
    env: Mapping[str, str] = {}
    folder: str = ""  # where commands start, if the image says so
    is_stored: bool = False  # whether `root` is in Cerco's own store


class DisposableSpec(NamedTuple):
    mount_at: str = ""  # where the workspace is inside, if not at its own path
    image: Image | None = None
    as_root: bool = False
    has_accounts: bool = False  # whether other users than its own can exist in it
    copy_of: str = ""  # for a fork: the host folder that holds what its origin has written
