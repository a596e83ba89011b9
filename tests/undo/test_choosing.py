"""Which run a command means when none is named, and what the audit log says of it."""

import argparse
import json

import pytest

from cerco.audit.reader import take_snapshot
from cerco.cli import past_runs
from cerco.errors import UsageError
from undo.sites import review


@pytest.mark.parametrize("verb", ["apply", "discard"])
def test_an_earlier_review_must_be_named(own_site, monkeypatch, verb):
    def chosen(*words):
        arguments = argparse.Namespace(words=words, workspace=str(own_site.ws))
        return past_runs.choose(arguments, verb).run.id

    monkeypatch.setattr(past_runs, "recovered_host", lambda: own_site.host)
    waiting = review(own_site, "touch a b c")
    own_site.run("touch later")
    with pytest.raises(UsageError, match=f"cerco {verb} {waiting.run}$"):
        chosen()
    assert chosen(waiting.run) == waiting.run
    waiting.apply("a")
    assert chosen() == waiting.run


def test_each_action_is_in_the_audit_log(own_site):
    changes = review(own_site, "touch a b")
    applied = changes.apply("a")
    applied.undo()
    changes.discard()
    entries = [json.loads(line.raw) for line in take_snapshot(own_site.host.state_folder).lines()]
    assert [(each["event"], each["run"], each["paths"]) for each in entries] == [
        ("apply", changes.run, 1),
        ("undo", applied.run, 1),
        ("discard", changes.run, 2),
    ]
