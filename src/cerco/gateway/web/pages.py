"""Rendering pages. Templates escape every value, and only the gateway's own scripts may run."""

import json
import re
import time
from collections.abc import Mapping
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cerco.gateway import safe_text
from cerco.gateway.refusal import LAYERS, Json

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; "
        "img-src 'self' blob:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with "no-referrer", a form's Origin would be "null"
    "Cache-Control": "no-store",
}
_ASSETS = {
    "site.css": "text/css",
    "icon.svg": "image/svg+xml",
    "console.js": "text/javascript",
    "chat.js": "text/javascript",
}


def _plain(value: Any) -> Any:
    """Marks invisible characters in every value, in case a template forgets a filter."""
    if type(value) is not str:
        return "" if value is None else value
    return "".join(piece for piece, _ in safe_text.runs(value, is_exact=False))


def _marked(text: str, *, is_exact: bool) -> Markup:
    pieces = safe_text.runs(text, is_exact=is_exact)
    return Markup().join(Markup("<mark>{}</mark>").format(x) if mark else x for x, mark in pieces)


def _prose(text: str | None) -> Markup:
    return _marked((text or "").replace("\r\n", "\n"), is_exact=False)


def _exactly(value: Any) -> Markup:
    """Text keeps its quotes, so that "10" cannot pass for 10."""
    indent = 2 if isinstance(value, dict | list) else None
    return _marked(json.dumps(value, indent=indent, ensure_ascii=False), is_exact=True)


def _may_reorder(value: Any) -> bool:
    """Beside right-to-left letters, numbers and Latin words are drawn in another order."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_mixed = not isinstance(value, str) or bool(re.search(r"[\dA-Za-z]", text))
    return is_mixed and safe_text.has_right_to_left(text)


def _fields(text: str) -> Json | None:
    """The members of a stored JSON object, unless it was cut short."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _link(path: str, query: Mapping[str, str], **changes: object) -> str:
    kept = {name: value for name, value in {**query, **changes}.items() if value}
    return f"{path}?{urlencode(kept)}" if kept else path


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def _way(entry: Json) -> list[tuple[str, str]]:
    def mark(layer: str) -> str:
        if layer == entry["layer"]:
            return "refused"
        return "passed" if layer in entry["passed"] else "unused"

    return [(layer, mark(layer)) for layer in LAYERS]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("cerco.gateway.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_plain,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "prose": _prose,
    "exactly": _exactly,
    "literally": lambda text: _marked(text, is_exact=True),
    "may_reorder": _may_reorder,
    "fields": _fields,
    "link": _link,
    "moment": _moment,
    "way": _way,
}


def page(name: str, status: int = 200, **values: Any) -> Response:
    defaults = {"page": name, "login": None, "area": "/console", "language": "en"}
    html = _TEMPLATES.get_template(f"{name}.html").render(defaults | values)
    return Response(html, status, _HEADERS, "text/html")


def redirect(path: str) -> Response:
    return Response(None, 303, {**_HEADERS, "Location": path})


def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    content = (resources.files("cerco.gateway.web") / "assets" / name).read_bytes()
    return Response(content, 200, _HEADERS, _ASSETS[name])
