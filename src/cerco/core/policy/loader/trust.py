"""Trust records: a person's word that a policy inside the workspace may grant what it does."""

from __future__ import annotations

from collections.abc import Sequence

from cerco.core.git.checkouts import other_work_trees, tops_above
from cerco.core.host import fs, light_json
from cerco.core.host.disk import Disk, look_at, real_path
from cerco.core.host.files import read_small, replace_file
from cerco.core.host.folders import PROJECT_FILE, Host, digest, fingerprint, make_own_folder
from cerco.core.host.light_typing import Any
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable, quoted, shell_word
from cerco.core.policy.limits import defaults, is_looser
from cerco.core.policy.loader.workspace import is_current_folder
from cerco.core.policy.rules import SOCKETS, Rule, RuleTable
from cerco.core.policy.settings import Settings, Source, last_value
from cerco.errors import TrustError
from cerco.version import __version__

RECORD_VERSION = 1
_LARGEST_RECORD = 64 << 20
# Fields of `Settings`: those that `first_grant` weighs by value, and those that grant nothing.
_WEIGHED = ("extends", "write", "read", "sockets", "display", "checkpoint", "timeout", "limits")
_HARMLESS = ("deny", "deny_hosts", "deny_exec", "screen")


class TrustStore:
    """The records of one workspace."""

    def __init__(self, workspace: str, host: Host, disk: Disk) -> None:
        self._workspace, self._host, self._disk = workspace, host, disk
        self.state_folder, self._folder = host.state_folder, f"{host.state_folder}/trust"
        self._records: dict[str, dict[str, Any] | None] = {}

    def for_source(self, source: Source) -> TrustStore:
        """A project's file above the workspace has the records of its own folder."""
        if source.folder in ("", self._workspace):
            return self
        return TrustStore(source.folder, self._host, self._disk)

    def is_needed_for(self, source: Source) -> bool:
        return self.for_source(source).is_in_workspace(source.file)

    def is_in_workspace(self, file: str | None) -> bool:
        return self._record_name(file) is not None

    def has_record(self, file: str | None) -> bool:
        name = self._record_name(file)
        if name is None:
            return False
        if (entry := look_at(f"{self._folder}/{name}")).kind == "locked":
            raise TrustError(
                f"cannot read the trust records in {printable(self._folder)}. Check the owner and "
                "mode of that folder and those above it."
            )
        return entry.exists

    def known_settings(self, source: Source) -> Settings | None:
        """What this very content was parsed to, which spares a run the parser's imports."""
        record = self._read(source)
        if not record or record["content"] != fingerprint(source.content):
            return None
        settings = record.get("settings")
        return Settings(**settings) if settings and record.get("seal") == _seal(settings) else None

    def is_trusted(self, source: Source, rules: Sequence[Rule]) -> bool:
        """Raises TrustError if it was trusted in some other form."""
        record = self._read(source)
        if record is None or record["content"] != fingerprint(source.content):
            record = self._record_of_other_tree(source) or record
        if record is None:
            return False
        if record["content"] != fingerprint(source.content):
            raise TrustError(
                f"{source.label} has changed since you trusted it. "
                f"{how_to_trust(source, self._workspace)}"
            )
        trusted = {tuple(grant) for grant in record["grants"]}
        for rule in rules:
            if rule.level != "deny" and _grant(rule) not in trusted:
                raise TrustError(
                    f"{source.label}: {quoted(rule.written)} now leads to {printable(rule.path)}, "
                    f"which is not what you trusted. {how_to_trust(source, self._workspace)}"
                )
        return True

    def record(self, source: Source, rules: Sequence[Rule]) -> None:
        import json

        name = self._record_name(source.file)
        assert name is not None
        record = {
            "version": RECORD_VERSION,
            "workspace": self._workspace,
            "file": source.file,
            "content": fingerprint(source.content),
            "extends": source.settings.extends,
            "grants": [_grant(rule) for rule in rules if rule.level != "deny"],
            "settings": source.settings._asdict(),
            "seal": _seal(source.settings._asdict()),
        }
        make_own_folder(self._folder, "XDG_STATE_HOME")
        replace_file(f"{real_path(self._folder)}/{name}", json.dumps(record, indent=1).encode())

    def revoke(self, file: str) -> bool:
        """Returns whether there was a record."""
        if not self.has_record(file):
            return False
        fs.unlink(f"{self._folder}/{self._record_name(file)}")
        return True

    def _record_of_other_tree(self, source: Source) -> dict[str, Any] | None:
        """The trust that another work tree of the repository gave to this very content."""
        tops = tops_above(self._workspace, self._host, self._disk)
        if not tops or not source.file:
            return None
        top = tops[0]
        # The workspace and the file have these same paths below the top of each work tree.
        workspace = self._workspace[len(top) :]
        file = self._disk.resolve_outside(source.file, top)[len(top) :]
        for other in other_work_trees(top, self._disk):
            store = TrustStore(other + workspace, self._host, self._disk)
            record = store._read(source._replace(file=other + file))
            if record and record["content"] == fingerprint(source.content):
                moved = [
                    (*grant[:-1], top + grant[-1][len(other) :])
                    for grant in record["grants"]
                    if is_within(grant[-1], other)
                ]
                return {**record, "grants": [*record["grants"], *moved]}
        return None

    def _record_name(self, file: str | None) -> str | None:
        """A file that the agent can neither write nor redirect needs no record, and gets None.

        Links in the workspace are not followed, so that making one cannot shake off a record.
        """
        if file is None:
            return None
        place = self._disk.resolve_outside(file, self._workspace)
        if place == self._workspace or not is_within(place, self._workspace):
            return None
        return digest(self._workspace, place) + ".json"

    def _read(self, source: Source) -> dict[str, Any] | None:
        name = self._record_name(source.file)
        if name is None or not self.has_record(source.file):
            return None
        if name not in self._records:
            self._records[name] = _read_record(f"{self._folder}/{name}", source, self._workspace)
        return self._records[name]


def is_vouched_for(
    state_folder: str, workspace: str, path: str, content: bytes, *, since: float = 0
) -> bool:
    """Whether a person has trusted exactly this content at this resolved path, since that time."""
    file = f"{state_folder}/trust/{digest(workspace, path)}.json"
    try:
        trusted = light_json.loads(read_small(file, _LARGEST_RECORD))["content"]
        return bool(trusted == fingerprint(content)) and fs.stat(file).st_mtime >= since
    except (OSError, ValueError, TypeError, KeyError):
        return False


def _read_record(path: str, source: Source, workspace: str) -> dict[str, Any]:
    problem = "is damaged"
    try:
        record = dict(light_json.loads(read_small(path, _LARGEST_RECORD)))
        if record["version"] > RECORD_VERSION:
            problem = "was written by a newer Cerco. Upgrade Cerco, or replace the record"
        elif isinstance(record["content"], str) and all(
            isinstance(part, str) for grant in record["grants"] for part in grant
        ):
            return record
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        pass
    raise TrustError(
        f"the trust record of {source.label} {problem}: read the policy, then run "
        f"`{trust_command(source, workspace)}`."
    )


def _seal(settings: object) -> str:
    """Tells whether saved settings are intact, and are what this version would have parsed."""
    return digest(__version__, *Settings._fields, light_json.dumps(settings).decode())


def _grant(rule: Rule) -> tuple[str, ...]:
    return rule.level, rule.written, rule.path


def trust_command(source: Source, workspace: str) -> str:
    """The command that trusts this source, when typed in the current folder."""
    words = ["cerco trust"]
    if source.file != f"{workspace}/{PROJECT_FILE}":
        words.append(f"--policy {shell_word(source.label)}")
    if not is_current_folder(workspace):
        words.append(f"--workspace {shell_word(workspace)}")
    return " ".join(words)


def how_to_trust(source: Source, workspace: str) -> str:
    return f"Read it, then run `{trust_command(source, workspace)}`."


def first_grant(
    source: Source,
    rules: Sequence[Rule],
    without: RuleTable,
    workspace: str,
    earlier: Sequence[Settings],
) -> str | None:
    """Names the first thing that an untrusted source grants, or None if it only tightens.

    `without` is the table without it, and `earlier` are the settings of the sources before it.
    """
    settings = source.settings
    for name in settings.extends:
        if name not in ("default", "strict"):
            return f"extends {quoted(name)}"
    for rule in rules:
        takes_write_away = without.is_writable(rule.path) or (
            without.governing(rule.path).is_readable and is_within(rule.path, workspace)
        )
        if (
            rule.level == "write"
            or rule.name == SOCKETS
            or (rule.level == "read" and not takes_write_away)
        ):
            return f"{rule.name} {quoted(rule.written)}"
    if settings.credentials:
        return f"the credential {quoted(settings.credentials[0]['env'])}"
    if settings.display not in (None, "none"):
        return f"ui.display {quoted(str(settings.display))}"
    if settings.checkpoint is False:
        return "changes.checkpoint = false"
    timeout = last_value(earlier, "timeout")
    if settings.timeout and timeout and settings.timeout > timeout:
        return "a longer process.timeout"
    limits = {name: value for each in earlier for name, value in each.limits.items()}
    for name, value in settings.limits.items():
        if is_looser(name, value, {**defaults(), **limits}.get(name, value)):
            return f"a {'lower' if name == 'disk_reserve' else 'higher'} process.{name}"
    return _first_other_key(settings)


def _first_other_key(settings: Settings) -> str | None:
    """Any value of a key that `first_grant` does not know counts as a grant."""
    from cerco.core.policy.keys import KEYS

    if settings.plain:
        name, plain = next(iter(settings.plain.items()))
        return f"{name} {quoted(str(plain))}"
    for location, key in KEYS.items():
        if location[0] == "credentials" or key.setting in ("plain", *_WEIGHED, *_HARMLESS):
            continue
        value = getattr(settings, key.setting)
        if value or value in (0, ""):
            first = next(iter(value)) if isinstance(value, list | tuple | dict) else value
            return f"{'.'.join(location)} {quoted(str(first))}"
    return None
