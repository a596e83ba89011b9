"""The certificate authorities that the host trusts, a company's extra ones included."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cerco.core.host.files import read_small

if TYPE_CHECKING:
    import ssl

CA_VARIABLES = """
    SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT
    AWS_CA_BUNDLE CARGO_HTTP_CAINFO npm_config_cafile
""".split()  # noqa: SIM905
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def _spelt(name: str) -> str:
    return name.upper() if sys.platform == "win32" else name


def _windows_roots() -> bytes:
    """Windows has no bundle, so this makes one from the roots in its store that are for servers."""
    if sys.platform != "win32":
        return b""
    import ssl

    return "".join(
        ssl.DER_cert_to_PEM_cert(certificate)
        for certificate, form, uses in ssl.enum_certificates("ROOT")
        if form == "x509_asn" and (uses is True or ssl.Purpose.SERVER_AUTH.oid in (uses or ()))
    ).encode()


class Roots:
    """Reads the files at once, before an agent runs; parses them only when TLS is needed."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        # On Windows those would be in C:\etc, which any user may create.
        bundles = () if sys.platform == "win32" else _SYSTEM_BUNDLES
        system = next(filter(os.path.exists, bundles), "")
        paths = dict.fromkeys([system, *(environ.get(_spelt(name), "") for name in CA_VARIABLES)])
        self._files = [_windows_roots()]
        for path in filter(None, paths):
            with contextlib.suppress(OSError):
                self._files.append(read_small(path, 16 << 20))
        self._context: ssl.SSLContext | None = None
        self._lock = threading.Lock()

    def certificates(self) -> list[bytes]:
        """Returns each certificate as PEM. A key that shares a file with them is left out."""
        return list(
            dict.fromkeys(pem for file in self._files for pem in _CERTIFICATE.findall(file))
        )

    def client_context(self) -> "ssl.SSLContext":
        import ssl

        with self._lock:
            if self._context is None:
                self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                self._context.set_alpn_protocols(["http/1.1"])
                for pem in self.certificates():
                    with contextlib.suppress(ssl.SSLError):
                        self._context.load_verify_locations(cadata=pem.decode())
            return self._context
