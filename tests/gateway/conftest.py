import contextlib

import pytest

from gateway.office import Office
from servers import serving


@pytest.fixture
def world():
    with serving() as server:
        yield server


@pytest.fixture
def office(here, world):
    """Not yet started, so that a test can configure it first."""
    office = Office(here, world)
    with contextlib.ExitStack() as stack:
        stack.callback(office.stop)
        yield office
