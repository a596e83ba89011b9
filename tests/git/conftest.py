"""`CERCO_TEST_GIT` names a folder with another git, which these tests then use on both sides."""

import contextlib
import os

import pytest


@pytest.fixture
def with_git():
    def prepare(desk):
        if folder := os.environ.get("CERCO_TEST_GIT"):
            desk.env["PATH"] = f"{folder}:{desk.env['PATH']}"
        desk.env["GIT_CONFIG_NOSYSTEM"] = "1"
        return desk

    return prepare


@pytest.fixture
def repo(any_desk, with_git):
    with_git(any_desk).make_repository()
    return any_desk


@pytest.fixture
def mounted(bubblewrap_desk, with_git):
    with_git(bubblewrap_desk).make_repository()
    return bubblewrap_desk


@pytest.fixture
def repo_on(desk, desk_on, with_git):
    """For cases in which the user makes no difference, and so need not be repeated."""
    with contextlib.ExitStack() as desks:

        def make(backend):
            made = with_git(desks.enter_context(desk_on(desk.account, backend)))
            made.make_repository()
            return made

        yield make
