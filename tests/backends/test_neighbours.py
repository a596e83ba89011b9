"""A sandbox that starts while another is at work must not take that work for the person's."""

from subprocess import PIPE

import pytest

import cerco
from cerco.core.linux.guard import guard


@pytest.mark.parametrize("backend", ["landlock"], indirect=True)
def test_a_change_that_is_undone_while_it_is_recorded_never_comes_back(here, backend, monkeypatch):
    here.write("locked", "original")
    policy = cerco.Policy(files={"read": ["locked"]})
    take_baseline = guard.take_baseline

    def take_it_as_the_other_ends(*arguments):
        changer.stdin.write(b"\n")
        assert changer.stdout.readline() == b"changed\n"
        baseline = take_baseline(*arguments)
        changer.communicate(b"\n")
        assert (here.ws / "locked").read_text() == "original"
        return baseline

    with cerco.Sandbox(policy, backend=backend, checkpoint=False) as first:
        script = "read _; echo agent > locked && echo changed; read _"
        changer = first.popen(script, shell=True, stdin=PIPE, stdout=PIPE, bufsize=0)
        monkeypatch.setattr(guard, "take_baseline", take_it_as_the_other_ends)
        with cerco.Sandbox(policy, backend=backend, checkpoint=False) as second:
            assert second.run(["true"]).denials == []
    assert (here.ws / "locked").read_text() == "original"
