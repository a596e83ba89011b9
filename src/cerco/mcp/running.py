"""The `run` tool."""

import errno
import os
from collections.abc import Sequence

import anyio.to_thread

from cerco import Denial, UsageError
from cerco.api.call import RunOptions
from cerco.api.hosting import Control
from cerco.core.denials import without_duplicates
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.access import path_from
from cerco.core.policy.perimeter import Perimeter
from cerco.mcp import denials
from cerco.mcp.box import Box
from cerco.mcp.shapes import Ran, Run

DEFAULT_TIMEOUT = 120
# Of each stream. The end has more, as that is where a failure is usually told.
HEAD_BYTES, TAIL_BYTES = 8_000, 12_000


def shell_for(perimeter: Perimeter) -> str:
    """Chooses bash if the policy allows it, because models write for that shell."""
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
    folder = path_from(asked.cwd, perimeter)
    options = RunOptions(
        input=asked.stdin or None,
        cwd=folder,
        timeout=timeout,
        max_output=HEAD_BYTES + TAIL_BYTES,
        keep_tail=TAIL_BYTES,
    )
    result = await box.run(argv, options)
    stdout, stderr = (each.decode(errors="replace") for each in (result.stdout, result.stderr))
    stdout_cut, stderr_cut = result.stdout_cut, result.stderr_cut
    answer = Ran(result.returncode, stdout, stderr, stdout_cut, stderr_cut, result.limit_hit)
    await anyio.to_thread.run_sync(
        _add_denials, answer, result.denials, box.control, perimeter, folder
    )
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


def _add_denials(
    answer: Ran, found: Sequence[Denial], control: Control, perimeter: Perimeter, folder: str
) -> None:
    seen = [each for each in found if not _is_inferred(each, control.observed)]
    answer.denials, left_out = denials.present(seen, perimeter, has_proxy=control.has_proxy)
    if left_out:
        answer.notes.append(f"{left_out} more denials are not shown.")
    # A model's shell line often goes on after an error, so even a success is looked at.
    outputs = [answer.stdout, answer.stderr] if answer.exit_code else [answer.stderr]
    likely = []
    if "write" in control.observed:
        likely = control.explain_failure([each.encode() for each in outputs], folder)
    elif "file" not in control.observed:
        likely = denials.infer("\n".join(outputs), folder, perimeter)
    inferred, _ = denials.present(without_duplicates(likely, seen), perimeter, inferred=True)
    answer.denials += inferred
