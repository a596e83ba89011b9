"""Signing commits and reaching the repository's remote for a sandbox, with every key outside.

An ssh or gpg agent's socket would give a command all that the keys can do: log in anywhere, or
decrypt. Instead git is told to run a small script in place of gpg, ssh-keygen and ssh. The script
makes three named pipes in the private cache, and names them on the sandbox's request pipe. The
host then runs the real program on them, with arguments that are all of its own choosing.
"""

import contextlib
import errno
import os
import re
import shlex
import stat
import sys
import threading
import time
from collections.abc import Callable, Mapping

from cerco.api.git_programs import HostPrograms
from cerco.api.git_signatures import KEY_COMMAND, Signatures
from cerco.core.denials import Denial
from cerco.core.git.gitconfig import as_variables
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor, open_folder, write_all
from cerco.core.host.folders import Host
from cerco.core.host.text import printable
from cerco.core.host.waiting import is_ready
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.git_keys import GitRemote, GitSettings, over_http
from cerco.core.policy.network import Credential, Network
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home_lock import reachable
from cerco.core.posix.run_setup import PIPE_NAME
from cerco.errors import PolicyError

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


_SCRIPT = r"""#!/bin/sh
ask() {
    pipes=$(mktemp -d "$CERCO_GIT_PIPES/git.XXXXXXXX") || exit 1
    mkfifo "$pipes/in" "$pipes/out" "$pipes/log" && : > "$pipes/status" || exit 1
    echo "git ${pipes##*/} $*" > "$CERCO_SHARED/%(inbox)s" || exit 1
    exec 3<&0
    cat <&3 > "$pipes/in" 2> /dev/null & feeder=$!
    cat "$pipes/log" >&2 & logger=$!
    cat "$pipes/out"; wait $logger; kill $feeder 2> /dev/null
    read -r status < "$pipes/status"; rm -r "$pipes"
    return "${status:-1}"
}
refused() {
    echo "git - refused" > "$CERCO_SHARED/%(inbox)s"
    echo "cerco: cannot sign: your keys are outside the sandbox. To allow it: %(fix)s" |
        tee "/proc/$PPID/fd/2" >&2 2> /dev/null
    exit 1
}
sign_by_ssh() {
    for file; do :; done
    # Git hands over a literal key in a temporary file, which the host cannot see.
    case ${6##*/} in
    .git_signing_key_tmp*) read -r kind blob _ < "$6"; key="key::$kind $blob" ;;
    *) key=$6 ;;
    esac
    ask ssh-keygen "$key" < "$file" > "$file.sig"
}
own_default_key() {
    named=$(git config --get-all gpg.ssh.defaultKeyCommand | grep -v /git-ssh-key | tail -n 1)
    key=$(eval "$named") && [ "$key" ] && printf '%%s\n' "$key"
}
verify_by_gpg() {
    for word; do signature=$last; last=$word; done
    ring=$(mktemp -d) || exit 1
    trap 'rm -r "$ring"' EXIT
    id=$(gpg --homedir "$ring" --list-packets "$signature" 2> /dev/null < /dev/null |
        sed -n 's/^:signature packet: .* keyid //p' | head -n 1)
    [ "$id" ] && ask gpg-key "$id" < /dev/null | { read -r valid; cat > "$ring/key.gpg"
        [ -z "$valid" ] || echo "trusted-key $valid" > "$ring/gpg.conf"; }
    # A key that the host lacks may have been made inside.
    [ -s "$ring/key.gpg" ] || { gpg "$@"; exit; }
    gpg --homedir "$ring" --quiet --no-default-keyring --keyring "$ring/key.gpg" "$@"
}
case "${0##*/} $*" in
"git-gpg "*-bsau*) %(gpg)s ;;
"git-gpg "*" --verify "*" -") %(verify)s ;;
"git-gpg "*) exec gpg "$@" ;;
"git-ssh-key "*) %(key)s ;;
"git-ssh-keygen -Y sign "*) %(keygen)s ;;
"git-ssh-keygen "*) exec ssh-keygen "$@" ;;
esac
case " $*" in
%(remotes)s
*) exec ssh "$@" ;;
esac
"""
_WITH_PRESET = {
    "gpg": 'for key; do :; done; ask gpg "$key"; exit',
    "verify": 'verify_by_gpg "$@"; exit',
    "key": "ask ssh-key - < /dev/null; exit",
    "keygen": 'sign_by_ssh "$@"; exit',
}
# A key that was made inside still works.
_WITHOUT_PRESET = {
    "gpg": 'gpg "$@" && exit; refused',
    "verify": 'exec gpg "$@"',
    "key": "own_default_key && exit; refused",
    "keygen": 'ssh-keygen "$@" && exit; refused',
}
_SCRIPT_NAMES = ("git-gpg", "git-ssh-key", "git-ssh-keygen", "git-ssh")
_FIX = "add git-sign to extends in cerco.toml"
_SERVICES = ("git-upload-pack", "git-receive-pack")
_REQUEST = re.compile(
    r"git (git\.\w{8}) (gpg|gpg-key|ssh-key|ssh-keygen|git-upload-pack|git-receive-pack) (.*)"
)
_GIT_OBJECT = re.compile(rb"(tree|object) [0-9a-f]{40,64}\n|certificate version 0\.1\n")
_LARGEST_SIGNED = 1 << 20
_MOST_AT_ONCE = 8
_PATIENCE = 10


class GitBroker:
    """Provides the script and git's settings for it, and serves each request that it makes."""

    def __init__(self, perimeter: Perimeter, host: Host, record: Callable[[Denial], None]) -> None:
        self._perimeter, self._host, self._record = perimeter, host, record
        self._settings = GitSettings(perimeter.workspace, host, Disk())
        self._signs = "git-sign" in perimeter.presets
        pushes = "git-push" in perimeter.presets
        self._remotes = self._settings.own_remotes() if pushes else []
        if pushes and not self._remotes:
            raise PolicyError(
                "the git-push preset found no remote of yours: `origin` is missing, is a folder, "
                "or was set in a sandbox. Name one outside it: git config --add cerco.push URL"
            )
        self._over_ssh = [each for each in self._remotes if each.scheme == "ssh"]
        if perimeter.ceiling and (self._signs or self._over_ssh):
            raise PolicyError(
                f"{perimeter.ceiling.file} limits this machine, so nothing may use your keys for a "
                "sandbox. Remove git-sign and git-push from extends, or use a remote over HTTPS."
            )
        self._slots = threading.BoundedSemaphore(_MOST_AT_ONCE)
        self._programs = HostPrograms(perimeter.rules, host)
        self._signatures = Signatures(perimeter, self._settings, self._programs)
        self._ssh_lists = self._signatures.ssh_lists() if self._signs else {}
        self._is_closed = False

    def files(self) -> dict[str, bytes]:
        remotes = [
            f"*{shlex.quote(f' {_ssh_words(remote, service)}')}) ask {service} {number} ;;"
            for number, remote in enumerate(self._over_ssh)
            for service in _SERVICES
        ]
        script = _SCRIPT % {
            "inbox": PIPE_NAME,
            "fix": _FIX,
            "remotes": "\n".join(remotes),
            **(_WITH_PRESET if self._signs else _WITHOUT_PRESET),
        }
        copies = {name: each for name, each in self._ssh_lists.items() if isinstance(each, bytes)}
        return dict.fromkeys(_SCRIPT_NAMES, os.fsencode(script)) | copies

    def variables(self, env: Mapping[str, str], shared: str) -> dict[str, str]:
        settings = {
            "gpg.program": f"{shared}/git-gpg",
            "gpg.ssh.program": f"{shared}/git-ssh-keygen",
        }
        if self._settings.values(KEY_COMMAND):
            settings[KEY_COMMAND] = shlex.quote(f"{shared}/git-ssh-key")
        if self._signs and (key := self._signatures.signing_key()):
            settings["user.signingkey"] = key
        for name, each in self._ssh_lists.items():
            settings[name] = each if isinstance(each, str) else f"{shared}/{name}"
        added = as_variables(env, settings)
        if self._over_ssh:
            added |= {"GIT_SSH_COMMAND": shlex.quote(f"{shared}/git-ssh"), "GIT_SSH_VARIANT": "ssh"}
        return added | {"CERCO_GIT_PIPES": env.get("XDG_CACHE_HOME", self._perimeter.cache_path)}

    def with_logins(self, network: Network | None) -> tuple[Network | None, dict[str, str]]:
        """The network with each remote's user name, and the passwords by their variables."""
        if network is None:
            return None, {}
        wanted = over_http(self._remotes)
        credentials, passwords = [], {}
        for each in network.credentials:
            if each.env in wanted:
                credential, passwords[each.env] = self._with_login(each, wanted[each.env])
                credentials.append(credential)
            else:
                credentials.append(each)
        return network._replace(credentials=tuple(credentials)), passwords

    def receive(self, line: bytes) -> bool:
        """Takes one untrusted line from inside. Returns False if it is not from the script."""
        if line == b"git - refused":
            self._refuse_signing("your signing keys are outside the sandbox", _FIX)
        elif (found := _REQUEST.fullmatch(os.fsdecode(line))) and self._slots.acquire(timeout=1):
            threading.Thread(target=self._serve, args=found.groups(), daemon=True).start()
        return line.startswith(b"git ")

    def _refuse_signing(self, reason: str, fix: str | None) -> None:
        target = "of your key agent"
        self._record(
            Denial("socket", "connect", target, "credentials", True, 1, "git", fix, reason)
        )

    def close(self) -> None:
        self._is_closed = True
        self._programs.close()

    def _serve(self, name: str, service: str, word: str) -> None:
        try:
            with (
                reachable(self._perimeter.kept_folder, self._perimeter.private_cache) as cache,
                open_folder(f"{cache}/{name}") as folder,
                contextlib.ExitStack() as stack,
            ):
                source, output, log, status = (
                    stack.enter_context(self._open(folder, each))
                    for each in ("in", "out", "log", "status")
                )
                try:
                    code = self._perform(service, word, source, output, log)
                except PolicyError as error:
                    code = 1
                    write_all(log, f"cerco: {error}\n".encode())
                    if service == "gpg":  # an older git drops what that program prints
                        self._refuse_signing(str(error).rstrip("."), None)
                write_all(status, b"%d\n" % code)
        except OSError:
            return  # the command has gone, or made something other than its pipes
        finally:
            self._slots.release()

    def _open(self, folder: int, name: str) -> Descriptor:
        """A pipe can be opened for writing only once the script is reading it."""
        flags = (os.O_RDONLY if name == "in" else os.O_WRONLY) | os.O_NOFOLLOW | os.O_NONBLOCK
        for _ in range(_PATIENCE * 200):
            try:
                fd = os.open(name, flags, dir_fd=folder)
            except OSError as error:
                if error.errno != errno.ENXIO or self._is_closed:
                    raise
                time.sleep(0.005)
                continue
            status = os.fstat(fd)
            is_right_kind = stat.S_ISREG if name == "status" else stat.S_ISFIFO
            if is_right_kind(status.st_mode) and status.st_nlink == 1:
                os.set_blocking(fd, True)
                return Descriptor(fd)
            os.close(fd)
            break
        raise OSError(errno.EINVAL, "not the script's pipe")

    def _perform(self, service: str, word: str, source: int, output: int, log: int) -> int:
        is_ready(source, _PATIENCE if service not in _SERVICES else 0)
        if service in _SERVICES:
            return self._connect(service, word, source, output, log)
        if not self._signs:
            raise PolicyError(f"signing is not allowed. To allow it: {_FIX}")
        if service == "ssh-key":
            write_all(output, f"{self._signatures.default_key()}\n".encode())
            return 0
        if service == "gpg-key":
            write_all(output, self._signatures.gpg_public_key(word))
            return 0
        with open(source, "rb", closefd=False) as stream:
            content = stream.read(_LARGEST_SIGNED + 1)
        if len(content) > _LARGEST_SIGNED or not _GIT_OBJECT.match(content):
            raise PolicyError("only git's commits, tags and pushes are signed.")
        with self._signatures.signer(service, word) as argv:
            return self._programs.run(argv, output, log, content)

    def _connect(self, service: str, word: str, source: int, output: int, log: int) -> int:
        remotes = {str(number): each for number, each in enumerate(self._over_ssh)}
        if (remote := remotes.get(word)) is None:
            raise PolicyError("that is not this repository's remote.")
        endpoint = f"{remote.host.rpartition('@')[2]}:{remote.port or 22}"
        with contextlib.suppress(ValueError):  # it is an alias of ssh's, which no rule can name
            if decide(self._perimeter, Access("connect", endpoint)).rule == "network.deny":
                raise PolicyError(f"the policy denies {printable(endpoint)}.")
        configured = ["", *self._settings.values("core.sshcommand")][-1]
        own = self._host.environ.get("GIT_SSH_COMMAND") or configured
        self._programs.check_command(own)
        find = self._programs.find
        command = [find("sh"), "-c", f'{own} "$@"', "ssh"] if own else [find("ssh")]
        options = ["-o", "ClearAllForwardings=yes", "-o", "ForwardAgent=no", "-x"]
        port = ["-p", str(remote.port)] if remote.port else []
        argv = [*command, *options, *port, remote.host, f"{service} '{remote.path}'"]
        return self._programs.run(argv, output, log, source)

    def _with_login(self, credential: Credential, remote: GitRemote) -> tuple[Credential, str]:
        """Asks git for the log-in. It runs in no repository, so reads only the person's config."""
        variables = {"GIT_TERMINAL_PROMPT": "0", "GIT_DIR": os.devnull}
        if not remote.is_pushed_to:
            # A fetch may well need no log-in, so the person is not asked for one at each start.
            variables |= {"GIT_ASKPASS": "", "GCM_INTERACTIVE": "never"}
        argv = [self._programs.find("git"), "credential", "fill"]
        printed = self._programs.output(argv, os.fsencode(f"url={remote.url}\n\n"), **variables)
        lines = (line.partition("=") for line in os.fsdecode(printed).splitlines())
        found = {key: value for key, _, value in lines}
        if found.get("password"):
            return credential._replace(username=found.get("username", "")), found["password"]
        if remote.is_pushed_to:
            raise PolicyError(
                f"the git-push preset needs your log-in for {printable(remote.host)}, and git has "
                "none saved. Set up a credential helper, and push once outside the sandbox."
            )
        # Only a credential keeps the proxy to this repository's requests, where allowing the host
        # would open all of it. So the credential stays, as a header that means nothing.
        return credential._replace(header="X-Anonymous", username=None), "1"


def _ssh_words(remote: GitRemote, service: str) -> str:
    """The end of the command line that git gives ssh."""
    port = f"-p {remote.port} " if remote.port else ""
    return f"{port}{remote.host} {service} '{remote.path}'"
