"""One request to a model: through its vendor's SDK, within its budget, and counted.

An endpoint's errors can say what it needs: a Chat Completions endpoint that answers "use
/v1/responses" is asked there from then on.
"""

import asyncio
import importlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
import msgspec

from cerco.gateway import jsontext
from cerco.gateway.config.current import CurrentConfig
from cerco.gateway.config.settings import Model
from cerco.gateway.metrics import Metrics
from cerco.gateway.models.exchange import ModelAnswer, ModelCall, Prompt, Quirks
from cerco.gateway.outbound import (
    NOT_SENT,
    Outbound,
    UnusableReplyError,
    pause_before_retry,
    refusal_for,
    unreachable,
)
from cerco.gateway.refusal import Json, Refusal
from cerco.gateway.usage import ModelUsage, TokenCounts

BYTES_PER_TOKEN = 3  # of JSON, on the careful side
_PICTURE_BYTES = 1000 * BYTES_PER_TOKEN
_LARGEST_ANSWER = 64 << 20  # a stream wraps each token in a few hundred bytes
_MODULES = {"chat": "chat", "responses": "responses", "anthropic": "messages"}
_USUAL_APIS = {"api.openai.com": "responses", "api.anthropic.com": "anthropic"}
# The SDKs add headers from environment variables, which are not this endpoint's to see.
_KEPT_HEADERS = {
    *("host", "accept", "content-type", "content-length", "user-agent", "anthropic-version"),
    "x-stainless-raw-response",  # the SDKs read this one back
}
_KEY_HEADERS = {"anthropic": ("x-api-key", "{}")}
_MISSING_REASONING = re.compile(r"reasoning_content.*passed back|Missing .reasoning_content")
_OVERFLOW = re.compile(
    r"(?i)context.(length|window|size)|(prompt|input) is too long|too many (input )?tokens"
    r"|token (count|limit)|maximum.{0,30}(prompt|tokens allowed)|reduce the length"
)


class BudgetOwner(NamedTuple):
    agent: str
    account: str


class Models:
    def __init__(
        self, current: CurrentConfig, outbound: Outbound, usage: ModelUsage, metrics: Metrics
    ) -> None:
        self._current, self._outbound = current, outbound
        self._usage, self._metrics = usage, metrics
        self._quirks: dict[tuple[str, str], Quirks] = defaultdict(Quirks)
        self._apis: dict[str, Any] = {}

    def of(self, agent: str) -> list[Model]:
        """The agent's model, and then its fallback."""
        settings, own = self._current.settings, self._current.config.agents[agent].settings
        model = settings.models[own.model] if own.model else settings.model
        if model is None:
            reason = "no model is set. Add [model] to gateway.toml, or call the tools yourself."
            raise Refusal("external", "no_model", reason, 503)
        first = replace(model, parameters=model.parameters | own.parameters)
        return [first, settings.models[own.fallback]] if own.fallback else [first]

    async def warm_up(self) -> None:
        """Imports the SDKs in use, so that the first message does not wait for that."""
        settings = self._current.settings
        for model in filter(None, [settings.model, *settings.models.values()]):
            await self._api(_api_of(model))

    async def ask(
        self,
        budget_owner: BudgetOwner,
        model: Model,
        prompt: Prompt,
        on_draft: Callable[[str], None] | None = None,
    ) -> ModelAnswer:
        """`on_draft` is given all of the text so far."""
        quirks = self._quirks[model.url, model.name]
        key = self._current.secrets[model.key] if model.key else None
        attempt = 0
        while True:
            self._usage.check(*budget_owner)
            before = replace(quirks)
            try:
                answer = await self._exchange(model, key, prompt, _drafting(on_draft))
                self._usage.record(*budget_owner, model, _counted(prompt, answer))
                return _checked(answer, model)
            except Refusal as refusal:
                self._metrics.model_failures.labels(model.name, refusal.code).inc()
                refusal.reason = self._current.secrets.redact(refusal.reason)
                if quirks == before:
                    await pause_before_retry(refusal, attempt)
                    attempt += 1

    async def _exchange(
        self, model: Model, key: str | None, prompt: Prompt, on_text: Callable[[str], None] | None
    ) -> ModelAnswer:
        quirks, secrets = self._quirks[model.url, model.name], self._current.secrets
        name = "responses" if quirks.needs_responses else _api_of(model)
        api = await self._api(name)

        def prepare(request: httpx2.Request) -> None:
            for header in set(request.headers) - _KEPT_HEADERS:
                del request.headers[header]
            if key:
                header, form = _KEY_HEADERS.get(name, ("authorization", "Bearer {}"))
                request.headers[header] = form.format(key)

        prompt = Prompt(
            secrets.redact(prompt.system), secrets.redact(prompt.messages), prompt.tools
        )
        http = self._outbound.client(_LARGEST_ANSWER, is_write=False, prepare=prepare)
        asked = ModelCall(
            http, model.url, model.name, model.timeout, model.parameters, quirks, on_text
        )
        body = None
        try:
            async with asyncio.timeout(model.timeout), http:
                body = secrets.redact(await api.send(asked, prompt))
            answer: ModelAnswer = api.read(body)
        except TimeoutError:
            reason = f"the model did not answer within {model.timeout:g} s."
            raise Refusal("external", "timeout", reason, 504) from None
        except (api.SdkError, httpx2.HTTPError) as error:
            raise self._failure(error, model) from None
        except (msgspec.MsgspecError, ValueError, LookupError, TypeError, AttributeError) as error:
            said = jsontext.canonical(body) if body else secrets.redact(repr(error))
            reason = f"the model did not answer with a completion: {said[:300]}"
            raise Refusal("external", "bad_completion", reason, 502) from None
        return answer

    def _failure(self, error: Exception, model: Model) -> Refusal:
        """Turns an error into a refusal, and notes what the endpoint needs for the next attempt."""
        cause = error.__cause__ or error
        if isinstance(cause, NOT_SENT):
            return unreachable("the model")
        if isinstance(cause, UnusableReplyError):
            return Refusal("external", cause.code, f"the model's reply {cause}.", 502)
        said = self._current.secrets.redact(str(error))
        response: httpx2.Response | None = getattr(error, "response", None)
        status = response.status_code if response is not None else 0
        if status == 413 or (status != 429 and _OVERFLOW.search(said)):
            return overflow()
        if response is None or status == 200:
            return Refusal("external", "unavailable", f"the model broke off: {said[:300]}", 502)
        if refusal := refusal_for(response, "the model", is_write=False):
            return refusal
        quirks = self._quirks[model.url, model.name]
        quirks.needs_responses |= "use /v1/responses" in said and _api_of(model) == "chat"
        quirks.needs_reasoning |= bool(_MISSING_REASONING.search(said))
        quirks.refuses_encrypted_reasoning |= "Encrypted content is not supported" in said
        return Refusal("external", "bad_completion", f"the model refused it: {said[:400]}", 502)

    async def _api(self, name: str) -> Any:
        """An SDK takes a second or two to import, so only those in use are, and in a thread."""
        if name not in self._apis:
            module = f"cerco.gateway.models.{_MODULES[name]}"
            self._apis[name] = await asyncio.to_thread(importlib.import_module, module)
        return self._apis[name]


def _api_of(model: Model) -> str:
    return model.api or _USUAL_APIS.get(urlsplit(model.url).hostname or "", "chat")


def overflow() -> Refusal:
    reason = "the message does not fit the model's context, even with everything else cut short."
    return Refusal("external", "context_exceeded", reason, 422)


def size_of(messages: list[Json]) -> int:
    """Measures in bytes. A picture counts as what it costs a model, and not as its file."""
    pictures = sum(len(each.get("pictures", ())) for each in messages)
    bare = [{**each, "pictures": None} if "pictures" in each else each for each in messages]
    return len(msgspec.json.encode(bare)) + pictures * _PICTURE_BYTES


def prompt_size(prompt: Prompt) -> int:
    return len(prompt.system.encode()) + size_of([*prompt.messages, *prompt.tools])


def _drafting(on_draft: Callable[[str], None] | None) -> Callable[[str], None] | None:
    if on_draft is None:
        return None
    text = ""

    def add(piece: str) -> None:
        nonlocal text
        text += piece
        on_draft(text)

    return add


def _counted(prompt: Prompt, answer: ModelAnswer) -> TokenCounts:
    """An endpoint that gives no count must not slip past the budgets."""
    if answer.tokens and min(answer.tokens) >= 0:
        return answer.tokens
    return TokenCounts(
        prompt_size(prompt) // BYTES_PER_TOKEN, size_of([answer.step]) // BYTES_PER_TOKEN
    )


def _checked(answer: ModelAnswer, model: Model) -> ModelAnswer:
    if answer.ending == "overflow":
        raise overflow()
    if answer.ending == "failed":
        raise Refusal("external", "unavailable", "the model gave up in mid-answer.", 502)
    return answer._replace(step=answer.step | {"model": model.name})
