"""These checks touch no disk, so they run anywhere, and contact no server."""

import pytest

from cerco.core.git import checkouts
from cerco.core.policy.loader.shares import refuse_other_shares
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError

ON_THE_SHARE = "/UNC:/files.invalid/team/project"


@pytest.mark.parametrize("key", ["write", "read", "deny", "sockets", "deny_exec"])
@pytest.mark.parametrize(
    "path",
    [
        "//files.invalid/team/x",
        r"\\FILES.invalid\team",
        r"\\?\UNC\files.invalid\team\x",
        "/UNC:/files.invalid/Team/x",
    ],
)
def test_a_workspaces_policy_may_name_only_its_own_share(key, path):
    source = Source("cerco.toml", Settings(**{key: ["C:/tools", "../x", path]}))
    refuse_other_shares(source, ON_THE_SHARE)
    for workspace in ("/C:/project", "/UNC:/files.invalid/other/project"):
        with pytest.raises(PolicyError, match="may not name a network share"):
            refuse_other_shares(source, workspace)


def test_a_share_cannot_hide_among_a_globs_alternatives():
    source = Source("cerco.toml", Settings(deny=["{a,/}/files.invalid/team/*.pem"]))
    with pytest.raises(PolicyError, match="network share"):
        refuse_other_shares(source, "/C:/project")


def test_gits_files_may_name_only_their_own_share():
    checkouts.refuse_other_share("//files.invalid/team/main/.git", ON_THE_SHARE)
    with pytest.raises(PolicyError, match="drive letter"):
        checkouts.refuse_other_share("//files.invalid/team/main/.git", "/C:/project")
