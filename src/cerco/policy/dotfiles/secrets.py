"""Telling a secret in the free text of a setting that is otherwise harmless."""

import re

_SECRET = re.compile(
    r"""
    ://[^/\s]*:[^/\s]*@                  # a password in a URL
    | https?://[^/\s]*@                  # or a token in the user's place
    | (token|passw(or)?d|secret|authorization|api[-_]?key)\w*["']?(\s*[=:]|\s+\S{16})
    | \b_auth\s*= | /t/\w\w-[\w-]{16} | <(password|passphrase)>
    | \bbearer\s
    | \s(-u|--user)\s+\S+:\S
    | \b(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|npm_|pypi-|hf_)[\w-]{16}
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST = 4096  # nothing harmless is longer, and the search stays quick
_URL = re.compile(r"(?<=://)([^/?\s,|]*)([^?\s,|]*)(\?[^\s,|]*)?")
_HIDDEN = "hidden-by-cerco"


def holds_secret(text: str) -> bool:
    return len(text) > _LONGEST or bool(_SECRET.search(text))


def without_login(urls: str) -> str:
    """An ssh URL keeps its user's name, which is no secret and which the server needs."""
    return re.sub(r"(?<=://)(?<!ssh://)[^/\s]*@|(?<=ssh://)[^/\s:]*:[^/\s]*@", "", urls)


def has_stray_login(urls: str) -> bool:
    """Whether a login is left that no URL parser would find: one with a slash or a space in its
    password, or with no scheme before it."""
    return bool(re.search(r":[^@]*[^@/:\s]@", re.sub(r"ssh://[\w.-]+@", "", urls)))


def without_tokens(urls: str) -> str:
    """Some registries put a token in the path or the query. The host stays, or the tool would
    fall back on its public registry, and could install a stranger's package of the same name."""

    def cleaned(url: re.Match[str]) -> str:
        path = re.sub(r"(?<=^/t/)[^/]+", _HIDDEN, url[2])  # as conda's channels have it
        return url[1] + "/".join(_HIDDEN if _is_random(each) else each for each in path.split("/"))

    return _URL.sub(cleaned, urls)


def _is_random(word: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9]{12,}", word)
    has_digits = any(len(re.findall(r"[0-9]+[A-Za-z]|[A-Za-z][0-9]", run)) > 1 for run in runs)
    return has_digits or any(len(re.findall(r"[a-z][A-Z]", run)) > 3 for run in runs)
