"""Rendering the console. Templates escape every value, and the pages may run no script."""

import json
import time
from importlib import resources
from typing import Any

import jinja2
from starlette.responses import Response

from cerco.gateway.refusal import LAYERS, Json
from cerco.host.text import printable

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with "no-referrer", a form's Origin would be "null"
    "Cache-Control": "no-store",
}


def _visible(value: Any) -> Any:
    """Invisible and direction-changing characters are spelled out, so text is what it seems."""
    if type(value) is not str:
        return "" if value is None else value
    return "\n".join(map(printable, value.split("\n")))


def _exactly(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))


def _minutes_until(seconds: float) -> str:
    minutes = int(seconds - time.time()) // 60
    return (
        f"{minutes // 60} h" if minutes >= 120 else f"{minutes} min" if minutes > 0 else "seconds"
    )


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
    finalize=_visible,
    trim_blocks=True,
)
_TEMPLATES.filters |= {"exactly": _exactly, "moment": _moment, "until": _minutes_until, "way": _way}


def page(name: str, status: int = 200, **values: Any) -> Response:
    html = _TEMPLATES.get_template(f"{name}.html").render(page=name, **values)
    return Response(html, status, _HEADERS, "text/html")


def redirect(path: str) -> Response:
    return Response(None, 303, {**_HEADERS, "Location": path})


def stylesheet() -> Response:
    return _asset("console.css", "text/css")


def icon() -> Response:
    return _asset("icon.svg", "image/svg+xml")


def _asset(name: str, media_type: str) -> Response:
    content = (resources.files("cerco.gateway.web") / "templates" / name).read_bytes()
    return Response(content, 200, _HEADERS, media_type)
