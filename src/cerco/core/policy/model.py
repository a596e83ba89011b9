"""The policy's shape: one definition for the Python API, validation and the JSON Schema."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Unpack

import msgspec
from msgspec import Meta, Struct, field

from cerco.core.policy import validation
from cerco.core.policy.limits import LIMITS, parse_limit, parse_size
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.sections import Sections
from cerco.core.policy.settings import (
    DISPLAYS,
    FORMAT_VERSION,
    REGISTRIES,
    TERMINAL_GRANTS,
    Settings,
    Source,
    parse_duration,
)
from cerco.errors import PolicyError

Strings = tuple[str, ...]
PresetName = Annotated[str, Meta(extra_json_schema={"enum": list(PRESETS)})]
RegistryName = Annotated[str, Meta(extra_json_schema={"enum": list(REGISTRIES)})]
Display = Annotated[str, Meta(extra_json_schema={"enum": list(DISPLAYS)})]
TerminalGrant = Annotated[str, Meta(extra_json_schema={"enum": list(TERMINAL_GRANTS)})]
Size = str | int | None
Port = Annotated[int, Meta(extra_json_schema={"minimum": 1, "maximum": 65535})]
# Left for validation to refuse: msgspec would turn them into base64, which names another file.
_BYTES = (bytes, bytearray, memoryview)
_PASTED_SECRET = re.compile(r"""(\benv["']?\s*[=:])(?!\s*\{).*"(?=\. )""")


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Files(Section, frozen=True):
    """Paths are relative to the workspace, and ~ is the home folder. The deepest rule wins."""

    write: Annotated[Strings, Meta(description="Readable and writable.")] = ()
    read: Annotated[Strings, Meta(description="Read-only; a glob only takes write away.")] = ()
    deny: Annotated[Strings, Meta(description="Hidden. May hold globs.")] = ()


class Network(Section, frozen=True):
    """Nothing is allowed by default, and deny beats allow."""

    allow: Annotated[
        Strings, Meta(description="HOST, *.DOMAIN, IP or CIDR, with :PORT or 80 and 443.")
    ] = ()
    deny: Annotated[Strings, Meta(description="The same; without a port, every port.")] = ()
    registries: Annotated[
        tuple[RegistryName, ...], Meta(description="Allow what your package managers use.")
    ] = ()
    hosts: Annotated[dict[str, str], Meta(description="Fixed addresses for names.")] = {}
    publish: Annotated[
        tuple[Port, ...], Meta(description="Ports inside, for the host's loopback.")
    ] = ()
    sockets: Annotated[Strings, Meta(description="The host's Unix sockets, by path.")] = ()
    services: Annotated[
        Strings, Meta(description='Services of macOS that may be reached: "trustd".')
    ] = ()


class Credential(Section, frozen=True):
    """A secret that the proxy adds to requests. Inside, its variable holds a placeholder."""

    env: Annotated[str, Meta(description="The variable that holds it on the host.")]
    host: Annotated[str, Meta(description="HOST or HOST:PORT, which this also allows.")]
    allow: Annotated[Strings | None, Meta(description='Such as "GET /repos/**"; default: any.')] = (
        None
    )
    header: Annotated[str | None, Meta(description="Send it in this header.")] = None
    username: Annotated[str | None, Meta(description="Send it as this user's Basic password.")] = (
        None
    )


class Process(Section, frozen=True):
    """The timeout is each command's. The other limits are shared by all in one sandbox."""

    timeout: Annotated[str | float | None, Meta(description='Seconds, or "30s", "10m".')] = None
    memory: Annotated[Size, Meta(description='Such as "2GiB".')] = None
    processes: Annotated[int | None, Meta(description="Processes and threads at once.")] = None
    cpu: Annotated[str | float | None, Meta(description='Cores, or "50%" of one.')] = None
    file_size: Annotated[Size, Meta(description="The largest file that may be written.")] = None
    tmp_size: Annotated[Size, Meta(description="Of /tmp, /var/tmp and /dev/shm, each.")] = None
    disk_reserve: Annotated[Size, Meta(description="The space to keep free on each disk.")] = None
    deny_exec: Annotated[Strings, Meta(description="Programs, by name or by path.")] = ()
    devices: Annotated[Strings, Meta(description='"gpu", or paths under /dev.')] = ()


class Ui(Section, frozen=True):
    """The desktop that programs see, and the terminal that they write to."""

    display: Annotated[Display | None, Meta(description="Default: none.")] = None
    screen: Annotated[str | None, Meta(description='A private one\'s size: "1280x800".')] = None
    terminal: Annotated[
        tuple[TerminalGrant, ...], Meta(description="What output may do beyond the screen.")
    ] = ()


class Changes(Section, frozen=True):
    """Checkpoints and reviews."""

    checkpoint: Annotated[bool | None, Meta(description="Record each run. Default: true.")] = None
    exclude: Annotated[Strings, Meta(description="Paths or globs to leave unrecorded.")] = ()
    keep: Annotated[int | None, Meta(description="How many runs to keep.")] = None
    max_size: Annotated[Size, Meta(description="The most that they may take on disk.")] = None


class Env(Section, frozen=True):
    """The environment is an allowlist; presets carry what toolchains need."""

    passed: Annotated[Strings, Meta(description="Taken from the host; may end in *.")] = field(
        default=(), name="pass"
    )
    set: Annotated[dict[str, str], Meta(description="Set to these values.")] = {}


class Document(Section, frozen=True):
    """A Cerco policy."""

    version: Literal[1] = 1
    extends: Annotated[tuple[PresetName, ...], Meta(description="Presets to build on.")] = ()
    files: Files = Files()
    network: Network = field(default_factory=Network)
    credentials: tuple[Credential, ...] = ()
    process: Process = Process()
    env: Env = field(default_factory=Env)
    ui: Ui = Ui()
    changes: Changes = Changes()


class Policy:
    """A validated policy. Keyword arguments have the shape of `cerco.toml`:

    Policy(extends=["strict"], files={"deny": ["**/*.pem"]}, process={"timeout": "10m"})
    """

    __slots__ = ("_document", "_source")

    def __init__(self, /, **sections: Unpack[Sections]) -> None:
        try:
            plain = msgspec.to_builtins(sections, enc_hook=os.fspath, builtin_types=_BYTES)
        except (TypeError, ValueError, RecursionError) as error:
            raise PolicyError(f"Policy(): {error}. Use strings, lists and dicts.") from None
        self._adopt(plain, Source("the Policy object", Settings()), lambda _: "Policy()")

    @classmethod
    def load(cls, path: "str | os.PathLike[str]") -> "Policy":
        """Read a TOML or JSON file. If it lies in a sandbox's workspace, it needs trust."""
        from cerco.core.policy.loader.policy_file import read_policy_file

        return cls._parse(read_policy_file(os.fspath(path)))

    @classmethod
    def _parse(cls, source: Source) -> "Policy":
        from cerco.core.policy.document import parse_document

        try:
            data, locate = parse_document(source.label, source.content)
        except PolicyError as error:
            # A syntax error quotes its line, where a secret may have been pasted.
            raise PolicyError(_PASTED_SECRET.sub(r'\1 ..."', str(error))) from None
        policy = cls.__new__(cls)
        policy._adopt(data, source, locate)
        return policy

    def _adopt(self, data: Any, source: Source, locate: Callable[[Strings], str]) -> None:
        try:
            self._document = validation.validate(data, Document)
        except validation.InvalidError as error:
            if error.entry is None:
                place = locate(error.key)
            else:
                place = _line_in_entry(source, error.key, error.entry) or (
                    f"{locate(error.key[:1])}, entry {error.entry + 1}"
                )
            raise PolicyError(f"{place}: {error}") from None
        self._source = source._replace(settings=_flatten(self._document))

    def to_dict(self) -> dict[str, Any]:
        """The policy as plain data, which `Policy(**data)` accepts."""
        plain = msgspec.json.decode(msgspec.json.encode(self._document))
        return {"version": FORMAT_VERSION, **{key: plain[key] for key in plain if plain[key]}}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._document == other._document

    def __hash__(self) -> int:
        return hash(self._document.files)

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def _line_in_entry(source: Source, key: Strings, entry: int) -> str | None:
    """Where a key stands in one of several [[tables]] of the same name, or else that table."""
    from cerco.core.policy.document import decode

    lines = decode(source.label, source.content).split("\n")
    starts = [n for n, line in enumerate(lines) if re.match(rf"\s*\[\[\s*{key[0]}\s*\]\]", line)]
    if entry >= len(starts):
        return None
    start, end = [*starts, len(lines)][entry : entry + 2]
    names = [line.partition("=")[0].strip(" \t\"'") for line in lines[start:end]]
    return f"{source.label}, line {start + 1 + (names.index(key[-1]) if key[-1] in names else 0)}"


def source_of(policy: Policy) -> Source:
    return policy._source


def parse(source: Source) -> Source:
    """A file's source, with the settings that its content holds."""
    return Policy._parse(source)._source


def adopt(data: Any, source: Source, locate: Callable[[Strings], str]) -> Source:
    """The same, for content that has been parsed already."""
    policy = Policy.__new__(Policy)
    policy._adopt(data, source, locate)
    return policy._source


def json_schema() -> Mapping[str, Any]:
    schema = msgspec.json.schema(Document)
    definitions = schema["$defs"]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **definitions.pop("Document"),
        "title": "Cerco policy",
        "$defs": definitions,
    }


def _flatten(document: Document) -> Settings:
    timeout, network, changes = document.process.timeout, document.network, document.changes
    limits = {name: getattr(document.process, name) for name in LIMITS}
    return Settings(
        extends=document.extends,
        write=document.files.write,
        read=document.files.read,
        deny=document.files.deny,
        timeout=None if timeout is None else parse_duration(timeout),
        env_pass=document.env.passed,
        env_set=document.env.set,
        allow_hosts=network.allow,
        deny_hosts=network.deny,
        registries=network.registries,
        hosts=network.hosts,
        publish=network.publish,
        sockets=network.sockets,
        services=network.services,
        credentials=[msgspec.structs.asdict(each) for each in document.credentials],
        limits={name: parse_limit(name, each) for name, each in limits.items() if each is not None},
        deny_exec=document.process.deny_exec,
        devices=document.process.devices,
        display=document.ui.display,
        screen=document.ui.screen,
        terminal=document.ui.terminal,
        checkpoint=changes.checkpoint,
        exclude=changes.exclude,
        keep=changes.keep,
        max_size=None if changes.max_size is None else parse_size(changes.max_size),
    )
