"""Telling that a refused connection is a package manager's, whose fix is a registry."""

import re

# The programs that each name under `network.registries` serves.
_PROGRAMS = {
    "npm": r"npm|npx|pnpm|pnpx|yarn|corepack|np[mx]-cli",
    "pip": r"pip[\d.]*|pipx|uv|uvx",
    "cargo": r"cargo",
    "go": r"go",
}
_INTERPRETER = re.compile(r"node|nodejs|python[\d.]*")
_MAVEN = b"org.codehaus.plexus.classworlds.launcher.Launcher"


def registry_of(pid: int) -> str | None:
    """By its command line, which the process can choose. So this is only ever advice."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read(1 << 16)
    except OSError:
        return None
    if _MAVEN in command:
        return "maven"
    words = command.decode(errors="replace").split("\0")
    if not any(words[1:]):
        words = words[0].split()  # npm makes its command line one title
    names = [re.sub(r"\.c?js$", "", word.rpartition("/")[2]) for word in words]
    names = [name for name in names if not name.startswith("-")]
    program = "".join(names[1:2] if names and _INTERPRETER.fullmatch(names[0]) else names[:1])
    return next((name for name, each in _PROGRAMS.items() if re.fullmatch(each, program)), None)
