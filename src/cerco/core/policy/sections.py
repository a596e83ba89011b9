"""The arguments of `Policy`, for type checkers. `model` has the rules and the explanations."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

Paths = Sequence[str | os.PathLike[str]]
Size = str | int | None


class Files(TypedDict, total=False):
    write: Paths
    read: Paths
    deny: Paths


class Network(TypedDict, total=False):
    allow: Sequence[str]
    deny: Sequence[str]
    registries: Sequence[str]
    hosts: Mapping[str, str]
    publish: Sequence[int]
    sockets: Paths
    services: Sequence[str]


class Credential(TypedDict, total=False):
    env: str
    host: str
    allow: Sequence[str] | None
    header: str | None
    username: str | None


class Process(TypedDict, total=False):
    timeout: str | float | None
    memory: Size
    processes: int | None
    cpu: str | float | None
    file_size: Size
    tmp_size: Size
    disk_reserve: Size
    deny_exec: Paths
    devices: Paths


class Ui(TypedDict, total=False):
    display: str | None
    screen: str | None
    terminal: Sequence[str]


class Changes(TypedDict, total=False):
    checkpoint: bool | None
    exclude: Paths
    keep: int | None
    max_size: Size


Env = TypedDict(
    "Env", {"pass": Sequence[str], "set": Mapping[str, str | os.PathLike[str]]}, total=False
)


class Sections(TypedDict, total=False):
    version: Literal[1]
    extends: Sequence[str]
    files: Files
    network: Network
    credentials: Sequence[Credential]
    process: Process
    env: Env
    ui: Ui
    changes: Changes
