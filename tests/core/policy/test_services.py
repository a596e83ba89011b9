"""network.services, the named switches of macOS."""

import os

import pytest

from cerco.api.recording import policy_digest
from cerco.core.policy.loader import ceiling, sources


def test_service_is_part_of_the_policys_digest(lab):
    assert lab.load().services == ()
    assert policy_digest(lab.load(services=["trustd"])) != policy_digest(lab.load())


@pytest.mark.parametrize(
    ("section", "kept"),
    [("", ("trustd",)), ("[network]", ()), ('[network]\nservices = ["trustd"]', ("trustd",))],
)
def test_ceiling_that_names_the_network_must_list_a_service(lab, monkeypatch, section, kept):
    path = lab.write(lab.root / "etc/ceiling.toml", f"version = 1\n{section}\n")
    path.chmod(0o644)
    path.parent.chmod(0o755)
    monkeypatch.setattr(sources, "CEILING_FILE", str(path))
    monkeypatch.setattr(ceiling, "ADMINISTRATOR", os.getuid())
    perimeter = lab.load(services=["trustd"])
    assert perimeter.services == kept
    assert any("network.services" in each for each in perimeter.warnings) == (not kept)
