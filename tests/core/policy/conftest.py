"""`lab`: a desk on which policies are loaded in this process, with no sandbox."""

import contextlib
import os

import pytest

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host, UserFolders
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.policy_file import read_policy_file
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.trust import TrustStore
from cerco.core.policy.loader.workspace import resolve_workspace
from cerco.core.policy.loader.written_rules import resolve_written
from cerco.core.policy.model import Policy, parse, source_of
from cerco.core.policy.settings import Settings, Source
from desk import Account, Desk


class Lab(Desk):
    @property
    def user(self):
        folders = UserFolders.of(str(self.home), self.env)
        return Host(self.env, folders, (folders, UserFolders.of(str(self.home), {})))

    def load(self, policy=None, **flags):
        """The perimeter. `policy` is a path or a Policy, and `flags` are fields of Settings."""
        if policy is not None:
            policy = source_of(policy) if isinstance(policy, Policy) else str(policy)
        disk, source = Disk(), Source("the command line", Settings(**flags))
        workspace = resolve_workspace(str(self.ws), self.user, disk)
        return load_perimeter(workspace, policy, source, self.user, disk)

    def decide(self, perimeter, operation, path):
        path = os.path.realpath(self.ws / str(path).replace("~", str(self.home)))
        return decide(perimeter, Access(operation, path, on_host=True))

    def access(self, path, policy=None, **flags):
        """The most that may be done to a path: write, read or deny."""
        perimeter = self.load(policy, **flags)
        allowed = [op for op in ("write", "read") if self.decide(perimeter, op, path).allowed]
        return [*allowed, "deny"][0]

    def trust(self, file="cerco.toml"):
        disk, source = Disk(), parse(read_policy_file(str(self.ws / file)))
        rules = resolve_written(source, str(self.ws), str(self.home), disk).rules
        TrustStore(str(self.ws), self.user, disk).record(source, rules)

    def user_config(self, text):
        return self.write(self.home / ".config/cerco/cerco.toml", text)


@pytest.fixture
def lab():
    with Lab(Account(os.getuid(), os.getgid(), "", "")) as lab, contextlib.chdir(lab.ws):
        yield lab
