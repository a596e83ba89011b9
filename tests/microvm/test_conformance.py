"""The conformance suite, with fixtures that put every sandbox in a guest. See suite.py."""

import contextlib
import inspect
import itertools
import os
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings

import lifelines
from conformance import test_ceiling, test_files, test_lifetime, test_oracle
from conformance.test_ceiling import capped  # noqa: F401
from conformance.test_desktop import person_at  # noqa: F401
from conformance.test_live_grants import answers, start  # noqa: F401
from conformance.test_portable import Place, port  # noqa: F401
from conformance.test_protected import repo  # noqa: F401
from conformance.test_requests import on  # noqa: F401
from conformance.test_terminal import bash, open_screen, run  # noqa: F401
from microvm import suite
from microvm.rig import USERS, MachineDesk, put_library_in_guests

pytestmark = pytest.mark.vm

MAKERS = (test_ceiling, test_files, test_oracle)  # of their own desks
POLICIES = int(os.environ.get("CERCO_TEST_EXAMPLES", 4))  # each of them boots a machine


def is_open_in_a_guest(path):
    """A guest's lock does not reach the host, but QEMU holds the file open for as long."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text().startswith("qemu"):
                for fd in (process / "fd").iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        if fd.readlink() == path:
                            return True
    return False


@pytest.fixture(autouse=True)
def in_guests(request, prepared, monkeypatch):
    """For the cases that make a desk or a `Sandbox` themselves."""

    def new_desk(account, _=None, **options):
        return MachineDesk(account, prepared(account), **options)

    def start_program(d, code, real=test_lifetime.start_program):
        first = f"{inspect.getsource(put_library_in_guests)}\nput_library_in_guests(setattr)\n"
        return real(d, first + textwrap.dedent(code))

    for module in MAKERS:
        monkeypatch.setattr(module, "Desk", new_desk)
    monkeypatch.setattr(test_lifetime, "start_program", start_program)
    monkeypatch.setattr(lifelines, "is_locked", is_open_in_a_guest)
    if "place" not in request.fixturenames:
        put_library_in_guests(monkeypatch.setattr)


@pytest.fixture
def backend():
    return "microvm"


@pytest.fixture
def account(request, accounts):
    """Unless the case is for every account, the one without privileges."""
    return accounts(getattr(request, "param", USERS[-1]))


@pytest.fixture
def any_desk(request, account, prepared):
    if request.function.is_sharing:
        yield request.getfixturevalue("shared")
    else:
        with MachineDesk(account, prepared(account)) as d:
            yield d


@pytest.fixture
def bubblewrap_desk(any_desk):
    return any_desk


@pytest.fixture
def desk(fresh):
    return fresh


@pytest.fixture
def d(request):
    return request.getfixturevalue("shared_once" if request.function.is_sharing else "fresh")


@pytest.fixture
def place(inside):
    return Place("microvm", inside.home)


def _as_test(cases):
    """One function of the suite, with those of its parameters that are not left out."""
    function = cases[0].function
    if function is test_oracle.test_kernel_agrees_with_decide:
        drawn = given(tree=test_oracle.trees, links=test_oracle.links, data=test_oracle.policies)
        fewer = settings(test_oracle.SETTINGS, max_examples=POLICIES)
        function = fewer(drawn(function.hypothesis.inner_test))

    def test(**arguments):
        function(**arguments)

    test.__signature__ = inspect.signature(function)
    test.is_sharing = cases[0].is_among(suite.SHARING)
    marks = getattr(cases[0].function, "pytestmark", ())
    # Not `slow`, or `-m slow` would boot guests.
    test.pytestmark = [mark for mark in marks if mark.name not in ("slow", "parametrize")]
    if names := list(cases[0].parameters):
        pytest.mark.parametrize(names, [list(case.parameters.values()) for case in cases])(test)
    if cases[0].is_among(suite.EVERY_ACCOUNT):
        pytest.mark.parametrize("account", USERS, indirect=True)(test)
    return test


_KEPT = (case for case in suite.all_cases() if not case.is_left_out())
for _name, _cases in itertools.groupby(_KEPT, lambda case: case.name):
    globals()[f"test_{_name.replace('.', '__')}"] = _as_test(list(_cases))
