"""The repositories of Maven and Gradle, and the certificates that their JVM trusts.

Neither has a command that prints its default without fetching a plug-in or starting a daemon, so
the defaults are read from their own jars.
"""

import contextlib
import re
import ssl
import warnings
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatchcase

from cerco.core.host import fs
from cerco.core.host.paths import named_by, parent_of, system_path
from cerco.core.policy.dotfiles.java import (
    maven_settings,
    mirror_script,
    parse_properties,
    parse_xml,
)
from cerco.core.policy.loader.registries.registry import Registry, hosts_of, paths_matching
from cerco.core.policy.loader.registries.user import User

# Each is a jar in the installation's lib folder, the file in it, and what marks the URL there.
_MAVEN_DEFAULTS = (("maven-*.jar", "org/apache/maven/model/pom-4.*.xml", rb"<url>(http[^<]+)"),)
_GRADLE_DEFAULTS = (
    ("gradle-core-api-*.jar", "*/ArtifactRepositoryContainer.class", rb"https://[\w./-]+/maven2/"),
    ("gradle-dependency-management-*.jar", "*/BaseRepositoryFactory.class", rb"https://[\w./-]+"),
)
_JKS_MAGIC = b"\xfe\xed\xfe\xed"
_TRUST_STORE = "javax.net.ssl.trustStore"


def find(user: User) -> Registry:
    home = user.folders.home
    mavens = _installations(user, "mvn", "MAVEN_HOME", f"{home}/.m2/wrapper/dists")
    system = (f"{each}/conf/settings.xml" for each in mavens[:1])
    settings = maven_settings(user.copy("maven", *system, f"{home}/.m2/settings.xml"))
    urls, is_mirrored = _maven_urls(settings)
    urls += [] if is_mirrored else _defaults(user, mavens, _MAVEN_DEFAULTS)
    files = {"maven/.m2/settings.xml": settings or "<settings/>"}

    gradle_home = user.path("GRADLE_USER_HOME", default=f"{home}/.gradle")
    scripts = paths_matching(gradle_home, "init.gradle*")
    scripts += paths_matching(gradle_home, "init.d/*.gradle*")
    for path in scripts:
        script = mirror_script(user.read(path), user.copy("gradle"))
        files[f"gradle{path.removeprefix(gradle_home)}"] = script
        urls += re.findall(r"""https?://[^"']+""", script)
    gradles = _installations(user, "gradle", "GRADLE_HOME", f"{gradle_home}/wrapper/dists")
    urls += _defaults(user, gradles, _GRADLE_DEFAULTS)
    return Registry(
        hosts_of(urls),
        cache_variables={"MAVEN_USER_HOME": "maven/.m2"},
        cache_files={name: text.encode() for name, text in files.items()},
        folders=[user.inside(default=f"{home}/.m2/repository")],
        java_roots=tuple(_java_roots(user, gradle_home)),
    )


def _maven_urls(settings: str) -> tuple[list[str], bool]:
    """The repositories' URLs, and whether a mirror stands in for the default one."""
    root = parse_xml(settings)
    urls, is_mirrored = [], False
    for mirror in root.iterfind("mirrors/mirror"):
        if mirror.findtext("blocked") != "true":
            urls.append(mirror.findtext("url", ""))
            names = {name.strip() for name in mirror.findtext("mirrorOf", "").split(",")}
            is_mirrored |= bool(names & {"*", "external:*", "central"}) and "!central" not in names
    return urls + [url.text or "" for url in root.iterfind("profiles//url")], is_mirrored


def _installations(user: User, program: str, variable: str, of_wrappers: str) -> list[str]:
    """The one on PATH is first. A package manager may link to it, or keep it below `libexec`."""
    found = []
    if path := user.program(program):
        prefix = parent_of(parent_of(user.inside(default=path)))
        found += [prefix, f"{prefix}/libexec"]
    found += [named_by(user.variable(variable)), *paths_matching(of_wrappers, "*/*/*")]
    return [each for each in found if each and fs.path.isdir(f"{each}/lib")]


def _defaults(
    user: User, installations: list[str], places: tuple[tuple[str, str, bytes], ...]
) -> list[str]:
    for installation in installations:
        urls = [
            url.decode()
            for jars, name, pattern in places
            for folder in ("lib", "lib/plugins")
            for jar in filter(user.is_safe, paths_matching(installation, f"{folder}/{jars}"))
            for content in _members(jar, name)
            for url in re.findall(pattern, content)[:1]
        ]
        if urls:
            return urls
    return []


def _members(jar: str, pattern: str) -> list[bytes]:
    try:
        with zipfile.ZipFile(system_path(jar)) as archive:
            return [archive.read(name) for name in archive.namelist() if fnmatchcase(name, pattern)]
    except (OSError, zipfile.BadZipFile):
        return []


def _java_roots(user: User, gradle_home: str) -> Iterator[bytes]:
    """The certificates of the JDK, and of each trust store that the person's options name."""
    java = user.program("java")
    on_path = java and f"{user.inside(default=java)}/../.."
    for jdk in filter(None, (named_by(user.variable("JAVA_HOME")), on_path)):
        for folder in ("lib", "jre/lib"):
            path = fs.path.normpath(f"{jdk}/{folder}/security/cacerts")
            yield from _certificates_in(user.read_bytes(path), "changeit")
    variables = ("JAVA_TOOL_OPTIONS", "MAVEN_OPTS", "GRADLE_OPTS")
    texts = [*map(user.variable, variables), user.read(f"{user.folders.home}/.mavenrc")]
    saved = parse_properties(user.read(f"{gradle_home}/gradle.properties"))
    options = [_properties_in(text) for text in (*texts, saved.get("org.gradle.jvmargs", ""))]
    options.append({key.removeprefix("systemProp."): value for key, value in saved.items()})
    for each in options:
        path = re.sub(r"^\$\{?HOME\b\}?", lambda _: user.folders.home, each.get(_TRUST_STORE, ""))
        if path:
            password = each.get(f"{_TRUST_STORE}Password", "changeit")
            yield from _certificates_in(user.read_bytes(path), password)


def _properties_in(options: str) -> dict[str, str]:
    found = re.findall(r"""-D([\w.]+)=("[^"]*"|'[^']*'|[^\s"']+)""", options)
    return {name: value.strip("\"'") for name, value in found}


def _certificates_in(store: bytes, password: str) -> list[bytes]:
    """The certificates as PEM. A store may hold keys too, so it is never handed over itself."""
    found = []
    if store.startswith(_JKS_MAGIC):
        for entry in re.finditer(rb"\0\x05X\.509(....)", store, re.DOTALL):
            found.append(store[entry.end() : entry.end() + int.from_bytes(entry[1])])
    elif store:
        from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

        for attempt in (None, password.encode(errors="replace")):
            with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
                others = pkcs12.load_pkcs12(store, attempt).additional_certs
                found = [each.certificate.public_bytes(Encoding.DER) for each in others]
    return [ssl.DER_cert_to_PEM_cert(each).encode() for each in found]
