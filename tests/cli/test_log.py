"""`cerco log`."""

import json

import pytest

from cerco.audit.log import AuditLog


@pytest.fixture
def logged(desk):
    log = AuditLog(str(desk.state))
    first = {"run": "r-one", "workspace": str(desk.ws), "agent": "ada"}
    log.append("run", **first, argv=["echo", "a b\x1b[2J\n"])
    log.append("denial", **first, target="/x\x1b]0;y", blocked=True)
    log.append("run", run="r-two", workspace=str(desk.sibling), agent="bob", argv=["true"])
    log.close()
    return desk


def test_listing_has_one_escaped_line_for_each_entry(logged):
    listing = logged.cerco("log").stdout
    assert len(listing.splitlines()) == 3
    assert "\x1b" not in listing
    assert r"-- echo 'a b\x1b[2J\n'" in listing


def test_export_is_the_stored_lines(logged):
    stored = next((logged.state / "log").glob("*.jsonl")).read_text()
    assert logged.cerco("log", "--json").stdout == stored


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--run two", [3]),
        ("--workspace . --since 1h", [1, 2]),
        ("--event run --agent ada", [1]),
        ("--event run,denial --limit 2", [2, 3]),
        ("--since 2999-01-01", []),
    ],
)
def test_filters_combine(logged, flags, expected):
    lines = logged.cerco("log", "--json", *flags.split()).stdout.splitlines()
    assert [json.loads(line)["seq"] for line in lines] == expected


@pytest.mark.parametrize("flags", ["--since soon", "--event rn", "--limit 0", "verify --run x"])
def test_wrong_flag_is_named(desk, flags):
    result = desk.cerco("log", *flags.split())
    assert result.returncode == 125
    assert flags.split()[-2] in result.stderr


def test_verify_names_an_altered_line(logged):
    assert logged.cerco("log", "verify").returncode == 0
    file = next((logged.state / "log").glob("*.jsonl"))
    file.write_text(file.read_text().replace("bob", "eve"))
    result = logged.cerco("log", "verify")
    assert result.returncode == 1
    assert f"{file}, line 3" in result.stdout


def test_anchor_shows_a_log_that_was_replaced_whole(logged):
    anchor = json.loads(logged.cerco("log", "verify", "--json").stdout)["hash"]
    assert logged.cerco("log", "verify", "--anchor", anchor).returncode == 0
    (logged.state / "log").rename(logged.state / "old")
    assert logged.cerco("log", "verify").returncode == 0
    assert logged.cerco("log", "verify", "--anchor", anchor).returncode == 1


def test_log_is_refused_inside_a_sandbox(logged):
    result = logged.cerco("log", env={**logged.env, "CERCO_SANDBOX": "r-one"})
    assert (result.returncode, result.stdout) == (125, "")
    assert "outside" in result.stderr
