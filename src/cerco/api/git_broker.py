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
import select
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from cerco.core.denials import Denial
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor, open_folder, write_all
from cerco.core.host.folders import Host
from cerco.core.host.paths import search_path
from cerco.core.host.text import printable
from cerco.core.host.waiting import is_ready
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.gitconfig import as_variables
from cerco.core.policy.loader.git_keys import GitSettings, Remote, over_http
from cerco.core.policy.network import Network
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.provisions import PIPE_NAME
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
case "${0##*/} $*" in
"git-gpg "*-bsau*) %(gpg)s ;;
"git-gpg "*) exec gpg "$@" ;;
"git-ssh-keygen -Y sign "*) for file; do :; done; %(keygen)s ;;
"git-ssh-keygen "*) exec ssh-keygen "$@" ;;
esac
case " $*" in
%(remotes)s
*) exec ssh "$@" ;;
esac
"""
_FIX = "add git-sign to extends in cerco.toml"
_SERVICES = ("git-upload-pack", "git-receive-pack")
_REQUEST = re.compile(r"git (git\.\w{8}) (gpg|ssh-keygen|git-upload-pack|git-receive-pack) (.*)")
_GIT_OBJECT = re.compile(rb"(tree|object) [0-9a-f]{40,64}\n|certificate version 0\.1\n")
_LARGEST_SIGNED = 1 << 20
_MOST_AT_ONCE = 8
_PATIENCE = 10


class GitBroker:
    def __init__(self, perimeter: Perimeter, host: Host, record: Callable[[Denial], None]) -> None:
        self._perimeter, self._host, self._record = perimeter, host, record
        self._settings = GitSettings(perimeter.workspace, host, Disk())
        self._signs, pushes = (name in perimeter.presets for name in ("git-sign", "git-push"))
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
        self._processes: set[subprocess.Popen[bytes]] = set()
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
            # Without the preset, a key that was made inside still works.
            "gpg": 'for key; do :; done; ask gpg "$key"; exit'
            if self._signs
            else 'gpg "$@" && exit; refused',
            "keygen": 'ask ssh-keygen "$6" < "$file" > "$file.sig"; exit'
            if self._signs
            else 'ssh-keygen "$@" && exit; refused',
        }
        return dict.fromkeys(("git-gpg", "git-ssh-keygen", "git-ssh"), os.fsencode(script))

    def variables(self, env: Mapping[str, str], shared: str) -> dict[str, str]:
        settings = {
            "gpg.program": f"{shared}/git-gpg",
            "gpg.ssh.program": f"{shared}/git-ssh-keygen",
        }
        keys = self._settings.values("user.signingkey")
        if self._signs and keys and (len(set(keys)) == 1 or " " in keys[-1]):
            settings["user.signingkey"] = keys[-1]  # the private home may have no copy of it
        added = as_variables(env, settings)
        if self._over_ssh:
            added |= {"GIT_SSH_COMMAND": shlex.quote(f"{shared}/git-ssh"), "GIT_SSH_VARIANT": "ssh"}
        return added | {"CERCO_GIT_PIPES": env.get("XDG_CACHE_HOME", self._perimeter.cache_path)}

    def with_logins(self, network: Network | None) -> tuple[Network | None, dict[str, str]]:
        """The network with each remote's user name, and the passwords by their variables."""
        if network is None:
            return None, {}
        wanted = over_http(self._remotes)
        logins = {
            each.env: self._login(wanted[each.env])
            for each in network.credentials
            if each.env in wanted
        }
        credentials = tuple(
            each._replace(username=logins[each.env][0]) if each.env in logins else each
            for each in network.credentials
        )
        return network._replace(credentials=credentials), {k: v[1] for k, v in logins.items()}

    def receive(self, line: bytes) -> bool:
        """Returns whether the line was for it."""
        if line == b"git - refused":
            reason = "your signing keys are outside the sandbox"
            self._record(
                Denial(
                    "socket",
                    "connect",
                    "of your key agent",
                    "credentials",
                    True,
                    1,
                    "git",
                    _FIX,
                    reason,
                )
            )
        elif (found := _REQUEST.fullmatch(os.fsdecode(line))) and self._slots.acquire(timeout=1):
            threading.Thread(target=self._serve, args=found.groups(), daemon=True).start()
        return line.startswith(b"git ")

    def close(self) -> None:
        self._is_closed = True
        for process in self._processes.copy():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)

    def _serve(self, name: str, service: str, word: str) -> None:
        try:
            with (
                open_folder(f"{self._perimeter.private_cache}/{name}") as folder,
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
            if (stat.S_ISREG if name == "status" else stat.S_ISFIFO)(
                status.st_mode
            ) and status.st_nlink == 1:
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
        with open(source, "rb", closefd=False) as stream:
            content = stream.read(_LARGEST_SIGNED + 1)
        if len(content) > _LARGEST_SIGNED or not _GIT_OBJECT.match(content):
            raise PolicyError("only git's commits, tags and pushes are signed.")
        with self._signer(service, word) as argv:
            return self._run(argv, output, log, content)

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
        command = (
            [self._program("sh"), "-c", f'{own} "$@"', "ssh"] if own else [self._program("ssh")]
        )
        options = ["-o", "ClearAllForwardings=yes", "-o", "ForwardAgent=no", "-x"]
        port = ["-p", str(remote.port)] if remote.port else []
        argv = [*command, *options, *port, remote.host, f"{service} '{remote.path}'"]
        return self._run(argv, output, log, source)

    @contextlib.contextmanager
    def _signer(self, program: str, asked: str) -> Iterator[list[str]]:
        """Git inside picks among the person's keys, as it knows which of their includes apply."""
        values = self._settings.values
        keys = values("user.signingkey")
        key = asked if asked in keys else keys[-1] if keys else ""
        key = next((each for each in keys if self._expanded(each) == asked), key)
        if program == "gpg":
            named = [program, *values("gpg.program", "gpg.openpgp.program")][-1]
            # Without a key, git would name the committer, whom the agent can choose.
            yield [self._program(named), "--status-fd=2", "-bsa", *(("-u", key) if key else ())]
            return
        if not key:
            raise PolicyError(
                "there is no key to sign with. Set user.signingkey outside the sandbox."
            )
        argv = [self._program([program, *values("gpg.ssh.program")][-1]), "-Y", "sign", "-n", "git"]
        if not key.startswith(("key::", "ssh-")):
            yield [*argv, "-f", self._expanded(key)]
            return
        with tempfile.NamedTemporaryFile("w", dir=self._perimeter.state_folder) as public:
            print(key.removeprefix("key::"), file=public, flush=True)
            yield [*argv, "-f", public.name]

    def _expanded(self, path: str) -> str:
        return self._host.folders.home + path[1:] if path.startswith("~/") else path

    def _run(self, argv: Sequence[str], output: int, log: int, feed: bytes | int) -> int:
        """`feed` is the program's input, or the pipe that it comes from."""
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=log,
            cwd="/",
            env=self._environ(),
            start_new_session=True,
        )
        self._processes.add(process)
        try:
            if isinstance(feed, bytes):
                process.communicate(feed)
            else:
                _relay(feed, process)
            return min(abs(process.wait()), 255)
        finally:
            self._processes.discard(process)

    def _login(self, remote: Remote) -> tuple[str, str]:
        """Git is run outside every repository, so it reads only the person's own config."""
        done = subprocess.run(
            [self._program("git"), "credential", "fill"],
            input=os.fsencode(f"url={remote.url}\n\n"),
            capture_output=True,
            cwd="/",
            env={**self._environ(), "GIT_TERMINAL_PROMPT": "0", "GIT_DIR": os.devnull},
            check=False,
        )
        lines = (line.partition("=") for line in os.fsdecode(done.stdout).splitlines())
        found = {key: value for key, _, value in lines}
        if done.returncode or not found.get("password"):
            raise PolicyError(
                f"the git-push preset needs your log-in for {printable(remote.host)}, and git has "
                "none saved. Set up a credential helper, and push once outside the sandbox."
            )
        return found.get("username", ""), found["password"]

    def _environ(self) -> dict[str, str]:
        """With a PATH on which the agent can put nothing."""
        disk, rules = Disk(), self._perimeter.rules
        places = {each: disk.resolve(each) for each in search_path(self._host.environ)}
        safe = [
            p
            for p, (real, links) in places.items()
            if not any(map(rules.is_writable, (real, *links)))
        ]
        return {**self._host.environ, "PATH": ":".join(safe)}

    def _program(self, name: str) -> str:
        if (found := shutil.which(self._expanded(name), path=self._environ()["PATH"])) and found[
            0
        ] == "/":
            return found
        raise PolicyError(f"{printable(name)} is not installed outside the sandbox.")


def _ssh_words(remote: Remote, service: str) -> str:
    """The end of the command line that git gives ssh."""
    port = f"-p {remote.port} " if remote.port else ""
    return f"{port}{remote.host} {service} '{remote.path}'"


def _relay(source: int, process: "subprocess.Popen[bytes]") -> None:
    """A named pipe that no writer has opened yet reads as ended, but does not poll as that."""
    assert process.stdin is not None
    poll = select.poll()
    poll.register(source, select.POLLIN)
    with contextlib.suppress(BrokenPipeError), process.stdin:
        while process.poll() is None:
            if poll.poll(20):
                if not (chunk := os.read(source, 1 << 16)):
                    return
                write_all(process.stdin.fileno(), chunk)
