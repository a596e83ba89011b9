"""A job as it is written, checked and made ready to ship."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from cerco import CercoError, Policy
from cerco.cluster.bundles import Bundles
from cerco.cluster.functions import pickled
from cerco.cluster.inputs import Checked, Inputs, secret_places
from cerco.cluster.wire import DisposableJob, Job
from cerco.core.host.text import did_you_mean, native, quoted
from cerco.core.policy.settings import parse_duration
from cerco.images.sources import source_of
from cerco.tenancy import NAME

JOB_VERSION = 1
MODES = ("enforce", "learn")  # permissive would let a job through to Ray
_OF_DISPOSABLE = ("repository", "image", "mount_at", "user", "function")
_KEYS = ["id", "command", "files", "stdin", "env", "timeout", "policy", "tenant", "mode", "version"]
_KEYS += [*_OF_DISPOSABLE, "args"]
_LONGEST_ID = 200


class Defaults(NamedTuple):
    """What a run gives to each of its jobs."""

    policy: Mapping[str, Any]
    tenant: str | None
    mode: str


class JobParser:
    """Checks written jobs. Every mistake is a ValueError, to which the caller adds the line."""

    def __init__(self, defaults: Defaults, folder: str, hidden: Collection[str] = ()) -> None:
        """`hidden` are real paths that no shipped folder brings along."""
        self._defaults, self._folder = defaults, folder
        self._withheld = frozenset((*hidden, *secret_places()))
        self.bundles = Bundles(self._withheld)
        self._checked: Checked = {}
        self._policy_file = functools.lru_cache(64)(self._load_policy)

    def parse(self, written: Any, *, reads: bool = True) -> Job:
        """Unless it `reads`, input files are checked but their content is left out."""
        if not isinstance(written, Mapping):
            raise ValueError('a job is an object, such as {"id": "a", "command": ["ls"]}')
        for key in written:
            if key not in _KEYS:
                raise ValueError(f"unknown key {quoted(str(key))}. {did_you_mean(str(key), _KEYS)}")
        given = {key: value for key, value in written.items() if value is not None}
        version = given.get("version", JOB_VERSION)
        if type(version) is not int or version != JOB_VERSION:
            raise ValueError(f'"version" must be {JOB_VERSION}. For a later one, upgrade Cerco')
        inputs = Inputs(self._folder, self._withheld, None if reads else self._checked)
        defaults = self._defaults
        tenant = checked_tenant(given.get("tenant", defaults.tenant))
        if defaults.tenant and tenant != defaults.tenant:
            raise ValueError(f'"tenant" differs from this run\'s, {quoted(defaults.tenant)}')
        policy = layered(defaults.policy, self._policy(given.get("policy", {})))
        return Job(
            id=_id(given.get("id")),
            command=[] if "function" in given else _command(given.get("command")),
            files=inputs.files(given.get("files", {})),
            stdin=inputs.stdin(given.get("stdin", b"")),
            env=_env(given.get("env", {})),
            policy=with_timeout(policy, given.get("timeout")),
            tenant=tenant,
            mode=checked_mode(given.get("mode", defaults.mode)),
            disposable=self._disposable(given, inputs),
        )

    def _disposable(self, given: Mapping[str, Any], inputs: Inputs) -> DisposableJob | None:
        for key, others in (("function", ("command", "stdin", "env")), ("repository", ("files",))):
            for other in others:
                if key in given and other in given:
                    raise ValueError(f'a job with a "{key}" takes no "{other}". Remove one')
        if "args" in given and "function" not in given:
            raise ValueError('"args" are for a "function". A command has its own')
        if given.keys().isdisjoint(_OF_DISPOSABLE):
            return None
        if given.get("mode", self._defaults.mode) != "enforce":
            raise ValueError('a job in a disposable sandbox has only the "mode" "enforce"')
        if given.get("user") not in (None, "root"):
            raise ValueError('"user" must be "root", or be left out')
        repository = shipped = reference = function = None
        if "repository" in given:
            if not os.path.isdir(path := inputs.real_path(given["repository"], "repository")):
                raise ValueError(f'"repository" must be a folder, and {quoted(path)} is none')
            repository = self.bundles.name_of(path)
        if "image" in given:
            if os.path.exists(path := inputs.real_path(given["image"], "image")):
                shipped = self.bundles.name_of(path)
            else:
                reference = source_of(given["image"]).name
        mount_at = _text(given.get("mount_at", "/workspace"), '"mount_at"')
        if "function" in given:
            function = pickled(given["function"], given.get("args", ()))
        return DisposableJob(repository, shipped, reference, mount_at, given.get("user"), function)

    def _policy(self, written: Any) -> Mapping[str, Any]:
        try:
            if isinstance(written, str | os.PathLike):
                return self._policy_file(os.fspath(written))
            if isinstance(written, Policy):
                return written.to_dict()
            if isinstance(written, Mapping) and all(isinstance(key, str) for key in written):
                return Policy(**written).to_dict() if written else {}
        except CercoError as error:
            raise ValueError(str(error).replace("Policy():", '"policy":', 1)) from None
        raise ValueError('"policy" must be a file\'s path, or an object shaped like cerco.toml')

    def _load_policy(self, path: str) -> Mapping[str, Any]:
        return Policy.load(os.path.join(self._folder, os.path.expanduser(native(path)))).to_dict()


def layered(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two policies in the usual way: lists accumulate, and scalars override."""
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, dict):
            value = layered(below.get(key, {}), value)
        merged[key] = [*below.get(key, ()), *value] if isinstance(value, list) else value
    return merged


def with_timeout(policy: Mapping[str, Any], timeout: Any) -> dict[str, Any]:
    if timeout is None:
        return dict(policy)
    is_duration = isinstance(timeout, str | int | float) and not isinstance(timeout, bool)
    try:
        seconds = parse_duration(timeout if is_duration else 0)
    except ValueError as error:
        raise ValueError(f'"timeout": {error}') from None
    return layered(policy, {"process": {"timeout": seconds}})


def checked_tenant(name: Any) -> str | None:
    if name is None or (isinstance(name, str) and re.fullmatch(NAME, name)):
        return name
    raise ValueError('"tenant" must be a name of up to 64 letters, digits, - and _')


def checked_mode(mode: Any) -> str:
    if mode not in MODES:
        raise ValueError('"mode" must be "enforce" or "learn"')
    return str(mode)


def _id(written: Any) -> str:
    name = str(written) if type(written) is int else written
    if not isinstance(name, str) or not name.strip():
        raise ValueError('it needs an "id": text or a whole number that no other job has')
    if not name.isprintable() or len(name) > _LONGEST_ID:
        raise ValueError(f'"id" must be printable, and at most {_LONGEST_ID} characters long')
    return name


def _command(written: Any) -> list[str]:
    if isinstance(written, str) and written.strip():
        written = ["/bin/sh", "-c", written]
    if not isinstance(written, list | tuple) or not written or written[0] == "":
        raise ValueError('it needs a "command": a list such as ["ls", "-l"], or a line for sh')
    words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in written]
    return [_text(word, 'each word of "command"') for word in words]


def _env(written: Any) -> dict[str, str]:
    if not isinstance(written, Mapping):
        raise ValueError('"env" must map names to values, as in {"SEED": "1"}')
    for name, value in written.items():
        if not _text(name, 'each name in "env"') or "=" in name:
            raise ValueError(f'{quoted(name)} in "env" cannot be a variable\'s name')
        _text(value, f'{quoted(name)} in "env"')
    return dict(written)


def _text(value: Any, subject: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{subject} must be text in quotes")
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError(f"{subject} cannot hold a NUL, or half of a surrogate pair")
    return value
