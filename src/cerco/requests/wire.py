"""How a request leaves a sandbox, and how its answer returns.

A request is one line on a FIFO, short enough to be written in one piece. The answer is a file in
the same folder, which only the host can write, named by a token that the asker chose.
"""

import json
import re
from typing import Literal, NamedTuple

from cerco.requests.grant import OPERATIONS, Operation

FOLDER_VARIABLE = "CERCO_SHARED"
FIFO = "requests"
LONGEST_LINE = 4096  # PIPE_BUF
LONGEST_WHY = 500


class RequestMessage(NamedTuple):
    token: str
    operation: Operation
    target: str
    why: str


class Reply(NamedTuple):
    answer: Literal["waiting", "yes", "no"]
    words: str
    id: str = ""


def reply_name(token: str) -> str:
    return f"reply-{token}"


def encode(message: RequestMessage) -> bytes:
    """The first newline ends whatever another writer left unfinished."""
    return b"\n" + json.dumps(message._asdict()).encode() + b"\n"


def decode(line: bytes) -> RequestMessage | None:
    if len(line) > LONGEST_LINE or not line.startswith(b"{"):
        return None
    try:
        message = RequestMessage(**json.loads(line))
    except (ValueError, TypeError, RecursionError):
        return None
    is_sound = (
        all(isinstance(field, str) for field in message)
        and re.fullmatch("[0-9a-f]{32}", message.token)
        and message.operation in OPERATIONS
    )
    return message if is_sound else None


def encode_reply(reply: Reply) -> bytes:
    return json.dumps(reply._asdict()).encode()


def decode_reply(content: bytes) -> Reply:
    return Reply(**json.loads(content))
