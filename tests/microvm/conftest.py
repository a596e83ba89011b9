"""CERCO_TEST_KERNEL names an unpacked kernel package, for a host that has no kernel of its own."""

import contextlib
import functools
import os

import pytest

import desk as desks
import screen
from desk import Desk, is_in_sample
from microvm.rig import MachineDesk, SharedDesk

PATIENCE = 600


def pytest_collection_modifyitems(config, items):
    """CERCO_TEST_SAMPLE=N runs about one conformance case in N, and the same ones every time."""
    one_in = int(os.environ.get("CERCO_TEST_SAMPLE", 1))
    cases = (item for item in items if "microvm/test_conformance.py" in item.nodeid)
    left_out = {item for item in cases if not is_in_sample(item, one_in)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def patience_with_emulation(monkeypatch):
    for module in (desks, screen):
        monkeypatch.setattr(module, "PATIENCE", PATIENCE / 4)


@pytest.fixture(scope="session")
def prepared():
    """`prepared(account)` is the state folder in which that account ran `cerco setup microvm`."""
    kernel = os.environ.get("CERCO_TEST_KERNEL")
    flags = ("--kernel", os.path.abspath(kernel)) if kernel else ()
    with contextlib.ExitStack() as stack:

        @functools.cache
        def set_up(account):
            d = stack.enter_context(Desk(account))
            process = d.start(d.command("setup", "microvm", *flags))
            errors = process.communicate(timeout=PATIENCE)[1]
            return d.state, process.returncode, errors

        def state_of(account):
            state, status, errors = set_up(account)
            if status and "[4/4]" not in errors and not os.environ.get("CI"):
                pytest.skip(errors)
            assert status == 0, errors
            return state

        yield state_of


@pytest.fixture(scope="session")
def shared_desks(prepared):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda who: stack.enter_context(SharedDesk(who, prepared(who))))


@pytest.fixture
def own_account(accounts):
    return accounts("user")


@pytest.fixture
def shared(shared_desks, account):
    """For every account. It is `shared_once` for this one alone."""
    yield shared_desks(account)
    shared_desks(account).tidy()


@pytest.fixture
def shared_once(shared_desks, own_account):
    yield shared_desks(own_account)
    shared_desks(own_account).tidy()


@pytest.fixture
def fresh(prepared, own_account):
    with MachineDesk(own_account, prepared(own_account)) as d:
        yield d


@pytest.fixture
def inside(fresh):
    """A fresh desk for using the library."""
    with fresh.as_this_process():
        yield fresh
