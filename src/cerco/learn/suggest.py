"""From denials to the narrowest rules that cover them.

A report says only what to look at. Each target is resolved and judged again here.

A read or exec gets `files.read` of its path, and so does a `stat`, unless something beneath it is
granted or wanted. A write gets `files.write` of its file. Making, removing or renaming a name needs
its folder, so that gets the nearest one that exists. A connection gets its HOST:PORT or its socket,
and a look-up alone gets the name, which means ports 80 and 443.

Since `read` beats `write` on the same path, a new write rule replaces a read rule that only showed
that path. The rules of an earlier round are known by their comments, which a JSON policy lacks.
"""

import os
import stat
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cerco.core.denials import NAMING, OTHERS, Denial
from cerco.core.host import fs
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors, child_of, is_within, name_of, parent_of
from cerco.core.policy.addresses import Endpoint, class_of, parse_endpoint
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.model import Policy
from cerco.core.policy.network import Network
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import Rule
from cerco.errors import PolicyError
from cerco.learn.caution import Caution, about_host

# How each suggested rule's comment starts, by which a later round knows it.
MARK = "needed by"

_MANY = 5
# A job that stops at its first denial shows one file a round, so a folder comes sooner.
_MANY_OVER_ROUNDS = 3
_LONGEST_PATH = 4096
# Rules that only say what is granted so far. Any other was meant to refuse.
_HIDING = ("default", "strict", "home", "tmp", "shm", "cache")
_OPEN_ENDED = (*_HIDING, "toolchain", "store", "repository")


class Proposal(NamedTuple):
    key: str
    value: str
    comment: str
    replaces: tuple[str, ...] = ()  # entries of files.read that would outweigh it


class Doubt(NamedTuple):
    """Something that needs a person's judgement."""

    what: str
    why: str


class ExistingPolicy(NamedTuple):
    """The policy file that the rules are for."""

    label: str
    suggested: Collection[str]  # its entries that came from an earlier round


def suggest(
    denials: Iterable[Denial],
    perimeter: Perimeter,
    earlier: ExistingPolicy,
    caution: Caution,
    disk: Disk,
) -> tuple[list[Proposal], list[Doubt]]:
    needs = _Needs(perimeter, earlier, caution, disk)
    for denial in denials:
        # Python does without its bytecode cache, and the host would run what is written there.
        if not is_caching_bytecode(denial, disk):
            needs.add(denial)
    proposals = needs.proposals()
    return proposals, list(dict.fromkeys(needs.doubts))


def is_caching_bytecode(denial: Denial, disk: Disk) -> bool:
    """An installer also writes such a folder, but moves it whole, or puts it beside no source."""
    folder, found, within = f"{denial.target}/".partition("/__pycache__/")
    if not found or denial.operation in ("read", "stat") or not _is_path(denial.target):
        return False
    is_moved_whole = denial.operation == "rename" and not within
    return not is_moved_whole and any(name.endswith(".py") for name in disk.names(folder))


class _Needs:
    def __init__(
        self, perimeter: Perimeter, earlier: ExistingPolicy, caution: Caution, disk: Disk
    ) -> None:
        self._perimeter, self._earlier = perimeter, earlier
        self._caution, self._disk = caution, disk
        self._wanted: dict[str, dict[str, list[Denial]]] = {
            key: {} for key in ("files.write", "files.read", "network.allow", "network.sockets")
        }
        self._looks: list[Denial] = []
        self._passed: set[str] = set()  # folders on the way to some target
        self.doubts: list[Doubt] = []

    def add(self, denial: Denial) -> None:
        if denial.target == OTHERS:
            why = "there were too many to record; run again with these rules"
            self.doubts.append(Doubt(OTHERS, why))
        elif denial.rule == "ceiling":
            self._doubt(denial, "the administrator's ceiling forbids it")
        elif denial.kind == "network":
            self._add_host(denial)
        elif denial.kind == "socket" and denial.target.startswith("@"):
            self._doubt(denial, "no rule can allow an abstract socket of the host's")
        elif denial.kind not in ("file", "socket") or not _is_path(denial.target):
            self._doubt(denial, "Cerco does not record such a denial")
        elif denial.kind == "socket":
            self._add_socket(denial)
        else:
            self._passed.update(ancestors(denial.target))
            self._looks.append(denial) if denial.operation == "stat" else self._add_file(denial)

    def proposals(self) -> list[Proposal]:
        granted = [rule.path for rule in self._perimeter.rules if rule.is_readable]
        self._passed.update(folder for path in granted for folder in ancestors(path))
        for denial in self._looks:
            if self._disk.entry(denial.target).kind == "link":
                self._add_link(denial)
            # A folder shows as soon as something in it is granted.
            elif denial.target not in self._passed:
                self._add_file(denial)
        writes = self._collapsed("files.write", ())
        reads = self._collapsed("files.read", writes)
        hosts = self._wanted["network.allow"]
        with_port = {value.rpartition(":")[0] for value in hosts}
        return [
            *(self._for_path("files.read", *each) for each in sorted(reads.items(), key=_first)),
            *(self._for_path("files.write", *each) for each in sorted(writes.items(), key=_first)),
            *(
                Proposal("network.allow", value, self._comment(denials) + _reach_of(value))
                for value, denials in sorted(hosts.items(), key=_first)
                if value not in with_port
            ),
            *(
                self._for_path("network.sockets", *e)
                for e in self._wanted["network.sockets"].items()
            ),
        ]

    def _add_file(self, denial: Denial) -> None:
        disk, writing = self._disk, denial.operation in ("write", *NAMING)
        if denial.operation in NAMING:
            folder = disk.resolve(parent_of(denial.target)).path
            target = fs.path.normpath(child_of(folder, name_of(denial.target)))
            path = parent_of(target)
        else:
            path = target = disk.resolve(denial.target).path
        if writing:
            path = next(each for each in (path, *ancestors(path)) if disk.entry(each).exists)
        elif not disk.entry(path).exists:
            return
        if self._is_allowed(target, writing) and self._is_allowed(path, writing):
            return
        why = self._refusal(target, writing) or self._objection(path, writing)
        if not why and target != path:
            why = self._caution.about_path(target, writing=writing)
        if why:
            self._doubt(denial, why)
        else:
            self._want("files.write" if writing else "files.read", path, denial)

    def _add_link(self, denial: Denial) -> None:
        """A link in a hidden folder shows only if some rule is written through it."""
        link, rules = denial.target, self._perimeter.rules
        path, links = self._disk.resolve(link)
        if self._is_allowed(link, False) or any(link in rule.links for rule in rules):
            return
        why = self._objection(link, False) or self._objection(path, False)
        if any(map(rules.is_writable, (path, *links))):
            why = why or "this link leads into a writable folder; use that path instead"
        if why:
            self._doubt(denial, why)
        else:
            self._want("files.read", link, denial)

    def _add_socket(self, denial: Denial) -> None:
        path = self._disk.resolve(denial.target).path
        if decide(self._perimeter, Access("connect", path)).allowed:
            return
        why = self._refusal(path, False) or self._caution.about_socket(path) or self._unspelt(path)
        if why or not _is_socket(path):
            self._doubt(denial, why or "there is no socket there now")
        else:
            self._want("network.sockets", path, denial)

    def _add_host(self, denial: Denial) -> None:
        if denial.operation == "socket":
            self._doubt(denial, "its destination is unknown; the bubblewrap backend can tell")
            return
        if denial.operation not in ("connect", "resolve"):
            self._doubt(denial, "the host is allowed, but this request to it is not")
            return
        try:
            endpoint = parse_endpoint(denial.target, 443)
        except ValueError:
            self._doubt(denial, "that is not one host")
            return
        decision = decide(self._perimeter, Access("connect", str(endpoint)))
        is_look_up = denial.operation == "resolve" and isinstance(endpoint.host, str)
        if is_look_up and (self._perimeter.network or Network()).open_ports(endpoint.host):
            return
        if decision.allowed:
            if denial.rule == "network.addresses":
                self._doubt(
                    denial, "the name is allowed, but leads to an address that is not public"
                )
        elif decision.rule != "network":
            self._doubt(denial, decision.reason)
        elif why := about_host(endpoint.host):
            self._doubt(denial, why)
        else:
            self._want("network.allow", str(endpoint.host if is_look_up else endpoint), denial)

    def _is_allowed(self, path: str, writing: bool) -> bool:
        return decide(self._perimeter, Access("write" if writing else "read", path, True)).allowed

    def _refusal(self, path: str, writing: bool) -> str | None:
        """Why the policy refuses this on purpose, if it does."""
        for operation in ("read", "write") if writing else ("read",):
            decision = decide(self._perimeter, Access(operation, path, True))
            if decision.allowed or decision.rule in _OPEN_ENDED:
                continue
            if decision.rule != "files.read" or not self._only_grants(
                self._perimeter.rules.governing(path)
            ):
                return decision.reason
        return None

    def _only_grants(self, rule: Rule) -> bool:
        """Whether a read rule of this file is there to show a path, not to keep it unchanged."""
        above = rule
        while above.name == "files.read" and above.path != "/":
            above = self._perimeter.rules.above(above.path)
        return rule.source == self._earlier.label and above.name in _HIDING

    def _objection(self, path: str, writing: bool) -> str | None:
        return (
            self._refusal(path, writing)
            or self._caution.about_path(path, writing=writing)
            or self._unspelt(path)
        )

    def _unspelt(self, path: str) -> str | None:
        try:
            Policy(files={"write": [spelling(self._perimeter.short(path))]})
        except PolicyError:
            return "a policy cannot spell this name; consider its folder"
        return None

    def _collapsed(self, key: str, covered: Collection[str]) -> dict[str, list[Denial]]:
        """Many siblings become their folder, and whatever lies in a wanted folder joins it."""
        wanted = {
            path: denials
            for path, denials in self._wanted[key].items()
            if not any(each in covered for each in (path, *ancestors(path)))
        }
        before = [
            parent_of(rule.path)
            for rule in self._perimeter.rules
            if rule.name == key and rule.written in self._earlier.suggested
        ]
        for depth in range(max((path.count("/") for path in wanted), default=0), 2, -1):
            parents = [parent_of(path) for path in wanted if path.count("/") == depth]
            for folder in set(parents):
                count = parents.count(folder) + before.count(folder)
                if (
                    count >= (_MANY_OVER_ROUNDS if folder in before else _MANY)
                    and not is_within(self._perimeter.workspace, folder)
                    and not self._objection(folder, key == "files.write")
                ):
                    wanted.setdefault(folder, [])
        merged: dict[str, list[Denial]] = {}
        for path, denials in wanted.items():
            top = [each for each in (path, *ancestors(path)) if each in wanted][-1]
            merged.setdefault(top, []).extend(denials)
        return merged

    def _for_path(self, key: str, path: str, denials: list[Denial]) -> Proposal:
        replaces = tuple(
            rule.written
            for rule in (self._perimeter.rules.granted_within(path) if key == "files.write" else ())
            if rule.name == "files.read"
            and self._only_grants(rule)
            and (
                rule.path == path
                or rule.written in self._earlier.suggested
                or any(is_within(each.target, rule.path) for each in denials)
            )
        )
        comment = self._comment(denials) + ("; in place of read" if replaces else "")
        return Proposal(key, spelling(self._perimeter.short(path)), comment, replaces)

    def _comment(self, denials: Sequence[Denial]) -> str:
        names = list(dict.fromkeys(name_of(each.program)[:30] for each in denials if each.program))
        who = ", ".join(names[:3]) + (" and others" if names[3:] else "") or "the command"
        first = min(denials, key=lambda each: each.operation == "stat")
        others = len({each.target for each in denials}) - 1
        more = f" and {others} more" if others else ""
        return f"{MARK} {who}: {first.act} {name_of(first.target)[:60]}{more}"

    def _want(self, key: str, value: str, denial: Denial) -> None:
        self._wanted[key].setdefault(value, []).append(denial)

    def _doubt(self, denial: Denial, why: str) -> None:
        target = self._perimeter.short(denial.target)[:300]
        what = denial.act if denial.operation == "socket" else f"{denial.act} {target}"
        who = f" by {name_of(denial.program)[:30]}" if denial.program else ""
        self.doubts.append(Doubt(what + who, why))


def spelling(path: str) -> str:
    """A path so written that a policy does not take its start for something else."""
    is_home = path == "~" or path.startswith("~/")
    return f"./{path}" if path.startswith(("$", "%", "!", " ", "~")) and not is_home else path


def _first(item: tuple[str, object]) -> str:
    return item[0]


def _is_path(target: str) -> bool:
    try:
        raw = os.fsencode(target)
    except UnicodeError:
        return False
    is_plain = fs.path.normpath(target) == target and not target.startswith("//")
    return is_plain and raw.startswith(b"/") and b"\0" not in raw and len(raw) <= _LONGEST_PATH


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(fs.lstat(path).st_mode)
    except OSError:
        return False


def _reach_of(value: str) -> str:
    endpoint: Endpoint = parse_endpoint(value, 443)
    kinds = {class_of(address) for address in Network().fixed_addresses(endpoint.host)}
    if "loopback" in kinds:
        return "; REACHES THIS MACHINE"
    return "; on a private network" if "private" in kinds else ""
