"""Every key of srt's settings, as of 0.0.84, and what an import does with it."""

from cerco.interchange.keys import NOT_A_RULE, PORT, STRINGS, ForeignKey, ForeignKeys

_TEXT = ForeignKey(str, NOT_A_RULE)
_OWN_CA = "Cerco ends TLS only for hosts with a credential, and with a CA of its own"
_DEFAULTS = ("deny", "allow")
_OF_A_FILTER = "it serves only filterRequest"
_SIGNING = "Cerco does not sign AWS requests"

_CREDENTIAL = {
    "mode": ForeignKey(("deny", "mask"), required=True),
    "extract": ForeignKey(str),
    "onExtractNoMatch": ForeignKey(("warn", "deny", "error")),
    "decode": ForeignKey(("jwt",)),
    "maskClaims": ForeignKey(STRINGS),
    "injectHosts": ForeignKey(STRINGS),
}

SRT_KEYS = ForeignKeys(
    {
        "$schema": _TEXT,
        "default": ForeignKey(
            _DEFAULTS, loss="Cerco's limits on services and signals still hold", harmless="deny"
        ),
        "filesystem.default": ForeignKey(_DEFAULTS),
        "filesystem.disabled": ForeignKey(bool),
        "filesystem.denyRead": ForeignKey(list),
        "filesystem.allowRead": ForeignKey(list),
        "filesystem.allowWrite": ForeignKey(list),
        "filesystem.denyWrite": ForeignKey(list),
        "filesystem.allowGitConfig": ForeignKey(bool),
        "mandatoryDenySearchDepth": ForeignKey(range(1, 11)),
        "network.default": ForeignKey(("deny",)),
        **{
            f"network.{verb}{access}": ForeignKey(list)
            for verb in ("allow", "ask", "deny")
            for access in ("Read", "Write")
        },
        "network.ruleCallbacks": ForeignKey(object, NOT_A_RULE),
        "network.allowPlaintextHeaderSet": ForeignKey(bool, _OF_A_FILTER),
        "network.ambiguousRequestTarget": ForeignKey(
            ("refuse", "asSpelled", "normalize"), _OF_A_FILTER
        ),
        "network.stripResponseHeaders": ForeignKey(STRINGS),
        "network.refuseOpaqueTunnels": ForeignKey(bool),
        "network.requireHostMatch": ForeignKey(bool, "Cerco checks the names that it can see"),
        "network.allowLocalPorts": ForeignKey([int]),
        "network.allowedDomains": ForeignKey(STRINGS),
        "network.deniedDomains": ForeignKey(STRINGS),
        "network.deniedDomainReasons": ForeignKey(dict, NOT_A_RULE),
        "network.deniedResolvedAddresses": ForeignKey(STRINGS),
        "network.strictAllowlist": ForeignKey(bool, "Cerco always refuses what no rule allows"),
        "network.allowUnixSockets": ForeignKey(STRINGS),
        "network.allowAllUnixSockets": ForeignKey(
            bool, loss="Cerco opens only the sockets listed in network.sockets", harmless=False
        ),
        "network.allowLocalBinding": ForeignKey(bool),
        "network.allowMachLookup": ForeignKey(STRINGS),
        "network.httpProxyPort": ForeignKey(PORT),
        "network.socksProxyPort": ForeignKey(PORT),
        "network.filterRequest": ForeignKey(object),
        "network.mitmProxy.socketPath": ForeignKey(str),
        "network.mitmProxy.domains": ForeignKey(STRINGS),
        "network.parentProxy.http": ForeignKey(str),
        "network.parentProxy.https": ForeignKey(str),
        "network.parentProxy.noProxy": ForeignKey(str, "Cerco reads NO_PROXY on the host"),
        "network.tlsTerminate.caCertPath": ForeignKey(str, _OWN_CA),
        "network.tlsTerminate.maxTunnels": ForeignKey(int, NOT_A_RULE),
        "network.tlsTerminate.handshakeTimeoutMs": ForeignKey(int, NOT_A_RULE),
        "network.tlsTerminate.caKeyPath": _TEXT,
        "network.tlsTerminate.excludeDomains": ForeignKey(STRINGS, _OWN_CA),
        "network.tlsTerminate.extraCaCertPaths": ForeignKey(
            STRINGS, "name CAs in SSL_CERT_FILE instead"
        ),
        "credentials.files[].path": ForeignKey(str, required=True),
        "credentials.files[].maskDuplicates": ForeignKey(bool),
        **{f"credentials.files[].{name}": key for name, key in _CREDENTIAL.items()},
        "credentials.envVars[].name": ForeignKey(str, required=True),
        **{f"credentials.envVars[].{name}": key for name, key in _CREDENTIAL.items()},
        "credentials.allowPlaintextInject": ForeignKey(
            bool, loss="Cerco sends a secret without TLS only to loopback", harmless=False
        ),
        "credentials.awsPairs[].accessKeyIdVar": ForeignKey(str),
        "credentials.awsPairs[].secretAccessKeyVar": ForeignKey(str),
        "credentials.awsPairs[].sessionTokenVar": ForeignKey(str),
        **{
            f"credentials.sigv4.{name}": ForeignKey(("deny", "passthrough"), _SIGNING)
            for name in ("streaming", "presigned", "sigv4a")
        },
        "enableWeakerNetworkIsolation": ForeignKey(bool),
        "enableWeakerNestedSandbox": ForeignKey(
            bool, "Cerco picks a backend that works in a container"
        ),
        "allowNestedUserNamespaces": ForeignKey(
            bool, loss="Cerco lets no command make a user namespace", harmless=False
        ),
        "allowAppleEvents": ForeignKey(bool, loss="Cerco lets no Apple Events out", harmless=False),
        "allowPty": ForeignKey(bool, "Cerco always lets a command make terminals of its own"),
        "git.safeDirectories": ForeignKey(STRINGS, NOT_A_RULE),
        "ignoreViolations": ForeignKey(dict, NOT_A_RULE),
        "ripgrep.command": _TEXT,
        "ripgrep.args": ForeignKey(STRINGS, NOT_A_RULE),
        "ripgrep.argv0": _TEXT,
        "seccomp.applyPath": _TEXT,
        "seccomp.argv0": _TEXT,
        "bwrapPath": _TEXT,
        "socatPath": _TEXT,
        "javaAgentJarPath": _TEXT,
        "windows.backend": ForeignKey(("mxc", "srt-win"), NOT_A_RULE),
        "windows.sandboxUser": _TEXT,
        "windows.sublayerGuid": _TEXT,
        "windows.wfpSublayerGuid": _TEXT,
        "windows.proxyPortRange": ForeignKey([int], NOT_A_RULE),
        "windows.srtWin.path": _TEXT,
    }
)
