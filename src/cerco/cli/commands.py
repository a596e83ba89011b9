"""The subcommands by name. Each is a module with `configure` and `execute`, imported on use."""

import sys

from cerco.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from cerco.cli.parser import Parser

_GROUPS = {
    "Run": {
        "run": "run a command inside the perimeter",
        "shell": "open a shell inside the perimeter",
        "start": "start a named sandbox, which lasts between commands",
        "exec": "run a command in a named sandbox",
        "ps": "list the named sandboxes",
        "stop": "end a named sandbox",
        "screenshot": "save a named sandbox's private desktop as a PNG",
    },
    "Review and undo": {
        "diff": "show what a run changed",
        "undo": "put the workspace back as it was before a run, or at a point",
        "checkpoint": "take a restore point now",
        "apply": "let a reviewed run's changes into the workspace",
        "discard": "drop a reviewed run's changes",
        "runs": "list and prune the runs that were recorded",
    },
    "Policy": {
        "init": "write a cerco.toml for this project, and trust it",
        "trust": "show what the workspace's policy grants, and let it",
        "explain": "say whether an access is allowed, and by which rule",
        "policy": "check, show, suggest, import or export a policy",
    },
    "Requests and the log": {
        "why": "from inside a sandbox, list what was refused, and how to ask",
        "request": "from inside a sandbox, ask a person for more access",
        "hook": "from inside, tell an agent's hook what was refused; the presets set it up",
        "watch": "see the sandboxes live, and answer a request with one key",
        "requests": "list the requests that wait for you",
        "approve": "grant a request",
        "reject": "refuse a request",
        "log": "show or verify the audit log",
    },
    "Serve and scale": {
        "mcp": "give an MCP client tools that work inside the perimeter",
        "gateway": "host agents for a company, behind seven limits",
        "cluster": "run many sandboxed jobs, on this machine or on a Ray cluster",
    },
    "This machine": {
        "doctor": "prove what this machine enforces, and say how to fix the rest",
        "homes": "list the workspaces' private homes, with their sizes",
        "images": "list the images that disposable sandboxes have unpacked",
        "setup": "give this machine the full backend, or prepare the microvm's kernel",
        "completion": "print the script for Tab completion in bash, zsh or fish",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items()}
_LINUX_ONLY = ("start", "exec", "ps", "stop", "screenshot", "gateway", "cluster", "images")


def command_named(name: str) -> "tuple[ModuleType, Parser]":
    if sys.platform != "linux" and name in _LINUX_ONLY:
        raise UsageError(
            f"`cerco {name}` works only on Linux. Here, use `cerco run`, or keep a "
            "cerco.Sandbox open from Python."
        )
    if name not in COMMANDS:
        from cerco.core.host.text import did_you_mean, quoted

        raise UsageError(
            f"there is no command {quoted(name)}. {did_you_mean(name, list(COMMANDS))}"
        )

    from cerco.cli.parser import Parser

    module = __import__(f"cerco.cli.{name}", fromlist=["execute"])
    parser = Parser(prog=f"cerco {name}", description=module.__doc__)
    module.configure(parser)
    return module, parser


def overview() -> str:
    commands = "\n\n".join(
        "\n".join([title, *(f"  {name:12}{summary}" for name, summary in group.items())])
        for title, group in _GROUPS.items()
    )
    return (
        "usage: cerco COMMAND [OPTIONS]\n\n"
        "Run an agent's commands inside a perimeter that the operating system enforces.\n\n"
        f"{commands}\n\n"
        "Start with `cerco run -- ls`. See also `cerco COMMAND --help` and `cerco --version`."
    )
