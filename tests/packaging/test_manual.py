"""The manual's links lead somewhere, and it leaves no page, command or flag out."""

import re
from pathlib import Path

import pytest

from cerco.cli.commands import COMMANDS, command_named

PROJECT = Path(__file__).parents[2]
DOCS = sorted(PROJECT.glob("docs/*.md"))
PAGES = [*sorted(PROJECT.glob("*.md")), *DOCS, *sorted(PROJECT.glob("examples/**/*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    """Each as a file and an anchor."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def flags_of(parser):
    yield from parser.shown_flags()
    for action in parser.positionals():
        if isinstance(action.choices, dict):
            for each in action.choices.values():
                yield from flags_of(each)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    broken = [
        (target.name, anchor)
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links_of(PROJECT / "README.md")}
    assert [page.name for page in DOCS if page not in listed] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(command):
    assert re.search(rf"`(cerco )?{command}\b", (PROJECT / "docs/command.md").read_text())
    manual = "".join(page.read_text() for page in DOCS)
    assert [flag for flag in flags_of(command_named(command)[1]) if flag not in manual] == []
