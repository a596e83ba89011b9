"""A backend for deepagents, on any Cerco sandbox."""

import errno
import subprocess

import cerco
from cerco.extras import require_extra
from cerco.integrations._results import stderr_of, text_of

require_extra("deepagents", __name__)

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

__all__ = ["CercoSandbox"]

# Its own file tools are commands too, and print a picture as base64.
_MOST_OUTPUT = 16 << 20
_FILE_ERRORS: dict[int | None, FileOperationError] = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
    errno.ELOOP: "invalid_path",
}


class CercoSandbox(BaseSandbox):
    """The caller closes `box`. A command that sets no timeout of its own gets `timeout` seconds."""

    def __init__(self, box: cerco.Sandbox | cerco.NamedSandbox, *, timeout: float = 600) -> None:
        self.box, self._timeout = box, timeout

    @property
    def id(self) -> str:
        return self.box.run_id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = timeout or self._timeout
        result = self.box.run(
            ["/bin/sh", "-c", command],
            stderr=subprocess.STDOUT,
            timeout=seconds,
            max_output=_MOST_OUTPUT,
            keep_tail=_MOST_OUTPUT // 2,
        )
        output = text_of(result.stdout) + stderr_of(result)
        if result.limit_hit == "timeout":
            output += f"cerco: the command was ended after {seconds:g} s.\n"
        return ExecuteResponse(output, result.returncode, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, content in files:
            try:
                self.box.files.write(_checked(path), content)
                responses.append(FileUploadResponse(path))
            except OSError as error:
                responses.append(FileUploadResponse(path, _code_of(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                responses.append(FileDownloadResponse(path, self.box.files.read(_checked(path))))
            except OSError as error:
                responses.append(FileDownloadResponse(path, None, _code_of(error)))
        return responses


def _checked(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise OSError(errno.ENOTDIR, "The path must be absolute", path)
    return path


def _code_of(error: OSError) -> str:
    return _FILE_ERRORS.get(error.errno, str(error.strerror))
