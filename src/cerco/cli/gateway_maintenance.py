"""`cerco gateway backup`, `restore`, `forget`, `verify`, `usage` and `pin`."""

import argparse
import contextlib
import re
import time

from cerco.cli.printing import line, table
from cerco.core.host.text import did_you_mean, printable, quoted, say, shell_word
from cerco.errors import UsageError


def backup(arguments: argparse.Namespace) -> None:
    from cerco.gateway.maintenance.backup import back_up

    skipped = back_up(arguments.folder, arguments.file)
    for path in skipped[:20]:
        say(f"left out {path}, which is unreadable, nested too deeply or mostly holes")
    if skipped[20:]:
        say(f"left out {len(skipped) - 20} more")
    line(
        f"Wrote {arguments.file}. It holds the secrets and every conversation, so keep it private."
    )


def restore(arguments: argparse.Namespace) -> None:
    from cerco.gateway.maintenance.restore import restore

    done = restore(arguments.file, arguments.folder)
    line(f"Restored the backup of {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime(done.made))}.")
    if done.kept_configuration:
        line("The folder keeps its configuration and secrets. For the backup's, use a new folder.")
    if done.replaced:
        line(f"The state that was there is in {done.replaced}. Delete it once you are sure.")
    if done.knew_the_rest:
        line("Later tokens, revocations, decisions and writes were taken over from that state.")
    else:
        line("Nothing tells what happened after the backup, so the worst is assumed.")
        line("Run `cerco gateway forget` again for anyone who was forgotten since.")
    if done.revoked_tokens:
        folder = shell_word(str(arguments.folder))
        line(f"Tokens revoked: {done.revoked_tokens}. Issue new ones: cerco gateway token {folder}")
    if done.doubtful_approvals:
        line(
            f"Requests closed as 'outcome unknown': {done.doubtful_approvals}. Check each with its "
            "external system; the console lists them under Decided."
        )


def forget(arguments: argparse.Namespace) -> int:
    from cerco.gateway.config.folder import load_config
    from cerco.gateway.config.settings import TOKEN_CHANNEL
    from cerco.gateway.maintenance.forget import forget
    from cerco.gateway.maintenance.restore import REPLACED

    sender, config = arguments.sender.strip(), load_config(arguments.folder)
    if not sender or not sender.isprintable():
        raise UsageError("--sender: write the sender's ID, as the console shows it.")
    erased = forget(config, sender, arguments.channel)
    if not any(erased):
        channels = [TOKEN_CHANNEL, *config.settings.channels]
        is_known = arguments.channel in (None, *channels)
        hint = "" if is_known else f" {did_you_mean(arguments.channel, channels)}"
        say(f"nothing is stored of the sender {quoted(sender)}.{hint}")
        return 1
    table([(name.replace("_", " "), str(count)) for name, count in erased._asdict().items()])
    line("Erased. Not covered: backups, an agent's shared notes, what others have quoted, and")
    line("the commands in `cerco log`.")
    for folder in (config.folder / "state").glob(f"{REPLACED}*"):
        say(f"{folder} is from before a restore, and still holds their data; delete it")
    return 0


def verify(arguments: argparse.Namespace) -> int:
    from cerco.gateway import audit
    from cerco.gateway.config.settings import load_settings

    load_settings(arguments.folder)
    verdict = audit.verify(arguments.folder)
    if verdict.problems:
        line("The audit trail was tampered with, or state/audit-key was replaced:")
        table([(problem,) for problem in verdict.problems])
        return 1
    line(f"The audit trail is intact: {verdict.entries} entries, ending in {verdict.head}.")
    return 0


def usage(arguments: argparse.Namespace) -> None:
    from cerco.gateway.config.settings import load_settings
    from cerco.gateway.database import Database
    from cerco.gateway.usage import monthly_usage

    month = arguments.month or time.strftime("%Y-%m", time.gmtime())
    if not re.fullmatch(r"[0-9]{4}-(0[1-9]|1[0-2])", month):
        raise UsageError(f"--month {quoted(month)}: write a month such as 2030-01.")
    load_settings(arguments.folder)
    with contextlib.closing(Database(arguments.folder)) as database:
        rows = [(*map(str, row[:-1]), f"{row[-1]:.4f}") for row in monthly_usage(database, month)]
    table([("AGENT", "ACCOUNT", "REQUESTS", "INPUT", "OUTPUT", "COST"), *rows], indent="")


def pin(arguments: argparse.Namespace) -> int:
    import asyncio
    import difflib

    from cerco.gateway.config.current import CurrentConfig
    from cerco.gateway.config.folder import load_config
    from cerco.gateway.config.pins import PINS_FILE, pins_as_text
    from cerco.gateway.config.secrets import Secrets
    from cerco.gateway.logs import start_logging
    from cerco.gateway.maintenance.pin import offered_pins

    config = load_config(arguments.folder, is_pinning=True)
    current = CurrentConfig(config, Secrets(config))
    changed = {}
    start_logging(current, has_requests=False)
    for agent in config.agents.values():
        pins = asyncio.run(offered_pins(current, agent, arguments.backend))
        path = agent.folder / PINS_FILE
        old = path.read_text(errors="replace") if path.exists() else ""
        new = current.secrets.redact(pins_as_text(pins)) if pins or old else ""
        if new != old:
            changed[path] = new
            name = str(path)
            diff = difflib.unified_diff(old.splitlines(), new.splitlines(), name, name, lineterm="")
            for each in diff:
                line(printable(each))
    if not changed:
        line("Every MCP tool is as it was pinned.")
    elif not arguments.check:
        for path, text in changed.items():
            path.write_text(text)
        line("Pinned. The model will read the text above, so review it, then reload the gateway.")
    return 1 if changed and arguments.check else 0
