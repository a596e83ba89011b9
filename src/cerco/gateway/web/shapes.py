"""The HTTP API's bodies: one definition for checking them and for the OpenAPI document."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from cerco.gateway.approvals import LONGEST_REASON
from cerco.gateway.files import MOST_FILES
from cerco.gateway.refusal import Json, Layer, Refusal

Body = TypeVar("Body")
Conversation = Annotated[str, Meta(min_length=1, max_length=200)]


class NewSession(Struct):
    """Other keys, such as a claimed identity, change nothing."""

    conversation: Conversation | None = None


class NewMessage(Struct):
    """`resources` names more of the agent's files. Without `wait`, the answer is 202 at once."""

    text: Annotated[str, Meta(max_length=100_000)] = ""
    files: Annotated[list[str], Meta(max_length=MOST_FILES)] = []  # the paths of uploads
    resources: Annotated[list[str], Meta(max_length=16)] = []
    wait: bool = True


class Rejection(Struct):
    reason: Annotated[str, Meta(max_length=LONGEST_REASON)] = ""


class Denied(Struct):
    layer: Layer
    code: str
    reason: str


class PendingApproval(Struct):
    id: str
    expires: float


class Refused(Struct):
    denied: Denied
    approval: PendingApproval | msgspec.UnsetType = msgspec.UNSET


class Session(Struct):
    id: str
    agent: str
    account: str
    channel: str
    conversation: str
    participants: list[str]
    state: str
    created: float
    active: float
    expires: float


class Action(Struct):
    tool: str
    arguments: Json
    outcome: str
    reason: str | None = None


class SentFile(Struct):
    id: str
    name: str
    size: int


class Message(Struct):
    id: int
    sender: str
    text: str
    state: str
    reply: str | None
    notice: str | None
    actions: list[Action]
    attachments: list[str]
    files: list[SentFile]
    approval: str | None
    received: float
    answered: float | None
    denied: Denied | msgspec.UnsetType = msgspec.UNSET


class Messages(Struct):
    messages: list[Message]


class Approval(Struct):
    id: str
    session: str
    turn: int | None
    agent: str
    tool: str
    arguments: Json
    account: str
    channel: str
    sender: str
    state: str
    created: float
    expires: float
    approver: str | None
    decided: float | None
    reason: str | None
    outcome: str | None
    detail: str | None


class Approvals(Struct):
    approvals: list[Approval]
    more: bool = False


_SHAPES = (
    *(NewSession, NewMessage, Rejection, Refused, Session),
    *(Message, Messages, Approval, Approvals, Json),
)
_references, COMPONENTS = msgspec.json.schema_components(
    _SHAPES, ref_template="#/components/schemas/{name}"
)
_SCHEMAS = dict(zip(_SHAPES, _references, strict=True))


def read(value: Any, shape: type[Body]) -> Body:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        reason = f"the request cannot be used: {error}. See /openapi.json."
        raise Refusal("session", "invalid_request", reason, 422) from None


def idempotency_key(given: object) -> str | None:
    if given is not None and not (isinstance(given, str) and 0 < len(given) <= 200):
        reason = "an idempotency key has 1 to 200 characters."
        raise Refusal("session", "invalid_request", reason, 422)
    return None if given is None else f"caller {given}"  # apart from the gateway's own keys


def documented(answer: Any = Json, body: Any = None) -> Json:
    """The arguments that describe a route. Its handler reads the body, after authentication."""

    def content(shape: Any) -> Json:
        return {"content": {"application/json": {"schema": _SCHEMAS[shape]}}}

    refused = {"description": "A layer refused it.", **content(Refused)}
    extra: Json = {"security": [{"bearer": []}], **({"requestBody": content(body)} if body else {})}
    return {"responses": {200: content(answer), "default": refused}, "openapi_extra": extra}
