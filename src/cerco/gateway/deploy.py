"""The cloud-init file and systemd unit for one tenant's own server.

The unit takes away what it can, but leaves open what sandboxes need: namespaces, mounts, an
uncovered /proc and a cgroup to divide.
"""

import base64
import gzip
import io
import json
import re
import tarfile
import textwrap
from importlib import resources

from cerco import UsageError
from cerco.core.host.text import quoted
from cerco.gateway.config.folder import Config
from cerco.gateway.config.settings import SETTINGS_FILE
from cerco.gateway.layers.tenant import HOST_RECORD

UNIT_FILE = "cerco-gateway.service"
CLOUD_INIT_FILE = "cloud-init.yaml"
_INSTALLER = "/usr/local/sbin/cerco-gateway-install"
_ARCHIVE = "/root/cerco-gateway-config.tar.gz"
_WHEEL = r"https://[\w.:/~%+-]+\.whl#sha256=[0-9a-f]{64}"


def deployment(config: Config, domain: str | None, wheel: str | None) -> dict[str, str]:
    """Each file's name and text. Neither holds a secret or any state."""
    if domain is not None and not re.fullmatch(r"([a-z0-9-]+\.)+[a-z0-9-]+", domain):
        raise UsageError(f"--domain {quoted(domain)}: write a name such as agents.example.com.")
    if wheel is not None and not re.fullmatch(_WHEEL, wheel, re.ASCII):
        raise UsageError(
            "--wheel: write https://HOST/PATH.whl#sha256=HASH, with no login or query."
        )
    unit = _template(UNIT_FILE)
    files = [
        _file(HOST_RECORD, f"{config.settings.tenant}\n"),
        _file(f"/etc/systemd/system/{UNIT_FILE}", unit),
        _file(_INSTALLER, _template("install.sh"), "0755"),
        _file(_ARCHIVE, _archive(config), "0600", "encoding: b64"),
    ]
    packages = ["bubblewrap", "curl", "python3-venv", "unattended-upgrades"]
    commands = [
        ["install", "-d", "-m", "0750", "-g", "cerco", "/srv/cerco", "/srv/cerco/secrets"],
        ["install", "-d", "-m", "0700", "-o", "cerco", "-g", "cerco", "/srv/cerco/state"],
        ["tar", "-xzf", _ARCHIVE, "-C", "/srv/cerco"],
    ]
    if domain:
        proxy = f"{domain} {{\n  reverse_proxy 127.0.0.1:8080\n}}\n"
        # Deferred, so that it replaces the package's own file.
        files.append(_file("/etc/caddy/Caddyfile", proxy, "0644", "defer: true"))
        packages.append("caddy")
        commands.append(["systemctl", "restart", "caddy"])
    if wheel:
        commands.append([_INSTALLER, wheel])
    # JSON is YAML, and quotes whatever needs it.
    cloud_init = _template(CLOUD_INIT_FILE).format(
        packages=json.dumps(packages),
        files="".join(files),
        commands="".join(f"  - {json.dumps(command)}\n" for command in commands),
    )
    return {CLOUD_INIT_FILE: cloud_init.rstrip() + "\n", UNIT_FILE: unit}


def _template(name: str) -> str:
    return (resources.files("cerco.gateway") / "host_files" / name).read_text()


def _file(path: str, content: str, mode: str = "0644", *more: str) -> str:
    keys = "".join(f"    {line}\n" for line in (f'permissions: "{mode}"', *more, "content: |"))
    return f"  - path: {path}\n{keys}{textwrap.indent(content, ' ' * 6)}"


def _archive(config: Config) -> str:
    """The configuration, owned by root, so that the gateway's account cannot change it."""

    def for_the_server(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "root", "root", 0
        entry.mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add((config.folder / SETTINGS_FILE).resolve(), SETTINGS_FILE, filter=for_the_server)
        archive.add(config.folder / "agents", "agents", filter=for_the_server)
    return base64.encodebytes(gzip.compress(packed.getvalue(), mtime=0)).decode()
