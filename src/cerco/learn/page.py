"""The report as one HTML page, with no scripts and nothing fetched."""

import base64
import hashlib
import html
from collections.abc import Iterable, Mapping, Sequence

from cerco.core.denials import Denial
from cerco.core.host.paths import abbreviate
from cerco.core.host.text import printable
from cerco.core.policy.limits import shown_size
from cerco.learn.origin import PolicyOrigin
from cerco.learn.summary import summarise

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bad: light-dark(#b3261e, #ff8a80);
  --warn: light-dark(#8a5a00, #ffcc66); --good: light-dark(#1b6e3c, #7fd99a) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1.5rem }
dt, th { font-weight: 600 } dd { margin: 0 } li { margin: .3rem 0 }
div { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35rem .8rem .35rem 0;
  border-bottom: 1px solid var(--line) }
dd, li, .name { overflow-wrap: anywhere; unicode-bidi: isolate }
.name { font: 13px/1.7 ui-monospace, monospace; min-width: 9rem; white-space: pre-wrap }
.bad, .warn, .good { font-weight: 600 } td.bad, td.warn { white-space: nowrap }
.bad { color: var(--bad) } .warn { color: var(--warn) } .good { color: var(--good) }
"""
_TONES = {"enforced": "good", "partial": "warn"}

_Cell = tuple[object, str]  # a value, and its class


def render(
    facts: Mapping[str, object],
    coverage: Mapping[str, Mapping[str, object]],
    observed: Sequence[str],
    denials: Sequence[Denial],
    origin: PolicyOrigin,
    home: str,
) -> str:
    def short(path: str) -> str:
        return abbreviate(path, origin.workspace, home)

    digest = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
    csp = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    terms = {
        "Run": facts["run"],
        "Workspace": origin.workspace,
        "Mode": facts["mode"],
        "Backend": facts["backend"],
        "Exit status": facts["exit_code"],
        "Limit hit": facts["limit_hit"] or "none",
        "CPU time": f"{facts['cpu_time']} s",
        "Peak memory": shown_size(int(str(facts["peak_memory"]))),
        "Watched": ", ".join(observed),
    }
    parts = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{csp}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _tag("title", f"Cerco report {facts['run']}"),
        f"<style>{_STYLE}</style>\n</head>\n<body>\n<h1>Cerco report</h1>\n<dl>",
        *(_tag("dt", term) + _tag("dd", value) for term, value in terms.items()),
        "</dl>\n<h2>Summary</h2>",
        *_remarks(facts["mode"], denials),
    ]
    if denials:
        parts += ["<ul>", *(_tag("li", line) for line in summarise(denials, short)), "</ul>"]
        heads = ("Outcome", "Access", "Target", "Times", "Program", "Rule", "Fix")
        parts += _table("Denials", heads, map(_denial_row, denials))
    rows = (
        [(name, ""), (each["level"], _TONES.get(str(each["level"]), "bad")), (each["gap"], "")]
        for name, each in coverage.items()
    )
    parts += _table("What the backend enforced", ("Rule", "Level", "Gap"), rows)
    return "\n".join([*parts, "</body>\n</html>\n"])


def _remarks(mode: object, denials: Sequence[Denial]) -> Iterable[str]:
    if mode == "permissive":
        yield _tag("p", "This run was permissive: what is marked as let through happened.", "warn")
    if not denials:
        yield _tag("p", "No denial was recorded in what was watched.")
    if mode == "enforce":
        yield _tag("p", "What the kernel refused was not watched. To see it, use --mode learn.")


def _denial_row(denial: Denial) -> list[_Cell]:
    if denial.is_from_guard:
        outcome = ("undone", "") if denial.blocked else ("NOT UNDONE", "bad")
    else:
        outcome = ("blocked", "") if denial.blocked else ("let through", "warn")
    return [
        outcome,
        (f"{denial.kind} {denial.operation}", ""),
        (denial.target, "name"),
        (denial.count, ""),
        (denial.program or "", "name"),
        (f"{denial.rule}: {denial.reason}" if denial.reason else denial.rule, ""),
        (denial.suggestion or "", "name"),
    ]


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[_Cell]]) -> list[str]:
    return [
        _tag("h2", title),
        f"<div><table>\n<thead><tr>{''.join(_tag('th', head) for head in heads)}</tr></thead>",
        *(f"<tr>{''.join(_tag('td', *cell) for cell in row)}</tr>" for row in rows),
        "</table></div>",
    ]


def _tag(name: str, value: object, style: str = "") -> str:
    """The only way by which a value enters the page."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{html.escape(printable(str(value)))}</{name}>"
