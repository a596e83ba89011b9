"""On random trees and rule sets, what the kernel allows is what `decide` says."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cerco
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of
from desk import Desk

FOLDERS = [
    f"{top}/{rest}".rstrip("/")
    for top in (".", "../other")
    for rest in ("", "a", "a/b", "a/b/c", "d é")
]
FOLDERS += ["../../.ssh", "../../.ssh/sub", "../../.config", "../../.config/gh", "./.vscode"]
NAMES = ["x.txt", "y.pem", "tasks.json"]
FILES = [f"{folder}/{name}" for folder in FOLDERS for name in NAMES]
GLOBS = ["**/*.pem", "a/**", "*/b", "../other/**/x.*", "../other/*/*.pem", "**/c/*"]

PROBE = """
import json, os, sys
def works(action):
    try:
        action()
    except OSError:
        return False
    return True
def create(path):
    os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    os.unlink(path)
actions = {
    "read": lambda path: os.close(os.open(path, os.O_RDONLY)),
    "write": lambda path: os.close(os.open(path, os.O_WRONLY)),
    "create": create,
}
print(json.dumps([works(lambda: actions[name](path)) for name, path in json.load(sys.stdin)]))
"""

paths = st.lists(st.sampled_from(FOLDERS) | st.sampled_from(FILES), max_size=3)
policies = st.fixed_dictionaries(
    {
        "extends": st.sampled_from([[], [], ["strict"]]),
        "files": st.fixed_dictionaries(
            {
                "write": paths,
                "read": st.tuples(paths, st.sampled_from([[], ["/"]])).map(
                    lambda two: two[0] + two[1]
                ),
                "deny": st.lists(
                    st.sampled_from(FOLDERS[1:] + FILES) | st.sampled_from(GLOBS), max_size=3
                ),
            }
        ),
    }
)
trees = st.sets(st.sampled_from(FILES), min_size=8, max_size=30)
links = st.lists(st.tuples(st.sampled_from(FOLDERS), st.sampled_from(FILES)), max_size=3)
SETTINGS = settings(
    max_examples=int(os.environ.get("CERCO_TEST_EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def plant(desk, tree, links):
    """The accesses to try: every file and link, and a new file in every folder."""
    files = [os.path.normpath(desk.write(path)) for path in sorted(tree)]
    folders = sorted({os.path.dirname(path) for path in files})
    for number, (folder, target) in enumerate(links):
        link = os.path.normpath(desk.ws / folder / f"link{number}")
        if target in tree and os.path.dirname(link) in folders:
            os.symlink(os.path.normpath(desk.ws / target), link)
            files.append(link)
    tries = [(action, path) for path in files for action in ("read", "write")]
    return tries + [("create", f"{folder}/new") for folder in folders]


@pytest.mark.lengthy
@pytest.mark.parametrize("abi", ["0", "2", "99"])
@SETTINGS
@given(tree=trees, links=links, data=policies)
def test_kernel_agrees_with_decide(desk, backend, abi, tree, links, data):
    if (backend, abi) == ("landlock", "0"):
        abi = "1"
    with Desk(desk.account) as d:
        d.env["CERCO_LANDLOCK_ABI"] = abi
        tries = plant(d, tree, links)
        policy = cerco.Policy(**data)
        with d.as_this_process():
            weaker = ["files.deny", "files.globs"]
            with cerco.Sandbox(policy, backend=backend, accept_weaker=weaker) as box:
                disk = Disk()
                perimeter = load_perimeter(str(d.ws), source_of(policy), None, Host.current(), disk)
                probe = ["/usr/bin/python3", "-I", "-S", "-c", PROBE]
                result = box.run(probe, input=json.dumps(tries), check=True, cwd="/usr")
        for (action, path), worked in zip(tries, json.loads(result.stdout), strict=True):
            real = disk.resolve(path).path
            decision = decide(
                perimeter, Access("read" if action == "read" else "write", real, True)
            )
            if worked != decision.allowed:
                is_admitted = admitted(perimeter, result, action, path, real, decision, worked)
                assert is_admitted, (action, path, decision)


def _is_in_private_home(path, rules):
    rule = rules.governing(path)
    while rule.level == "deny" and rule.name not in ("default", "strict") and rule.path != "/":
        rule = rules.above(rule.path)
    return rule.name == "home"


def admitted(perimeter, result, action, path, real, decision, worked):
    """Whether a difference is one that the backend's coverage states."""
    rules = perimeter.rules
    if not worked:
        if path != real and not rules.governing(path).is_readable:
            return True  # the link itself is hidden
        return action == "create" and "directly in" in result.coverage["files.grants"].gap
    rule = rules.governing(real)
    if action == "create" and _is_in_private_home(real, rules):
        return True  # the sandbox made a file of its own
    is_in_write = any(each.level == "write" and real.startswith(each.path + "/") for each in rules)
    if result.backend == "landlock" and is_in_write:
        level = result.coverage.get(rule.name, result.coverage["protected"]).level
        return level == "none" or (level == "partial" and action != "read" and rule.level == "read")
    return False
