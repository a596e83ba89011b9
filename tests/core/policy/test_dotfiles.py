"""The copies of the person's settings: what is kept, and that no secret is."""

import codecs
import random
import tomllib

import pytest

from cerco.core.policy.dotfiles import KINDS, Dotfile
from cerco.core.policy.dotfiles.copying import DotfileCopy

SECRET = "Zq8x7Kp2Lm9w"
MIRROR, LOGIN = "https://mirror.test/a", f"https://dev:{SECRET}@mirror.test/a"
PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
# For each file: its kind, and its text as a person has it.
FILES = {
    "pip.conf": (
        "pip",
        f"# café {SECRET}\n[global]\nindex_url = {LOGIN}\nproxy = {SECRET}\nclient-cert = {SECRET}",
    ),
    "uv.toml": (
        "uv",
        f'publish-url = "{SECRET}"\n[[index]] # café\nurl = "{LOGIN}"\npublish-url = "{SECRET}"',
    ),
    ".condarc": ("conda", f"channels: # café\n  - {LOGIN}\nproxy_servers:\n  https: {SECRET}"),
    ".npmrc": (
        "npm",
        f"registry = {LOGIN} ; {SECRET}\n//a.test/:_authToken={SECRET}\n_auth={SECRET}",
    ),
    "rc": ("pnpm", f"registry={LOGIN}\n//a.test/:_password={SECRET}"),
    "config.yaml": ("pnpm", f"registries:\n  default: {LOGIN}\nhttpsProxy: {SECRET}"),
    ".yarnrc": ("yarn", f'registry "{LOGIN}"\n"//a.test/:_authToken" {SECRET}'),
    ".yarnrc.yml": (
        "yarn",
        f'npmScopes:\n  a:\n    npmRegistryServer: "{LOGIN}"\n    npmAuthToken: {SECRET}',
    ),
    "config.toml": (
        "cargo",
        f'[registries.a]\nindex = "sparse+{LOGIN}"\ntoken = "{SECRET}"\n[env]\nA = "{SECRET}"',
    ),
    "env": ("go", f"GOPROXY={LOGIN},direct\nGOAUTH={SECRET}"),
    "settings.xml": (
        "maven",
        f"""<?xml version="1.0" encoding="UTF-8"?>\n<settings xmlns="urn:a"><!-- café {SECRET} -->
        <servers><server><password>{SECRET}</password></server></servers>
        <mirrors><mirror><url>{LOGIN}</url></mirror></mirrors>
        <profiles><profile><properties><a>{SECRET}</a></properties></profile></profiles></settings>""",
    ),
    "init.gradle": (
        "gradle",
        f"""// {SECRET}\nallprojects {{ repositories {{ maven {{ url '{LOGIN}'; name = 'own'
        credentials(PasswordCredentials) {{ password '{SECRET}' }} }} }} }}""",
    ),
    ".gitconfig": ("git", f'[url "{MIRROR}"]\ninsteadOf = a:\n[http]\nextraHeader = {SECRET}'),
}
WAYS_TO_SAVE = {
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "a code page": lambda text: text.encode("cp1252"),
}


def copied(kind, name, content, others=(), **options):
    content = content if isinstance(content, bytes) else content.encode()
    files = {f"/h/x/{name}": content, **dict(others)}
    dotfile = Dotfile(kind, (f"/h/x/{name}",), "/h/x", "/h/store", **options)
    return DotfileCopy(dotfile, "/h", "/h/x", files.get).make()


def test_every_kind_has_a_sample():
    assert {kind for kind, _ in FILES.values()} | {"versions", "mise"} == set(KINDS)


@pytest.mark.parametrize("name", FILES)
def test_the_mirror_is_kept_and_the_secrets_are_not_however_the_file_was_saved(name):
    kind, text = FILES[name]
    files = copied(kind, name, text)
    assert MIRROR in files[name]
    assert SECRET not in str(files)
    for way, save in WAYS_TO_SAVE.items():
        assert copied(kind, name, save(text)) == files, way


@pytest.mark.lengthy
@pytest.mark.parametrize("name", FILES)
def test_a_broken_file_gives_no_error(name):
    kind, text = FILES[name]
    content, chance = text.encode(), random.Random(name)
    for end in range(0, len(content), 7):
        if not content[:end].endswith(SECRET.encode()):  # or it is a URL's port, cut short
            assert SECRET not in str(copied(kind, name, content[:end]))
    for junk in (b"\0", b"\xff\xfe\0", b"[" * 5000, b"a: &a [*a]", b"a: !!int x", b"=\n a", b"<a"):
        at = chance.randrange(len(content))
        copied(kind, name, junk)
        copied(kind, name, content[:at] + junk + content[at:])


@pytest.mark.parametrize(
    "url",
    [
        f"https://{SECRET}@mirror.test/a",
        f"https://dev:a@b{SECRET}@mirror.test/a",
        f"https://dev:a/{SECRET[:6]}@mirror.test/a",
        f"https://dev:a {SECRET}@mirror.test/a",
        f"dev:{SECRET}@mirror.test",
        f"https://mirror.test/{SECRET}/simple",
        f"https://mirror.test/t/ab-{SECRET[:6]}/channel",
        f"https://mirror.test/a?key={SECRET[:6]}",
        f"ssh://dev:{SECRET}@mirror.test/a",
    ],
)
def test_a_secret_anywhere_in_a_url_is_left_out(url):
    assert SECRET[:6] not in str(copied("pip", "pip.conf", f"[global]\nindex-url = {url}"))


@pytest.mark.parametrize(
    "url",
    [
        "https://mirror.test:8443/artifactory/api/pypi/python3-remote/simple",
        "https://mirror.test/@scope/",
        "ssh://git@mirror.test:22/index.git",
    ],
)
def test_a_plain_url_is_kept_as_it_is(url):
    assert url in copied("pip", "pip.conf", f"[global]\nindex-url = {url}")["pip.conf"]


def test_a_registry_that_the_policy_names_keeps_the_token_in_its_path():
    text = f"registry=https://dev:pw@mirror.test/{SECRET}/\n"
    assert copied("npm", ".npmrc", text, is_for_registry=True)[".npmrc"] == text.replace(
        "dev:pw@", ""
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pip.conf", "[global]\ncert = ~/ca.pem"),
        (".npmrc", "cafile=${HOME}/ca.pem"),
        (".condarc", "ssl_verify: /h/ca.pem"),
        (".yarnrc.yml", "httpsCaFilePath: ca.pem"),
        ("config.toml", 'http.cainfo = "ca.pem"'),
        (".gitconfig", "[http]\nsslCAInfo = ~/ca.pem"),
    ],
)
def test_certificates_come_along_without_the_key_beside_them(name, text):
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
    files = copied(FILES[name][0], name, text, {"/h/ca.pem": (key + PEM).encode()})
    (path,) = (path for path, text in files.items() if text == PEM)
    assert f"/h/x/{path}" in files[name]
    assert SECRET not in str(files)


@pytest.mark.parametrize(
    "line", ["ext.a = 'hunter'", 'ext.a = """hunter"""', "ext.a = /hunter/", "ext.pin = 4711"]
)
def test_a_gradle_script_with_any_other_text_stays_outside(line):
    assert not any(copied("gradle", "init.gradle", f"maven {{ url '{MIRROR}' }}\n{line}").values())


def test_gradle_keeps_its_memory_but_no_other_option_of_the_jvm():
    text = f"org.gradle.jvmargs=-Xmx2g \\\n  -Ddb={SECRET}\norg.gradle.parallel: true\nkey={SECRET}"
    assert copied("gradle", "gradle.properties", text)["gradle.properties"].split() == [
        "org.gradle.parallel=true",
        "org.gradle.jvmargs=-Xmx2g",
    ]


def test_version_managers_keep_their_versions():
    text = f"nodejs 20.1.0 # {SECRET}\r\npython 3.12.1 system\r\n"
    files = copied("versions", ".tool-versions", text)
    assert files == {".tool-versions": "nodejs 20.1.0\npython 3.12.1 system\n"}
    text = f'[tools]\nnode = "20"\ngo = {{ version = "1", a = "{SECRET}" }}\n[env]\nA = "{SECRET}"'
    config = tomllib.loads(copied("mise", "config.toml", text)["config.toml"])
    assert (config["tools"], "env" in config) == ({"node": "20", "go": {"version": "1"}}, False)


def test_strict_gets_only_the_settings_of_its_registries(lab):
    lab.write(lab.home / ".npmrc", f"registry={MIRROR}")
    lab.write(lab.home / ".condarc", "offline: true")
    assert {"npm", "conda"} <= {each.kind for each in lab.load().dotfiles}
    assert lab.load(extends=["strict"]).dotfiles == ()
    assert [each.kind for each in lab.load(extends=["strict"], registries=["npm"]).dotfiles] == [
        "npm"
    ]


def test_a_file_in_the_projects_own_environment_is_not_hidden(lab):
    for folder, access in ((lab.ws, "write"), (lab.sibling, "deny")):
        lab.env["VIRTUAL_ENV"] = str(folder / ".venv")
        file = lab.write(folder / ".venv/pip.conf", f"[global]\nindex-url = {LOGIN}")
        assert lab.access(file, read=[str(lab.sibling)]) == access
