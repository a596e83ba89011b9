"""Every key of srt's settings, as of 0.0.84, and what an import does with it."""

from cerco.interchange.keys import NOT_A_RULE, PORT, STRINGS, Key, Keys

_TEXT = Key(str, NOT_A_RULE)
_OWN_CA = "Cerco ends TLS only for hosts with a credential, and with a CA of its own"
_DEFAULTS = ("deny", "allow")
_OF_A_FILTER = "it serves only filterRequest"
_SIGNING = "Cerco does not sign AWS requests"

_CREDENTIAL = {
    "mode": Key(("deny", "mask"), required=True),
    "extract": Key(str),
    "onExtractNoMatch": Key(("warn", "deny", "error")),
    "decode": Key(("jwt",)),
    "maskClaims": Key(STRINGS),
    "injectHosts": Key(STRINGS),
}

SRT_KEYS = Keys(
    {
        "$schema": _TEXT,
        "default": Key(
            _DEFAULTS, loss="Cerco's limits on services and signals still hold", harmless="deny"
        ),
        "filesystem.default": Key(_DEFAULTS),
        "filesystem.disabled": Key(bool),
        "filesystem.denyRead": Key(list),
        "filesystem.allowRead": Key(list),
        "filesystem.allowWrite": Key(list),
        "filesystem.denyWrite": Key(list),
        "filesystem.allowGitConfig": Key(bool),
        "mandatoryDenySearchDepth": Key(range(1, 11)),
        "network.default": Key(("deny",)),
        **{
            f"network.{verb}{access}": Key(list)
            for verb in ("allow", "ask", "deny")
            for access in ("Read", "Write")
        },
        "network.ruleCallbacks": Key(object, NOT_A_RULE),
        "network.allowPlaintextHeaderSet": Key(bool, _OF_A_FILTER),
        "network.ambiguousRequestTarget": Key(("refuse", "asSpelled", "normalize"), _OF_A_FILTER),
        "network.stripResponseHeaders": Key(STRINGS),
        "network.refuseOpaqueTunnels": Key(bool),
        "network.requireHostMatch": Key(bool, "Cerco checks the names that it can see"),
        "network.allowLocalPorts": Key([int]),
        "network.allowedDomains": Key(STRINGS),
        "network.deniedDomains": Key(STRINGS),
        "network.deniedDomainReasons": Key(dict, NOT_A_RULE),
        "network.deniedResolvedAddresses": Key(STRINGS),
        "network.strictAllowlist": Key(bool, "Cerco always refuses what no rule allows"),
        "network.allowUnixSockets": Key(STRINGS),
        "network.allowAllUnixSockets": Key(
            bool, loss="Cerco opens only the sockets listed in network.sockets", harmless=False
        ),
        "network.allowLocalBinding": Key(bool),
        "network.allowMachLookup": Key(STRINGS),
        "network.httpProxyPort": Key(PORT),
        "network.socksProxyPort": Key(PORT),
        "network.filterRequest": Key(object),
        "network.mitmProxy.socketPath": Key(str),
        "network.mitmProxy.domains": Key(STRINGS),
        "network.parentProxy.http": Key(str),
        "network.parentProxy.https": Key(str),
        "network.parentProxy.noProxy": Key(str, "Cerco reads NO_PROXY on the host"),
        "network.tlsTerminate.caCertPath": Key(str, _OWN_CA),
        "network.tlsTerminate.maxTunnels": Key(int, NOT_A_RULE),
        "network.tlsTerminate.handshakeTimeoutMs": Key(int, NOT_A_RULE),
        "network.tlsTerminate.caKeyPath": _TEXT,
        "network.tlsTerminate.excludeDomains": Key(STRINGS, _OWN_CA),
        "network.tlsTerminate.extraCaCertPaths": Key(STRINGS, "name CAs in SSL_CERT_FILE instead"),
        "credentials.files[].path": Key(str, required=True),
        "credentials.files[].maskDuplicates": Key(bool),
        **{f"credentials.files[].{name}": key for name, key in _CREDENTIAL.items()},
        "credentials.envVars[].name": Key(str, required=True),
        **{f"credentials.envVars[].{name}": key for name, key in _CREDENTIAL.items()},
        "credentials.allowPlaintextInject": Key(
            bool, loss="Cerco sends a secret without TLS only to loopback", harmless=False
        ),
        "credentials.awsPairs[].accessKeyIdVar": Key(str),
        "credentials.awsPairs[].secretAccessKeyVar": Key(str),
        "credentials.awsPairs[].sessionTokenVar": Key(str),
        **{
            f"credentials.sigv4.{name}": Key(("deny", "passthrough"), _SIGNING)
            for name in ("streaming", "presigned", "sigv4a")
        },
        "enableWeakerNetworkIsolation": Key(bool),
        "enableWeakerNestedSandbox": Key(bool, "Cerco picks a backend that works in a container"),
        "allowNestedUserNamespaces": Key(
            bool, loss="Cerco lets no command make a user namespace", harmless=False
        ),
        "allowAppleEvents": Key(bool, loss="Cerco lets no Apple Events out", harmless=False),
        "allowPty": Key(bool, "Cerco always lets a command make terminals of its own"),
        "git.safeDirectories": Key(STRINGS, NOT_A_RULE),
        "ignoreViolations": Key(dict, NOT_A_RULE),
        "ripgrep.command": _TEXT,
        "ripgrep.args": Key(STRINGS, NOT_A_RULE),
        "ripgrep.argv0": _TEXT,
        "seccomp.applyPath": _TEXT,
        "seccomp.argv0": _TEXT,
        "bwrapPath": _TEXT,
        "socatPath": _TEXT,
        "javaAgentJarPath": _TEXT,
        "windows.backend": Key(("mxc", "srt-win"), NOT_A_RULE),
        "windows.sandboxUser": _TEXT,
        "windows.sublayerGuid": _TEXT,
        "windows.wfpSublayerGuid": _TEXT,
        "windows.proxyPortRange": Key([int], NOT_A_RULE),
        "windows.srtWin.path": _TEXT,
    }
)
