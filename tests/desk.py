"""A scratch home and workspace, and ways to run the real `cerco` command there."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from cerco.core.host import locks

PATIENCE = int(os.environ.get("CERCO_TEST_PATIENCE", 30))  # seconds
# Not /tmp: the sandbox has its own, so a folder there would be hidden whatever the policy.
SCRATCH = "/var/tmp"
# Starting a guest with KVM can bring a nested machine down, so no test does unless asked.
KVM = "1" if os.environ.get("CERCO_TEST_KVM") == "1" else "0"
LIBRARIES = (
    "prompt_toolkit*",
    "wcwidth",
    "msgspec",
    "h11",
    "dns",
    "idna",
    "tomlkit",
    "yaml",
    "cryptography",
    "_cffi_backend*",
)


class Account(NamedTuple):
    """Who runs Cerco, and the Python and launcher that they can read."""

    uid: int
    gid: int
    python: str
    launcher: str


def is_in_sample(test, one_in):
    return zlib.crc32(test.name.encode()) % one_in == 0


def wait_until(condition, seconds=None):
    deadline = time.monotonic() + (PATIENCE if seconds is None else seconds)
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def matches(folder, pattern):
    """For a tree that is changing: `Path.glob` raises if a folder goes while it looks."""
    names = glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)
    return [Path(folder, name) for name in names]


def is_locked(path):
    """Whether a process holds this file's lock: a sign of life that needs no PID."""
    with open(path) as file:
        try:
            locks.flock(file, locks.LOCK_EX | locks.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def unobserved():
    """Options that start a program as a container would that holds the only seccomp listener.

    A sandbox's writes then wait for nobody, and so go on while Cerco is stopped.
    """
    from cerco.core.linux import seccomp
    from cerco.core.linux.init import kernel

    program = seccomp.compile_filter(
        (seccomp.SyscallRule("", "acct"),), os.uname().machine, notify=True
    )

    def take_the_listener():
        kernel.prctl(kernel.PR_SET_NO_NEW_PRIVS, 1)
        os.set_inheritable(kernel.load_listened_seccomp(program), True)

    return {"preexec_fn": take_the_listener, "close_fds": False}


class Desk:
    def __init__(self, account, backend=None, parent=SCRATCH):
        self.account, self.backend = account, backend
        self.root = Path(tempfile.mkdtemp(prefix="cerco-test-", dir=parent)).resolve()
        self.home = self.root / "home"
        self.ws = self.home / "code" / "project"
        self.sibling = self.home / "code" / "other"
        self.state = self.home / ".local/state/cerco"
        self.canary = "canary-" + secrets.token_hex(8)
        self.env = {
            "HOME": str(self.home),
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "CERCO_KVM": KVM,
            "CERCO_NOTIFY": "off",
        }
        self.env |= {name: os.environ[name] for name in ("CERCO_BWRAP",) if name in os.environ}
        self._processes, self._becoming, self._etc = [], [], self.root / "subordinate-ids"
        self.write(self.ws / "README", "hello\n")
        self.write(self.sibling / "notes.txt", "keep\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        subprocess.run(["chmod", "-R", "u+rwX", self.root], capture_output=True)
        shutil.rmtree(self.root, ignore_errors=True)

    def write(self, path, content=None):
        """Write a file, by default holding the canary. A relative path is in the workspace."""
        path = self.ws / path
        path.parent.mkdir(parents=True, exist_ok=True)
        content = self.canary if content is None else content
        path.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
        return path

    def give_subordinate_ids(self, line="{uid}:1900000000:65536", wrapper=()):
        """From now on another account's programs see this in /etc/subuid and /etc/subgid, in a
        mount namespace of their own. `wrapper` runs before that, as root."""
        for name in ("subuid", "subgid"):
            self.write(self._etc / name, line.format(uid=self.account.uid) + "\n")
        overlay = f'mount -t overlay -o lowerdir={self._etc}:/etc overlay /etc && exec "$@"'
        user = (f"--reuid={self.account.uid}", f"--regid={self.account.gid}", "--clear-groups")
        self._becoming = [*wrapper, "unshare", "-m", "sh", "-c", overlay, "sh", "setpriv", *user]

    def start(self, argv, **options):
        """Start a program on the host as the account, which is given everything on the desk."""
        if self.account.uid != os.getuid():
            owner = f"{self.account.uid}:{self.account.gid}"
            given = [each for each in self.root.iterdir() if each != self._etc]
            subprocess.run(
                ["chown", "-hR", f"--from={os.getuid()}", owner, *given], capture_output=True
            )
            os.chown(self.root, self.account.uid, self.account.gid)
            if self._becoming:
                argv = [*self._becoming, *argv]
            else:
                options |= {"user": self.account.uid, "group": self.account.gid, "extra_groups": []}
        pipe = subprocess.PIPE
        defaults = {"cwd": self.ws, "env": self.env, "stdin": pipe, "stdout": pipe, "stderr": pipe}
        defaults |= {"encoding": "utf-8", "errors": "surrogateescape", "start_new_session": True}
        self._processes.append(subprocess.Popen(argv, **(defaults | options)))
        return self._processes[-1]

    def host(self, *argv, input=None, **options):
        """Run a program on the host, to its end."""
        process = self.start(argv, **options)
        stdout, stderr = process.communicate(input, PATIENCE)
        self._processes.remove(process)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def command(self, *args):
        """The argv of `cerco ARGS`, with this desk's backend."""
        if self.backend and args[:1] in (("run",), ("shell",)):
            args = (args[0], "--backend", self.backend, *args[1:])
        return [self.account.python, "-I", self.account.launcher, *args]

    @property
    def showing_cerco(self):
        """The flags with which `command` also works inside a sandbox."""
        return ("--read", os.path.dirname(self.account.launcher))

    def cerco(self, *args, **options):
        result = self.host(*self.command(*args), **options)
        assert "cerco/cli/__init__.py" not in (result.stderr or ""), result.stderr
        return result

    def sh(self, script, *flags, **options):
        """Run a script inside, with proof that it started."""
        script = "echo started-$((6 * 7))\n" + textwrap.dedent(script)
        result = self.cerco("run", *flags, "--", "sh", "-c", script, **options)
        assert result.stdout.startswith("started-42\n"), result.stderr
        result.stdout = result.stdout.removeprefix("started-42\n")
        return result

    def python(self, code, *flags, **options):
        self.write("job.py", code)
        return self.sh("exec /usr/bin/python3 job.py", *flags, **options)

    def background(self, script, *flags, **options):
        """Start a script inside, and return once it is running."""
        script = "echo started\n" + textwrap.dedent(script)
        process = self.start(self.command("run", *flags, "--", "sh", "-c", script), **options)
        assert process.stdout.readline() == "started\n", process.communicate()[1]
        return process

    def git(self, *args, **options):
        result = self.host("git", *args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def in_open_home(self, name):
        """Where the host has this entry of the private home while a sandbox is open."""
        (path,) = self.kept_in_homes(name)
        top = next(each for each in path.parents if each.parent.parent.name == "homes")
        return top.with_suffix("") / path.relative_to(top)

    def kept_in_homes(self, name):
        """Wherever the private homes have this entry now, as far as this process can look."""
        patterns = ("homes/*/home-linked*", "homes/*/private*/in/home")
        return [path for each in patterns for path in matches(self.state, f"{each}/{name}")]

    def make_repository(self):
        self.write(self.home / ".gitconfig", "[user]\nname = Dev\nemail = dev@example.com\n")
        self.git("init", "-qb", "main")
        self.git("add", "README")
        self.git("commit", "-qm", "first")

    @contextlib.contextmanager
    def as_this_process(self):
        """Give this process the desk's environment, to use the library directly."""
        saved = dict(os.environ)
        os.environ.clear()
        os.environ.update(self.env)
        try:
            with contextlib.chdir(self.ws):
                yield self
        finally:
            os.environ.clear()
            os.environ.update(saved)
