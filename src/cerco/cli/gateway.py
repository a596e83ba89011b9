"""Put seven limits between a message and your systems, for several agents at once."""

import argparse
import contextlib
import signal
import sys
import time
from pathlib import Path

from cerco.cli import gateway_maintenance
from cerco.cli.parser import Parser
from cerco.cli.printing import line, table
from cerco.core.host.text import did_you_mean, quoted, say, shell_word
from cerco.errors import UsageError
from cerco.extras import require_extra


def configure(parser: Parser) -> None:
    add_action = parser.add_actions()

    def action(name: str, summary: str, run: object, first: str = "") -> Parser:
        added = add_action(name, summary)
        if first:
            added.add_argument("file", metavar="FILE", type=Path, help=first)
        added.add_argument("folder", metavar="DIR", type=Path, help="the data folder")
        added.set_defaults(action=run)
        return added

    init = action("init", "write a data folder with a working example", _init)
    init.add_argument("--tenant", metavar="NAME", required=True, help="the customer it is for")

    token = action("token", "issue, list or revoke bearer tokens", _token)
    add_choice = token.add_one_of(required=True)
    add_choice("--account", metavar="NAME", help="print a new token for this account")
    add_choice("--list", action="store_true", help="list tokens by their IDs")
    add_choice("--revoke", metavar="ID", help="revoke a token, by its ID or itself")
    token.add_argument("--expires", metavar="30d", help="how long it lasts; default: until revoked")

    serve = action("serve", "serve the API, chats, MCP and the console; SIGHUP reloads", _serve)
    serve.add_argument("--port", metavar="N", type=int, default=8080, help="default: 8080")
    serve.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help="default: loopback")
    serve.add_argument("--backend", metavar="NAME", help="landlock is used only if named")
    serve.add_argument("--log-requests", action="store_true", help="log each audited request too")

    check = action("check", "try all that serve would, or explain a route", _check)
    check.add_argument("--port", metavar="N", type=int, help="also try to listen there")
    check.add_argument("--host", metavar="ADDRESS", help="on this address")
    check.add_argument("--backend", metavar="NAME", help="as for serve")
    check.add_argument("--account", metavar="NAME", help="explain this account's route")
    check.add_argument("--channel", metavar="NAME", help="on this channel; default: api")
    check.add_argument("--sender", metavar="ID", help="for this sender")
    check.add_argument("--chat", metavar="ID", help="in this chat")

    pin = action("pin", "record the MCP servers' descriptions and schemas", gateway_maintenance.pin)
    pin.add_argument("--check", action="store_true", help="write nothing; exit 1 on a change")
    pin.add_argument("--backend", metavar="NAME", help="as for serve")

    usage = action("usage", "show tokens and cost, by agent and account", gateway_maintenance.usage)
    usage.add_argument("--month", metavar="YYYY-MM", help="default: this one, in UTC")
    action("verify", "check that the audit trail was not edited", gateway_maintenance.verify)

    backup = action(
        "backup", "write the folder to one file, also while served", gateway_maintenance.backup
    )
    backup.add_argument("file", metavar="FILE", type=Path, help="it will hold the secrets too")
    summary = "restore a backup, reviving nothing that was spent or revoked"
    action("restore", summary, gateway_maintenance.restore, first="what backup wrote")

    forget = action(
        "forget", "erase a person's messages, files and notes", gateway_maintenance.forget
    )
    forget.add_argument("--sender", metavar="SENDER", required=True, help="as the console shows it")
    forget.add_argument("--channel", metavar="NAME", help="only on this one; default: on all")

    deploy = action("deploy", "write a cloud-init file and a systemd unit", _deploy)
    deploy.add_argument("--output", metavar="DIR", type=Path, help="default: deploy, in the folder")
    deploy.add_argument("--domain", metavar="NAME", help="serve HTTPS on this name, with Caddy")
    deploy.add_argument("--wheel", metavar="URL", help="install Cerco from here at first boot")


def execute(arguments: argparse.Namespace) -> int:
    require_extra("gateway", "the gateway")
    status: int | None = arguments.action(arguments)
    return status or 0


def _init(arguments: argparse.Namespace) -> None:
    from cerco.gateway.scaffold import write_example

    write_example(arguments.folder, arguments.tenant)
    folder = shell_word(str(arguments.folder))
    line(f"Wrote {folder}, with the agents support and billing. Next:")
    line(f"  cerco gateway token {folder} --account billing-user")
    line(f"  cerco gateway serve {folder} --port 8080")


def _token(arguments: argparse.Namespace) -> None:
    from cerco.gateway.config.settings import load_settings
    from cerco.gateway.database import Database
    from cerco.gateway.identity.tokens import TokenStore, status_of
    from cerco.gateway.layers.tenant import claim_folder

    settings, account = load_settings(arguments.folder), arguments.account
    if account is not None and account not in settings.accounts:
        hint = did_you_mean(account, list(settings.accounts))
        raise UsageError(f"there is no account {quoted(account)}. {hint}")
    lifetime = _lifetime(arguments)
    with contextlib.closing(Database(arguments.folder)) as database:
        claim_folder(database, settings.tenant)
        tokens = TokenStore(database)
        if account is not None:
            line(tokens.issue(settings.tenant, account, lifetime))
        elif arguments.list:
            rows = [
                (x["id"], x["account"], _date(x["created"]), _date(x["expires"]), status_of(x))
                for x in tokens.listed()
            ]
            table([("ID", "ACCOUNT", "CREATED (UTC)", "EXPIRES", "STATE"), *rows], indent="")
        elif tokens.revoke(arguments.revoke.encode(errors="replace").decode()):
            line("Revoked.")
        else:
            raise UsageError("there is no such token. --list shows their IDs.")


def _lifetime(arguments: argparse.Namespace) -> float | None:
    from cerco.gateway.config.values import duration

    if arguments.expires is None:
        return None
    if arguments.account is None:
        raise UsageError("--expires is for a new token, and goes with --account.")
    try:
        return duration(arguments.expires)
    except ValueError as error:
        raise UsageError(f"--expires {quoted(arguments.expires)}: {error}.") from None


def _date(moment: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(moment)) if moment else "never"


def _serve(arguments: argparse.Namespace) -> None:
    _check_port(arguments.port)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: None)  # until there is something to reload
    from cerco.gateway.server import serve

    place = (arguments.folder, arguments.host, arguments.port)
    serve(*place, arguments.backend, logs_requests=arguments.log_requests)


def _check(arguments: argparse.Namespace) -> int:
    _check_port(arguments.port or 0)
    from cerco.cli.gateway_check import check

    return check(arguments)


def _check_port(port: int) -> None:
    if not 0 <= port <= 65535:
        raise UsageError("--port must be from 1 to 65535, or 0 for any free port.")


def _deploy(arguments: argparse.Namespace) -> None:
    from cerco.gateway.config.folder import load_config
    from cerco.gateway.deploy import CLOUD_INIT_FILE, deployment

    files = deployment(load_config(arguments.folder), arguments.domain, arguments.wheel)
    output = arguments.output or arguments.folder / "deploy"
    output.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (output / name).write_text(text)
        line(f"Wrote {output / name}")
    line(f"Create a Debian server with {CLOUD_INIT_FILE} as its user data.")
    line("Then put the secrets in /srv/cerco/secrets there, readable by the group cerco.")
    if arguments.wheel is None:
        line("Last, copy Cerco's wheel there and run: sudo cerco-gateway-install WHEEL")
    if len(files[CLOUD_INIT_FILE]) > 16 << 10:
        say(f"{CLOUD_INIT_FILE} is over 16 KiB, which is more than some providers take")
