"""From a list of arguments to the one string, and the block of variables, that Windows takes."""

import ntpath
from collections.abc import Callable, Mapping, Sequence

from cerco.core.host.text import quoted
from cerco.errors import UsageError

_SCRIPTS = (".bat", ".cmd")
_RUNNABLE = (".com", ".exe", *_SCRIPTS)
_LONGEST, _LONGEST_FOR_CMD = 32766, 8191
_PLAIN_FOR_CMD = "#$*+-./:?@\\_"


def find_program(
    name: str, folder: str, env: Mapping[str, str], is_file: Callable[[str], bool]
) -> str | None:
    """As on POSIX, a bare name is not looked for in the current folder."""
    endings = env.get("PATHEXT", ";".join(_RUNNABLE)).lower().split(";")
    endings = [each for each in endings if each in _RUNNABLE]
    is_bare = ntpath.basename(name) == name
    for place in filter(None, env.get("PATH", "").split(";")) if is_bare else [""]:
        # Windows drops trailing dots and spaces, which would disguise a script.
        path = ntpath.normpath(ntpath.join(folder, place.strip('"'), name)).rstrip(". ")
        is_complete = path.lower().endswith(_RUNNABLE)
        for candidate in [path] if is_complete else [*(path + end for end in endings), path]:
            if (candidate.lower().endswith(_RUNNABLE) or not is_bare) and is_file(candidate):
                return candidate
    return None


def command_line(program: str, arguments: Sequence[str], cmd: str) -> tuple[str, str]:
    """The file to start, and its command line. `cmd` is the path of cmd.exe."""
    if any("\0" in word for word in arguments):
        raise UsageError("an argument holds a NUL character. Remove it.")
    if program.lower().endswith(_SCRIPTS):
        words = " ".join(_for_script(word, program) for word in (program, *arguments))
        return cmd, _within(f'"{cmd}" /d /e:on /v:off /s /c "{words}"', _LONGEST_FOR_CMD)
    is_shell = ntpath.basename(program).lower() == "cmd.exe"
    if is_shell and len(arguments) == 4 and list(arguments[:3]) == ["/d", "/s", "/c"]:
        return program, _within(f'"{program}" /d /s /c "{arguments[3]}"', _LONGEST_FOR_CMD)
    return program, _within(" ".join([f'"{program}"', *map(quote, arguments)]), _LONGEST)


def quote(word: str) -> str:
    """As the C runtime reads it. Wildcards are quoted too, since MSYS would expand them."""
    if word and not any(char in " \t\n\v\"*?{}'" for char in word):
        return word
    return _in_quotes(word, '\\"')


def _in_quotes(word: str, inner_quote: str) -> str:
    text, backslashes = "", 0
    for char in word:
        text += "\\" * backslashes + inner_quote if char == '"' else char
        backslashes = backslashes + 1 if char == "\\" else 0
    return '"' + text + "\\" * backslashes + '"'


def _for_script(word: str, script: str) -> str:
    """cmd.exe knows no \\", so a quote is doubled, and everything stays between quotes."""
    if any(char in word for char in "%\r\n"):
        raise UsageError(
            f"{quoted(ntpath.basename(script))} is a batch file, and cmd.exe cannot pass it a % "
            f"or a line break, as in {quoted(word)}. Run the program that it wraps, or pass that "
            "text in a file."
        )
    is_plain = all((char.isascii() and char.isalnum()) or char in _PLAIN_FOR_CMD for char in word)
    if word and is_plain and not word.endswith("\\"):
        return word
    return _in_quotes(word, '""')


def _within(line: str, most: int) -> str:
    if (length := len(_wide(line)) // 2) > most:
        raise UsageError(
            f"the command line has {length} characters, and Windows takes {most}. "
            "Pass the long part in a file or on stdin."
        )
    return line


def merged(*layers: Mapping[str, str]) -> dict[str, str]:
    """Names differ only in case from one program to the next. The last one wins."""
    return {_folded(name): value for layer in layers for name, value in layer.items()}


def _folded(name: str) -> str:
    return "".join(char.upper() if len(char.upper()) == 1 else char for char in name)


def environment_block(env: Mapping[str, str]) -> bytes:
    for name, value in env.items():
        if not name or "=" in name[1:] or "\0" in name + value:
            raise UsageError(f"{quoted(name)} cannot be set: it holds = or a NUL. Rename it.")
    variables = merged(env)
    names = sorted(variables, key=lambda name: name.encode("utf-16-be", "surrogatepass"))
    return _wide("\0".join(f"{name}={variables[name]}" for name in names) + "\0\0")


def _wide(text: str) -> bytes:
    return text.encode("utf-16-le", "surrogatepass")
