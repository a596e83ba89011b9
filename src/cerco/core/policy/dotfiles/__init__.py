"""The person's settings that tools need, as copies without their secrets.

Each kind has a function of its name in a module here, which is given a `copying.DotfileCopy` and
adds the files that the sandbox gets. It keeps only what it knows to be harmless. The modules are
imported only when a source has changed, so this one must stay light.
"""

import sys

from cerco.core.host.light_typing import NamedTuple


class DotfileKind(NamedTuple):
    """Where one tool keeps its settings. Paths are written as `presets` describes."""

    module: str
    sources: str  # in the order in which the tool reads them, so that the last one wins
    folders: str  # where the copy may go; the first that is private inside is taken
    system: str = ""  # read before `sources`; shown as they are, unless they hold a secret
    registry: str = ""  # the name in `network.registries` that needs it, even under `strict`
    stores: str = ""  # for a tool that must be told where its store is, chosen like `folders`
    instead: str = ""  # a variable whose file takes the place of `sources`


KINDS = {
    "git": DotfileKind(
        "git",
        "$config/git/config ~/.gitconfig",
        "~",
        "/etc/gitconfig",
        instead="$GIT_CONFIG_GLOBAL",
    ),
    "pip": DotfileKind(
        "python",
        "~/.pip/pip.conf $config/pip/pip.conf $PIP_CONFIG_FILE",
        "$config/pip ~/.config/pip",
        "/etc/xdg/pip/pip.conf /etc/pip.conf $VIRTUAL_ENV/pip.conf $CONDA_PREFIX/pip.conf",
        "pip",
    ),
    "uv": DotfileKind(
        "python",
        "$config/uv/uv.toml $UV_CONFIG_FILE",
        "$config/uv ~/.config/uv",
        "/etc/uv/uv.toml /etc/xdg/uv/uv.toml",
        "pip",
    ),
    "conda": DotfileKind(
        "python",
        "$config/conda/.condarc $config/conda/condarc ~/.conda/.condarc ~/.condarc $CONDARC",
        "~",
        "/etc/conda/.condarc /etc/conda/condarc /opt/conda/.condarc $CONDA_PREFIX/.condarc",
    ),
    "npm": DotfileKind(
        "node",
        "~/.npmrc $NPM_CONFIG_USERCONFIG $npm_config_userconfig",
        "~",
        "/etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc $NVM_BIN/../etc/npmrc",
        "npm",
    ),
    "pnpm": DotfileKind(
        "node",
        "$config/pnpm/rc $config/pnpm/auth.ini $config/pnpm/config.yaml",
        "$config/pnpm ~/.config/pnpm",
        registry="npm",
        stores="$PNPM_HOME/store $data/pnpm/store ~/.local/share/pnpm/store",
    ),
    "yarn": DotfileKind("node", "~/.yarnrc ~/.yarnrc.yml", "~", registry="npm"),
    "cargo": DotfileKind(
        "toolchains",
        "~/.cargo/config.toml ~/.cargo/config $CARGO_HOME/config.toml $CARGO_HOME/config",
        "$CARGO_HOME ~/.cargo",
        registry="cargo",
    ),
    "go": DotfileKind(
        "toolchains", "$config/go/env $GOENV", "$config/go ~/.config/go", registry="go"
    ),
    "maven": DotfileKind(
        "java",
        "~/.m2/settings.xml",
        "~/.m2",
        """
        /etc/maven/settings.xml /usr/share/maven/conf/settings.xml /opt/maven/conf/settings.xml
        $MAVEN_HOME/conf/settings.xml $M2_HOME/conf/settings.xml
        """,
        "maven",
    ),
    "gradle": DotfileKind(
        "java",
        """
        ~/.gradle/gradle.properties ~/.gradle/init.gradle* ~/.gradle/init.d/*
        $GRADLE_USER_HOME/gradle.properties $GRADLE_USER_HOME/init.gradle*
        $GRADLE_USER_HOME/init.d/*
        """,
        "$GRADLE_USER_HOME ~/.gradle",
        "$GRADLE_HOME/gradle.properties",
        "maven",
    ),
    "versions": DotfileKind(
        "toolchains", "~/.tool-versions ~/.asdfrc ~/.python-version ~/.nvmrc ~/.node-version", "~"
    ),
    "mise": DotfileKind(
        "toolchains",
        "$config/mise/config.toml $MISE_GLOBAL_CONFIG_FILE",
        "$config/mise ~/.config/mise",
        "/etc/mise/config.toml",
    ),
}

if sys.platform == "darwin":
    _SUPPORT = "~/Library/Application%20Support"
    # Go keeps to this folder whatever XDG_CONFIG_HOME says, and pip reads it if it exists.
    KINDS["go"] = KINDS["go"]._replace(
        sources=f"{_SUPPORT}/go/env $GOENV", folders=f"{_SUPPORT}/go"
    )
    KINDS["pip"] = KINDS["pip"]._replace(
        sources=f"~/.pip/pip.conf $config/pip/pip.conf {_SUPPORT}/pip/pip.conf $PIP_CONFIG_FILE"
    )


class Dotfile(NamedTuple):
    kind: str
    sources: tuple[str, ...] = ()  # those that exist
    folder: str = ""
    store: str = ""
    # `network.registries` hands the sandbox this tool's URLs whole, but for their logins.
    is_for_registry: bool = False
