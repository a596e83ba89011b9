"""What passes between the caller, its dispatcher and the workers."""

from typing import Any, Literal

from msgspec import Struct


class Input(Struct, frozen=True, array_like=True):
    name: bytes
    type: Literal["file", "link", "folder"]
    mode: int
    content: bytes  # for a link, its target


class DisposableJob(Struct, frozen=True):
    """The further settings of a job that runs in a disposable sandbox."""

    repository: str | None  # a bundle's name
    shipped_image: str | None  # likewise
    image: str | None  # a registry reference
    mount_at: str
    user: str | None
    function: bytes | None  # pickled, with its arguments

    @property
    def bundles(self) -> list[str]:
        return [*filter(None, (self.repository, self.shipped_image))]


class Job(Struct, frozen=True, omit_defaults=True):
    """All that defines a job. If this changes, its earlier result no longer counts."""

    id: str
    command: list[str]
    files: list[Input]
    stdin: bytes
    env: dict[str, str]
    policy: dict[str, Any]
    tenant: str | None
    mode: str
    disposable: DisposableJob | None = None


class BatchSettings(Struct, frozen=True):
    """What all the jobs of one run share."""

    max_output: int
    max_files: int
    hidden: list[bytes]  # the jobs file and the output folder, should a worker share their disk


class DispatcherSettings(Struct, frozen=True):
    address: str | None
    workers: int | None
    retries: int
    node_wait: float


class Submit(Struct, frozen=True, tag=True):
    ticket: int
    tenant: str | None
    job: bytes
    settings: bytes
    bundles: list[str] = []


class Part(Struct, frozen=True, tag=True):
    """The next bytes of a bundle, which come before the first job that names it."""

    bundle: str
    data: bytes


class Cancel(Struct, frozen=True, tag=True):
    """Drop every job that is under way, and every bundle."""


class Ready(Struct, frozen=True, tag=True):
    """Says that Ray is ready. It is sent again whenever the number of workers changes."""

    workers: int


class Done(Struct, frozen=True, tag=True):
    ticket: int
    attempts: int
    result: bytes


class StartFailed(Struct, frozen=True, tag=True):
    message: str


Order = Submit | Part | Cancel
Reply = Ready | Done | StartFailed
