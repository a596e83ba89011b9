"""Detects a secret in the value of a setting that is otherwise harmless."""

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
# Instructions and scripts speak of tokens all the time, so there only a value's shape counts.
_TOKEN = r"""(?x)
    \b(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|[sr]k_live_|npm_|pypi-|hf_|AIza|ya29\.)
        (?=[\w-]{0,60}[0-9A-Z])[\w-]{16,}
    | \bAKIA[0-9A-Z]{16}\b
    | (?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*
    | (?<=PRIVATE\ KEY-----)(?:[A-Za-z0-9+/=\s]|\\n){40,}
    | (?P<before> ://[^/\s:@]{0,200}: )[^/\s@$<{]{1,200}(?=@)
    | (?P<name> (?i:token|passw(?:or)?d|secret|(?:api|access|secret)[-_\ ]?key)["'`*]{0,2}\ ?[=:]\ ?
        | (?i:bearer|authorization:\ basic)\ )
      (?P<quote> ["'`]? ) (?! = | [a-z]+\d? (?:_[a-z]+\d?){1,9} \b )  # a comparison, or a name
      (?=[\w+/=~!@%^-]{0,200}[0-9]) (?=[\w+/=~!@%^-]{0,200}[A-Za-z])
      [\w+/=~!@%^-]{7,}+ (?![.(\[])
"""
# In each form, the value must be written out, and be no variable or path.
_ARGUMENT = r"""(?x)
    (?: (?i: (?<!\w) --?[\w-]{0,40} (?:pass(?:w(?:or)?d|phrase)?|token|secret|api-?key|auth) [ =] )
      | \b [A-Z_]{0,40} (?:PASS|TOKEN|SECRET|_KEY|_PAT|_PWD|_AUTH\b) [A-Z_]{0,40} =
      | (?i: [?&'"\ ] (?:pass|pw|session) = | [?&] key = | X-[\w-]{0,40}(?:key|auth) :\ ? )
      | \b (?:sshpass|mysql|mariadb|mongo|redis-cli|docker\ login|sqlcmd|twine|ftp|zip)
        .{0,200} \ -[pP] \ ?
      | \b (?:curl|lftp|http|redis-cli) \ (?:.{0,200}\ )? (?:-[a-z]{0,4}[ua]|--user) [ =]? \w+ [:,]
      | \b openssl\ .{0,200} \ -[kK]\  | \b echo\ (?=.{0,200} sudo\ -S)
    ) ["']? [^\s"'$`~/.-]
"""
_LONGEST = 4096  # nothing harmless is longer, and the search stays quick
_URL = re.compile(r"(?<=://)([^/?\s,|]*)([^?\s,|]*)(\?[^\s,|]*)?")
_HIDDEN = "hidden-by-cerco"


def holds_secret(text: str) -> bool:
    return len(text) > _LONGEST or bool(_SECRET.search(text))


def redacted(text: str) -> str:
    """Prose or a script, without whatever has the shape of a token or of a password's value."""

    def hidden(found: re.Match[str]) -> str:
        return "".join(filter(None, found.groups())) + _HIDDEN

    return re.sub(_TOKEN, hidden, text)


def may_hold_secret(text: str) -> bool:
    """A wide test for a command line or an address, where a secret need not look like one."""
    flag = r"(?i)(?<!\w)--?[\w-]{0,40}(key|token|pass|pw|secret|auth|cred)[\w-]{0,40}[ =]"
    variable = r"\b[A-Z_]{0,40}(KEY|PASS|PWD|AUTH)[A-Z_]{0,40}="
    short_flag = r"\bsshpass\b|\b(mysql|mariadb|mongo|redis-cli|login|sqlcmd).{0,200} -[pPa]"
    return (
        holds_secret(text)
        or redacted(text) != text
        or _is_random(text)
        or bool(re.search(rf"{flag}|://\S*\?|\b[0-9a-f]{{8}}-[0-9a-f-]{{27}}", text))
        or bool(re.search(f"{variable}|{short_flag}", text))
    )


def has_secret_argument(command: str) -> bool:
    """Narrower than `may_hold_secret`: the command is needed, so a hash or a path must pass."""
    urls = " ".join(re.findall(r"https?://[^/\s]*(/\S*)", command))
    is_plain = not (holds_secret(command) or redacted(command) != command or _is_random(urls))
    return not is_plain or bool(re.search(_ARGUMENT, command))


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
