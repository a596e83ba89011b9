"""The files in which version managers keep the person's choice of versions."""

import re

from cerco.core.host.paths import name_of
from cerco.core.policy.dotfiles.copying import Copy, as_toml, parse_toml

_VERSIONS = r"[\w.+*/:@ \t-]+|legacy_version_file\s*=\s*\w+"
_MISE = """
    tools.* tools.*.version alias.*.versions.* tool_alias.*.versions.* settings.experimental
    settings.idiomatic_version_file_enable_tools settings.legacy_version_file settings.disable_tools
"""


def versions(copy: Copy) -> None:
    for source in copy.sources():
        lines = (line.partition("#")[0].strip() for line in copy.text(source).splitlines())
        kept = (copy.harmless(line) for line in lines if re.fullmatch(_VERSIONS, line))
        copy.files[name_of(source)] = "".join(f"{line}\n" for line in kept if line)


def mise(copy: Copy) -> None:
    """Its record of trusted projects stays outside, and inside there is nothing left to guard."""
    config = copy.table(parse_toml, _MISE)
    settings = config.get("settings")
    config["settings"] = (settings if isinstance(settings, dict) else {}) | {
        "trusted_config_paths": ["/"]
    }
    copy.files["config.toml"] = as_toml(config)
