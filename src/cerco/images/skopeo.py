"""Fetching an image with skopeo, which knows the registries, the log-ins and the formats.

It checks every blob against the digest that the manifest gives. What it leaves is a folder with
each layer as a plain tar file, named by the digest of those bytes.
"""

import contextlib
import errno
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Struct

from cerco.core.host.files import read_small
from cerco.core.host.text import printable
from cerco.images import room
from cerco.images.sources import ImageError, ImageSource

_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")
_ON_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?/")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_LARGEST_JSON = 4 << 20
_LOOK_SECONDS = 0.1
_CHUNK = 1 << 20

_Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]


class _Blob(Struct):
    digest: _Digest


class _Manifest(Struct):
    config: _Blob
    layers: list[_Blob]


class _Index(Struct):
    manifests: list[_Blob]


class _Settings(Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str | None = None


class _Root(Struct):
    diff_ids: list[_Digest]


class _Config(Struct):
    architecture: str
    os: str
    rootfs: _Root
    config: _Settings | None = None


class Fetched(NamedTuple):
    identifier: str  # the digest of its configuration, which covers everything else
    layers: list[str]  # digests, from the bottom up; each names a file in `folder`
    folder: str
    env: dict[str, str]
    working_folder: str
    blobs: list[str]  # those that it took from a registry


def fetch(source: ImageSource, draft: str, blobs: str) -> Fetched:
    """`draft` is an empty folder. Downloads go to `blobs`, unless they are there already."""
    skopeo, downloaded = _Skopeo(source, draft), []
    try:
        if source.kind == "registry":
            downloaded = _download(skopeo, source.name, draft, blobs)
            origin = [f"--src-shared-blob-dir={blobs}", "oci:pulled"]
        else:
            os.symlink(source.name, f"{draft}/source")  # skopeo takes a colon for the path's end
            origin = ["oci:source" if source.kind == "layout" else _open_archive(source, draft)]
        skopeo.copy("--dest-decompress", *origin, "dir:plain")
        return _describe(source, f"{draft}/plain", downloaded)
    except (msgspec.DecodeError, tarfile.TarError, EOFError, zlib.error, RecursionError) as error:
        cause = printable(str(error).partition("\n")[0][:200].rstrip(":"))
        raise ImageError(
            source.name, f"it is damaged, or is no image ({cause}). Build or save it again."
        ) from None


def _download(skopeo: "_Skopeo", reference: str, draft: str, blobs: str) -> list[str]:
    # As for Docker, a registry on this machine need not have TLS.
    plain = ["--src-tls-verify=false"] if _ON_LOOPBACK.match(reference) else []
    pinned = re.sub(r":[^:/@]+@", "@", reference)  # skopeo takes a tag or a digest, not both
    skopeo.copy(*plain, f"--dest-shared-blob-dir={blobs}", f"docker://{pinned}", "oci:pulled")
    index = msgspec.json.decode(
        read_small(f"{draft}/pulled/index.json", _LARGEST_JSON), type=_Index
    )
    name = _name(index.manifests[0])
    manifest = _manifest_in(f"{blobs}/sha256/{name}")
    return [name, _name(manifest.config), *map(_name, manifest.layers)]


def _open_archive(source: ImageSource, draft: str) -> str:
    """Returns skopeo's name for it. Some versions of that fail on a compressed one."""
    with tarfile.open(source.name) as archive:
        names = set()
        for member in archive:
            if member.offset_data + member.size > room.LARGEST_IMAGE:
                raise ImageError(source.name, room.TOO_LARGE)
            names.add(os.path.normpath(member.name))
        if names.isdisjoint(("manifest.json", "oci-layout")):
            raise tarfile.TarError("it has no manifest; unpack a root, and name its folder")
        transport = "docker-archive" if "manifest.json" in names else "oci-archive"
        if isinstance(archive.fileobj, io.BufferedReader):
            return f"{transport}:source"
        room.check_free_space(draft, archive.offset)
        archive.fileobj.seek(0)
        with open(f"{draft}/saved.tar", "xb") as plain:
            for _ in range(0, archive.offset + tarfile.RECORDSIZE, _CHUNK):
                plain.write(archive.fileobj.read(_CHUNK))
    return f"{transport}:saved.tar"


def _describe(source: ImageSource, folder: str, blobs: list[str]) -> Fetched:
    manifest = _manifest_in(f"{folder}/manifest.json")
    identifier = _name(manifest.config)
    config = msgspec.json.decode(read_small(f"{folder}/{identifier}", _LARGEST_JSON), type=_Config)
    if config.rootfs.diff_ids != [layer.digest for layer in manifest.layers]:
        raise tarfile.TarError("a layer does not have the digest that the configuration gives")
    machine = os.uname().machine  # type: ignore[attr-defined, unused-ignore]
    if (config.os, config.architecture) != ("linux", _ARCHITECTURES.get(machine, machine)):
        made_for = printable(f"{config.os}/{config.architecture}"[:80])
        raise ImageError(source.name, f"it is for {made_for}. Use one for Linux on {machine}.")
    settings = config.config or _Settings()
    pairs = (each.partition("=") for each in settings.env or () if "\0" not in each)
    env = {name: value for name, _, value in pairs if name}
    working_folder = os.path.normpath(f"/{settings.working_dir or ''}".replace("\0", "")).strip("/")
    layers = [*map(_name, manifest.layers)]
    return Fetched(identifier, layers, folder, env, working_folder and f"/{working_folder}", blobs)


def _manifest_in(path: str) -> _Manifest:
    return msgspec.json.decode(read_small(path, _LARGEST_JSON), type=_Manifest)


def _name(blob: _Blob) -> str:
    return blob.digest.removeprefix("sha256:")


class _Skopeo:
    def __init__(self, source: ImageSource, draft: str) -> None:
        self._name, self._draft = source.name, draft
        folders = (each for each in os.get_exec_path() if os.path.isabs(each))
        if (program := shutil.which("skopeo", path=os.pathsep.join(folders))) is None:
            raise ImageError(
                source.name,
                "skopeo, which reads images, is not installed. Install your distribution's "
                "package, as with `sudo apt install skopeo`.",
            )
        self._argv = [program, f"--tmpdir={draft}"]
        if not any(os.path.exists(os.path.expanduser(each)) for each in _POLICIES):
            self._argv.append("--insecure-policy")  # nobody has asked for signatures

    def copy(self, *arguments: str) -> None:
        argv = [*self._argv, "copy", "--quiet", "--remove-signatures", *arguments]
        # These keep its cache of digests in the draft, for root too.
        env = {**os.environ, "XDG_DATA_HOME": self._draft, "_CONTAINERS_ROOTLESS_UID": "1"}
        with (
            tempfile.TemporaryFile(dir=self._draft) as log,
            subprocess.Popen(
                argv, cwd=self._draft, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            ) as process,
        ):
            try:
                self._watch(process)
            finally:
                process.kill()
            log.seek(0)
            words = log.read(_LARGEST_JSON).decode(errors="replace").strip().rpartition("\n")[2]
        if not process.returncode:
            return
        if os.strerror(errno.ENOSPC).lower() in words.lower() or not words:
            room.check_free_space(self._draft, room.LARGEST_IMAGE)
        words = words.partition('msg="')[2].removesuffix('"').replace('\\"', '"') or words
        raise ImageError(
            self._name,
            f"skopeo says: {printable(words[-400:])}. Check its name and your log-in, or build "
            "or save it again.",
        )

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        """A small layer can hold a great deal, and nothing says so beforehand."""
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LOOK_SECONDS)
            room.check_free_space(self._draft)
            if max(_size_of(f"{self._draft}/{each}") for each in ("plain", "pulled")) > (
                room.LARGEST_IMAGE
            ):
                raise ImageError(self._name, room.TOO_LARGE)


def _size_of(folder: str) -> int:
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        return sum(entry.stat().st_size for entry in entries)
    return 0
