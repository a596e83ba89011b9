"""`shop`: a desk with real package managers, and a registry on loopback."""

import hashlib
import os
import shutil

import pytest

from servers import Handler, company_ca, serving
from toolchains import packages


class _Registry(Handler):
    def send(self, body, status=200, **headers):
        if self.path.partition("?")[0] not in self.server.routes:
            body, status = b"", 404
        super().send(body, status, **{"Cache-Control": "max-age=9999", **headers})


class Shop:
    def __init__(self, desk, server):
        self.desk, self.server = desk, server
        self.url = f"https://localhost:{server.port}"
        self.url_with_login = f"https://dev:{desk.canary}@localhost:{server.port}"
        # In a folder that the sandbox does not see, and with something else in the file.
        self.ca = desk.write(desk.home / "certs/ca.pem", company_ca().pem + desk.canary.encode())
        desk.env["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"

    def need(self, program):
        """Put it on the desk's PATH, from wherever this process finds it."""
        path = shutil.which(program, path=self.desk.env["PATH"]) or shutil.which(program)
        if not path:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
        self.desk.env["PATH"] += ":" + os.path.dirname(path)
        return path

    def trust_by_variable(self):
        """For tools that have no setting for certificates."""
        bundle = self.desk.write(self.desk.home / "certs/only.pem", company_ca().pem)
        self.desk.env["SSL_CERT_FILE"] = str(bundle)

    def stock(self, make):
        for name in packages.NAMES:
            self.server.routes |= make(name, self.url)

    def on_host(self, script):
        process = self.desk.start(["sh", "-ec", script])
        output, errors = process.communicate(timeout=180)
        assert process.returncode == 0, output + errors
        return output

    def inside(self, script, registry=None):
        d, flags = self.desk, []
        if registry:
            policy = d.write(d.root / "policy.toml", f'network.registries = ["{registry}"]')
            flags = ["--policy", str(policy)]
            flags += ["--accept-weaker", "network"] if d.backend == "landlock" else []
        process = d.start(d.command("run", *flags, "--", "sh", "-ec", f"echo started\n{script}"))
        output, errors = process.communicate(timeout=180)
        assert output.startswith("started\n"), errors
        assert process.returncode == 0, output + errors
        return output.removeprefix("started\n") + errors

    def hosts_files(self):
        d, found = self.desk, {}
        others = {str(each) for each in (d.ws, d.state, d.home / ".cache/cerco")}
        for folder, folders, files in os.walk(d.root):
            folders[:] = [name for name in folders if f"{folder}/{name}" not in others]
            for path in (f"{folder}/{name}" for name in files if name != "policy.toml"):
                if not os.path.islink(path):
                    with open(path, "rb") as file:
                        found[path] = hashlib.file_digest(file, "sha256").digest()
        return found

    def check(self, registry, install, offline):
        """`install` is a script that installs $name; `offline` makes it use only the store."""

        def script(name, flag=""):
            return f"name={name} offline='{flag}'\n{install}\n"

        self.on_host(script("old"))
        before, asked = self.hosts_files(), len(self.server.seen)
        self.inside(script("old", offline))
        assert len(self.server.seen) == asked
        self.inside(script("new"), registry)
        paths, headers = zip(
            *((each[1], each[2]) for each in self.server.seen[asked:]), strict=True
        )
        assert any("new" in path for path in paths)
        assert not any("Authorization" in each for each in headers)
        search = f"grep -rls {self.desk.canary} {self.desk.root} || true; env"
        said = self.inside(f"{script('new', offline)}echo FOUND; {search}")
        assert said.partition("FOUND\n")[2][:1] != "/"
        assert self.desk.canary not in said
        assert self.hosts_files() == before


@pytest.fixture
def shop_on():
    with serving(_Registry, tls="localhost") as server:
        yield lambda desk: Shop(desk, server)


@pytest.fixture
def shop(shop_on, desk_on, accounts):
    """As an ordinary user."""
    with desk_on(accounts("nobody" if os.getuid() == 0 else "user"), "bubblewrap") as desk:
        yield shop_on(desk)
