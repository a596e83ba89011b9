"""The built-in protections, as lists of paths written the way `presets` describes."""

import sys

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

if sys.platform in ("win32", "darwin"):
    from cerco.core.policy.systems import SYSTEMS

    USER_CREDENTIALS += SYSTEMS[sys.platform].credentials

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
