"""`bench`: a desk on which files are imported, and their policies loaded, in this process."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest

from cerco import Policy
from cerco.core.host.disk import Disk
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.model import source_of
from cerco.interchange.importing import import_policy
from cerco.interchange.mxc.exporter import export_policy
from cerco.interchange.places import ForeignPaths
from core.policy.conftest import Lab
from desk import Account


class Converted(NamedTuple):
    text: str
    policy: Policy
    losses: str
    notes: str

    def __getitem__(self, key):
        section, name = key.split(".")
        return self.policy.to_dict().get(section, {}).get(name)


class Bench(Lab):
    def convert(self, source, named=None, workspace=None):
        content = source if isinstance(source, bytes) else json.dumps(source).encode()
        places = ForeignPaths(workspace or str(self.ws), self.user, Disk())
        text, findings = import_policy("source.json", content, places, named)
        policy = Policy.load(self.write(self.root / "imported.toml", text.encode()))
        losses, notes = ("\n".join(each.lines()) for each in (findings.losses, findings.notes))
        return Converted(text, policy, losses, notes)

    def mxc(self, **sections):
        return self.convert({"version": "1.0.0", "process": {"commandLine": "true"}, **sections})

    def srt(self, **sections):
        return self.convert(sections, "srt")

    def export(self, **sections):
        policy = Policy(**sections)
        written = [source_of(policy).settings]
        config, findings = export_policy(self.load(policy), written, "true", self.user, Disk())
        return config, "\n".join(findings.losses.lines())

    def levels(self, policy, *paths):
        """The most that may be done to each path."""
        perimeter = self.load(policy)
        allowed = (
            [op for op in ("write", "read") if self.decide(perimeter, op, path).allowed]
            for path in paths
        )
        return [[*each, "deny"][0] for each in allowed]

    def reachable(self, policy, *targets):
        """Those that the policy allows. Nothing is dialled."""
        perimeter = self.load(policy)
        return [each for each in targets if decide(perimeter, Access("connect", each)).allowed]


@pytest.fixture
def bench():
    with Bench(Account(os.getuid(), os.getgid(), "", "")) as bench, contextlib.chdir(bench.ws):
        yield bench


@pytest.fixture(scope="session")
def package():
    """`package("@microsoft/mxc-sdk")` gives the folder in which scripts/test-peers put it."""

    def find(name):
        folder = Path(os.environ.get("CERCO_PEERS_CACHE", os.devnull), "node_modules", name)
        if not folder.is_dir():
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(f"{name} is not installed; scripts/test-peers installs it")
        return folder

    return find
