"""`site` is a `Site` for each user in turn: for root, that means nobody too."""

import os

import pytest

from desk import SCRATCH
from undo.sites import Site


@pytest.fixture(params=(None, "nobody") if os.getuid() == 0 else (None,), ids=lambda u: u or "self")
def new_site(request):
    return lambda parent=SCRATCH: Site(parent, request.param)


@pytest.fixture
def site(new_site):
    with new_site() as site:
        yield site


@pytest.fixture
def own_site():
    """Only as this user, for what does not depend on who runs it."""
    with Site() as site:
        yield site


@pytest.fixture
def project(desk):
    """A desk whose workspace is a repository with a subfolder."""
    desk.make_repository()
    desk.write("src/app.py", "app\n")
    desk.write("src/util.py", "util\n")
    desk.git("add", "src")
    desk.git("commit", "-qm", "source")
    return desk
