"""`cerco policy suggest`: the policy that would have let a run through."""

import argparse
import sys
from typing import TYPE_CHECKING

from cerco.cli import printing
from cerco.cli.parser import AddAction
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.text import printable, say
from cerco.core.policy.loader.workspace import absolute, resolve_workspace
from cerco.core.policy.settings import Settings

if TYPE_CHECKING:
    from cerco.learn.draft import SuggestedPolicy
    from cerco.learn.origin import PolicyOrigin


def add_to(add_action: AddAction) -> None:
    parser = add_action("suggest", "print the policy that covers a report's denials")
    parser.add_argument("report", help="the JSON from `cerco run --mode learn --report FILE`")
    parser.add_argument("--apply", action="store_true", help="ask about each rule, and save it")
    parser.add_argument("--policy", metavar="FILE", help="build on this; default: the run's")
    parser.add_argument("--workspace", metavar="DIR", help="default: the run's")
    parser.set_defaults(action=_suggest)


def _suggest(arguments: argparse.Namespace) -> None:
    from cerco.cli.trust import outside_host
    from cerco.learn.draft import SuggestedPolicy
    from cerco.learn.report import read_report

    host = outside_host() if arguments.apply else Host.current()
    report = read_report(arguments.report, host)
    origin = _origin(report.origin, arguments, host)
    draft = SuggestedPolicy(origin, report.denials, host)
    if report.mode == "enforce":
        say("that run did not watch files. To cover them too, run it with --mode learn")
    if arguments.apply:
        _apply(draft, origin, host)
        return
    text = draft.text()
    if not draft.proposals:
        say("there is no rule to add")
    if draft.doubts:
        say("some denials need a person's judgement; the policy's last lines list them")
    if sys.stdout:
        sys.stdout.buffer.write(text.encode())  # TOML is UTF-8 in every locale


def _origin(
    recorded: "PolicyOrigin | None", arguments: argparse.Namespace, host: Host
) -> "PolicyOrigin":
    from cerco.learn.origin import PolicyOrigin

    workspace, file, flags = recorded or PolicyOrigin(".", None, Settings())
    workspace = resolve_workspace(arguments.workspace or workspace, host, Disk())
    if recorded is None:
        say(
            "the report's note of its policy is missing, altered or from another account, so this "
            f"builds on the policy of {printable(workspace)}. To choose: --workspace, --policy"
        )
    elif workspace != recorded.workspace:
        # A file in the run's workspace would need no trust in this one.
        file, flags = None, Settings()
    return PolicyOrigin(workspace, absolute(arguments.policy) if arguments.policy else file, flags)


def _apply(draft: "SuggestedPolicy", origin: "PolicyOrigin", host: Host) -> None:
    from cerco.learn.editing import toml_string
    from cerco.learn.saving import save_rules

    if draft.doubts:
        printing.line("These need a person's judgement, and are not offered:")
        printing.table((line,) for line in draft.doubt_lines())
    if draft.proposals:
        printing.line(f"For {draft.file}, in the workspace {origin.workspace}:")
    accepted = []
    for proposal in draft.proposals:
        printing.line(f"{proposal.key} {toml_string(proposal.value)}  # {proposal.comment}")
        for entry in proposal.replaces:
            printing.line(f"  this takes {toml_string(entry)} out of files.read")
        if (answer := _ask()) is None:
            break
        if answer:
            accepted.append(proposal)
    if not accepted:
        printing.line("Nothing was changed." if draft.proposals else "There is no rule to add.")
        return
    without = [entry for each in accepted for entry in each.replaces]
    rules = [(each.key, each.value, each.comment) for each in accepted]
    save_rules(draft.file, rules, origin.workspace, host, without=without)
    printing.line(f"Saved {len(accepted)} of {len(draft.proposals)} in {draft.file}.")
    if any(origin.flags):
        printing.line("The run's flags were not saved: keep passing them.")


def _ask() -> bool | None:
    """Returns the person's answer, or None at the end of the input."""
    print("Add it? [y/N] ", end="", flush=True)
    answer = sys.stdin.buffer.readline() if sys.stdin else b""
    if not answer or not sys.stdin.isatty():
        print()
    return answer.strip().lower() in (b"y", b"yes") if answer else None
