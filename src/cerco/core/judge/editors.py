"""The start-up files: what an editor, a shell or an agent runs on opening a folder, unasked.

A file is left out if its program asks again whenever it changes, as direnv does for `.envrc` and
Neovim for `.nvim.lua`, or runs it only on a key press, like `.vscode/launch.json`.
"""

from __future__ import annotations

# These count at the top of the workspace, and of each work tree in it.
STARTUP_FILES = """
    .mise.toml mise.toml .mise.local.toml mise.local.toml .husky .gdbinit .lldbinit .exrc
    .vscode/tasks.json .vscode/settings.json .vscode/mcp.json .zed/settings.json
    .idea/startup.xml .idea/watcherTasks.xml
    .mcp.json .claude/settings.json .claude/settings.local.json .claude/hooks
    .cursor/mcp.json .cursor/hooks.json .codex/config.toml .codex/hooks.json
    .gemini/settings.json .aider.conf.yml opencode.json
"""
# An agent makes its work trees here. Each is judged as a work tree, not as the agent's settings.
AGENTS_WORKTREES = (".claude/worktrees", ".gemini/worktrees")
# A hook that contains one of these words runs what the listed files tell it to.
HOOK_MANAGERS = {
    b"pre_commit": ".pre-commit-config.yaml",
    b"lefthook": "lefthook.yml lefthook.yaml .lefthook.yml lefthook-local.yml lefthook.toml",
}

_INERT_IN_VSCODE = (
    *("editor.", "diffEditor.", "explorer.", "search.", "workbench.color", "cSpell.words"),
    *("files.associations", "files.exclude", "files.watcherExclude", "files.eol", "files.trim"),
    *("files.insertFinalNewline", "files.encoding"),
)


def is_agents_scratch(path: str) -> bool:
    """Whether an entry of an agent's folder is one from which the agent takes no settings."""
    above, _, name = path.rpartition("/")
    place = f"{above.rpartition('/')[2]}/{name}"
    is_opencodes = place in (".opencode/.gitignore", ".opencode/plans")
    is_being_saved = place.startswith(".claude/settings.local.json.tmp.")
    return place in AGENTS_WORKTREES or is_opencodes or is_being_saved


def changes_only_inert_keys(path: str, before: bytes, after: bytes) -> bool:
    """Only VS Code's settings can pass so, as no other start-up file is mostly harmless keys."""
    # A conflict in a comment would let git-rerere(1) put any text there.
    if not path.endswith("/.vscode/settings.json") or b"\n<<<<<<<" in after:
        return False
    try:
        return _active_settings(read_jsonc(after)) == _active_settings(read_jsonc(before or b"{}"))
    except (ValueError, RecursionError):
        return False


def _active_settings(settings: dict[str, object]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in settings.items():
        if key.startswith("[") and isinstance(value, dict):  # for one language
            if inner := _active_settings(value):
                found[key] = inner
        elif not key.startswith(_INERT_IN_VSCODE):
            found[key] = value
    return found


def read_jsonc(content: bytes) -> dict[str, object]:
    """Parse JSON with comments and trailing commas, as VS Code writes it."""
    import json
    import re

    def once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found = dict(pairs)
        if len(found) != len(pairs):
            raise ValueError("a repeated key, which VS Code may read otherwise")
        return found

    text = content.decode("utf-8-sig")
    if "\u2028" in text or "\u2029" in text:
        raise ValueError("a line ending that VS Code may honour in a comment")
    # The unfinished forms match too, so that no text is scanned twice.
    string = r'("(?:[^"\\]|\\.)*+"?)'
    text = re.sub(rf"{string}|//[^\r\n]*|/\*.*?(?:\*/|\Z)", lambda m: m[1] or " ", text, flags=re.S)
    text = re.sub(rf"{string}|,(?=\s*+[]}}])", lambda m: m[1] or "", text, flags=re.S)
    settings = json.loads(text, object_pairs_hook=once_each)
    if not isinstance(settings, dict):
        raise ValueError("not a table")
    return settings
