"""Telling a secret in the free text of a setting that is otherwise harmless."""

import re

_SECRET = re.compile(
    r"""
    ://[^/\s]*:[^/\s]*@                  # a password in a URL
    | https?://[^/\s]*@                  # or a token in the user's place
    | (token|passw(or)?d|secret|authorization|api[-_]?key)\w*["']?(\s*[=:]|\s+\S{16})
    | \bbearer\s
    | \s(-u|--user)\s+\S+:\S
    | \b(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|npm_|pypi-|hf_)[\w-]{16}
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST = 4096  # nothing harmless is longer, and the search stays quick


def holds_secret(text: str) -> bool:
    return len(text) > _LONGEST or bool(_SECRET.search(text))
