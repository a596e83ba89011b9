"""The table of conformance cases that do not run in a guest gives true reasons, and no others."""

import inspect
import os

import pytest

import cerco
from cerco.backends.microvm import backend
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.model import source_of
from microvm import suite, test_conformance

CASES = list(suite.all_cases())


def reasons(kind):
    found = [row.reason for row in suite.LEFT_OUT if isinstance(row.reason, kind)]
    assert found
    return found


def test_every_name_in_the_tables_still_means_a_case():
    for row in suite.LEFT_OUT:
        for name in row.names.split():
            assert any(case.is_covered_by(row._replace(names=name)) for case in CASES), name
    for name in f"{suite.SHARING} {suite.EVERY_ACCOUNT}".split():
        assert any(case.is_among(name) for case in CASES), name


def test_every_gap_is_one_that_the_coverage_admits(here):
    process = {"devices": [os.devnull], "deny_exec": ["id"]}
    policy = cerco.Policy(ui={"display": "private"}, process=process)
    perimeter = load_perimeter(str(here.ws), source_of(policy), None, Host.current(), Disk())
    coverage = backend.compile_plan(perimeter, Disk()).coverage
    for rule, words in reasons(suite.Gap):
        assert coverage[rule].level != "enforced" and words in coverage[rule].gap


def test_every_mode_that_is_left_out_is_refused():
    for mode in [mode for reason in reasons(suite.Refused) for mode in reason.modes]:
        with pytest.raises(cerco.BackendError, match=f"no {mode} mode"):
            backend.check_before_proof(mode, ())


def test_every_other_case_is_collected_with_fixtures_that_lead_to_a_guest():
    """A new kind of fixture must be given a meaning in test_conformance.py, or be listed here."""
    neutral = {"here", "need", "monkeypatch"}  # `here` takes its `desk` from that module
    known = {*vars(test_conformance), *neutral}
    for case in CASES:
        if not case.is_left_out():
            test = getattr(test_conformance, f"test_{case.name.replace('.', '__')}")
            assert set(inspect.signature(test).parameters) <= {*known, *case.parameters}, case.name


def test_no_case_makes_a_desk_that_is_not_a_machines():
    makers = {case.name.partition(".")[0] for case in CASES if _makes_a_desk(case)}
    assert makers <= {module.__name__.rpartition("test_")[2] for module in test_conformance.MAKERS}


def _makes_a_desk(case):
    return not case.is_left_out() and "Desk(" in inspect.getsource(case.function)
