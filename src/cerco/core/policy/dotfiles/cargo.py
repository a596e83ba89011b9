"""Cargo's config: its registries, aliases and ways to build. `[env]` may hold anything."""

from cerco.core.host.paths import name_of, parent_of
from cerco.core.policy.dotfiles.copying import Copy, as_toml, parse_toml, parsed

# The flags and profiles are kept because cargo rebuilds everything when they differ.
_ALLOWED = """
    source.*.registry source.*.replace-with source.*.directory source.*.local-registry source.*.git
    source.*.branch source.*.tag source.*.rev registries.*.index registries.*.protocol
    registry.default http.cainfo http.check-revoke http.multiplexing http.timeout http.ssl-version
    net.retry net.offline net.git-fetch-with-cli alias.* build.jobs build.target build.incremental
    build.rustflags build.rustdocflags target.*.linker target.*.rustflags profile.*.* profile.*.*.*
    profile.*.package.*.* resolver.* term.* cargo-new.vcs future-incompat-report.frequency
"""


def cargo(copy: Copy) -> None:
    """Cargo reads one file in its home, and prefers the one with the old name."""
    for source in copy.dotfile.sources[-1:]:
        settings = copy.allowed(parsed(parse_toml, copy.text(source)), _ALLOWED)
        if isinstance(http := settings.get("http"), dict):
            copy.bring_certificates(http, "cainfo", parent_of(parent_of(source)))
        copy.files[name_of(source)] = as_toml(settings)
