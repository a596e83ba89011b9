"""Claude Code's settings.json as the srt settings that its sandbox stands for.

Its sandbox is srt, with three differences: the project is writable unasked, the `Read`, `Edit` and
`WebFetch` permission rules are merged in, and a relative path depends on where the file lies.

- `additionalDirectories` and an allowed `Edit(path)` become `files.write`.
- A denied `Read(path)` becomes `files.deny`, and a denied `Edit` or `Write` becomes `files.read`.
- `WebFetch(domain:host)` becomes `network.allow` or `.deny`.
- Other tools' rules, `ask`, `excludedCommands`, `allowUnsandboxedCommands`, `env` and hooks are
  left out, with a note.

Claude Code merges several files, but an import reads one. In a permission rule, //path is absolute,
/path starts at the project, and a bare name matches at any depth. For a file in ~/.claude, that
/path and the relative paths under `sandbox` start at that folder.
"""

import re

from cerco.errors import PolicyError
from cerco.interchange.draft import ImportedPolicy
from cerco.interchange.keys import Table

_RULE = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_INTO_LIST = {
    ("allow", "Edit"): "allowWrite",
    ("deny", "Edit"): "denyWrite",
    ("deny", "Write"): "denyWrite",
    ("deny", "Read"): "denyRead",
}
_FILE_LISTS = ("allowWrite", "denyWrite", "allowRead", "denyRead")
# These say when Claude Code uses its sandbox, or whose settings count, and not what it allows.
_NOT_RULES = {
    "": ("enabled", "enabledPlatforms", "failIfUnavailable", "autoAllowBashIfSandboxed"),
    "network": ("allowManagedDomainsOnly",),
    "filesystem": ("allowManagedReadPathsOnly",),
}
_WAYS_OUT = ("excludedCommands", "allowUnsandboxedCommands")


def recognises(settings: Table) -> bool:
    is_named = "claude-code" in str(settings.get("$schema"))
    return is_named or any(type(settings.get(key)) is dict for key in ("permissions", "sandbox"))


def as_srt(settings: Table, is_users: bool, draft: ImportedPolicy) -> Table:
    """`is_users` says whether the file is the one in ~/.claude, and not a project's."""
    for name in sorted(settings.keys() - {"sandbox", "permissions"}):
        draft.note("not rules", "left out", name)
    base = "~/.claude" if is_users else "."
    srt = dict(_table(settings, "sandbox"))
    files = srt["filesystem"] = dict(_table(srt, "filesystem", "sandbox."))
    network = srt["network"] = dict(_table(srt, "network", "sandbox."))
    for section, names in _NOT_RULES.items():
        for name in names:
            if (srt[section] if section else srt).pop(name, None) is not None:
                draft.note("not rules", "left out", name)
    for name in _WAYS_OUT:
        if srt.pop(name, None):
            draft.note(f"sandbox.{name}", "under Cerco no command runs outside the sandbox")

    for name in _FILE_LISTS:
        paths = _strings(files, name, "sandbox.filesystem.")
        files[name] = [_from(base, path) if is_users else path for path in paths]
    for name in ("allowedDomains", "deniedDomains"):
        network[name] = _strings(network, name, "sandbox.network.")
    permissions = _table(settings, "permissions")
    files["allowWrite"] += [".", *_strings(permissions, "additionalDirectories", "permissions.")]
    for verdict in ("allow", "ask", "deny"):
        for rule in _strings(permissions, verdict, "permissions."):
            if not _merge(verdict, rule, base, srt):
                reason = (
                    "Claude Code's own prompts judge these, not a sandbox, so they are left out"
                )
                draft.note(f"permissions.{verdict}", reason, rule)
    return srt


def _merge(verdict: str, rule: str, base: str, srt: Table) -> bool:
    """Whether the sandbox has a rule for it."""
    if not (found := _RULE.fullmatch(rule.strip())):
        return False
    tool, subject = found.groups()
    if tool == "WebFetch" and subject.startswith("domain:") and verdict != "ask":
        domains = srt["network"]["allowedDomains" if verdict == "allow" else "deniedDomains"]
        domains.append(subject.removeprefix("domain:").strip())
        return True
    if not subject or not (name := _INTO_LIST.get((verdict, tool))):
        return False
    path = _rule_path(subject, base)
    is_in_project = not path.startswith(("/", "~")) and ".." not in path.split("/")
    if name != "allowWrite" or not is_in_project:  # the project is writable anyway
        srt["filesystem"][name].append(path)
    return True


def _rule_path(pattern: str, base: str) -> str:
    """In a permission rule, // is the root, / is where the settings apply, and the rest is as in
    gitignore: a bare name matches at any depth."""
    if pattern.startswith("//"):
        return pattern[1:]
    if pattern.startswith("/"):
        return base + pattern
    is_bare = "/" not in pattern.rstrip("/") and pattern.rstrip("/") not in ("~", ".", "..", "**")
    return f"**/{pattern}" if is_bare else pattern


def _from(base: str, path: str) -> str:
    return path if path.startswith(("/", "~")) else f"{base}/{path}"


def _table(table: Table, name: str, above: str = "") -> Table:
    value = table.get(name)
    if value is not None and type(value) is not dict:
        raise PolicyError(f"{above}{name} must be an object.")
    return value or {}


def _strings(table: Table, name: str, above: str) -> list[str]:
    value = [] if table.get(name) is None else table[name]
    if type(value) is not list or not all(type(each) is str for each in value):
        raise PolicyError(f"{above}{name} must be a list, with text in quotes for each entry.")
    return list(value)
