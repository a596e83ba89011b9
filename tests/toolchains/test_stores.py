"""Real package managers use what the host has installed, add to it, and never change it.

Each takes its mirror and certificate from the person's own settings, which also hold a secret.
"""

import os
import re
import shutil
import subprocess

import pytest

from servers import serving
from toolchains import packages

pytestmark = pytest.mark.toolchains


def set_up_pip(shop):
    d = shop.desk
    shop.stock(packages.python)
    settings = f"[global]\nindex-url = {shop.url_with_login}/\ncert = {shop.ca}\n"
    d.write(d.home / ".config/pip/pip.conf", settings)
    return "/usr/bin/python3 -m pip install --retries 0 --target $(mktemp -d -p .) $name"


def test_pip(shop):
    install = set_up_pip(shop)
    shop.on_host(f"name=old; {install}")
    before = shop.hosts_files()
    del shop.server.routes["/old-1-py3-none-any.whl"]  # pip always asks for the index's page
    assert "Using cached" in shop.inside(f"name=old; {install}", "pip")
    assert "Downloading" in shop.inside(f"name=new; {install}", "pip")
    assert "Using cached" in shop.inside(f"name=new; {install}", "pip")
    assert shop.hosts_files() == before


def set_up_uv(shop):
    d = shop.desk
    shop.need("uv")
    shop.stock(packages.python)
    shop.trust_by_variable()
    settings = f'[[index]]\nurl = "{shop.url_with_login}/"\ndefault = true\n'
    d.write(d.home / ".config/uv/uv.toml", 'python-downloads = "never"\n' + settings)
    d.env["PIP_INDEX_URL"] = shop.url  # so that only loopback is allowed
    return "uv venv -q --clear; uv pip install $offline $name; .venv/bin/$name; uvx $offline $name"


@pytest.mark.parametrize("cache", [None, "elsewhere"])
def test_uv_and_uvx(shop, cache):
    if cache:
        shop.desk.env["UV_CACHE_DIR"] = str(shop.desk.root / cache)
    shop.check("pip", set_up_uv(shop), "--offline")


def set_up_node(shop, program):
    d = shop.desk
    shop.need(program)
    shop.stock(packages.node)
    token = f"//localhost:{shop.server.port}/:_authToken={d.canary}"
    quiet = "audit=false\nfund=false\nupdate-notifier=false\nfetch-retries=0"
    d.write(d.home / ".npmrc", f"registry={shop.url}/\ncafile={shop.ca}\n{token}\n{quiet}\n")
    return f"""
        rm -rf node_modules *lock*; echo {{}} > package.json
        {program} add $offline $name; test -f node_modules/$name/index.js
    """


@pytest.mark.parametrize("program", ["npm", "pnpm"])
def test_npm_and_pnpm(shop, program):
    shop.check("npm", set_up_node(shop, program), "--offline")
    assert not list(shop.desk.ws.glob("**/.pnpm-store"))


@pytest.mark.parametrize("moved", [None, "pnpm"])
def test_pnpm_inside_and_on_the_host_go_on_with_each_others_node_modules(shop, moved):
    if moved:
        shop.desk.env["PNPM_HOME"] = str(shop.desk.root / moved)
    shop.on_host("name=old offline=\n" + set_up_node(shop, "pnpm"))
    before = shop.hosts_files()
    shop.inside("pnpm add new", "npm")
    assert shop.hosts_files() == before
    shop.on_host("pnpm remove old; test -f node_modules/new/index.js")


@pytest.mark.parametrize("program", ["pnpm", "uv"])
def test_edit_of_what_the_host_installed_does_not_reach_its_store(shop, program):
    if program == "uv":
        install, files = set_up_uv(shop), ".venv/lib/*/site-packages"
        shop.desk.env["UV_LINK_MODE"] = "hardlink"
    else:
        install, files = set_up_node(shop, program), "node_modules/.pnpm"
    assert shop.on_host(f"name=old offline=\n{install}\nfind {files} -type f -links +1").strip()
    before = shop.hosts_files()
    shop.inside(f"for file in $(find {files} -type f); do echo >> $file; done")
    assert shop.hosts_files() == before


def set_up_cargo(shop, home):
    """With rustup's proxies in its `bin`, where this machine has rustup."""
    d, cargo = shop.desk, shop.need("cargo")
    if rustup := shutil.which("rustup", path=os.path.dirname(cargo)):
        d.env["RUSTUP_HOME"] = subprocess.check_output([rustup, "show", "home"], text=True).strip()
        (home / "bin").mkdir(parents=True)
        shutil.copy(rustup, home / "bin")
        for name in ("cargo", "rustc"):
            (home / "bin" / name).symlink_to("rustup")
        d.env["PATH"] = f"{home}/bin:/usr/bin:/bin"
    if home != d.home / ".cargo":
        d.env["CARGO_HOME"] = str(home)
    shop.stock(packages.cargo)
    settings = f"""
        source.crates-io.replace-with = "own"
        registries.own = {{ index = "sparse+{shop.url}/", token = "{d.canary}" }}
        http.cainfo = "{shop.ca}"
        env.DATABASE = "{d.canary}"
    """
    d.write(home / "config.toml", settings)
    d.write(home / "credentials.toml", f'registry.token = "{d.canary}"')
    d.write("src/lib.rs", "")
    return """
        printf '[package]\\nname = "a"\\nversion = "1.0.0"\\n[dependencies]\\n%s = "1"' $name \\
            > Cargo.toml
        cargo check $offline
    """


@pytest.mark.parametrize("home", ["home/.cargo", "usr/local/cargo"])
def test_cargo(shop_on, desk, home):
    shop = shop_on(desk)
    install = set_up_cargo(shop, desk.root / home)
    shop.check("cargo", install, "--offline")
    shop.on_host(f"name=old offline=\n{install}")
    assert "Checking" not in shop.inside("cargo check --offline")  # the host's build is fresh


def set_up_go(shop):
    d = shop.desk
    shop.need("go")
    shop.stock(packages.go)
    shop.trust_by_variable()
    d.write(d.home / ".config/go/env", f"GOPROXY={shop.url_with_login}\nGOSUMDB=off\n")
    shop.on_host("go telemetry off")
    return "env $offline go mod download example.com/$name@v1.0.0"


def test_go_gets_an_archive_from_a_host_that_stays_closed(shop):
    d, routes = shop.desk, packages.go("new", "")
    shop.need("go")
    shop.trust_by_variable()
    path = "/example.com/new/@v/v1.0.0.zip"
    with (
        serving(tls="store.test", routes={"/signed": routes[path]}) as store,
        serving(tls="proxy.test", routes=routes) as proxy,
    ):
        signed = f"https://store.test:{store.port}/signed"
        routes[path] = lambda handler: handler.send(b"", 302, Location=signed)
        d.env |= {"GOPROXY": f"https://proxy.test:{proxy.port}", "GOSUMDB": "off"}
        shop.on_host("go telemetry off")
        hosts = 'hosts = { "proxy.test" = "127.0.0.1", "store.test" = "127.0.0.1" }'
        policy = d.write(d.root / "policy.toml", f'[network]\nregistries = ["go"]\n{hosts}')
        script = f"go mod download example.com/new@v1.0.0 && echo fetched; curl -sS {signed}"
        result = d.sh(script, "--policy", str(policy))
    assert (result.stdout, len(store.seen)) == ("fetched\n", 1), result.stderr
    assert "--allow-host store.test" in result.stderr


@pytest.mark.parametrize("gopath", [None, "go"])
def test_go(shop, gopath):
    if gopath:
        shop.desk.env["GOPATH"] = str(shop.desk.root / gopath)
    shop.check("go", set_up_go(shop), "GOPROXY=off")


def set_up_java(shop, form):
    """The options that name the person's trust store, and the JVM's home."""
    d = shop.desk
    shop.stock(packages.maven)
    store = d.home / "certs/trusted"
    shop.trust_by_variable()
    keytool = f"{shop.need('keytool')} -importcert -noprompt -file {d.env.pop('SSL_CERT_FILE')}"
    shop.on_host(f"{keytool} -keystore {store} -storetype {form} -storepass {d.canary}")
    d.env["JAVA_TOOL_OPTIONS"] = f"-Duser.home={d.home} -XX:TieredStopAtLevel=1"
    mirror = f"<mirror><id>own</id><mirrorOf>*</mirrorOf><url>{shop.url}</url></mirror>"
    server = f"<server><id>own</id><username>dev</username><password>{d.canary}</password></server>"
    settings = f"<settings><mirrors>{mirror}</mirrors><servers>{server}</servers></settings>"
    d.write(d.home / ".m2/settings.xml", settings)
    return [f"javax.net.ssl.trustStore={store}", f"javax.net.ssl.trustStorePassword={d.canary}"]


def set_up_maven(shop):
    shop.need("mvn")
    options = " ".join(f"-D{each}" for each in set_up_java(shop, "jks"))
    shop.desk.write(shop.desk.home / ".mavenrc", f'MAVEN_OPTS="{options}"')
    parent = f"<parent>{packages.coordinates('$name')}<relativePath/></parent>"
    project = packages.pom(f"{parent}<artifactId>a</artifactId>")
    return f'echo "{project}" > pom.xml; mvn -B $offline validate'


def test_maven(shop):
    shop.check("maven", set_up_maven(shop), "--offline")


def test_without_a_mirror_the_hosts_are_those_that_maven_and_gradle_name(shop):
    d = shop.desk
    shop.need("gradle")
    install = set_up_maven(shop)
    (d.home / ".m2/settings.xml").unlink()
    said = shop.on_host(f"name=old offline=--offline; {install} || true")
    central = re.search(r"central \(https://([^/]+)", said)[1]
    policy = d.write(d.root / "policy.toml", 'network.registries = ["maven"]')
    shown = d.cerco("policy", "show", "--policy", str(policy)).stdout
    hosts = re.findall(r"allow host +(\S+)", shown)
    assert hosts[0] == f"{central}:443"
    assert len(hosts) == 2  # with Gradle's plugin portal


def set_up_gradle(shop):
    d = shop.desk
    shop.need("gradle")
    properties = [f"systemProp.{each}" for each in set_up_java(shop, "pkcs12")]
    properties += [f"signing.password={d.canary}", "org.gradle.daemon=false"]
    d.write(d.home / ".gradle/gradle.properties", "\n".join(properties))
    mirror = f"""
        // The password is {d.canary}.
        allprojects {{ repositories {{ maven {{
            url = uri("{shop.url}")
            credentials {{ username = "dev"; password = "{d.canary}" }}
        }} }} }}
    """
    d.write(d.home / ".gradle/init.d/mirror.gradle", mirror)
    build = """
        configurations.create("wanted")
        dependencies { wanted "test:${wanted_name}:1@jar" }
        configurations.wanted.resolve()
    """
    d.write("build.gradle", build)
    d.write("settings.gradle", "")
    return "gradle -q $offline -Pwanted_name=$name help"


def test_gradle(shop):
    shop.check("maven", set_up_gradle(shop), "--offline")


def test_pre_commit_runs_the_hooks_that_the_host_installed(shop):
    d = shop.desk
    shop.need("pre-commit")
    d.make_repository()
    files = {
        ".pre-commit-hooks.yaml": "- {id: old, name: old, entry: old, language: python}",
        "pyproject.toml": '[build-system]\nrequires=[]\nbuild-backend="b"\nbackend-path=["."]',
        "old-1-py3-none-any.whl": packages.wheel("old"),
        "b.py": """
            import os, shutil
            def build_wheel(folder, *_, **__):
                return os.path.basename(shutil.copy("old-1-py3-none-any.whl", folder))
        """,
    }
    for name, content in files.items():
        d.write(d.sibling / name, content)
    shop.on_host(f"cd {d.sibling}; git init -q; git add .; git commit -qm hook; git tag v1")
    hooks = f"repos: [{{repo: {d.sibling}, rev: v1, hooks: [{{id: old, verbose: true}}]}}]"
    d.write(".pre-commit-config.yaml", hooks)
    d.env |= {"PIP_NO_INDEX": "1", "VIRTUALENV_NO_PERIODIC_UPDATE": "1"}
    # With a change that is not staged, pre-commit leaves a patch of it in its store.
    shop.on_host(f"""
        git add .; pre-commit install --install-hooks
        echo {d.canary} > README; pre-commit run; git checkout README
    """)
    assert list(d.home.glob(".cache/pre-commit/patch*"))
    before = shop.hosts_files()
    said = shop.inside("git commit -m hooks; cat ~/.cache/pre-commit/patch* || true")
    assert "old ran" in said
    assert d.canary not in said
    assert shop.hosts_files() == before


SET_UPS = {
    "pip": ("pip", set_up_pip),
    "uv": ("pip", set_up_uv),
    "npm": ("npm", lambda shop: set_up_node(shop, "npm")),
    "pnpm": ("npm", lambda shop: set_up_node(shop, "pnpm")),
    "cargo": ("cargo", lambda shop: set_up_cargo(shop, shop.desk.root / "cargo")),
    "go": ("go", set_up_go),
    "maven": ("maven", set_up_maven),
}


@pytest.mark.parametrize("tool", SET_UPS)
def test_without_mounts_a_tool_installs_into_the_private_cache(shop_on, desk_on, desk, tool):
    with desk_on(desk.account, "landlock") as d:
        shop, (registry, set_up) = shop_on(d), SET_UPS[tool]
        install = set_up(shop)
        shop.on_host(f"name=old offline=\n{install}")
        before = shop.hosts_files()
        shop.inside(f"name=new offline=\n{install}", registry)
        assert shop.hosts_files() == before
