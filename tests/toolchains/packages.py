"""The smallest packages that real package managers accept, as routes for a server on loopback."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

NAMES = ("old", "new")
LONG_AGO = "2020-01-01T00:00:00Z"


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


def wheel(name):
    """Its program has its name, and prints it."""
    about = f"{name}-1.dist-info"
    files = {
        f"{name}.py": f"def main():\n    print('{name} ran')\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    record = f"{about}/RECORD"
    return zipped(files | {record: "".join(f"{path},,\n" for path in (*files, record))})


def python(name, _url):
    file = f"{name}-1-py3-none-any.whl"
    return {f"/{name}/": f'<a href="/{file}">{file}</a>'.encode(), f"/{file}": wheel(name)}


def node(name, url):
    manifest = {"name": name, "version": "1.0.0"}
    archive = tarred({"package/package.json": json.dumps(manifest), "package/index.js": ""})
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
    path = f"/{name}/-/{name}-1.0.0.tgz"
    listing = {
        "name": name,
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": manifest | {"dist": {"tarball": url + path, "integrity": integrity}}},
        "time": {"1.0.0": LONG_AGO, "modified": LONG_AGO},
    }
    return {f"/{name}": json.dumps(listing).encode(), path: archive}


def cargo(name, url):
    manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\n'
    crate = tarred({f"{name}-1.0.0/Cargo.toml": manifest, f"{name}-1.0.0/src/lib.rs": ""})
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    entry["cksum"] = hashlib.sha256(crate).hexdigest()
    return {
        "/config.json": json.dumps({"dl": f"{url}/files"}).encode(),
        f"/3/{name[0]}/{name}": json.dumps(entry).encode(),
        f"/files/{name}/1.0.0/download": crate,
    }


def go(name, _url):
    module = f"example.com/{name}"
    files = {"go.mod": f"module {module}\n", "a.go": f"package {name}\n"}
    return {
        f"/{module}/@v/v1.0.0.info": b'{"Version": "v1.0.0"}',
        f"/{module}/@v/v1.0.0.mod": files["go.mod"].encode(),
        f"/{module}/@v/v1.0.0.zip": zipped({f"{module}@v1.0.0/{k}": v for k, v in files.items()}),
    }


def coordinates(name):
    return f"<groupId>test</groupId><artifactId>{name}</artifactId><version>1</version>"


def pom(body):
    return f"<project><modelVersion>4.0.0</modelVersion>{body}<packaging>pom</packaging></project>"


def maven(name, _url):
    path = f"/test/{name}/1/{name}-1"
    files = {f"{path}.pom": pom(coordinates(name)).encode(), f"{path}.jar": zipped({"a": name})}
    return files | {f"{k}.sha1": hashlib.sha1(v).hexdigest().encode() for k, v in files.items()}
