"""Tools that write judged files in place, as husky and pre-commit do each time they install."""

import pytest

HOOK = "#!/bin/sh\n# made by pre_commit\ntrue\n"


@pytest.fixture
def husky(repo):
    for name, text in {".gitignore": "*", "h": "true\n", "pre-commit": ". ./h\n"}.items():
        repo.write(f".husky/_/{name}", text)
    repo.write(".husky/pre-commit", "true\n")
    repo.git("config", "core.hooksPath", ".husky/_")
    return repo


def test_husky_can_write_its_hooks_again(husky):
    again = """set -e; git config core.hooksPath .husky/_; cd .husky/_; printf '*' > .gitignore
        echo true > h; echo '. ./h' > pre-commit; chmod 644 ../pre-commit"""
    result = husky.sh(again)
    assert (result.returncode, result.stderr) == (0, "")
    assert ".husky/_/h" in husky.sh("echo other > .husky/_/h").stderr
    assert (husky.ws / ".husky/_/h").read_text() == "true\n"


@pytest.mark.parametrize("grant", [".husky/_", ".husky"])
def test_either_folder_of_huskys_hooks_can_be_granted(husky, grant):
    assert husky.sh("echo other > .husky/_/h", "--write", grant).stderr == ""
    assert (husky.ws / ".husky/_/h").read_text() == "other\n"


def test_a_managed_hook_can_be_installed_again_and_not_changed(repo):
    hook = repo.write(".git/hooks/pre-commit", HOOK)
    hook.chmod(0o755)
    repo.write("hook", HOOK)
    result = repo.sh("cat hook > .git/hooks/pre-commit && chmod +x .git/hooks/pre-commit")
    assert (result.returncode, result.stderr) == (0, "")
    assert "It is held" in repo.sh("echo more >> .git/hooks/pre-commit").stderr
    assert hook.read_text() == HOOK
    repo.cerco("apply", "--held")
    assert (hook.read_text(), hook.stat().st_mode & 0o777) == (f"{HOOK}more\n", 0o755)


def test_the_host_never_sees_a_change_to_a_managed_hook(mounted):
    hook = mounted.write(".git/hooks/pre-commit", HOOK)
    mounted.sh("true")  # which gives the file to the account
    before = hook.stat()
    mounted.sh("echo other > .git/hooks/pre-commit; chmod 777 .git/hooks/pre-commit")
    assert hook.stat().st_ctime_ns == before.st_ctime_ns


def test_an_editors_settings_can_be_written_in_place_if_they_are_inert(repo):
    settings = repo.write(".vscode/settings.json", "{}\n")
    assert repo.sh("""echo '{"editor.tabSize": 4}' > .vscode/settings.json""").stderr == ""
    assert "It is held" in repo.sh("""echo '{"git.path": "x"}' > .vscode/settings.json""").stderr
    assert settings.read_text() == '{"editor.tabSize": 4}\n'


def test_a_newer_husky_can_install_again_while_its_hook_is_held(husky):
    for _ in range(2):
        assert husky.sh("echo newer > .husky/_/h").returncode == 0
    husky.cerco("apply", "--held")
    assert (husky.ws / ".husky/_/h").read_text() == "newer\n"


def test_an_addition_to_a_held_version_is_refused_with_the_way_to_let_it_in(mounted):
    mounted.write(".vscode/settings.json", "{}\n")
    mounted.sh("""echo '{"git.path": "x"}' > .vscode/settings.json""")
    result = mounted.sh("echo >> .vscode/settings.json")
    assert result.returncode and "cerco apply --held .vscode/settings.json" in result.stderr
