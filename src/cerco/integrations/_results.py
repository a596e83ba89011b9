"""What a model is shown of a command."""

from collections.abc import Sequence

import cerco


def text_of(output: bytes) -> str:
    """Unlike `text=True`, this leaves line endings as they are."""
    return output.decode(errors="replace")


def refusals(status: int, denials: Sequence[cerco.Denial]) -> str:
    """Words the denials of a failed command. Others often try things that they can do without."""
    if status == 0:
        return ""
    blocked = (each for each in denials if each.blocked)
    return "".join(
        f"cerco: the sandbox's policy refused to {each.operation} {each.target} ({each.rule}).\n"
        for each in blocked
    )


def stderr_of(result: cerco.Result[bytes]) -> str:
    """Gives the command's stderr, followed by what Cerco knows of why it failed."""
    limit = f"cerco: {result.limit_advice}\n" if result.limit_advice else ""
    return text_of(result.stderr) + refusals(result.returncode, result.denials) + limit
