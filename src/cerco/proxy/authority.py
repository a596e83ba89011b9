"""One sandbox's certificate authority. Its key exists only in this process's memory."""

import contextlib
import os
import ssl
import sys
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID

from cerco.core.host.files import Descriptor, write_all
from cerco.core.policy.addresses import HostName

_LIFETIME = timedelta(days=365)


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"Cerco sandbox {os.urandom(4).hex()}")
        # The three uses are digital_signature, key_cert_sign and crl_sign.
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        certificate = (
            self._builder(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(self._key, hashes.SHA256())
        )
        self.pem = certificate.public_bytes(Encoding.PEM)
        self._contexts: dict[HostName, ssl.SSLContext] = {}

    def server_context(self, host: HostName) -> ssl.SSLContext:
        if host not in self._contexts:
            self._contexts[host] = self._make_context(host)
        return self._contexts[host]

    def _make_context(self, host: HostName) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            self._builder(_named(str(host)[:64]), key)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        _load(context, key, certificate.public_bytes(Encoding.PEM))
        return context

    def _builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey
    ) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + _LIFETIME,
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _load(context: ssl.SSLContext, key: ec.EllipticCurvePrivateKey, certificate: bytes) -> None:
    """`ssl` loads keys only from a path. Where that must be on disk, the key is encrypted."""
    form = (Encoding.PEM, serialization.PrivateFormat.PKCS8)
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with Descriptor(os.memfd_create("cerco-key", os.MFD_CLOEXEC)) as fd:
            write_all(fd, key.private_bytes(*form, NoEncryption()) + certificate)
            context.load_cert_chain(f"/proc/self/fd/{fd}")
    else:
        import tempfile

        password = os.urandom(32).hex().encode()
        sealed = key.private_bytes(*form, serialization.BestAvailableEncryption(password))
        with tempfile.TemporaryDirectory(prefix="cerco-") as folder:
            with open(path := os.path.join(folder, "leaf.pem"), "xb") as file:
                file.write(sealed + certificate)
            context.load_cert_chain(path, password=password)


def java_trust_store(certificates: Iterable[bytes]) -> bytes:
    """Packs PEM certificates as PKCS #12, because the JVM reads no PEM bundle."""
    entries = []
    with warnings.catch_warnings(action="ignore"):  # some old roots break today's rules
        for number, pem in enumerate(certificates):
            with contextlib.suppress(ValueError):
                entries.append(
                    pkcs12.PKCS12Certificate(x509.load_pem_x509_certificate(pem), b"%d" % number)
                )
    return pkcs12.serialize_java_truststore(entries, NoEncryption())


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
