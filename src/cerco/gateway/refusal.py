"""The exception with which a layer refuses a request."""

from typing import Any, Literal, get_args

Layer = Literal["tenant", "route", "session", "workspace", "execution", "tool", "external"]
LAYERS: tuple[Layer, ...] = get_args(Layer)

Json = dict[str, Any]


class Refusal(Exception):
    def __init__(
        self,
        layer: Layer,
        code: str,
        reason: str,
        status: int = 403,
        *,
        details: Json | None = None,
        retry_after: float | None = None,
        may_have_run: bool = False,
    ) -> None:
        """`details` go beside the `denied` object. `may_have_run` forbids a blind repeat."""
        super().__init__(reason)
        self.layer, self.code, self.reason, self.status = layer, code, reason, status
        self.details, self.retry_after, self.may_have_run = details or {}, retry_after, may_have_run
        self.service_status: int | None = None  # what an external system answered, if one did

    def body(self) -> Json:
        denied = {"layer": self.layer, "code": self.code, "reason": self.reason}
        return {"denied": denied, **self.details}


def outcome_unknown(layer: Layer, cause: str, status: int = 502) -> Refusal:
    reason = f"{cause}, so the write may or may not have happened. Check before trying again."
    return Refusal(layer, "outcome_unknown", reason, status, may_have_run=True)


def restored() -> Refusal:
    reason = "the gateway was restored from a backup, and this may have been acted on since."
    return Refusal("session", "restored", reason, 409)
