"""The policy that `cerco policy suggest` prints: the one in force, with what a run lacked."""

import re
import tomllib
from collections.abc import Sequence

from cerco.core.denials import Denial
from cerco.core.host.disk import Disk, look_at
from cerco.core.host.folders import PROJECT_FILE, Host
from cerco.core.host.text import printable
from cerco.core.policy.document import decode, parse_document
from cerco.core.policy.loader.policy_file import read_policy_file
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import parse
from cerco.core.policy.settings import FORMAT_VERSION, Settings, Source
from cerco.errors import PolicyError
from cerco.learn import editing
from cerco.learn.caution import Caution
from cerco.learn.origin import PolicyOrigin
from cerco.learn.saving import is_json
from cerco.learn.suggest import MARK, Doubt, ExistingPolicy, Proposal, spelling, suggest

# More than a person would review at once. The next round brings the rest.
_MOST_RULES = 100
_MOST_DOUBTS = 100
_HEADING = "# These need a person's judgement, and were not added:"
_OLD_DOUBTS = re.compile(rf"\n*^{re.escape(_HEADING)}\n(?:#   .*\n)*", re.MULTILINE)
_SUGGESTED = re.compile(rf'^\s*("(?:[^"\\\n]|\\.)*"),\s*# {MARK} ', re.MULTILINE)


class SuggestedPolicy:
    def __init__(self, origin: PolicyOrigin, denials: Sequence[Denial], host: Host) -> None:
        """Refuses a policy that a run would refuse, such as an untrusted one."""
        self._origin, self._host, self._disk = origin, host, Disk()
        self.file = origin.file or f"{origin.workspace}/{PROJECT_FILE}"
        source = None
        if origin.file or look_at(self.file).kind != "missing":
            source = parse(read_policy_file(self.file, origin.file or PROJECT_FILE))
        flags = Source("the command line", origin.flags)
        perimeter = load_perimeter(origin.workspace, source, flags, host, self._disk)
        network = perimeter.network or perimeter.closed_network
        perimeter = perimeter._replace(network=network)
        self._base = _as_toml(source) if source else f"version = {FORMAT_VERSION}\n"
        earlier = ExistingPolicy(
            source.label if source else PROJECT_FILE, _suggested_in(self._base)
        )
        caution = Caution(perimeter, self.file, host, self._disk)
        proposals, self.doubts = suggest(denials, perimeter, earlier, caution, self._disk)
        if rest := proposals[_MOST_RULES:]:
            self.doubts.insert(0, Doubt(f"{len(rest)} more rules", "run again with these first"))
        self.proposals = self._loadable(proposals[:_MOST_RULES])

    def text(self) -> str:
        text = self._with(self.proposals)
        self._load(text)
        if not self.doubts:
            return text
        lines = "".join(f"#   {line}\n" for line in self.doubt_lines())
        return f"{text.rstrip()}\n\n{_HEADING}\n{lines}"

    def doubt_lines(self) -> list[str]:
        lines = [printable(f"{what}: {why}") for what, why in self.doubts[:_MOST_DOUBTS]]
        rest = len(self.doubts) - len(lines)
        return [*lines, f"and {rest} more"] if rest else lines

    def _loadable(self, proposals: list[Proposal]) -> list[Proposal]:
        """Leaves out those with which a run would not start, such as a published port."""
        try:
            self._load(self._with(proposals))
        except PolicyError as error:
            if not proposals:
                raise
            if len(proposals) > 1:
                half = len(proposals) // 2
                return self._loadable(proposals[:half]) + self._loadable(proposals[half:])
            self.doubts.append(Doubt(f"{proposals[0].key} {proposals[0].value}", str(error)))
            return []
        return proposals

    def _with(self, proposals: Sequence[Proposal]) -> str:
        text, flags = self._base, self._origin.flags
        for key, flag, values in (
            ("extends", "--preset", flags.extends),
            ("files.read", "--read", map(spelling, flags.read)),
            ("files.write", "--write", map(spelling, flags.write)),
            ("files.deny", "--deny", map(spelling, flags.deny)),
            ("network.allow", "--allow-host", flags.allow_hosts),
            ("network.registries", "--registry", flags.registries),
            ("network.publish", "--publish", flags.publish),
            ("env.pass", "--env", flags.env_pass),
        ):
            for value in values:
                text = editing.add_entry(text, key, value, f"from {flag}")
        if flags.timeout:
            text = editing.set_timeout(text, flags.timeout)
        for key, value, comment, replaces in proposals:
            for entry in replaces:
                text = editing.remove_read(text, entry)
            text = editing.add_rule(text, key, value, comment)
        return text

    def _load(self, text: str) -> None:
        source = parse(Source("the suggested policy", Settings(), self.file, text.encode()))
        workspace = self._origin.workspace
        load_perimeter(workspace, source, None, self._host, self._disk, as_if_trusted=True)


def _as_toml(source: Source) -> str:
    """Its own text, unless that is JSON or could steer a terminal."""
    text = decode(source.label, source.content)
    if is_json(source) or not re.sub("[\n\t]", "", text).isprintable():
        return editing.as_toml(parse_document(source.label, source.content)[0]) or "version = 1\n"
    return _OLD_DOUBTS.sub("\n", text.rstrip("\n") + "\n")


def _suggested_in(text: str) -> set[str]:
    try:
        return set(tomllib.loads(f"all = [{','.join(_SUGGESTED.findall(text))}]")["all"])
    except ValueError:
        return set()
