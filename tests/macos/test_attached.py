"""The conformance tests of streams, terminals and lifetime, on the seatbelt launcher, on Linux.

Nothing is confined here, so the tests of confinement are left out, as are those of no backend.
"""

import pytest

from conformance import test_lifetime, test_stdio, test_terminal
from conformance.test_terminal import bash, open_screen, run  # noqa: F401
from macos import unconfined

pytestmark = pytest.mark.slow

LEFT_OUT = {
    "test_shell_is_confined_and_has_job_control",
    "test_keys_cannot_be_pushed_into_the_terminal",
    "test_report_gives_the_outcome_and_the_denials",
    "test_command_that_ignores_sigterm_is_killed",
    "test_report_that_cannot_be_written_stops_the_run_beforehand",
}


@pytest.fixture
def d(desk):
    return unconfined.launcher(desk)


@pytest.fixture
def any_desk(d):
    return d


@pytest.fixture
def landlock_desk(d):
    return d


globals().update(
    (name, test)
    for module in (test_lifetime, test_stdio, test_terminal)
    for name, test in vars(module).items()
    if name.startswith("test_") and name not in LEFT_OUT
)
