"""Reading git's config without running git, and telling which keys cannot run a program.

The grammar follows git-config(1). Whatever git might read differently is a ValueError.
"""

import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

_SPACE = " \t\n\r"
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_NAME = _LETTERS + "0123456789-"
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b", "\\": "\\", '"': '"'}

# By section; `*` stands for any subsection.
_INERT = {
    "core": """repositoryformatversion filemode bare logallrefupdates ignorecase symlinks eol
        precomposeunicode autocrlf safecrlf quotepath sparsecheckout sparsecheckoutcone
        untrackedcache longpaths compression abbrev whitespace""",
    "extensions": "objectformat refstorage worktreeconfig relativeworktrees",
    "user": "name email useconfigonly",
    "init": "defaultbranch",
    "index": "sparse version",
    "fetch": "prune prunetags",
    "pull": "rebase ff",
    "push": "default autosetupremote followtags",
    "merge": "ff conflictstyle",
    "rebase": "autosquash autostash updaterefs",
    "rerere": "enabled autoupdate",
    "gc": "auto",
    "color": "ui",
    "lfs": "repositoryformatversion",
    "branch": "autosetupmerge autosetuprebase sort",
    "submodule": "active",
    "branch.*": "merge rebase description vscode-merge-base",
    "remote.*": "fetch push tagopt prune mirror promisor partialclonefilter",
    "submodule.*": "active branch",
}
_ADDRESSES = ("remote.*.url", "remote.*.pushurl", "submodule.*.url")
_REMOTE_NAMES = ("branch.*.remote", "branch.*.pushremote", "remote.pushdefault")
_TRANSPORTS = ("https", "http", "ssh", "git")


class Setting(NamedTuple):
    section: str
    subsection: str | None
    key: str
    value: str | None  # None for a bare key, which git reads as true

    @property
    def name(self) -> str:
        parts = (self.section, self.subsection, self.key)
        return ".".join(part for part in parts if part is not None)

    @property
    def family(self) -> str:
        return self.section if self.subsection is None else f"{self.section}.*"


def parse(text: str) -> list[Setting]:
    return [setting for setting, _, _ in _scan(_normalised(text))]


def rewrite(text: str, drop: Collection[Setting], add: Collection[Setting]) -> str:
    """The text without some settings and with others. Comments and layout stay."""
    text = _normalised(text)
    kept, at = [], 0
    for setting, start, end in _scan(text):
        if setting in drop:
            before = text[at:start].rstrip(" \t")
            kept.append(before + "\n" if before.endswith("]") else before)
            at = end
    return "".join([*kept, text[at:], *map(_spell, add)])


def is_inert(
    setting: Setting, remotes: Collection[str], is_safe_folder: Callable[[str], bool]
) -> bool:
    """Whether git on the host can act on this setting without running the agent's code.

    `is_safe_folder` says whether a repository at a local path is beyond the agent's reach:
    pushing to one runs its hooks.
    """
    name, value = f"{setting.family}.{setting.key}", setting.value or ""
    if name in _ADDRESSES:
        return _is_safe_address(value, is_safe_folder)
    if name in _REMOTE_NAMES:
        return value == "." or value in remotes or _is_safe_address(value, is_safe_folder)
    if name in ("commit.gpgsign", "tag.gpgsign"):
        return True
    return setting.key in _INERT.get(setting.family, "").split()


def _is_safe_address(address: str, is_safe_folder: Callable[[str], bool]) -> bool:
    if not address or address[0] in "-~" or not address.isprintable():
        return False
    scheme, separator, rest = address.partition("://")
    if separator:
        if scheme == "file":
            return rest.startswith("/") and "%" not in rest and is_safe_folder(rest)
        return scheme in _TRANSPORTS and not rest.startswith("-")
    host, colon, rest = address.partition(":")
    if sys.platform == "win32" and ((colon and len(host) == 1) or "\\" in address):
        return False  # to git that is a folder, not a host
    if colon and "/" not in host:
        return not rest.startswith(":")  # helper::address starts a program
    return is_safe_folder(address)


def _normalised(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if "\0" in text or "\r" in text:
        raise ValueError("a NUL or a lone carriage return")
    if text.endswith(("\\", "\\\n")):
        return text + "\n\n"
    return text if text.endswith("\n") else text + "\n"


def _scan(text: str) -> list[tuple[Setting, int, int]]:
    """Each setting with its start and end. `text` ends with a newline."""
    found, at = [], 0
    section: tuple[str, str | None] = ("", None)
    while at < len(text):
        char = text[at]
        if char in _SPACE:
            at += 1
        elif char in "#;":
            at = text.index("\n", at)
        elif char == "[":
            section, at = _header(text, at + 1)
        elif char in _LETTERS:
            key_end = _skip(text, at, _NAME)
            sign = _skip(text, key_end, " \t")
            if text[sign] not in "=\n":
                raise ValueError("a key without =")
            value, end = _value(text, sign + 1) if text[sign] == "=" else (None, sign + 1)
            found.append((Setting(*section, text[at:key_end].lower(), value), at, end))
            at = end
        else:
            raise ValueError(f"unexpected {char!r}")
    return found


def _skip(text: str, at: int, chars: str) -> int:
    while text[at] in chars:
        at += 1
    return at


def _header(text: str, at: int) -> tuple[tuple[str, str | None], int]:
    end = _skip(text, at, _NAME + ".")
    section, dot, dotted = text[at:end].lower().partition(".")
    if text[end] == "]" and end > at:
        return (section, dotted if dot else None), end + 1
    at = _skip(text, end, " \t")
    if at == end or text[at] != '"':
        raise ValueError("a malformed section header")
    subsection = [dotted + "."] if dot else []
    while text[at := at + 1] != '"':
        at += text[at] == "\\"
        if text[at] == "\n":
            raise ValueError("an unfinished section header")
        subsection.append(text[at])
    if text[at + 1] != "]":
        raise ValueError("a malformed section header")
    return (section, "".join(subsection)), at + 2


def _value(text: str, at: int) -> tuple[str, int]:
    value, spaces, in_quotes = "", "", False
    while (char := text[at]) != "\n":
        at += 1
        if char in " \t" and not in_quotes:
            spaces += char if value else ""
        elif char in "#;" and not in_quotes:
            at = text.index("\n", at)
        else:
            value, spaces = value + spaces, ""
            if char == '"':
                in_quotes = not in_quotes
            elif char != "\\":
                value += char
            elif text[at] in _ESCAPES:
                value += _ESCAPES[text[at]]
                at += 1
            else:
                raise ValueError("an unknown escape")
    if in_quotes:
        raise ValueError("an unclosed quote")
    return value, at + 1


def _spell(setting: Setting) -> str:
    def quote(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    subsection = "" if setting.subsection is None else " " + quote(setting.subsection)
    value = "" if setting.value is None else " = " + quote(setting.value)
    return f"[{setting.section}{subsection}]\n\t{setting.key}{value}\n"


def without_active_changes(
    old: list[Setting],
    text: str,
    is_safe_folder: Callable[[str], bool],
    is_checkout: Callable[[str], bool],
) -> str:
    """`text`, with each change from `old` undone that could run a program.

    `is_checkout` says whether a value of `core.worktree` is a submodule's own. Raises ValueError
    if git may read the result otherwise.
    """
    new = set(parse(text))
    remotes = {
        each.subsection or ""
        for each in new
        if (each.family, each.key) == ("remote.*", "url")
        and (each in old or is_inert(each, (), is_safe_folder))
    }

    def is_harmless(setting: Setting) -> bool:
        if setting.name == "core.worktree":
            return is_checkout(setting.value or "")
        return is_inert(setting, remotes, is_safe_folder)

    added = {each for each in new.difference(old) if not is_harmless(each)}
    # A remote may go, but a setting that keeps hooks or filters in check must not.
    removable = ("remote", "branch", "submodule")
    gone = (each for each in old if each not in new and each.section not in removable)
    removed = [each for each in gone if not is_harmless(each)]
    if not added and not removed:
        return text
    safe = rewrite(text, added, removed)
    if not added.isdisjoint(parse(safe)):
        raise ValueError("a setting survived its removal")
    return safe
