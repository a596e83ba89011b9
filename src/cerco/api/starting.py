"""Starting a session of the right kind. A disposable one's arguments are checked on any system."""

import os
import posixpath
import sys

from cerco.api.options import Options
from cerco.api.session import Session
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.text import printable
from cerco.core.policy.disposable import DisposableSpec, Image
from cerco.errors import BackendError, UsageError

_USUAL_PLACE, _SPARE_PLACE = "/workspace", "/run/workspace"


def start_session(options: Options, host: Host | None = None) -> Session:
    if not options.disposable:
        return Session(options, host=host)
    _check_disposable(options)
    place = _mount_point(options.mount_at)
    spec = DisposableSpec(place, None, options.user == "root", options.accounts)
    host = host or Host.current()
    if sys.platform == "linux":
        from cerco.api.disposable import DisposableSession

        if options.image is not None:
            spec = spec._replace(image=_image(options.image, host))
        if options.empty:
            options = options._replace(workspace=f"{host.folders.cache}/cerco-empty")
            make_own_folder(options.workspace, "XDG_CACHE_HOME")
            spec = _without_workspace(spec)
        options = options._replace(backend="bubblewrap", checkpoint=False, has_person=False)
        return DisposableSession(options._replace(spec=spec), host=host)
    raise AssertionError


def _check_disposable(options: Options) -> None:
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
    if options.user not in (None, "root"):
        raise UsageError(f'user must be "root", or None for your own, not {options.user!r}.')


def _image(given: object, host: Host) -> Image:
    from cerco.images.sources import source_of

    if (source := source_of(given)).kind == "root" or sys.platform != "linux":
        return Image(source.name)
    from cerco.images.store import ImageStore

    return ImageStore(host.state_folder).image(source)


def _without_workspace(spec: DisposableSpec) -> DisposableSpec:
    """An empty folder must not cover one that the image has filled."""
    place, image = spec.mount_at or _USUAL_PLACE, spec.image
    if image and os.path.lexists(image.root + place):
        image = image._replace(folder=image.folder or place)
        return spec._replace(mount_at=_SPARE_PLACE, image=image)
    return spec._replace(mount_at=place)


def _mount_point(given: object) -> str:
    if given is None:
        return ""
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path.startswith("/") or "\0" in path:
        raise UsageError(f'mount_at must be an absolute path, such as "/workspace", not {given!r}.')
    if len(os.fsencode(path)) > 1024 or any(len(os.fsencode(n)) > 255 for n in path.split("/")):
        raise UsageError('mount_at is too long. Give a short path, such as "/workspace".')
    return "/" + posixpath.normpath(path).lstrip("/")
