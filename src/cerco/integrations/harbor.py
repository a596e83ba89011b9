"""An environment for Harbor: a disposable sandbox on the task's prebuilt image."""

import posixpath
from pathlib import Path
from typing import Any

import cerco
from cerco.extras import require_extra
from cerco.integrations._results import stderr_of, text_of

require_extra("harbor", __name__)

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field

__all__ = ["CercoEnvironment"]

_ROOT = (None, "root", 0, "0")
_MOST_OUTPUT = 16 << 20
_LARGEST_DOWNLOAD = 8 << 30  # a task can make a sparse file of any size at no cost


class CercoOptions(EnvironmentOptions):
    policy: str | None = Field(default=None, description="A Cerco policy file, for every trial.")


class CercoEnvironment(BaseEnvironment):
    options_model = CercoOptions
    options: CercoOptions
    _started: cerco.AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "cerco"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        if not self.task_env_config.docker_image:
            raise cerco.UsageError(
                "Cerco builds no image. Build the task's, and name it as docker_image under "
                "[environment] in task.toml."
            )
        if (self.environment_dir / "docker-compose.yaml").exists() or self._host_mounts:
            raise cerco.UsageError(
                "a Cerco sandbox has no other services and no mounts of the host's. Use Docker "
                "for this task."
            )

    async def start(self, force_build: bool) -> None:
        if force_build:
            raise cerco.UsageError("Cerco builds no image. Run it without --force-build.")
        image = str(self.task_env_config.docker_image)
        if not Path(image).exists() and ":" not in posixpath.basename(image):
            image += ":latest"
        self._started = cerco.AsyncSandbox(
            self._policy(), workspace=None, disposable=True, image=image, user="root"
        )
        await self._apply_network_policy(self.network_policy)
        folders = ("/logs/agent", "/logs/verifier", "/logs/artifacts", self.task_env_config.workdir)
        for folder in filter(None, folders):
            await self._box.files.mkdir(folder)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._started:
            await self._started.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if (user := self._resolve_user(user)) not in _ROOT:
            raise cerco.UsageError(
                f"Cerco runs a trial only as root, and not as {user!r}. Use Docker for this task."
            )
        result = await self._box.run(
            ["bash", "-c", command],
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            timeout=timeout_sec or None,
            max_output=_MOST_OUTPUT,
            keep_tail=_MOST_OUTPUT // 2,
        )
        stdout, stderr = text_of(result.stdout), stderr_of(result)
        if result.limit_hit == "timeout":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        if callback := self._output_callback():
            await callback(stdout, "stdout")
            await callback(stderr, "stderr")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.returncode)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._box.files.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._box.files.upload(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._box.files.download(source_path, target_path, max_size=_LARGEST_DOWNLOAD)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)

    @property
    def _box(self) -> cerco.AsyncSandbox:
        if self._started is None:
            raise cerco.SandboxError("the environment has not been started.")
        return self._started

    def _own_policy(self) -> dict[str, Any]:
        return cerco.Policy.load(self.options.policy).to_dict() if self.options.policy else {}

    def _policy(self) -> cerco.Policy:
        """The task's limits, unless the policy sets its own."""
        sections, limits = self._own_policy(), {}
        if cpus := self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT):
            limits["cpu"] = cpus
        if megabytes := self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT):
            limits["memory"] = megabytes << 20
        sections["process"] = limits | sections.get("process", {})
        return cerco.Policy(**sections)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        hosts: list[str] = []
        if network_policy.network_mode == NetworkMode.ALLOWLIST:
            hosts = [*network_policy.allowed_hosts]
        elif network_policy.network_mode == NetworkMode.PUBLIC:
            hosts = ["*", *self._own_policy().get("network", {}).get("allow", ())]
        await self._box.set_network(hosts)
