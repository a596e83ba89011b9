"""The session of a disposable sandbox: its changes and its forks."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

from cerco.api.session import NOT_OWNER, Session
from cerco.core.denials import Denial
from cerco.core.host.files import open_folder
from cerco.core.linux.copying import opened_up
from cerco.core.linux.disposable.plan import DisposableInstance, copy_written, storage_error
from cerco.core.policy.disposable import DisposableSpec
from cerco.errors import SandboxClosedError, SandboxError, UsageError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")

if TYPE_CHECKING:
    from cerco.undo.handles import Changes


class DisposableSession(Session):
    @property
    def _disposable(self) -> DisposableInstance:
        assert isinstance(self.instance, DisposableInstance)
        return self.instance

    @property
    def folder(self) -> str:
        image = self._spec.image
        return (image and image.folder) or self._disposable.view.workspace

    @property
    def _spec(self) -> DisposableSpec:
        assert self._options.spec is not None
        return self._options.spec

    @property
    def tracker(self) -> NoReturn:
        raise UsageError("a disposable sandbox has no checkpoints. Keep a fork() of it.")

    def restart(self) -> NoReturn:
        raise SandboxError("a disposable sandbox's files end with it. Start a new one.")

    def explain_failure(self, outputs: Sequence[bytes], cwd: str | None) -> list[Denial]:
        """What an image lacks is not hidden, and no grant would be the fix."""
        return [] if self._spec.image else super().explain_failure(outputs, cwd)

    def _as_account(self, name: str, variables: dict[bytes, bytes]) -> str:
        if not self._spec.has_accounts:
            return super()._as_account(name, variables)
        is_own = not name or (self._spec.as_root and name in ("root", "0"))
        if not is_own:
            # The init adds the account's own, and no other may use the caches in this home.
            home = variables.get(b"HOME", b"\0") + b"/"
            caches = [each for each, value in variables.items() if value.startswith(home)]
            for each in {b"HOME", b"USER", b"LOGNAME", *caches} - {b"PATH", b"PWD"}:
                variables.pop(each, None)
            if java := variables.get(b"JAVA_TOOL_OPTIONS"):
                variables[b"JAVA_TOOL_OPTIONS"] = re.sub(rb'"-Duser\.home=[^"]*"', b"", java)
        return name or ("0" if self._spec.as_root else "")

    def changes(self) -> "Changes":
        from cerco.undo.disposable import Folders, read_changes
        from cerco.undo.git_rules import places_of

        perimeter, own = self.perimeter, self._disposable
        with self._held_still():
            assert own.storage.view is not None
            root, inside, folders = own.storage.view.root, own.view.workspace, None
            if inside in own.view.layers:
                places = places_of(perimeter, self._host, root, inside)
                folders = Folders(own.storage.upper(inside), places, perimeter.rules)
            if not self._spec.has_accounts:
                return read_changes(self.run_id, folders, opened_up)
            from cerco.core.linux.disposable.accounts import call_as_owner

            return call_as_owner(read_changes, self.run_id, folders, opened_up, fds=(root,))

    def fork(self) -> "DisposableSession":
        own = self._disposable
        with self._held_still():
            spec = self._spec._replace(copy_of=own.storage.written)
            perimeter = self.perimeter._replace(disposable=spec)
            if network := perimeter.network:  # a port on the host can lead to only one of them
                perimeter = perimeter._replace(network=network._replace(publish=()))
            options = self._options._replace(
                workspace=perimeter.workspace, spec=spec, perimeter=perimeter
            )
            other = DisposableSession(options, host=self._host)
            try:
                _copy_memory_folders(spec, own, other._disposable)
            except BaseException as error:
                other.close()
                if isinstance(error, OSError):
                    raise storage_error(perimeter, error) from None
                raise
        return other

    @contextlib.contextmanager
    def _held_still(self) -> Iterator[None]:
        """No command starts or runs meanwhile, and the files are not removed."""
        if os.getpid() != self._owner:
            raise SandboxError(NOT_OWNER)
        with self._access.lock:
            own = self._disposable
            self._check_running()
            try:
                own.pause()
            except SandboxError:
                self._check_running()  # it may have ended just now
                raise
            try:
                with own.storage.replacer.lock:
                    self._check_running()
                    yield
            finally:
                with contextlib.suppress(SandboxError):
                    own.resume()

    def _check_running(self) -> None:
        # The session's own `why_ended` may wait for a clean-up that needs the locks held here.
        reason = "the sandbox was closed" if self.is_closed else self.instance.why_ended()
        if reason:
            raise SandboxClosedError(f"{reason.rstrip('.')}. Start a new one.")


def _copy_memory_folders(
    spec: DisposableSpec, origin: DisposableInstance, fork: DisposableInstance
) -> None:
    assert origin.storage.view is not None and fork.storage.view is not None
    for path in (mount.path for mount in origin.view.mounts if mount.action == "tmpfs"):
        with (
            open_folder(path, root=origin.storage.view.root) as source,
            open_folder(path, root=fork.storage.view.root) as target,
        ):
            copy_written(spec, source, target)
