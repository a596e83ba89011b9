"""Checking the arguments of a disposable sandbox, on any system, and starting its session."""

import os
import posixpath
import sys

from cerco.errors import BackendError, UsageError
from cerco.host.text import printable
from cerco.policy.disposable import Disposable, Image
from cerco.sandbox.options import Options
from cerco.sandbox.session import Session


def start(options: Options, mount_at: object, image: object, user: object) -> Session:
    options.check()
    if sys.platform != "linux" or options.backend not in (None, "bubblewrap"):
        raise BackendError(
            f"a disposable sandbox needs Linux's overlay file system and the bubblewrap backend, "
            f"so {printable(options.backend or sys.platform)} cannot give one. Use an ordinary "
            "sandbox on a copy of the workspace."
        )
    if options.checkpoint or options.review:
        raise UsageError(
            "a disposable sandbox never changes the workspace, so it takes no checkpoint or "
            "review. Its changes() has the patch, and its fork() keeps a state."
        )
    if options.mode != "enforce":
        raise UsageError(
            f'a disposable sandbox has only the mode "enforce". Use "{options.mode}" in an '
            "ordinary sandbox, to find the policy."
        )
    if user not in (None, "root"):
        raise UsageError(f'user must be "root", or None for your own, not {user!r}.')
    asked = Disposable(_mount_point(mount_at), None, user == "root")
    if image is not None:
        asked = asked._replace(image=_image(image))
    options = options._replace(backend="bubblewrap", checkpoint=False, has_person=False)
    return _session(options._replace(disposable=asked))


def _session(options: Options) -> Session:
    if sys.platform == "linux":
        from cerco.sandbox.disposable import DisposableSession

        return DisposableSession(options)
    raise AssertionError


def _image(given: object) -> Image:
    named = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(named, str) or "\0" in named or not os.path.isdir(named):
        raise UsageError(f"image must be a folder that holds a root file system, not {given!r}.")
    return Image(os.path.realpath(named))


def _mount_point(given: object) -> str:
    if given is None:
        return ""
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path.startswith("/") or "\0" in path:
        raise UsageError(f'mount_at must be an absolute path, such as "/workspace", not {given!r}.')
    if len(os.fsencode(path)) > 1024 or any(len(os.fsencode(n)) > 255 for n in path.split("/")):
        raise UsageError('mount_at is too long. Give a short path, such as "/workspace".')
    return "/" + posixpath.normpath(path).lstrip("/")
