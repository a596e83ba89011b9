"""The manual's table of backends against guarantees is what the backends report."""

import os
import re
from pathlib import Path

import pytest

import cerco
from cerco.backends import registry
from cerco.core import coverage
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.linux.ruleset import probe_abi
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of

PAGE = Path(__file__).parents[2] / "docs/backends.md"
MARKS = {"enforced": "yes", "partial": "part", "none": "**no**"}
ON_A_LESSER_HOST = {"yes¹": "part", "yes²": "**no**", "yes³": "part"}
ONLY_WHEN_SHORT = ("view", "home", "protected.home", "stores")
HOSTS = {"network": {"allow": ["api.example.com"]}}
# The policy that puts a row's rule to use. The other rows are the default policy's.
USES = {
    "`network`, with allowed hosts": HOSTS,
    "`network.allow`": HOSTS,
    "`network.sockets`": {"network": {"sockets": ["~/socket"]}},
    "`files.read`": {"files": {"read": ["src"]}},
    "`files.deny`": {"files": {"deny": ["src"]}},
    "`files.globs`": {"files": {"deny": ["**/*.pem"]}},
    "`process.memory`": {"process": {"memory": "1GiB"}},
    "`process.processes`": {"process": {"processes": 50}},
    "`process.cpu`": {"process": {"cpu": 1}},
    "`process.file_size`": {"process": {"file_size": "1MiB"}},
    "`process.tmp_size`": {"process": {"tmp_size": "8MiB"}},
    "`process.disk_reserve`": {"process": {"disk_reserve": "2GiB"}},
    "`process.deny_exec`": {"process": {"deny_exec": ["git"]}},
    "`process.devices`": {"process": {"devices": ["/dev/null"]}},
    "`ui.display`, private": {"ui": {"display": "private"}},
}


def cells_of(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


TABLE = re.search(
    r"^\| rule \|.*?(?=\n\n)", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
)[0]
HEAD, _, *ROWS = map(cells_of, TABLE.splitlines())
BACKENDS = HEAD[2:]


def rule_of(row):
    return row[0].split("`")[1]


def test_every_backend_and_rule_is_in_the_table():
    assert sorted(BACKENDS) == sorted(registry.ALL_NAMES)
    assert {rule_of(row) for row in ROWS} == set(coverage.RULES) - {
        "ui.screen"
    }  # a detail of one row


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS)
def test_a_column_is_what_its_backend_reports(here, name):
    if name in ("bubblewrap", "landlock", "microvm") and probe_abi() < 9:
        pytest.skip("the table is for Landlock ABI 9 or newer")
    here.write("src/key.pem")
    here.write(here.home / ".cargo/registry/crate")
    here.git("init", "-q", here.ws)
    os.mknod(here.home / "socket", 0o140600)
    printed, reported = {}, {}
    for row in ROWS:
        source, disk = source_of(cerco.Policy(**USES.get(row[0], {}))), Disk()
        perimeter = load_perimeter(str(here.ws), source, None, Host.current(), disk)
        found = registry.backend_named(name).compile_plan(perimeter, disk, None).coverage
        cell = row[2 + BACKENDS.index(name)]
        mark = MARKS[found[rule_of(row)].level] if rule_of(row) in found else ""
        mark = mark or ("yes" if rule_of(row) in ONLY_WHEN_SHORT else "")
        printed[row[0]] = cell.rstrip("¹²³")
        reported[row[0]] = "yes" if ON_A_LESSER_HOST.get(cell) == mark else mark
    assert printed == reported
