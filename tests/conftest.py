"""Fixtures: `desk` runs as this user, `any_desk` on every backend and, for root, as nobody too."""

import compileall
import functools
import gc
import os
import pwd
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

import cerco
from desk import KVM, LIBRARIES, SCRATCH, Account, Desk, is_in_sample

collect_ignore = ["wine"]  # scripts/test-wine runs these

os.environ["CERCO_KVM"] = KVM
os.environ["CERCO_NOTIFY"] = "off"  # no test may reach the desktop of whoever runs it

BACKENDS = ("bubblewrap", "landlock")
USERS = ("root", "nobody") if os.getuid() == 0 else ("user",)


def pytest_addoption(parser):
    meaning = "leave out the tests that a run as root repeats as an ordinary user"
    parser.addoption("--not-repeated", action="store_true", help=meaning)
    meaning = "leave out the lengthy tests, and run each other with one account and one backend"
    parser.addoption("--quick", action="store_true", help=meaning)
    meaning = "run about one test in N, and the same ones every time"
    parser.addoption("--one-in", type=int, default=1, metavar="N", help=meaning)


@pytest.hookimpl(hookwrapper=True)  # the older form, which the guests' pytest needs
def pytest_collection():
    """What is collected lives to the end, so the garbage collector need never look at it."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--not-repeated"):
        given = {item: item.callspec.params for item in items if hasattr(item, "callspec")}
        items[:] = [item for item in items if given.get(item, {}).get("account") not in USERS]
    items[:] = [item for item in items if is_in_sample(item, config.getoption("--one-in"))]
    if config.getoption("--quick"):
        items[:] = _one_of_each([item for item in items if not item.get_closest_marker("lengthy")])


def _one_of_each(items):
    """Of the cases that differ only in account and backend. The choice is the same in every run."""
    alike = {}
    for item in items:
        case = re.sub(r"\b(root|nobody|bubblewrap|landlock)\b", "", item.name)
        alike.setdefault(f"{item.parent.nodeid} {case}", []).append(item)
    chosen = {random.Random(name).choice(cases) for name, cases in alike.items()}
    return [item for item in items if item in chosen]


def unavailable(reason):
    """CI must test everything; a laptop tests what it has."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def need():
    """`need("vim")` gives the program's path."""
    return lambda name: (
        shutil.which(name, path="/usr/local/bin:/usr/bin:/bin:/usr/sbin")
        or unavailable(f"{name} is not installed")
    )


@pytest.fixture(scope="session")
def accounts():
    """Root's home is closed to others, so the launcher uses a copy of Cerco that all can read."""
    with tempfile.TemporaryDirectory(prefix="cerco-test-", dir=SCRATCH) as folder:
        os.chmod(folder, 0o755)
        compiled = shutil.ignore_patterns("__pycache__")  # which another worker may be writing
        shutil.copytree(Path(cerco.__file__).parent, f"{folder}/cerco", ignore=compiled)
        compileall.compile_dir(folder, quiet=1)
        launcher = Path(folder, "launch.py")
        launcher.write_text(
            f"import sys\nsys.path[:0] = [{folder!r}, {folder + '/libraries'!r}]\n"
            "if __name__ == '__main__':\n    from cerco.cli import main\n    main()\n"
        )

        @functools.cache
        def account(user):
            if user != "nobody":
                return Account(os.getuid(), os.getgid(), sys.executable, str(launcher))
            entry = pwd.getpwnam("nobody")
            _copy_libraries(Path(folder, "libraries"))
            return Account(entry.pw_uid, entry.pw_gid, _python_for(entry), str(launcher))

        yield account


def _copy_libraries(destination):
    installed = Path(sysconfig.get_path("platlib"))
    for pattern in LIBRARIES:
        for source in installed.glob(pattern):
            copy = shutil.copytree if source.is_dir() else shutil.copy
            destination.mkdir(exist_ok=True)
            copy(source, destination / source.name)


def _python_for(entry):
    check = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        try:
            options = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": [], "cwd": "/"}
            if (
                subprocess.run(
                    [python, "-I", "-c", check], capture_output=True, **options
                ).returncode
                == 0
            ):
                return python
        except OSError:
            continue
    return unavailable("no Python of this version is readable by other users")


@functools.cache
def _why_unavailable(account, backend):
    with Desk(account, backend) as probe:
        result = probe.cerco("run", "--", "true")
    is_missing = "nothing was run" in result.stderr
    assert is_missing or result.returncode == 0, result.stderr
    return result.stderr if is_missing else None


@pytest.fixture(params=BACKENDS)
def backend(request, accounts):
    if reason := _why_unavailable(accounts(USERS[0]), request.param):
        unavailable(reason)
    return request.param


@pytest.fixture(params=USERS)
def account(request, accounts):
    return accounts(request.param)


@pytest.fixture
def desk(accounts):
    """This user, and whichever backend Cerco picks."""
    with Desk(accounts(USERS[0])) as desk:
        yield desk


@pytest.fixture
def here(desk):
    """A desk whose environment and folder this process has, for using the library."""
    with desk.as_this_process():
        yield desk


def _desk_on(account, backend):
    if reason := _why_unavailable(account, backend):
        unavailable(reason)
    return Desk(account, backend)


@pytest.fixture
def desk_on():
    return _desk_on


@pytest.fixture
def any_desk(account, backend):
    with _desk_on(account, backend) as desk:
        yield desk


@pytest.fixture
def bubblewrap_desk(account):
    with _desk_on(account, "bubblewrap") as desk:
        yield desk


@pytest.fixture
def landlock_desk(account):
    with _desk_on(account, "landlock") as desk:
        yield desk
