"""Argument parsing, and the flags that several commands share."""

import argparse
import re
from collections.abc import Callable, Collection

from cerco.core.host import fs
from cerco.core.host.disk import Disk, real_path
from cerco.core.host.folders import Host
from cerco.core.host.light_typing import TYPE_CHECKING, Any
from cerco.core.host.paths import as_written, is_within
from cerco.core.host.text import did_you_mean, printable, quoted
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.workspace import checked_path, current_folder, resolve_workspace
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.presets import PRESETS
from cerco.core.policy.settings import REGISTRIES, Settings, Source, parse_duration
from cerco.errors import UsageError

if TYPE_CHECKING:
    from typing import NoReturn


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # Left to find the width, argparse imports shutil and three compression libraries.
        super().__init__(prog, max_help_position=30, width=90)


class Parser(argparse.ArgumentParser):
    """It keeps a list of its arguments, for hints and Tab completion; argparse's is private."""

    def __init__(self, **options: Any) -> None:
        self.arguments: list[argparse.Action] = []
        super().__init__(**options, formatter_class=_Formatter, allow_abbrev=False)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        self.arguments.append(super().add_argument(*names, **options))
        return self.arguments[-1]

    def add_one_of(self, *, required: bool = False) -> Callable[..., None]:
        """Returns an `add_argument` for flags that exclude one another."""
        group = self.add_mutually_exclusive_group(required=required)
        return lambda *names, **more: self.arguments.append(group.add_argument(*names, **more))

    def add_actions(self, metavar: str = "ACTION") -> "AddAction":
        """Returns a function that takes a subcommand's name and summary, and gives its parser."""
        actions = self.add_subparsers(required=True, metavar=metavar)
        self.arguments.append(actions)
        return lambda name, summary: actions.add_parser(name, help=summary, description=summary)

    def positionals(self) -> list[argparse.Action]:
        return [each for each in self.arguments if not each.option_strings]

    def flag_named(self, name: str) -> argparse.Action | None:
        return next((each for each in self.arguments if name in each.option_strings), None)

    def shown_flags(self) -> dict[str, str]:
        """Returns the help text of each flag that --help shows."""
        return {
            each.option_strings[-1]: each.help or ""
            for each in self.arguments
            if each.option_strings and each.help != argparse.SUPPRESS
        }

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses here, so that a subcommand's mistake points to that subcommand's help."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("-"):
            flag, flags = unknown[0].partition("=")[0], list(self.shown_flags())
            raise UsageError(
                f"`{self.prog}` has no option {quoted(flag)}. {did_you_mean(flag, flags)}"
            )
        if unknown:
            self.error(f"unexpected argument {quoted(unknown[0])}")
        return parsed, unknown

    def error(self, message: str) -> "NoReturn":
        raise UsageError(f"{printable(message)}. See `{self.prog} --help`.")


AddAction = Callable[[str, str], Parser]


def add_workspace(parser: Parser) -> None:
    parser.add_argument("--workspace", metavar="DIR", default=".", help="default: this folder")


def add_policy_file(parser: Parser) -> None:
    parser.add_argument(
        "--policy", metavar="FILE", help="use this instead of the workspace's cerco.toml"
    )


def add_report(parser: Parser) -> None:
    parser.add_argument(
        "--report", metavar="FILE", help="write the outcome as JSON, or as a page if FILE is .html"
    )


def add_policy_flags(parser: Parser) -> None:
    add_policy_file(parser)
    add_workspace(parser)
    for flag, value, meaning in (
        ("--preset", "NAME", "add a preset, such as claude-code, git-push or strict"),
        ("--read", "PATH", "make this readable, and no more"),
        ("--write", "PATH", "make this writable"),
        ("--deny", "PATH", "hide this; may be a glob"),
        ("--allow-host", "HOST[:PORT]", "allow connections to this"),
        ("--registry", "NAME", f"allow this tool's downloads: {', '.join(REGISTRIES)}"),
        ("--publish", "PORT", "let this machine reach a server on this port inside"),
        ("--env", "NAME[=VALUE]", "pass this variable in, or set it"),
    ):
        parser.add_argument(flag, metavar=value, action="append", default=[], help=meaning)
    parser.add_argument("--timeout", metavar="30s", help="end a command after this long")


def command_of(arguments: argparse.Namespace, usage: str) -> list[str]:
    """Returns the command after `--`. If there is none, the error's example starts with `usage`."""
    command: list[str] = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise UsageError(f"there is no command to run. For example: {usage} -- ls -l")
    return command


def flags_of(arguments: argparse.Namespace) -> Source | None:
    for path in (*arguments.read, *arguments.write):
        if "*" in path and not fs.path.lexists(path):
            raise UsageError(
                f"{quoted(path)}: globs are allowed only with --deny. Name the folder."
            )
    workspace = real_path(fs.path.expanduser(arguments.workspace))
    passed, values = variables_of(arguments.env)
    settings = Settings(
        extends=chosen_names("preset", arguments.preset, PRESETS),
        write=[path_meanings(path, workspace)[0] for path in arguments.write],
        read=[path_meanings(path, workspace)[0] for path in arguments.read],
        deny=[meaning for path in arguments.deny for meaning in path_meanings(path, workspace)],
        timeout=duration_of("--timeout", arguments.timeout),
        env_pass=passed,
        env_set=values,
        allow_hosts=arguments.allow_host,
        registries=chosen_names("registry", arguments.registry, REGISTRIES),
        publish=list(map(_port, _split(arguments.publish))),
    )
    return Source("the command line", settings) if any(settings) else None


def _split(values: list[str]) -> list[str]:
    return list(dict.fromkeys(word.strip() for value in values for word in value.split(",")))


def chosen_names(kind: str, values: list[str], choices: Collection[str]) -> list[str]:
    names = _split(values)
    for name in names:
        if name not in choices:
            hint = did_you_mean(name, list(choices))
            if kind == "registry":
                # It may be a registry's address, with a password in it.
                raise UsageError(
                    f"--registry takes a package manager's name. {hint} For a host, use "
                    "--allow-host."
                )
            raise UsageError(f"there is no {kind} {quoted(name)}. {hint}")
    return names


def _port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise UsageError(
            f"--publish {quoted(text)}: write one number from 1 to 65535, such as 3000. The port "
            "has the same number on this machine's loopback."
        )
    return int(text)


def variables_of(values: list[str]) -> tuple[list[str], dict[str, str]]:
    """The names to pass in, and the variables to set. For one name, the last flag counts."""
    last: dict[str, str | None] = {}
    for text in values:
        name, sign, value = text.partition("=")
        if not re.fullmatch(r"[^*\s,;:$]+" if sign else r"[^*\s,;:$]+\*?|\*", name):
            # The text is not repeated, since `--env $TOKEN` would put a secret in it.
            raise UsageError(
                "--env takes one variable's name without a $, as in --env CI, --env 'AWS_*' or "
                "--env PORT=3000. Repeat it for each."
            )
        last[name] = value if sign else None
    passed = [name for name, value in last.items() if value is None]
    return passed, {name: value for name, value in last.items() if value is not None}


def duration_of(flag: str, value: str | None) -> float | None:
    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise UsageError(f"{flag} {quoted(str(value))}: {error}.") from None


def path_meanings(path: str, workspace: str) -> list[str]:
    """A path from the command line as a policy would write it, the likelier meaning first.

    It is relative to the current folder. From outside the workspace it may also mean a path there.
    """
    if not path:
        raise UsageError('a path cannot be empty. The current folder is ".".')
    if checked_path(path).startswith(("/", "~/")) or path == "~":
        return [path]
    here = current_folder()
    if here == workspace:
        return [path]
    from_here = f"{_relative(here, workspace)}/{path}"
    if is_within(here, workspace):
        return [from_here]
    return [from_here, path] if fs.path.lexists(path) else [path, from_here]


def _relative(folder: str, workspace: str) -> str:
    return "." + folder[len(workspace) :] if is_within(folder, workspace) else as_written(folder)


def perimeter_of(arguments: argparse.Namespace) -> tuple[Perimeter, Disk]:
    """The perimeter that a run with these flags would have."""
    host, disk = Host.current(), Disk()
    workspace = resolve_workspace(arguments.workspace, host, disk)
    return load_perimeter(workspace, arguments.policy, flags_of(arguments), host, disk), disk
