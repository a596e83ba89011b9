"""Following a Go module proxy's redirect on the sandbox's behalf.

The public proxy sends large archives to a storage host, where anyone can also keep a bucket and
receive uploads. So that host is not opened. Cerco fetches the one URL that the module proxy has
named, with nothing of the sandbox's request in it, and gives that as the answer.
"""

import re
from urllib.parse import urlsplit

import h11

from cerco.core.policy.addresses import parse_endpoint
from cerco.proxy.dialler import Dialler
from cerco.proxy.messages import value_of
from cerco.proxy.refusal import RefusedError
from cerco.proxy.upstream import Upstream, UpstreamConnection

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_HOPS = 5
# Only a module's own files, as another page of that server might redirect wherever it is told to.
_MODULE_FILE = re.compile(r"/[\w.~!%+/-]+/@v/[\w.~!%+-]+\.(zip|mod|info)", re.ASCII)


def is_download(request: h11.Request, target: str) -> bool:
    framing = (b"content-length", b"transfer-encoding")
    has_body = any(value_of(request.headers, name) for name in framing)
    return request.method == b"GET" and not has_body and bool(_MODULE_FILE.fullmatch(target))


class RedirectFollower:
    def __init__(self, dialler: Dialler, upstream: Upstream) -> None:
        self._dialler, self._upstream = dialler, upstream
        self._hops = 0

    def next_request(self, response: h11.Response) -> tuple[UpstreamConnection, h11.Request] | None:
        """Returns where a redirect leads, or None if the client is to get this response."""
        location = value_of(response.headers, b"location") or b""
        if response.status_code not in _REDIRECTS or not location.startswith(b"https://"):
            return None
        try:
            url = urlsplit(location.decode("ascii"))
            endpoint = parse_endpoint(url.netloc, 443)
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            request = h11.Request(method="GET", target=target, headers=[("Host", url.netloc)])
        except (ValueError, h11.ProtocolError):
            raise RefusedError(502, "the registry redirected to a malformed URL") from None
        if self._dialler.network.credentials_for(endpoint):
            return None  # the client can go there itself, and is then given the credential
        self._hops += 1
        if self._hops > _MOST_HOPS:
            raise RefusedError(502, "the registry redirected too many times")
        plan = self._dialler.redirected_to(endpoint)
        self._upstream.close()  # the rest of the redirect is still on it
        return self._upstream.for_request(plan, is_secure=True), request
