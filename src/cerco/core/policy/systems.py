"""What Windows and macOS add to the presets and protections. A run on Linux does not import this.

Paths are written as `presets` describes. `$windows` is the Windows folder, and `$drive` the drive
that it is on.
"""

from collections.abc import Mapping
from typing import NamedTuple


class System(NamedTuple):
    credentials: str
    shows: Mapping[str, str]  # by preset; "" is what every sandbox has
    passes: str
    run_at_login: str  # in the home folder


_WINDOWS = System(
    credentials="""
        $config/Microsoft/Credentials $config/Microsoft/Protect $config/Microsoft/Crypto
        $config/Microsoft/SystemCertificates $config/Microsoft/Vault $config/Microsoft/UserSecrets
        $data/Microsoft/Credentials $data/Microsoft/Vault $data/Microsoft/TokenBroker
        $data/Microsoft/IdentityCache $data/Microsoft/OneAuth $data/.IdentityService
        $config/gnupg $data/1Password $data/KeePassXC ~/_netrc

        $config/GitHub%20CLI $data/github-copilot $config/NuGet/NuGet.Config $config/terraform.rc
        $config/terraform.d/credentials.tfrc.json $config/postgresql $config/MySQL/.mylogin.cnf
        $config/uv/credentials $config/Microsoft/Windows/PowerShell/PSReadLine

        $data/Google/Chrome/User%20Data $data/Chromium/User%20Data $data/Microsoft/Edge/User%20Data
        $data/BraveSoftware/Brave-Browser/User%20Data $data/Vivaldi/User%20Data
        $config/Opera%20Software $config/Thunderbird
    """,
    shows={
        "": "$windows $drive/Program%20Files $drive/Program%20Files%20(x86)",
        "default": "~/scoop/apps ~/scoop/shims ~/.nuget/packages",
        "python": "$data/Programs/Python $config/Python $config/uv/python $config/uv/tools",
        "node": "$config/npm $config/nvm $config/fnm $data/nvm $data/Volta $data/ms-playwright",
        "browser": "$data/ms-playwright",
    },
    passes="""
        SYSTEMROOT SYSTEMDRIVE WINDIR COMSPEC PATHEXT OS PROCESSOR_* NUMBER_OF_PROCESSORS USERNAME
        USERDOMAIN COMPUTERNAME USERPROFILE HOMEDRIVE HOMEPATH APPDATA LOCALAPPDATA PROGRAMDATA
        ALLUSERSPROFILE PUBLIC PROGRAMFILES PROGRAMFILES(X86) PROGRAMW6432 COMMONPROGRAMFILES
        COMMONPROGRAMFILES(X86) COMMONPROGRAMW6432 PSMODULEPATH
    """,
    run_at_login="""
        AppData/Roaming/Microsoft/Windows/Start%20Menu Documents/PowerShell
        Documents/WindowsPowerShell
    """,
)

_MACOS_APPLICATIONS = """
    Google/Chrome Chromium Firefox BraveSoftware Microsoft%20Edge Vivaldi Arc Slack discord Signal
    1Password Bitwarden Code/User/globalStorage com.apple.TCC pypoetry/auth.toml sops doctl
"""
_MACOS = System(
    credentials="""
        ~/Library/Keychains /Library/Keychains /private/var/db/dslocal ~/Library/Cookies
        ~/Library/HTTPStorages ~/Library/Safari ~/Library/Mail ~/Library/Messages ~/Library/Accounts
        ~/Library/Containers ~/Library/Group%20Containers ~/Library/Thunderbird ~/.zsh_sessions
    """
    + " ".join(f"~/Library/Application%20Support/{name}" for name in _MACOS_APPLICATIONS.split()),
    shows={
        "": """
            /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple
            /Library/Frameworks /Library/Developer /Applications/Xcode.app /private/var/select
            /private/var/db/timezone
        """,
        "default": """
            /Applications /System/Applications /System/iOSSupport /Library/Fonts /Library/Perl
            /Library/Ruby /Library/TeX /Library/Preferences/com.apple.dt.Xcode.plist
            /Library/Preferences/.GlobalPreferences.plist $DEVELOPER_DIR $SDKROOT
        """,
        "python": "~/Library/Python /Library/Python",
        "node": "~/Library/pnpm",
        "java": "/Library/Java ~/Library/Java",
    },
    passes="DEVELOPER_DIR SDKROOT MACOSX_DEPLOYMENT_TARGET __CF_USER_TEXT_ENCODING",
    run_at_login="Library/LaunchAgents",
)

SYSTEMS = {"win32": _WINDOWS, "darwin": _MACOS}
