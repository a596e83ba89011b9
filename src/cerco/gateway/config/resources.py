"""Resources: the files of an agent that go into a request to its model."""

import errno
from pathlib import Path

from cerco.core.host.files import open_folder, read_small
from cerco.core.host.text import native, quoted

_LARGEST = 256 << 10


class ResourceError(Exception):
    """The message names the resource, the cause and the fix."""


def read_resource(files: Path, name: str, errors: str = "replace") -> str:
    """`errors` is as for `bytes.decode`."""
    problem = "is not one of this agent's files. Name a file in its folder files."
    if not name.startswith("/") and ".." not in name.split("/"):
        try:
            folder, _, leaf = native(f"{files}/{name}").rpartition("/")
            with open_folder(folder) as fd:
                return read_small(leaf, _LARGEST, dir_fd=fd).decode("utf-8-sig", errors)
        except UnicodeDecodeError:
            problem = "is not UTF-8 text, so the model gets it garbled. Save it as UTF-8."
        except PermissionError:
            problem = "cannot be read. Let the gateway's account read it."
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno == errno.EFBIG:
                problem = "is over 256 KiB, so no turn can use it. Split it, or leave it to a tool."
    raise ResourceError(f"the resource {quoted(name)} {problem}")
