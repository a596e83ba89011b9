"""Every key of a policy, each declared once.

A declaration gives the key's type, for `cerco.Policy(...)` and for files alike, and its `Key`. The
parser, its errors and the JSON Schema all follow from that.

A new key is *plain*: its value arrives in `Perimeter.plain`, under its dotted name, with no more
code. It needs trust, a ceiling can fix its value, and a run is refused unless the backend says
that it enforces the key. A key whose values must be merged or looked up on the disk has a field of
its own in `Settings` instead, and code in `loader/`.
"""

import os
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Required, TypedDict

from cerco.core.policy import network_checks
from cerco.core.policy import value_checks as checks
from cerco.core.policy.limits import LIMITS, parse_limit, parse_size
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.settings import (
    DISPLAYS,
    REGISTRIES,
    TERMINAL_GRANTS,
    Settings,
    parse_duration,
)
from cerco.core.policy.shape import Location, fields_of

Path = str | os.PathLike[str]
Paths = Sequence[Path]
Words = Sequence[str]
Size = str | int | None


def _as_it_is(value: Any) -> Any:
    return value


class Key(NamedTuple):
    description: str
    #: Gives a value, or one entry of a list or table, in its normal form. Raises ValueError.
    check: Callable[[Any], Any] = _as_it_is
    #: Its field in `Settings`, if that has another name. The field "limits" is a dict, which takes
    #: the value under the key's own name; see `limits.LIMITS`. Without any field, the key is plain.
    setting: str = ""
    #: Turns the whole value into what that field holds.
    parse: Callable[[Any], Any] = _as_it_is
    #: What the JSON Schema says of a value or an entry, besides its type.
    schema: Mapping[str, Any] = {}


def _limit(name: str, description: str) -> Key:
    assert name in LIMITS, "a limit is listed there first"
    parse = partial(parse_limit, name)
    return Key(description, checks.parsed_by(parse), "limits", parse)


def _choice(description: str, check: Callable[[str], str], choices: Iterable[str]) -> Key:
    return Key(description, checks.word(check), schema={"enum": list(choices)})


class Files(TypedDict, total=False):
    """Paths are relative to the workspace, and ~ is the home folder. The deepest rule wins."""

    write: Annotated[Paths, Key("Readable and writable.", checks.grant)]
    read: Annotated[Paths, Key("Read-only; a glob only takes write away.", checks.read_entry)]
    deny: Annotated[Paths, Key("Hidden. May hold globs.", checks.deny_entry)]


class Network(TypedDict, total=False):
    """Nothing is allowed by default, and deny beats allow."""

    allow: Annotated[
        Words,
        Key(
            "HOST, *.DOMAIN, IP or CIDR, with :PORT or 80 and 443.",
            network_checks.host_rule,
            "allow_hosts",
        ),
    ]
    deny: Annotated[
        Words, Key("The same; without a port, every port.", network_checks.host_rule, "deny_hosts")
    ]
    registries: Annotated[
        Words, _choice("Allow what your package managers use.", network_checks.registry, REGISTRIES)
    ]
    hosts: Annotated[
        Mapping[str, str], Key("Fixed addresses for names.", network_checks.fixed_address)
    ]
    publish: Annotated[
        Sequence[int],
        Key(
            "Ports inside, for the host's loopback.",
            network_checks.port,
            schema={"minimum": 1, "maximum": 65535},
        ),
    ]
    sockets: Annotated[Paths, Key("The host's Unix sockets, by path.", checks.grant)]
    services: Annotated[
        Words,
        Key(
            'Services of macOS that may be reached: "trustd".', checks.word(network_checks.service)
        ),
    ]


class Credential(TypedDict, total=False):
    """A secret that the proxy adds to requests. Inside, its variable holds a placeholder."""

    env: Required[
        Annotated[str, Key("The variable that holds it on the host.", network_checks.variable)]
    ]
    host: Required[
        Annotated[
            str, Key("HOST or HOST:PORT, which this also allows.", network_checks.single_host)
        ]
    ]
    allow: Annotated[
        Words | None, Key('Such as "GET /repos/**"; default: any.', network_checks.request_rule)
    ]
    header: Annotated[str | None, Key("Send it in this header.", network_checks.header)]
    username: Annotated[
        str | None, Key("Send it as this user's Basic password.", network_checks.username)
    ]


class Process(TypedDict, total=False):
    """The timeout is each command's, and file_size each file's. The rest is for a whole sandbox."""

    timeout: Annotated[
        str | float | None,
        Key('Seconds, or "30s", "10m".', checks.parsed_by(parse_duration), parse=parse_duration),
    ]
    memory: Annotated[Size, _limit("memory", 'Such as "2GiB".')]
    processes: Annotated[int | None, _limit("processes", "Processes and threads at once.")]
    cpu: Annotated[str | float | None, _limit("cpu", 'Cores, or "50%" of one.')]
    file_size: Annotated[Size, _limit("file_size", "The largest file that may be written.")]
    tmp_size: Annotated[Size, _limit("tmp_size", "Of /tmp, /var/tmp and /dev/shm, each.")]
    disk_reserve: Annotated[Size, _limit("disk_reserve", "The space to keep free on each disk.")]
    deny_exec: Annotated[Paths, Key("Programs, by name or by path.", checks.program)]
    devices: Annotated[Paths, Key('"gpu", or paths under /dev.', checks.word(checks.device))]


# Its first key is a word of Python's, so it cannot be a class.
Env = TypedDict(
    "Env",
    {
        "pass": Annotated[
            Words,
            Key("Taken from the host; may end in *.", checks.word(checks.variable), "env_pass"),
        ],
        "set": Annotated[
            Mapping[str, Path], Key("Set to these values.", checks.assignment, "env_set")
        ],
    },
    total=False,
)
Env.__doc__ = "The environment is an allowlist; presets carry what toolchains need."


class Ui(TypedDict, total=False):
    """The desktop that programs see, and the terminal that they write to."""

    display: Annotated[
        str | None, Key("Default: none.", checks.display, schema={"enum": list(DISPLAYS)})
    ]
    screen: Annotated[str | None, Key('A private one\'s size: "1280x800".', checks.screen)]
    terminal: Annotated[
        Words,
        _choice("What output may do beyond the screen.", checks.terminal_grant, TERMINAL_GRANTS),
    ]


class Changes(TypedDict, total=False):
    """Checkpoints and reviews."""

    checkpoint: Annotated[bool | None, Key("Record each run. Default: true.")]
    exclude: Annotated[Paths, Key("Paths or globs to leave unrecorded.", checks.exclusion)]
    keep: Annotated[int | None, Key("How many runs to keep.", checks.count)]
    max_size: Annotated[
        Size, Key("The most that they may take on disk.", checks.store_size, parse=parse_size)
    ]


class Sections(TypedDict, total=False):
    """A Cerco policy."""

    version: Literal[1]
    extends: Annotated[Words, _choice("Presets to build on.", checks.preset, PRESETS)]
    files: Files
    network: Network
    credentials: Sequence[Credential]
    process: Process
    env: Env
    ui: Ui
    changes: Changes


def declared(kind: Any) -> tuple[Any, Key | None]:
    """A field's type, and its `Key` unless it is a table or a list of tables."""
    if typing.get_origin(kind) is Required:
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Annotated:
        return typing.get_args(kind)[0], typing.get_args(kind)[1]
    return kind, None


def _keys_in(shape: Any, above: Location) -> Iterator[tuple[Location, Key]]:
    for name, field in fields_of(shape).items():
        kind, key = declared(field)
        if key:
            own = name if name in Settings._fields else "plain"
            yield (*above, name), key._replace(setting=key.setting or own)
        for table in filter(typing.is_typeddict, (kind, *typing.get_args(kind))):
            yield from _keys_in(table, (*above, name))


KEYS = dict(_keys_in(Sections, ()))
PLAIN_KEYS = [
    ".".join(place)
    for place, key in KEYS.items()
    if key.setting == "plain" and place[0] != "credentials"
]
