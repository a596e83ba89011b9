"""Telling a coding agent about its perimeter, through that agent's own settings.

The model gets a few lines at the start. After a tool has run, a hook calls `cerco hook`, which adds
what was refused meanwhile to the tool's result. It all goes into the agent's private files. The
agent can change those, and nothing but its own knowledge rests on them.
"""

import hashlib
import json
import sys
from collections.abc import Iterable

from cerco.core.host.paths import as_written
from cerco.core.host.text import printable
from cerco.core.policy.dotfiles.agents import CLAUDE_SETTINGS, AgentSetup
from cerco.core.policy.dotfiles.copying import Table
from cerco.core.policy.perimeter import Perimeter

_MOST_LISTED = 12
# Not by PATH, which a login shell sets anew.
_HOOK = '"$CERCO_SHARED/cerco" hook'
# When Claude Code rejects a tool's input, as for an edit of a hidden file, only the hook for the
# whole batch runs. It runs after every batch, so the shell looks first.
_HOOK_IF_REJECTED = f"""if e=$(grep -F tool_use_error); then printf %s "$e" | {_HOOK}; fi"""
_HOOK_SECONDS = 30
_HAS_SHELL = sys.platform != "win32"  # the hooks are written for sh

_TEXT = """\
You are running in a Cerco sandbox. The operating system enforces these limits on every command \
and tool, so they are not faults to fix or to work around.
- You can write to: {writable}. The home folder and /tmp are private to the sandbox.
- You can also read: {readable}. Other files are hidden, and seem not to exist.
- You can connect to: {hosts}.
{advice}
"""
_FOR_AN_AGENT = """\
If a command fails on a read-only file system, a missing file or the network, run `cerco why`.
If the task needs more, ask the user with \
`cerco request read|write|connect TARGET --why "REASON" --wait 90s`. If that exits with 0, try \
again: no restart is needed. If not, carry on without it, and tell the user what you need.
If `cerco` is not on PATH, it is `"$CERCO_SHARED/cerco"`."""
_WITHOUT_TOOLS = "If the task needs more, tell the user which folder or host, and why."


def add_to(setup: AgentSetup, preset: str) -> None:
    _WAYS[preset](setup)


def _text_for(perimeter: Perimeter, advice: str = _FOR_AN_AGENT) -> str:
    """It names what is granted, and never what is hidden."""
    rules = [rule for rule in perimeter.rules if not rule.is_built_in]
    workspace = [perimeter.workspace] if perimeter.rules.is_writable(perimeter.workspace) else []
    writable = [*workspace, *(rule.path for rule in rules if rule.level == "write")]
    readable = [rule.path for rule in rules if rule.level == "read"]
    system = "the system's files" + ("" if "strict" in perimeter.presets else " and toolchains")
    allowed = perimeter.network.allow if perimeter.network else ()
    hosts = [rule.written for rule in allowed if rule.name != "credentials"]
    return _TEXT.format(
        writable=_listed(map(as_written, writable)) or "no folder of the user's",
        readable=", ".join(filter(None, (system, _listed(map(as_written, readable))))),
        hosts=_listed(hosts) or "no host but the model's own",
        advice=advice,
    )


def _listed(names: Iterable[str]) -> str:
    """Names are set as code, or Claude Code and Gemini CLI would take an @ for an import."""
    shown = [f"`{printable(name).replace('`', '?')}`" for name in dict.fromkeys(names)]
    rest = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + rest


def _running(command: str, timeout: int, matcher: str = "") -> list[Table]:
    """Claude Code, Codex and Gemini CLI list the hooks for an event in this same shape."""
    group: Table = {"hooks": [{"type": "command", "command": command, "timeout": timeout}]}
    return [group | ({"matcher": matcher} if matcher else {})]


def _claude_code(setup: AgentSetup) -> None:
    setup.files[f"{setup.folder}/rules/cerco.md"] = _text_for(setup.perimeter).encode()
    # Asking grants nothing, and the person should not have to allow the question too.
    allowed = ["Bash(cerco why:*)", "Bash(cerco request:*)"]
    setup.set(CLAUDE_SETTINGS, {"permissions": {"allow": allowed}})
    if _HAS_SHELL:
        hooks = {
            "PostToolUseFailure": _running(_HOOK, _HOOK_SECONDS),
            # A pipeline succeeds although a command in it was refused.
            "PostToolUse": _running(_HOOK, _HOOK_SECONDS, "Bash"),
            "PostToolBatch": _running(_HOOK_IF_REJECTED, _HOOK_SECONDS),
        }
        setup.set(CLAUDE_SETTINGS, {"hooks": hooks})


def _codex(setup: AgentSetup) -> None:
    config = f"{setup.folder}/config.toml"
    settings = setup.files[config]
    persons = settings.get("developer_instructions") if isinstance(settings, dict) else None
    texts = [persons] if isinstance(persons, str) else []
    setup.set(config, {"developer_instructions": "\n\n".join([*texts, _text_for(setup.perimeter)])})
    if _HAS_SHELL:
        groups = _running(_HOOK, _HOOK_SECONDS)
        # The path of the person's folder is replaced by the private one's as it is written.
        state = {f"{setup.own}/config.toml:post_tool_use:0:0": _codex_trust(groups[0])}
        setup.set(config, {"hooks": {"PostToolUse": groups, "state": state}})


def _codex_trust(group: Table) -> Table:
    """Codex runs a hook only if its settings hold a hash of it, as they do after a review."""
    hooks = [hook | {"async": False} for hook in group["hooks"]]
    identity = {"event_name": "post_tool_use", "hooks": hooks}
    canonical = json.dumps(identity, sort_keys=True, separators=(",", ":"))
    return {"trusted_hash": f"sha256:{hashlib.sha256(canonical.encode()).hexdigest()}"}


def _gemini_cli(setup: AgentSetup) -> None:
    """It reads one file of instructions, which is the person's, so a hook gives the lines."""
    if _HAS_SHELL:
        output = {"hookEventName": "SessionStart", "additionalContext": _text_for(setup.perimeter)}
        content = json.dumps({"hookSpecificOutput": output}).encode()
        setup.files[f"{setup.folder}/cerco.json"] = content
        milliseconds = _HOOK_SECONDS * 1000
        hooks = {
            "SessionStart": _running('cat "$GEMINI_CLI_HOME/.gemini/cerco.json"', milliseconds),
            "AfterTool": _running(_HOOK, milliseconds, "run_shell_command|write_file|replace"),
        }
        setup.set(f"{setup.folder}/settings.json", {"hooks": hooks})


_OPENCODE_PLUGIN = """\
// Cerco writes this file. It tells the model about its sandbox.
import { spawnSync } from "node:child_process"

export const Cerco = async () => ({
  "experimental.chat.system.transform": async (_, output) => {
    output.system.push(%s)
  },
  "tool.execute.after": async (call, result) => {
    if (call.tool !== "bash") return
    const input = JSON.stringify({ hook_event_name: "PostToolUse", tool_response: result.output })
    const { stdout } = spawnSync(`${process.env.CERCO_SHARED}/cerco`, ["hook"], { input })
    if (stdout?.length) {
      result.output += `\\n\\n${JSON.parse(stdout).hookSpecificOutput.additionalContext}`
    }
  },
})
"""


def _opencode(setup: AgentSetup) -> None:
    if _HAS_SHELL:
        plugin = _OPENCODE_PLUGIN % json.dumps(_text_for(setup.perimeter))
        setup.files[f"{setup.folder}/plugins/cerco.js"] = plugin.encode()


def _aider(setup: AgentSetup) -> None:
    """It has no hooks, and its model runs no command."""
    setup.files["~/.aider.cerco.md"] = _text_for(setup.perimeter, _WITHOUT_TOOLS).encode()
    setup.set("~/.aider.conf.yml", {"read": ["~/.aider.cerco.md"]})


_WAYS = {
    "claude-code": _claude_code,
    "codex": _codex,
    "gemini-cli": _gemini_cli,
    "opencode": _opencode,
    "aider": _aider,
}
