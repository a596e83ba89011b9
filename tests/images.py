"""Images made by hand, by the OCI image specification, and a real registry on loopback."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import socket
import subprocess
import tarfile
from pathlib import Path

from desk import wait_until
from servers import free_port

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
_TYPE = "application/vnd.oci.image"


def entry(name, content=b"", kind=tarfile.REGTYPE, mode=0o644, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.linkname, member.size = kind, mode, target, len(content)
    member.uid = member.gid = 7
    return member, content


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, kind=kind, target=target)


def layer(*entries):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def busybox_layer(program):
    names = ("sh", "cat", "ls", "id", "stat", "touch", "sleep", "find", "sort")
    binary = entry("bin/busybox", Path(program).read_bytes(), mode=0o4755)
    return layer(binary, *(link(f"bin/{name}", "busybox") for name in names))


def write_layout(folder, layers, architecture=_ARCHITECTURE, **settings):
    def blob(kind, data):
        name = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256" / name).write_bytes(data)
        return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{name}", "size": len(data)}

    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    digests = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in layers]
    config = {"os": "linux", "architecture": architecture, "config": settings}
    config["rootfs"] = {"type": "layers", "diff_ids": digests}
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in layers],
    }
    manifests = [blob("manifest.v1+json", json.dumps(manifest).encode())]
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def skopeo_copy(desk, *arguments):
    env = desk.env | {"_CONTAINERS_ROOTLESS_UID": "1", "XDG_DATA_HOME": str(desk.root / "skopeo")}
    argv = ["skopeo", "--insecure-policy", "copy", "--quiet", *map(str, arguments)]
    subprocess.run(argv, env=env, check=True)


@contextlib.contextmanager
def registry(desk, program):
    """Yields its address, and the file in which it logs each request."""
    address, log = ("127.0.0.1", free_port()), desk.root / "registry.log"
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(desk.root / "registry")}},
        "http": {"addr": "{}:{}".format(*address)},
    }
    config = desk.write(desk.root / "registry.yml", json.dumps(settings))

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    with open(log, "w") as output:
        server = subprocess.Popen([program, "serve", config], stdout=output, stderr=output)
    try:
        assert wait_until(is_listening), log.read_text()
        yield settings["http"]["addr"], log
    finally:
        server.kill()
        server.wait()
