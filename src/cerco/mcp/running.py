"""The `run` tool."""

import errno
import os
from collections.abc import Sequence

import anyio.to_thread

from cerco.activity.denials import Denial, besides
from cerco.errors import UsageError
from cerco.mcp import denials
from cerco.mcp.box import Box
from cerco.mcp.shapes import Ran, Run
from cerco.policy.decide import Access, decide
from cerco.policy.loader.access import path_from
from cerco.policy.perimeter import Perimeter
from cerco.sandbox.call import RunOptions

DEFAULT_TIMEOUT = 120
# Of each stream. The end has more, as that is where a failure is usually told.
HEAD_BYTES, TAIL_BYTES = 8_000, 12_000
_CONTINUATIONS = bytes(range(0x80, 0xC0))


class _Tail:
    """The end of what did not fit in a stream's head."""

    def __init__(self) -> None:
        self._kept, self._seen = b"", 0

    def add(self, chunk: bytes) -> None:
        self._kept, self._seen = (self._kept + chunk)[-TAIL_BYTES:], self._seen + len(chunk)

    def after(self, head: bytes) -> tuple[str, int]:
        """The stream as text, and how many bytes were cut from its middle."""
        if self._seen == len(self._kept):
            return (head + self._kept).decode(errors="replace"), 0
        total = len(head) + self._seen
        head, tail = without_split_end(head), without_split_start(self._kept)
        cut = total - len(head) - len(tail)
        return (head + b"\n[... %d bytes cut ...]\n" % cut + tail).decode(errors="replace"), cut


def without_split_start(data: bytes) -> bytes:
    """Drops the rest of a UTF-8 character that began earlier."""
    return data[:3].lstrip(_CONTINUATIONS) + data[3:]


def without_split_end(data: bytes) -> bytes:
    """Drops the beginning of a UTF-8 character that ends later."""
    for back in range(1, min(3, len(data)) + 1):
        if (lead := data[-back]) not in _CONTINUATIONS:
            length = 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
            return data[:-back] if length > back else data
    return data


def shell_for(perimeter: Perimeter) -> str:
    """Models write for bash."""
    bash = os.path.realpath("/bin/bash")
    is_usable = os.access(bash, os.X_OK) and decide(perimeter, Access("exec", bash)).allowed
    return "/bin/bash" if is_usable else "/bin/sh"


def _is_inferred(denial: Denial, observed: Sequence[str]) -> bool:
    return (denial.kind, denial.operation) == ("file", "read") and "file" not in observed


async def run(box: Box, asked: Run) -> Ran:
    perimeter, command = await box.perimeter(), asked.command
    if not command or not command[0]:
        raise UsageError('the command is empty. For example: {"command": "ls -l"}')
    argv = [shell_for(perimeter), "-c", command] if isinstance(command, str) else command
    timeout = asked.timeout or perimeter.timeout or DEFAULT_TIMEOUT
    timeout = min(timeout, perimeter.timeout or timeout)
    folder, tails = path_from(asked.cwd, perimeter), (_Tail(), _Tail())
    options = RunOptions(
        input=asked.stdin or None, cwd=folder, timeout=timeout, max_output=HEAD_BYTES
    )
    result = await box.run(argv, options, lambda stream, chunk: tails[stream].add(chunk))
    stdout, stdout_cut = tails[0].after(result.stdout)
    stderr, stderr_cut = tails[1].after(result.stderr)
    answer = Ran(result.returncode, stdout, stderr, stdout_cut, stderr_cut, result.limit_hit)

    def add_denials() -> None:
        session = box.session
        seen = [each for each in result.denials if not _is_inferred(each, session.observed)]
        answer.denials, left_out = denials.present(seen, perimeter, has_proxy=session.has_proxy)
        if left_out:
            answer.notes.append(f"{left_out} more denials are not shown.")
        # A model's shell line often goes on after an error, so even a success is looked at.
        outputs = [stdout, stderr] if result.returncode else [stderr]
        likely = []
        if "write" in session.observed:
            likely = session.explain_failure([each.encode() for each in outputs], folder)
        elif "file" not in session.observed:
            likely = denials.infer("\n".join(outputs), folder, perimeter)
        answer.denials += denials.present(besides(likely, seen), perimeter, inferred=True)[0]

    await anyio.to_thread.run_sync(add_denials)
    if stdout_cut or stderr_cut:
        answer.notes.append(
            "The middle of the output was cut. For all of it, redirect it to a file and read that."
        )
    if result.returncode == 126 and os.strerror(errno.E2BIG) in stderr:
        answer.notes.append("The command is too long. Pass its text as stdin, or use write_file.")
    if result.limit_hit == "timeout":
        more = "That is the most that the policy allows."
        more = more if timeout == perimeter.timeout else "Pass a longer timeout if it needs one."
        answer.notes.append(f"The command was ended after {timeout:g} s. {more}")
    elif result.limit_advice:
        answer.notes.append(f"For the user: {result.limit_advice}")
    return answer
