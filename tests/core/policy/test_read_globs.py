"""A glob under `read` takes write away from its matches, and grants nothing."""

import pytest

from cerco import Policy, PolicyError


def test_matches_can_be_read_and_not_changed(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.write("a/.env.example", "shown\n")
    script = "cat a/.env.example; echo x >> a/.env.example || rm a/.env.example || echo kept"
    desk.write("cerco.toml", '[files]\nread = ["**/.env.*"]')  # it needs no trust
    assert desk.sh(f"{script}; echo y > a/other && echo free").stdout == "shown\nkept\nfree\n"
    (desk.ws / "cerco.toml").unlink()
    assert desk.sh(script).stdout == "shown\n"


def test_it_beats_deeper_grants_and_opens_nothing_that_is_hidden(lab):
    for name in ("k1/a/file", "k2/file", lab.home / ".ssh/id"):
        lab.write(name)
    (lab.ws / "k3").symlink_to(lab.home / ".ssh")
    policy = Policy(files={"read": ["k?"], "write": ["k1/a"], "deny": ["k2"]})
    levels = [lab.access(path, policy) for path in ("k1/a/file", "k2/file", "~/.ssh/id", "README")]
    assert levels == ["read", "deny", "deny", "write"]


@pytest.mark.parametrize("glob", ["~/datasets/*", "~/.ssh/*.pub"])
def test_glob_that_was_meant_as_a_grant_is_refused(lab, glob):
    with pytest.raises(PolicyError, match="only takes write away"):
        lab.load(Policy(files={"read": [glob]}))
