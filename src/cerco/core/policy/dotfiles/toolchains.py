"""The settings of Cargo, Go and version managers.

Cargo's registries, aliases and ways to build are kept. Its `[env]` may hold anything.
"""

import re

from cerco.core.host.paths import name_of, parent_of
from cerco.core.policy.dotfiles.copying import (
    DotfileCopy,
    Table,
    as_toml,
    parse_toml,
    parsed,
    table_of,
)

# The flags and profiles are kept because cargo rebuilds everything when they differ.
_CARGO = """
    source.*.registry source.*.replace-with source.*.directory source.*.local-registry source.*.git
    source.*.branch source.*.tag source.*.rev registries.*.index registries.*.protocol
    registry.default http.cainfo http.check-revoke http.multiplexing http.timeout http.ssl-version
    net.retry net.offline net.git-fetch-with-cli alias.* build.jobs build.target build.incremental
    build.rustflags build.rustdocflags target.*.linker target.*.rustflags profile.*.* profile.*.*.*
    profile.*.package.*.* resolver.* term.* cargo-new.vcs future-incompat-report.frequency
"""
_VERSIONS = r"[\w.+*/:@ \t-]+|legacy_version_file\s*=\s*\w+"
_MISE = """
    tools.* tools.*.version alias.*.versions.* tool_alias.*.versions.* settings.experimental
    settings.idiomatic_version_file_enable_tools settings.legacy_version_file settings.disable_tools
"""
_GO = """
    GOPROXY GOSUMDB GONOPROXY GONOSUMDB GOPRIVATE GOINSECURE GOVCS GOFLAGS GOTOOLCHAIN GOEXPERIMENT
    GO111MODULE GOOS GOARCH GOAMD64 GOARM GOARM64 CGO_ENABLED CC CXX
"""


def cargo(copy: DotfileCopy) -> None:
    """Cargo reads one file in its home, and prefers the one with the old name."""
    for source in copy.dotfile.sources[-1:]:
        settings = copy.allowed(parsed(parse_toml, copy.text(source)), _CARGO)
        if isinstance(http := settings.get("http"), dict):
            copy.bring_certificates(http, "cainfo", parent_of(parent_of(source)))
        copy.files[name_of(source)] = as_toml(settings)


def versions(copy: DotfileCopy) -> None:
    for source in copy.sources():
        lines = (line.partition("#")[0].strip() for line in copy.text(source).splitlines())
        kept = (copy.harmless(line) for line in lines if re.fullmatch(_VERSIONS, line))
        copy.files[name_of(source)] = "".join(f"{line}\n" for line in kept if line)


def mise(copy: DotfileCopy) -> None:
    """Its record of trusted projects stays outside, and inside there is nothing left to guard."""
    config = copy.table(parse_toml, _MISE)
    config["settings"] = table_of(config.get("settings")) | {"trusted_config_paths": ["/"]}
    copy.files["config.toml"] = as_toml(config)


def go(copy: DotfileCopy) -> None:
    """Copies what `go env -w` has saved."""
    settings = copy.table(_parse_go_env, _GO)
    copy.files["env"] = "".join(f"{name}={value}\n" for name, value in settings.items())


def _parse_go_env(text: str) -> Table:
    return {name: value.strip() for name, value in re.findall(r"^(\w+)=(.*)", text, re.M)}
