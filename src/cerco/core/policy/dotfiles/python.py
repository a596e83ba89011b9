"""The settings of pip, uv and conda: where packages come from, and which may be installed."""

import configparser

from cerco.core.policy.dotfiles.copying import (
    DotfileCopy,
    Table,
    as_toml,
    as_yaml,
    parse_toml,
    parse_yaml,
)

_PIP = """
    *.index-url *.extra-index-url *.index *.no-index *.find-links *.trusted-host *.cert *.timeout
    *.default-timeout *.retries *.pre *.prefer-binary *.only-binary *.no-binary *.require-hashes
    *.require-virtualenv *.break-system-packages *.disable-pip-version-check *.progress-bar
    *.root-user-action *.no-cache-dir *.uploaded-prior-to *.format
"""
_UV_ANYWHERE = """
    index-url extra-index-url no-index find-links index-strategy exclude-newer prerelease resolution
    exclude-newer-package.* no-build no-binary only-binary compile-bytecode require-hashes
"""
_UV = f"""
    {_UV_ANYWHERE} {" ".join(f"pip.{key}" for key in _UV_ANYWHERE.split())}
    index.name index.url index.default index.explicit index.format native-tls system-certs offline
    allow-insecure-host python-preference python-downloads python-install-mirror preview add-bounds
"""
_CONDA = """
    channels default_channels channel_alias custom_channels.* custom_multichannels.* ssl_verify
    channel_priority allowlist_channels denylist_channels pinned_packages create_default_packages
    solver offline always_yes auto_activate auto_activate_base auto_update_conda changeps1
    show_channel_urls notify_outdated_conda report_errors
"""


def parse_pip(text: str) -> Table:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(text)
    except (configparser.Error, AttributeError) as error:  # the latter, for some broken lines
        raise ValueError(error) from None
    return {
        section: {
            key.removeprefix("--").replace("_", "-"): " ".join(value.split())
            for key, value in parser.items(section)
        }
        for section in parser.sections()
    }


def pip(copy: DotfileCopy) -> None:
    lines = []
    for section, settings in copy.table(parse_pip, _PIP).items():
        copy.bring_certificates(settings, "cert")
        lines += [f"[{section}]\n", *(f"{key} = {value}\n" for key, value in settings.items())]
    copy.files["pip.conf"] = "".join(lines)


def uv(copy: DotfileCopy) -> None:
    copy.files["uv.toml"] = as_toml(copy.table(parse_toml, _UV))


def conda(copy: DotfileCopy) -> None:
    settings = copy.table(parse_yaml, _CONDA)
    copy.bring_certificates(settings, "ssl_verify")
    copy.files[".condarc"] = as_yaml(settings)
