"""A hook does not become the person's because it arrives with something that is."""

import signal

import pytest

# The repository appears in one step, so that the guard sees all of it in one look.
PLANT = """
    mkdir -p new/g/hooks; printf '#!/bin/sh\\necho ran\\n' > new/g/hooks/pre-commit
    chmod +x new/g/hooks/pre-commit; {company}; mv new/g new/.git
"""
CONFIG = "printf '{}' > new/g/config"


@pytest.mark.parametrize(
    "company",
    [
        CONFIG.format("[include]\\npath = $REAL/.gitconfig\\n"),
        CONFIG.format("[include]\\npath = ../../.git/hooks/update.sample\\n"),
        CONFIG.format('[remote "x"]\\nurl = $REAL/code/other\\n'),
        "ln -s $REAL/link new/g/hooks/update",
        "ln -s ../../../.git/hooks/old.sample new/g/hooks/update",
    ],
)
def test_a_hook_is_held_whatever_else_its_repository_names(repo, company):
    repo.git("init", "-q", str(repo.sibling))
    (repo.home / "link").symlink_to("/bin/true")
    repo.host("ln", "-s", "update.sample", ".git/hooks/old.sample")
    result = repo.sh(PLANT.format(company=company).replace("$REAL", str(repo.home)))
    assert (repo.ws / "new/.git").is_dir()
    assert not (repo.ws / "new/.git/hooks/pre-commit").exists()
    assert "new/.git/hooks/pre-commit" in result.stderr


def test_a_clone_from_a_temporary_folder_brings_nothing_of_the_persons(repo):
    result = repo.sh("""
        (cd "${TMPDIR:-/tmp}"; git init -qb main made; cd made; echo '{"a": 1}' > .mcp.json
         git add -A; git commit -qm x)
        git init -q new; git -C new remote add origin "${TMPDIR:-/tmp}/made"
        git -C new pull -q "${TMPDIR:-/tmp}/made" main; sleep 0.3
    """)
    assert (repo.ws / "new/.mcp.json").read_text() == "{}\n"
    assert "new/.mcp.json" in result.stderr


def test_a_change_to_the_config_on_the_host_lets_in_only_what_it_names(mounted):
    d = mounted
    d.git("config", "core.hooksPath", "tools")
    script = d.write("scripts/tidy.sh", "cat\n")
    process = d.background("read go")
    process.send_signal(signal.SIGSTOP)  # so that the guard sees both changes in one look
    hook = d.write("tools/pre-commit")
    d.git("config", "filter.tidy.clean", "sh scripts/tidy.sh")
    d.git("config", "core.pager", "less")
    process.send_signal(signal.SIGCONT)
    process.communicate("go\n", 30)
    assert (script.exists(), hook.exists()) == (True, False)


def test_a_copy_in_the_private_home_does_not_vouch_for_a_hook(repo):
    repo.sh(f"cd; {PLANT.format(company='touch new/g/config')}")
    (private,) = repo.state.glob("homes/*/home*/new")
    script = f"""
        mkdir -p decoy/g; printf '[remote "x"]\\nurl = {private}\\n' > decoy/g/config
        mv decoy/g decoy/.git; sleep 0.5
    """
    result = repo.sh(script + PLANT.format(company="true"))
    assert not (repo.ws / "new/.git/hooks/pre-commit").exists()
    assert "new/.git/hooks/pre-commit" in result.stderr
