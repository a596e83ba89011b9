"""A run's denials in a few lines, for stderr."""

from collections.abc import Callable, Sequence

from cerco.core.denials import OTHERS, Denial
from cerco.core.host.paths import ancestors, name_of, parent_of
from cerco.core.host.text import printable, shell_word

MOST_LINES = 20
_MANY = 4
_LONGEST_NAME = 200
_LONGEST_LINE = 1000
# For any other rule, a grant of the folder would not help.
_LIFTED_BY_FOLDER = (
    "default",
    "strict",
    "toolchain",
    "store",
    "repository",
    "home",
    "tmp",
    "cache",
)

_Group = tuple[str, str, bool, str]  # operation, rule, blocked, folder


def summarise(denials: Sequence[Denial], short: Callable[[str], str]) -> list[str]:
    """Printable lines, the gravest first. `short` abbreviates a path."""
    entries, lines = gathered(denials, short), []
    for denial, members in entries[:MOST_LINES]:
        target = short(denial.target) if denial.target.startswith("/") else denial.target
        target = _clipped(target, _LONGEST_NAME)
        if len(members) > 1:
            target = f"{len(members)} paths in {target}"
        lines.append(_clipped(printable(denial.describe(target)), _LONGEST_LINE))
    if rest := sum(len(members) for _, members in entries[MOST_LINES:]):
        lines.append(f"and {rest} more; --report FILE lists them")
    if unlisted := sum(denial.count for denial in denials if denial.target == OTHERS):
        lines.append(f"and {unlisted} accesses to other targets, too many to list")
    return lines


def gathered(
    denials: Sequence[Denial], short: Callable[[str], str]
) -> list[tuple[Denial, list[Denial]]]:
    """The gravest first, each with those it stands for. Many in a folder become the folder."""
    listed = [denial for denial in denials if denial.target != OTHERS]
    files = _without_passing_looks([each for each in listed if _is_observed_file(each)])
    entries = [(each, [each]) for each in listed if not _is_observed_file(each)]
    for (*_, folder), members in _grouped(files).items():
        if len(members) >= _MANY:
            entries.append((_merged(members, folder, short), members))
        else:
            entries += [(each, [each]) for each in members]
    entries.sort(key=lambda entry: _severity_rank(entry[0]))
    return entries


def _is_observed_file(denial: Denial) -> bool:
    return denial.kind == "file" and not denial.is_from_guard and denial.target.startswith("/")


def _without_passing_looks(denials: list[Denial]) -> list[Denial]:
    """Programs look at a file before they open it, and at each folder on the way."""
    implied = {folder for each in denials for folder in ancestors(each.target)}
    implied.update(each.target for each in denials if each.operation != "stat")
    return [each for each in denials if each.operation != "stat" or each.target not in implied]


def _grouped(denials: list[Denial]) -> dict[_Group, list[Denial]]:
    """By folder. What is spread thinly over a tree moves up, while a folder still says much."""
    groups: dict[_Group, list[Denial]] = {}
    for each in denials:
        key = (each.operation, each.rule, each.blocked, parent_of(each.target))
        groups.setdefault(key, []).append(each)
    for depth in range(max((key[3].count("/") for key in groups), default=0), 2, -1):
        if len(groups) <= MOST_LINES // 2:
            break
        for key in [key for key in groups if key[3].count("/") == depth]:
            groups.setdefault((*key[:3], parent_of(key[3])), []).extend(groups.pop(key))
    return groups


def _merged(members: list[Denial], folder: str, short: Callable[[str], str]) -> Denial:
    first = members[0]
    shared = set.intersection(*(set(ancestors(each.target)) for each in members))
    folder = max(shared, key=len, default=folder)
    names = list(dict.fromkeys(name_of(each.program) for each in members if each.program))
    programs = ", ".join(names[:3]) + (" and others" if names[3:] else "")
    fix = None
    if first.rule in _LIFTED_BY_FOLDER and all(each.suggestion for each in members):
        flag = "--read" if first.operation in ("read", "stat", "exec") else "--write"
        is_wide = folder.count("/") < 2 or short(folder) == "~"
        fix = (
            "--report FILE, then `cerco policy suggest FILE`"
            if is_wide
            else f"{flag} {shell_word(short(folder))}"
        )
    return first._replace(target=folder, count=1, program=programs or None, suggestion=fix)


def _severity_rank(denial: Denial) -> int:
    if denial.is_from_guard:
        return 1 if denial.blocked else 0
    if denial.rule in ("credentials", "state", "protected", "ceiling"):
        return 2
    if denial.kind != "file":
        return 3
    return {"stat": 6, "read": 5}.get(denial.operation, 4)


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"
