"""Desks whose commands run in a guest."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
from pathlib import Path

from desk import Desk

ACCEPT = ("--accept-weaker", "virtualization")
LIBRARY = {"backend": "microvm", "accept_weaker": ["virtualization"]}
USERS = ("root", "nobody") if os.getuid() == 0 else ("user",)
# Timeouts within which a case needs its command to get going, with room for emulation.
_LONGER = {("--timeout", "1s"): "5s", ("--timeout", "500ms"): "3s"}
# Flags that a running machine can take with each command, and those worth a machine of their own.
_FOR_EXEC = ("--timeout", "--report")
_MACHINES = {
    (): "plain",
    ("--write", "../other"): "wider",
    ("--read", "/"): "reads-all",
    ("--read", "~"): "reads-home",
    ("--write", "~"): "writes-home",
    ("--read", "~/.ssh"): "reads-keys",
}
# Cases rewrite these. They are there from the start, so that it is a rule that hides them.
_AT_HOME = (".gitconfig", ".ssh/key", ".config/gh/hosts.yml", ".npmrc", ".m2/settings.xml")


def install(prepared, state):
    """Give a state folder the kernel and the proof that `cerco setup microvm` left in another."""
    for name in ("microvm", "proofs"):
        shutil.copytree(prepared / name, state / name, copy_function=_link, dirs_exist_ok=True)


def _link(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy(source, destination)


def put_library_in_guests(replace):
    """Every `Sandbox` is a machine, and short timeouts allow for emulation. Its text is run too."""
    from cerco.api import sync

    def options(*, accept_weaker, real=sync.Options, **given):
        weaker = (*accept_weaker, "virtualization")
        return real(**given | {"backend": "microvm"}, accept_weaker=weaker)

    def run(box, args, *, real=sync.Sandbox.run, **given):
        return real(box, args, **given | {k: 10 * given[k] for k in given.keys() & {"timeout"}})

    replace(sync, "Options", options)
    replace(sync.Sandbox, "run", run)


def qemu_under(pid):
    """A pidfd."""
    pending = [pid]
    for each in pending:
        with contextlib.suppress(FileNotFoundError):
            if Path(f"/proc/{each}/comm").read_text().startswith("qemu"):
                return os.pidfd_open(each)
            lists = Path(f"/proc/{each}/task").glob("*/children")
            pending += [int(child) for path in lists for child in path.read_text().split()]
    raise AssertionError("it has no QEMU")


class MachineDesk(Desk):
    """Each `cerco run` boots a machine."""

    def __init__(self, account, prepared, **options):
        super().__init__(account, "microvm", **options)
        install(prepared, self.state)

    def command(self, *args):
        args = (args[0], *(_LONGER.get(pair, pair[1]) for pair in itertools.pairwise(args)))
        if moved := self.env.get("XDG_STATE_HOME"):
            self._lend_state(Path(moved, "cerco"))
        if args[0] in ("run", "shell", "start"):
            at = 1 + (args[0] == "start")
            args = (*args[:at], *ACCEPT, *args[at:])
        return super().command(*args)

    def _lend_state(self, other):
        if not other.exists():
            other.mkdir(0o700)
            os.chown(other, self.account.uid, self.account.gid)
            for name in ("microvm", "proofs"):
                (other / name).symlink_to(self.state / name)


class SharedDesk(MachineDesk):
    """`cerco run` is `cerco exec` in a machine that outlasts the test, if its flags allow."""

    def __init__(self, account, prepared):
        super().__init__(account, prepared)
        self._booted, self._usual = set(), dict(self.env)
        for name in _AT_HOME:
            self.write(self.home / name, "")

    def __exit__(self, *details):
        for name in self._booted:
            self.cerco("stop", name)
        super().__exit__(*details)

    def command(self, *args):
        args = ("run", "--", "/bin/bash") if args == ("shell",) else args
        if args[0] != "run" or "--" not in args:
            return super().command(*args)
        flags = args[1 : args.index("--")]
        wanted = () if set(flags[::2]) <= set(_FOR_EXEC) else flags
        if (name := _MACHINES.get(wanted)) is None:
            return super().command(*args)
        if name not in self._booted:
            started = self.cerco("start", name, "--backend", "microvm", *wanted, env=self._usual)
            assert started.returncode == 0, started.stderr
            self._booted.add(name)
        return super().command("exec", name, *args[1 + len(wanted) :])

    def tidy(self):
        """As new, but for the two folders themselves, which the machines have mounted."""
        for process in self._processes:
            process.kill()
            process.communicate()
        self._processes.clear()
        self.env = dict(self._usual)
        self.canary = f"canary-{secrets.token_hex(8)}"
        for box in json.loads(self.cerco("ps", "--json").stdout):
            if box["processes"]:
                self.cerco("stop", box["name"])
                self._booted.remove(box["name"])
        self.host("chmod", "-R", "u+rwX", self.ws)
        for path in (*self.ws.iterdir(), *self.sibling.iterdir()):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        self.write("README", "hello\n")
        self.write(self.sibling / "notes.txt", "keep\n")
