"""The policy that an import builds, and its text."""

import textwrap
from collections.abc import Iterator

from cerco.core.host.text import printable
from cerco.core.policy.loader.policy_file import LARGEST_POLICY
from cerco.core.policy.model import parse
from cerco.core.policy.settings import FORMAT_VERSION, Settings, Source
from cerco.errors import PolicyError
from cerco.interchange.findings import Findings
from cerco.learn.editing import toml_string

_WIDTH = 100
_ORDER = """
    extends files.write files.read files.deny network.allow network.deny network.publish
    network.sockets network.services process.timeout process.memory process.cpu process.devices
    ui.display env.pass
"""


class ImportedPolicy(Findings):
    def __init__(self) -> None:
        super().__init__()
        self.lists: dict[str, dict[str | int, str]] = {}  # each entry with its remark
        self.values: dict[str, str | int] = {}
        self.variables: dict[str, str] = {}
        self.credentials: list[dict[str, str]] = []

    def add(self, key: str, entry: str | int, remark: str = "") -> None:
        self.lists.setdefault(key, {}).setdefault(entry, remark)

    def text(self, heading: str) -> str:
        """A policy that has passed the checks of `cerco policy check`."""
        lines = list(_comment(heading))
        for title, remarks in (("Not kept:", self.losses), ("Notes:", self.notes)):
            if listed := remarks.lines():
                lines += ["#", f"# {title}"]
                lines += (line for each in listed for line in _comment(each, "# - ", "#   "))
        lines += ["", f"version = {FORMAT_VERSION}", *self._sections()]
        text = "\n".join(lines) + "\n"
        if len(content := text.encode()) > LARGEST_POLICY:
            raise PolicyError("its policy would be larger than 1 MiB. Use fewer, wider rules.")
        parse(Source("its policy", Settings(), None, content))
        return text

    def _sections(self) -> Iterator[str]:
        current = ""
        for key in _ORDER.split():
            section, _, name = key.rpartition(".")
            if (self.lists.get(key) or key in self.values) and section != current:
                current = section
                yield f"\n[{section}]"
            if key in self.values:
                yield f"{name} = {_spelled(self.values[key])}"
            elif self.lists.get(key):
                yield from _array(name, self.lists[key])
        tables = [
            ("[env.set]", self.variables),
            *(("[[credentials]]", c) for c in self.credentials),
        ]
        for header, table in tables:
            if table:
                yield f"\n{header}"
            for name, value in table.items():
                is_bare = name.isascii() and name.isidentifier()
                yield f"{name if is_bare else toml_string(name)} = {toml_string(value)}"


def _spelled(value: str | int) -> str:
    return toml_string(value) if isinstance(value, str) else str(value)


def _array(name: str, entries: dict[str | int, str]) -> Iterator[str]:
    line = f"{name} = [{', '.join(map(_spelled, entries))}]"
    if len(line) <= _WIDTH and not any(entries.values()):
        yield line
        return
    yield f"{name} = ["
    for remark in sorted(dict.fromkeys(entries.values()), key=bool):
        yield from _comment(remark, "    # ", "    # ")
        yield from (f"    {_spelled(each)}," for each in entries if entries[each] == remark)
    yield "]"


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
