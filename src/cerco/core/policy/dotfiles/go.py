"""What `go env -w` has saved."""

import re

from cerco.core.policy.dotfiles.copying import Copy, Table

_ALLOWED = """
    GOPROXY GOSUMDB GONOPROXY GONOSUMDB GOPRIVATE GOINSECURE GOVCS GOFLAGS GOTOOLCHAIN GOEXPERIMENT
    GO111MODULE GOOS GOARCH GOAMD64 GOARM GOARM64 CGO_ENABLED CC CXX
"""


def go(copy: Copy) -> None:
    settings = copy.table(_parse, _ALLOWED)
    copy.files["env"] = "".join(f"{name}={value}\n" for name, value in settings.items())


def _parse(text: str) -> Table:
    return {name: value.strip() for name, value in re.findall(r"^(\w+)=(.*)", text, re.M)}
