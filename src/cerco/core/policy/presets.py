"""The presets that `extends` can name, and the credential stores that every sandbox hides.

A list of paths is written as *templates*, separated by white space, which `expand_paths` reads. A
template may start with `~`, or with a variable, and is skipped if that is unset. `$config`,
`$data`, `$state` and `$cache` are the XDG base folders, and %20 stands for a space.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence

from cerco.core.host.folders import UserFolders
from cerco.core.host.light_typing import NamedTuple
from cerco.core.host.paths import named_by

USER_CREDENTIALS = """
    ~/.ssh ~/.gnupg ~/.password-store ~/.pki ~/.netrc ~/.authinfo ~/.authinfo.gpg ~/.Xauthority
    ~/.ICEauthority $data/keyrings $data/kwalletd $config/age $config/sops $config/op
    $config/1Password $config/Bitwarden $config/keepassxc

    ~/.aws ~/.azure ~/.oci ~/.kube ~/.docker ~/.boto ~/.s3cfg ~/.vault-token ~/.terraformrc
    ~/.terraform.d/credentials.tfrc.json ~/.pulumi/credentials.json ~/.databrickscfg ~/.fly
    ~/.cloudflared $config/gcloud $config/doctl $config/rclone $config/containers/auth.json
    $config/helm/repositories.yaml $config/helm/registry $config/.wrangler $config/netlify

    ~/.git-credentials ~/.git-credential-cache $config/git/credentials $config/gh $config/hub
    $config/glab-cli $config/github-copilot

    ~/.npmrc ~/.yarnrc ~/.yarnrc.yml ~/.bunfig.toml ~/.pypirc $config/pypoetry/auth.toml
    $data/uv/credentials ~/.cargo/credentials ~/.cargo/credentials.toml ~/.gem/credentials
    $data/gem/credentials ~/.m2/settings.xml ~/.m2/settings-security.xml
    ~/.gradle/gradle.properties $config/composer/auth.json ~/.composer/auth.json
    ~/.nuget/NuGet/NuGet.Config ~/.huggingface $cache/huggingface/token
    $cache/huggingface/stored_tokens ~/.kaggle ~/.ray/auth_token

    ~/.pgpass ~/.my.cnf ~/.mylogin.cnf

    ~/.claude/.credentials.json ~/.claude.json ~/.codex/auth.json ~/.gemini/oauth_creds.json
    ~/.claude/backups ~/.codex/.credentials.json ~/.gemini/.env ~/.gemini/gemini-credentials.json
    ~/.gemini/mcp-oauth-tokens.json ~/.aider/oauth-keys.env ~/.claude.json.backup
    $data/opencode/auth.json $data/opencode/mcp-auth.json

    ~/.bash_history ~/.zsh_history ~/.python_history ~/.psql_history ~/.mysql_history
    $data/fish/fish_history

    ~/.mozilla ~/.thunderbird ~/.librewolf $config/mozilla $config/google-chrome $config/chromium
    $config/BraveSoftware $config/microsoft-edge $config/vivaldi $config/opera $config/Slack
    $config/discord $config/Signal $config/Code/User/globalStorage ~/snap/firefox ~/snap/chromium
    ~/snap/thunderbird ~/.var/app
"""

# The person's shells run these unasked. A dotfile manager may have linked them into a workspace.
SHELL_FILES = """
    ~/.profile ~/.bash_profile ~/.bash_login ~/.bashrc ~/.bash_aliases ~/.bash_logout
    ~/.zshenv ~/.zprofile ~/.zshrc ~/.zlogin ~/.zlogout $ZDOTDIR/.zshenv $ZDOTDIR/.zprofile
    $ZDOTDIR/.zshrc $ZDOTDIR/.zlogin $ZDOTDIR/.zlogout $ZDOTDIR/.zshenv.zwc $ZDOTDIR/.zprofile.zwc
    $ZDOTDIR/.zshrc.zwc $ZDOTDIR/.zlogin.zwc $ZDOTDIR/.zlogout.zwc $config/fish/config.fish
    $config/fish/conf.d $config/fish/functions $config/fish/fish_variables
"""


class Preset(NamedTuple):
    """A named part of a policy. Each list in it is one string, with white space between entries."""

    summary: str
    # Made readable where they would be hidden by default; never made read-only by that.
    shows: str = ""
    # Shown too. Where the backend can, they also take new entries, which the host never sees.
    stores: str = ""
    # Variables that move a tool's folder. Its stores are shown there, and the rest is private.
    moves: str = ""
    environments: str = ""  # Python's, shown without what lies beside them
    passes: str = ""  # variable names; `*` matches any ending
    caches: tuple[tuple[str, str], ...] = ()  # a variable, and its folder in the private cache
    markers: str = ""  # files by which `cerco init` recognises a project
    sets: Mapping[str, str] = {}
    temporary: str = ""  # variables that name the private /tmp
    # Of a coding agent, whose keys are in `agents`:
    hides: str = ""  # the person's own settings, log-ins and conversations
    programs: str = ""  # where, among those, its installer puts it
    protects: str = ""  # in the workspace: what the person's own copy would obey or run


BASE = Preset(
    "what every sandbox has",
    shows="""
        /usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /etc/resolv.conf /opt /sys /snap /nix
        /gnu/store /run/current-system /home/linuxbrew/.linuxbrew
        $SSL_CERT_FILE $CURL_CA_BUNDLE $GIT_SSL_CAINFO $REQUESTS_CA_BUNDLE
        $NODE_EXTRA_CA_CERTS $PIP_CERT $CARGO_HTTP_CAINFO
    """,
    passes="""
        PATH HOME USER LOGNAME SHELL HOSTNAME LANG LANGUAGE LC_* LOCALE_ARCHIVE TZ TERM TERMINFO
        TERMINFO_DIRS COLORTERM TERM_PROGRAM NO_COLOR FORCE_COLOR CLICOLOR CLICOLOR_FORCE LS_COLORS
        COLUMNS LINES EDITOR VISUAL PAGER LESS XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME
        XDG_CONFIG_DIRS XDG_DATA_DIRS SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE GIT_SSL_CAINFO
        GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_AUTHOR_DATE GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL
        GIT_COMMITTER_DATE EMAIL GIT_EDITOR GIT_PAGER GIT_CONFIG_GLOBAL GIT_CONFIG_NOSYSTEM
    """,
)

PRESETS = {
    "default": Preset(
        "write the workspace; read system folders, toolchains and settings without secrets",
        shows="""
            /run/opengl-driver /var/lib/alternatives /var/lib/apt /var/lib/ca-certificates
            /var/lib/dpkg /var/lib/gems /var/lib/pacman /var/lib/rpm /var/lib/sss/mc /var/lib/texmf
            /var/cache/fontconfig $config/git/ignore $config/git/attributes
            $MISE_DATA_DIR/plugins $data/mise/plugins
        """,
        stores="$PRE_COMMIT_HOME $cache/pre-commit $MISE_DATA_DIR/installs $data/mise/installs",
        moves="$PRE_COMMIT_HOME",
        passes="""
            CC CXX AR LD CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH LIBRARY_PATH LD_LIBRARY_PATH
            PKG_CONFIG_PATH CMAKE_PREFIX_PATH CMAKE_GENERATOR SOURCE_DATE_EPOCH MANPATH
            OMP_NUM_THREADS OPENBLAS_CORETYPE OPENBLAS_NUM_THREADS ASDF_DIR ASDF_DATA_DIR
            MISE_DATA_DIR
        """,
        caches=(("CCACHE_DIR", "ccache"),),
    ),
    "strict": Preset("the default without your settings, and only the toolchains you name"),
    "git-config": Preset("on macOS and Windows, let git write its config, unchecked"),
    "git-sign": Preset("sign commits and tags with your ssh or gpg key, which stays outside"),
    "git-push": Preset("fetch from and push to the repository's origin; your log-in stays outside"),
    "browser": Preset(
        "Chromium and Chrome: a private profile, and Cerco in place of the browser's own sandbox",
        shows="""
            $PLAYWRIGHT_BROWSERS_PATH $cache/ms-playwright $cache/puppeteer /var/cache/fontconfig
        """,
        passes="CHROME_BIN CHROME_PATH PLAYWRIGHT_BROWSERS_PATH PUPPETEER_EXECUTABLE_PATH",
        # Its sandbox is made of user namespaces, which no command may create.
        sets={
            "CHROME_EXTRA_FLAGS": "--no-sandbox --disable-dev-shm-usage --no-first-run "
            "--disable-background-networking --disable-component-update --disable-sync"
        },
        temporary="CHROME_CONFIG_HOME",
    ),
    "python": Preset(
        "Python: interpreters, virtual environments and their variables",
        shows="$PYENV_ROOT ~/.pyenv ~/.local/bin",
        stores="""
            ~/.local/lib $data/uv/python $data/uv/tools $data/pipx/venvs $data/pipx/shared
            $cache/uv $cache/pip $cache/pypoetry/virtualenvs $UV_CACHE_DIR $PIP_CACHE_DIR
            $UV_TOOL_DIR $UV_PYTHON_INSTALL_DIR
        """,
        moves="$UV_CACHE_DIR $PIP_CACHE_DIR $UV_TOOL_DIR $UV_PYTHON_INSTALL_DIR",
        environments="$VIRTUAL_ENV $CONDA_PREFIX",
        passes="""
            VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV PYENV_ROOT PYENV_VERSION PYTHONPATH
            PYTHONHASHSEED PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONWARNINGS PYTHONUTF8
            PYTHONIOENCODING PYTHONNOUSERSITE PYTHONSAFEPATH PYTHONDEVMODE PYTHONFAULTHANDLER
            PYTEST_ADDOPTS PYTEST_DISABLE_PLUGIN_AUTOLOAD REQUESTS_CA_BUNDLE PIP_CERT UV_PYTHON
            PIP_DISABLE_PIP_VERSION_CHECK UV_NATIVE_TLS UV_SYSTEM_CERTS
        """,
        markers="pyproject.toml setup.py setup.cfg requirements.txt Pipfile tox.ini",
    ),
    "node": Preset(
        "Node.js: version managers, and the stores of npm, pnpm and Yarn",
        shows="$NVM_DIR ~/.nvm ~/.volta ~/.bun/bin ~/.deno/bin $FNM_DIR $data/fnm ~/.fnm",
        stores="""
            ~/.npm/_cacache ~/.npm/_npx $npm_config_cache/_cacache $PNPM_HOME $data/pnpm
            ~/.pnpm-store $cache/pnpm $cache/yarn ~/.yarn/berry $cache/node/corepack
            $cache/ms-playwright
        """,
        moves="$npm_config_cache $PNPM_HOME",
        passes="""
            NODE_ENV NODE_OPTIONS NODE_PATH NODE_EXTRA_CA_CERTS NVM_DIR FNM_DIR VOLTA_HOME PNPM_HOME
        """,
        caches=(("npm_config_cache", "npm"), ("BUN_INSTALL_CACHE_DIR", "bun")),
        markers="package.json",
    ),
    "rust": Preset(
        "Rust: rustup's toolchains and the crates already downloaded",
        stores="""
            $CARGO_HOME/bin $CARGO_HOME/registry $CARGO_HOME/git $RUSTUP_HOME
            ~/.cargo/bin ~/.cargo/registry ~/.cargo/git ~/.rustup
        """,
        moves="$CARGO_HOME",
        passes="""
            CARGO_HOME CARGO_INCREMENTAL CARGO_BUILD_JOBS CARGO_TERM_COLOR RUSTUP_HOME
            RUSTUP_TOOLCHAIN RUSTUP_AUTO_INSTALL RUSTFLAGS RUSTDOCFLAGS RUST_BACKTRACE RUST_LOG
            CARGO_HTTP_CAINFO
        """,
        markers="Cargo.toml",
    ),
    "go": Preset(
        "Go: toolchains, the modules already downloaded and a private build cache",
        shows="$GOROOT ~/sdk",
        stores="$GOMODCACHE $GOPATH/bin $GOPATH/pkg/mod ~/go/bin ~/go/pkg/mod",
        moves="$GOMODCACHE $GOPATH/pkg",
        passes="GOROOT GOPATH GOMODCACHE GOFLAGS GOOS GOARCH GOTOOLCHAIN GOPRIVATE CGO_ENABLED",
        caches=(("GOCACHE", "go-build"),),
        markers="go.mod go.work",
    ),
    "java": Preset(
        "Java: JDKs, and what Maven and Gradle have already downloaded",
        shows="$JAVA_HOME $MAVEN_HOME ~/.sdkman ~/.jdks",
        stores="""
            ~/.m2/repository ~/.m2/wrapper ~/.gradle/caches/modules-2 ~/.gradle/wrapper
            ~/.gradle/jdks $GRADLE_USER_HOME/caches/modules-2 $GRADLE_USER_HOME/wrapper
            $GRADLE_USER_HOME/jdks
        """,
        moves="$GRADLE_USER_HOME",
        passes="JAVA_HOME MAVEN_HOME M2_HOME GRADLE_HOME CLASSPATH",
        caches=(("GRADLE_USER_HOME", "gradle"),),
        markers="pom.xml build.gradle build.gradle.kts settings.gradle settings.gradle.kts",
    ),
    "claude-code": Preset(
        "Claude Code: its API and your settings; your key or log-in stays outside",
        shows="~/.local/bin/claude $data/claude",
        passes="ANTHROPIC_MODEL",
        caches=(("CLAUDE_CONFIG_DIR", "claude-code"),),
        sets={
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
            "DISABLE_AUTOUPDATER": "1",
            "IS_SANDBOX": "1",  # or it will not skip its prompts for root
        },
        temporary="CLAUDE_CODE_TMPDIR",
        hides="~/.claude $CLAUDE_CONFIG_DIR",
        programs="~/.claude/local",
        protects=".claude",
    ),
    "codex": Preset(
        "Codex: its API and your settings; your key or log-in stays outside",
        shows="~/.local/bin/codex",
        caches=(("CODEX_HOME", "codex"),),
        hides="~/.codex $CODEX_HOME",
        programs="~/.codex/packages $CODEX_HOME/packages",
        protects=".codex .agents",
    ),
    "gemini-cli": Preset(
        "Gemini CLI: its API and your settings; your key or log-in stays outside",
        passes="GEMINI_MODEL GOOGLE_CLOUD_PROJECT GOOGLE_CLOUD_PROJECT_ID",
        caches=(("GEMINI_CLI_HOME", "gemini-cli"),),
        sets={"GEMINI_SANDBOX": "false", "GEMINI_TELEMETRY_ENABLED": "false"},
        hides="~/.gemini $GEMINI_CLI_HOME/.gemini ~/.env",
        protects=".gemini .agents .env",
    ),
    "opencode": Preset(
        "OpenCode: your settings, and the APIs for which you have a key; the keys stay outside",
        shows="~/.opencode/bin",
        sets={
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        },
        hides="$config/opencode $data/opencode",
        protects=".opencode opencode.jsonc .agents",
    ),
    "aider": Preset(
        "Aider: the APIs for which you have a key, with the keys kept outside",
        shows="~/.local/bin/aider $data/uv/tools/aider-chat $data/uv/python $data/pipx/venvs",
        passes="AIDER_MODEL",
        caches=(
            ("AIDER_INPUT_HISTORY_FILE", "aider/input.history"),
            ("AIDER_CHAT_HISTORY_FILE", "aider/chat.history.md"),
        ),
        sets={
            "AIDER_ANALYTICS": "false",
            "AIDER_CHECK_UPDATE": "false",
            "AIDER_SHOW_RELEASE_NOTES": "false",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        hides="~/.aider ~/.aider.conf.yml ~/.env",
        # Its cache of tags is made of pickles.
        protects=".env .aider.model.settings.yml .aider.tags.cache.v3 .aider.tags.cache.v4",
    ),
}

# Aider crashes unless git knows the person's name.
WITH_SETTINGS = ("default", "aider")
TOOLCHAINS = tuple(name for name, preset in PRESETS.items() if preset.markers)
AGENT_PRESETS = tuple(name for name, preset in PRESETS.items() if preset.protects)
AGENT_COMMANDS = ("claude", "codex", "gemini", "opencode", "aider")  # in the same order


# In a toolchain's store, but the person's own: pre-commit saves every project's unstaged changes,
# and the output of its last failure.
PERSONAL_IN_STORES = """
    $cache/pre-commit/patch* $cache/pre-commit/pre-commit.log
    $PRE_COMMIT_HOME/patch* $PRE_COMMIT_HOME/pre-commit.log
"""

# Variables that move a credential store somewhere else.
MOVED_CREDENTIALS = """
    $GNUPGHOME $PASSWORD_STORE_DIR $NETRC $XAUTHORITY $SSH_AUTH_SOCK $AWS_SHARED_CREDENTIALS_FILE
    $AWS_WEB_IDENTITY_TOKEN_FILE $AZURE_CONFIG_DIR $CLOUDSDK_CONFIG $GOOGLE_APPLICATION_CREDENTIALS
    $KUBECONFIG $DOCKER_CONFIG $GH_CONFIG_DIR $NPM_CONFIG_USERCONFIG $CARGO_HOME/credentials
    $CARGO_HOME/credentials.toml $PGPASSFILE $HF_HOME/token $KRB5_KTNAME $RAY_AUTH_TOKEN_PATH
    $CLAUDE_CONFIG_DIR/.credentials.json $CODEX_HOME/auth.json
    $GEMINI_CLI_HOME/.gemini/oauth_creds.json $GRADLE_USER_HOME/gradle.properties
"""

SYSTEM_CREDENTIALS = """
    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/security/opasswd /etc/krb5.keytab
    /etc/ssl/private /etc/pki/tls/private /etc/letsencrypt /etc/wireguard /etc/credstore
    /etc/ssh/ssh_host_rsa_key /etc/ssh/ssh_host_ecdsa_key /etc/ssh/ssh_host_ed25519_key
    /etc/NetworkManager/system-connections /etc/apt/auth.conf /etc/apt/auth.conf.d /etc/kubernetes
"""

# Where the host's daemons and desktop keep their sockets.
RUNTIME_FOLDERS = "/run /var/run $XDG_RUNTIME_DIR"

if sys.platform in ("win32", "darwin"):
    from cerco.core.policy.systems import SYSTEMS

    _SYSTEM = SYSTEMS[sys.platform]
    USER_CREDENTIALS += _SYSTEM.credentials
    BASE = BASE._replace(
        shows=f"{BASE.shows} {_SYSTEM.shows['']}", passes=f"{BASE.passes} {_SYSTEM.passes}"
    )
    PRESETS = {
        name: preset._replace(shows=f"{preset.shows} {_SYSTEM.shows.get(name, '')}")
        for name, preset in PRESETS.items()
    }

if sys.platform == "win32":
    from cerco.windows_host.account import system_drive, windows_folder

    _SYSTEM_PLACES = {"$windows": windows_folder(), "$drive": system_drive()}
else:
    _SYSTEM_PLACES: dict[str, str] = {}

_PATH_LISTS = ("$KUBECONFIG", "$GOPATH")  # like PATH, these hold several


def presets_in_force(named: set[str]) -> tuple[str, ...]:
    """The presets that apply. `default` brings every toolchain, and gives way to `strict`."""
    chosen = named - {"default"} if "strict" in named else {*named, "default", *TOOLCHAINS}
    return tuple(name for name in PRESETS if name in chosen)


def combined(presets: Sequence[str], field: str) -> str:
    """The words in one field of all these presets."""
    return " ".join(getattr(PRESETS[name], field) for name in presets)


def expand_paths(
    templates: str,
    folders: UserFolders,
    environ: Mapping[str, str],
    locate: Callable[[str], str] = named_by,
) -> list[str]:
    """`locate` gives the absolute path that a variable's value names, or else nothing."""
    places = {"~": folders.home, "$config": folders.config, "$data": folders.data}
    places |= {"$state": folders.state, "$cache": folders.cache, **_SYSTEM_PLACES}
    starts = {"": [] if sys.platform == "win32" else [""]}  # Windows has no /etc or /usr
    paths = []
    for template in templates.split():
        head, slash, tail = template.replace("%20", " ").partition("/")
        if head not in starts:
            value = places.get(head) or environ.get(head[1:], "")
            values = value.split(os.pathsep) if head in _PATH_LISTS else [value]
            starts[head] = list(filter(None, map(locate, values)))
        for start in starts[head]:
            paths.append(start + slash + tail)
    return paths
