"""The settings of npm, pnpm and Yarn, which keep their tokens in the same files."""

import json
import re

from cerco.core.host.paths import is_within
from cerco.core.policy.dotfiles.copying import CERTIFICATE, DotfileCopy, Table, as_yaml, parse_yaml

_NPM = """
    registry @*:registry cafile strict-ssl replace-registry-host omit-lockfile-registry-resolved
    ignore-scripts before min-release-age minimum-release-age engine-strict legacy-peer-deps audit
    audit-level fund update-notifier progress loglevel color save-exact save-prefix package-lock
    lockfile-version prefer-offline offline fetch-* maxsockets yes nodedir disturl init-license
    init-version init-author-name auto-install-peers strict-peer-dependencies shamefully-hoist
    node-linker store-dir ignore-engines
"""
_PNPM = """
    registry registries.* cafile strictSsl ignoreScripts minimumReleaseAge minimumReleaseAgeExclude
    engineStrict saveExact savePrefix preferOffline offline fetch* updateNotifier autoInstallPeers
    strictPeerDependencies shamefullyHoist nodeLinker storeDir
"""
_YARN = """
    npmRegistryServer npmScopes.*.npmRegistryServer httpsCaFilePath caFilePath enableStrictSsl
    unsafeHttpWhitelist enableScripts npmMinimalAgeGate enableTelemetry enableGlobalCache nodeLinker
    defaultSemverRangePrefix httpTimeout httpRetry
"""


def parse_npmrc(text: str) -> Table:
    lines = re.findall(
        r"""^[ \t]*([^\s;#=]+)[ \t]*=[ \t]*("[^"\n]*"|'[^'\n]*'|[^;#\n]*)""", text, re.M
    )
    return {key: value.strip().strip("\"'") for key, value in lines}


def parse_yarnrc(text: str) -> Table:
    """Parses the format of Yarn 1."""
    lines = re.findall(r'^"?([^\s"#]+)"?[ \t]+("[^"\n]*"|[^\s#]+)', text, re.M)
    return {key: value.strip('"') for key, value in lines}


def npm(copy: DotfileCopy) -> None:
    copy.files[".npmrc"] = _as_npmrc(copy, copy.table(parse_npmrc, _NPM))


def pnpm(copy: DotfileCopy) -> None:
    """Up to version 10 it reads `rc`; later ones read `auth.ini` and `config.yaml`.

    Left to choose, pnpm would find that it cannot link from its store into the workspace, which is
    another mount. It would start a new store there, and refuse the `node_modules` of the old one.
    """
    old, new = copy.table(parse_npmrc, _NPM, "/rc"), copy.table(parse_yaml, _PNPM, ".yaml")
    store = copy.dotfile.store
    if copy.seen_at != copy.dotfile.folder:
        store = f"{copy.seen_at}/store"  # without mounts, the host's takes no new entries
    else:
        chosen = str(new.get("storeDir") or old.get("store-dir") or store)
        store = chosen if chosen.startswith("~/.") or is_within(chosen, copy.home) else store
    copy.bring_certificates(new, "cafile")
    copy.files["config.yaml"] = as_yaml(new | {"storeDir": store})
    copy.files["rc"] = _as_npmrc(copy, old | {"store-dir": json.dumps(store, ensure_ascii=False)})
    copy.files["auth.ini"] = _as_npmrc(copy, copy.table(parse_npmrc, _NPM, ".ini"), ".ini")


def yarn(copy: DotfileCopy) -> None:
    old, new = copy.table(parse_yarnrc, _NPM, ".yarnrc"), copy.table(parse_yaml, _YARN, ".yml")
    for settings, key in ((old, "cafile"), (new, "httpsCaFilePath"), (new, "caFilePath")):
        copy.bring_certificates(settings, key, copy.home)
    copy.files[".yarnrc"] = "".join(
        f'"{key}" {value if value in ("true", "false") else json.dumps(value)}\n'
        for key, value in old.items()
    )
    copy.files[".yarnrc.yml"] = as_yaml(new)


def _as_npmrc(copy: DotfileCopy, settings: Table, *endings: str) -> str:
    copy.bring_certificates(settings, "cafile")
    lines = [f"{key}={value}\n" for key, value in settings.items()]
    for source in copy.sources(*endings):
        for line in re.findall(r"^[ \t]*ca(?:\[\])?[ \t]*=.*", copy.text(source), re.M):
            found = re.findall(CERTIFICATE, line.replace("\\n", "\n"))
            lines += [f"ca[]={json.dumps(each)}\n" for each in found]
    return "".join(lines)
