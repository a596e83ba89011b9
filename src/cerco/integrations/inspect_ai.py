"""Inspect's `sandbox="cerco"`: a disposable sandbox for each sample."""

import getpass
import os
from typing import Any, Literal, overload

import cerco
from cerco.errors import NoAccountsError
from cerco.extras import require_extra
from cerco.integrations._results import stderr_of, text_of

require_extra("inspect", __name__)

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

__all__ = ["CercoConfig", "CercoSandboxEnvironment"]

_CANNOT_EXECUTE = 126


class CercoConfig(BaseModel, frozen=True, extra="forbid"):
    """As the arguments of `cerco.Sandbox`. In its place, a string names the policy's file."""

    policy: str | None = None
    workspace: str | None = None
    mount_at: str = "/workspace"
    image: str | None = None
    user: Literal["root"] | None = None
    accounts: bool | None = None  # by default, where this machine can give them


@sandboxenv(name="cerco")
class CercoSandboxEnvironment(SandboxEnvironment):
    def __init__(self, config: CercoConfig, why_alone: str = "") -> None:
        """`why_alone` is the reason, if any, for which it can have no accounts."""
        super().__init__()
        self._why_alone = why_alone
        options: dict[str, Any] = config.model_dump() | {"accounts": not why_alone}
        #: For a scorer that wants `changes()`, or a solver that wants `set_network`.
        self.box = cerco.AsyncSandbox(disposable=True, **options)
        is_root = config.user == "root" or os.geteuid() == 0
        self._own_names = ("root", "0") if is_root else (getpass.getuser(), str(os.geteuid()))

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return CercoConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if config is None or isinstance(config, str):
            config = CercoConfig(policy=config)
        if not isinstance(config, CercoConfig):
            raise cerco.UsageError("the cerco sandbox takes a CercoConfig, or a policy's path.")
        turned_off = "Its config turns accounts off." if config.accounts is False else ""
        environment = CercoSandboxEnvironment(config, turned_off)
        try:
            await environment.box.__aenter__()
        except NoAccountsError as error:
            if config.accounts is not None:
                raise
            environment = CercoSandboxEnvironment(config, str(error))
            await environment.box.__aenter__()
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(CercoSandboxEnvironment).box.close()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        account, most = self._account(user), SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            result = await self.box.run(
                cmd,
                input=input,
                cwd=cwd,
                env=env,
                timeout=timeout,
                max_output=most,
                keep_tail=most,
                account=account,
            )
        except cerco.SandboxClosedError as error:
            raise SandboxUnavailableError(str(error)) from error
        except cerco.SandboxError as error:  # such as a `cwd` that is missing
            return ExecResult(False, 1, "", f"cerco: {error}\n")
        stdout, stderr = text_of(result.stdout), stderr_of(result)
        if result.limit_hit == "timeout":
            raise SandboxTimeoutError("The command timed out.", stdout + stderr, reason="command")
        if result.returncode == _CANNOT_EXECUTE and stderr.startswith("cerco: "):
            raise PermissionError(stderr.strip())
        return ExecResult(result.returncode == 0, result.returncode, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self.box.files.as_account(self._account(user)).write(file, contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await self.box.files.as_account(self._account(user)).read(file, limit=most + 1)
        if len(content) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    def _account(self, user: str | None) -> str | None:
        if not self._why_alone:
            return user
        if user is not None and user not in self._own_names:
            raise SandboxUserUnsupportedError(
                f"this sandbox's one user is {self._own_names[0]}, not {user!r}. {self._why_alone}"
            )
        return None
