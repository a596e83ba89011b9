"""The gaps beside a core promise stop a run until they are accepted, for that run or for all."""

import io

import pytest

from cerco.api.launch import accepted_plan
from cerco.api.options import Options
from cerco.api.probes.findings import Finding
from cerco.backends.windows import account, appcontainer, consent, token
from cerco.cli.commands import command_named
from cerco.core import coverage
from cerco.core.backend import RuledOutError
from cerco.core.policy.ceiling import Ceiling
from cerco.core.policy.loader import sources
from cerco.core.policy.network import Network
from cerco.doctor.checkup import BackendHealth
from cerco.errors import BackendError, UsageError
from windows.ntfs import WORKSPACE, Tree, perimeter_of

BOTH = ("network.dns", "files.shared")
TREE = Tree([f"{WORKSPACE}/f"])
CEILING = Ceiling("C:/ProgramData/cerco/ceiling.toml", None, None, None)
CEILINGS = {
    'forbid = ["accept-weaker"]': "forbids accept-weaker",
    '[network]\nallow = ["*"]': "limits the network",
}


@pytest.mark.parametrize(
    ("backend", "flag", "lacking"),
    [
        (account, "", "network.dns,files.shared"),
        (account, "network.dns", "files.shared"),
        (account, "network.dns,files.shared", ""),
        (account, "network,files.write", ""),
        (appcontainer, "", "files.shared"),
        (token, "", "files.write,credentials,network"),
        (token, "network.dns,files.shared", "files.write,credentials,network"),
        (token, "files.write,credentials,network", ""),
    ],
)
def test_what_a_run_must_accept(backend, flag, lacking):
    found = backend.compile_plan(perimeter_of(), TREE).coverage
    assert ",".join(coverage.refused(found, flag.split(","))) == lacking


@pytest.fixture
def admit(monkeypatch):
    """Goes as far as a run does before its launch, with `once` in the account's record."""

    def compile_cell(once, flag=(), backend="windows-account", **fields):
        monkeypatch.setattr(
            account, "BACKEND", account.BACKEND._replace(accepted_once=lambda: once)
        )
        options = Options(accept_weaker=flag)
        return accepted_plan(backend, options, perimeter_of(**fields), TREE)[0]

    return compile_cell


def test_the_refusal_names_both_ways(admit):
    with pytest.raises(BackendError, match="carry data out") as refusal:
        admit(())
    assert "pass --accept-weaker network.dns,files.shared" in str(refusal.value)
    assert "`cerco setup --accept-weaker network.dns,files.shared`" in str(refusal.value)


def test_the_record_and_the_flag_add_up_and_the_gaps_still_show(admit):
    for plan in (admit(BOTH), admit(BOTH[:1], BOTH[1:]), admit((), BOTH)):
        assert [plan.coverage[name].level for name in BOTH] == ["partial"] * 2


def test_the_record_does_not_speak_for_a_container(admit):
    with pytest.raises(BackendError, match=r"files\.shared to run without it\.$"):
        admit(BOTH, backend="appcontainer")


def test_the_ceiling_outweighs_the_record(admit):
    assert admit(BOTH, ceiling=CEILING)
    with pytest.raises(RuledOutError, match=r"forbids accept-weaker.*Use --backend wsl"):
        admit(BOTH, ceiling=CEILING, forbidden=("accept-weaker",))


@pytest.mark.parametrize("backend", ["windows-account", "windows-token"])
def test_a_ceiling_on_the_network_refuses_and_says_why_and_what_to_do(admit, backend):
    limited = {"ceiling": CEILING, "network_ceiling": Network()}
    with pytest.raises(RuledOutError) as refusal:
        admit(BOTH, list(coverage.RULES), backend, **limited)
    for words in (CEILING.file, "carry data out", "Use --backend wsl", "take [network] out"):
        assert words in str(refusal.value)
    assert admit((), (), "wsl", **limited, forbidden=("accept-weaker",))


def test_only_the_two_gaps_can_be_accepted_once():
    assert (consent.named([]), consent.named(["none"])) == (None, ())
    assert consent.named(["files.shared, network.dns", "files.shared"]) == BOTH
    for wrong in ("network", "network.dns,", "none,network.dns", "\x1b[2J"):
        with pytest.raises(UsageError, match="cannot be accepted once") as error:
            consent.named([wrong])
        assert "\x1b" not in str(error.value)


@pytest.mark.parametrize(
    ("typed", "asks", "accepted"),
    [("Yes\n", True, BOTH), ("\n", True, ()), ("", True, ()), ("y\n", False, ())],
)
def test_the_gaps_are_shown_and_only_a_yes_accepts_them(monkeypatch, typed, asks, accepted):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    said = []
    assert consent.settle((), said.append, asks=asks) == accepted
    assert "carry data out" in said[1] and "Everyone may write" in said[2]
    assert ("Each run needs" in said[-1]) == (not accepted)


@pytest.fixture
def capped(here, monkeypatch):
    """`capped(text)` makes that the ceiling of this process."""

    def install(text):
        ceiling = here.write(here.root / "ceiling.toml", text)
        monkeypatch.setattr(sources, "CEILING_FILE", str(ceiling))
        monkeypatch.setattr("cerco.core.policy.loader.ceiling.ADMINISTRATOR", ceiling.stat().st_uid)

    return install


@pytest.mark.parametrize(("text", "cause"), CEILINGS.items())
def test_nothing_is_accepted_once_against_the_ceiling(capped, monkeypatch, text, cause):
    capped(text)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    with pytest.raises(RuledOutError, match=cause):
        consent.named(["network.dns"])
    assert consent.named(["none"]) == ()
    for before in ((), BOTH):
        assert consent.settle(before, (said := []).append, asks=True) == before
        assert said[-1].startswith("Every run is refused") and cause in said[-1]


@pytest.mark.parametrize(("text", "cause"), CEILINGS.items())
def test_a_plan_says_that_the_ceiling_refuses_it(capped, capsys, text, cause):
    capped(text)
    module, parser = command_named("policy")
    module.execute(parser.parse_args(["show", "--backend", "windows-account"]))
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("A run is refused") and cause in last


def test_doctor_names_a_backend_that_works_only_on_request(here, monkeypatch, capsys):
    module, parser = command_named("doctor")
    refused = BackendHealth("windows-account", "the ceiling", None, {})
    proved = BackendHealth(
        "wsl", "Debian", None, {"network": Finding(coverage.ENFORCED, "blocked")}
    )
    monkeypatch.setattr("cerco.doctor.checkup.failures_by_rule", lambda findings: {})
    for found, words in (([refused], "nothing will run"), ([refused, proved], "--backend wsl")):
        monkeypatch.setattr(module, "examine_backends", found.copy)
        assert module.execute(parser.parse_args([])) == 1
        assert words in capsys.readouterr().out.splitlines()[0]
