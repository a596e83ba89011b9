"""A workspace whose changes this process records.

Most cases need no sandbox: the test itself plays the agent, between a checkpoint and its end.
"""

import contextlib
import importlib
import os
import pkgutil
import pwd
import subprocess
import tempfile
from pathlib import Path

import cerco.undo
from cerco.api.change_tracker import ChangeTracker
from cerco.core.host.disk import Disk
from cerco.core.host.files import remove_tree
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.undo.runs import new_id
from cerco.undo.store import CheckpointStore
from desk import SCRATCH

# Another user may be unable to read the code, so nothing is left to import later.
for module in pkgutil.iter_modules(cerco.undo.__path__):
    importlib.import_module(f"cerco.undo.{module.name}")
for name in ("ctypes", "shlex", "unicodedata", "fnmatch", "cerco.core.git.objects"):
    importlib.import_module(name)


class Site:
    def __init__(self, parent=SCRATCH, user=None):
        self.root = Path(tempfile.mkdtemp(prefix="cerco-test-", dir=parent)).resolve()
        self.ws, self.outside = self.root / "project", self.root / "outside"
        self.host = Host.current({"HOME": str(self.root / "home")})
        self._user = user and pwd.getpwnam(user)
        self._trackers = []
        if self._user:
            os.chown(self.root, self._user.pw_uid, self._user.pw_gid)
            os.setegid(self._user.pw_gid)
            os.seteuid(self._user.pw_uid)
        for folder in (self.ws, self.outside, self.root / "home"):
            folder.mkdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for tracker in self._trackers:
            tracker.abandon()
        if self._user:
            os.seteuid(0)
            os.setegid(0)
        remove_tree(str(self.root))

    @contextlib.contextmanager
    def _as_real_user(self):
        user = os.geteuid()
        os.seteuid(os.getuid())
        try:
            yield
        finally:
            os.seteuid(user)

    @property
    def store(self):
        return CheckpointStore(self.host.state_folder, str(self.ws))

    def write(self, name, content="text\n", mode=None):
        path = self.ws / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if mode is not None:
            path.chmod(mode)
        return path

    def tracker(self, policy="", **flags):
        file = self.root / "policy.toml"
        file.write_text(f"version = 1\n{policy}")
        with self._as_real_user():
            named = str(file) if policy else None
            perimeter = load_perimeter(str(self.ws), named, None, self.host, Disk())
        flags = {"checkpoint": True, "review": False} | flags
        self._trackers.append(ChangeTracker(self.host, perimeter, new_id(), **flags))
        return self._trackers[-1]

    def lose(self, tracker):
        """Let go of a run as a killed process does."""
        tracker._end()
        tracker._marker.release(is_done=False)

    def run(self, action, policy="", **flags):
        """The changes of a checkpointed run in which `action`, or a script, takes place."""
        tracker = self.tracker(policy, **flags)
        self.sh(action) if isinstance(action, str) else action()
        self.lines = [*tracker.notices, *tracker.finish()]
        return tracker.changes()

    def sh(self, script):
        env = {"HOME": self.host.folders.home, "PATH": "/usr/bin:/bin"}
        user = {"user": os.geteuid(), "group": os.getegid()} if self._user else {}
        with self._as_real_user():
            done = subprocess.run(
                ["sh", "-ec", script], cwd=self.ws, env=env, capture_output=True, **user
            )
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()


def review(site, script, policy=""):
    """The script writes the overlay's upper folder, as the kernel would for new names."""
    tracker = site.tracker(policy, checkpoint=False, review=True)
    site.sh(f"cd {tracker.overlay[0]}\n{script}")
    tracker.finish()
    return tracker.changes()
