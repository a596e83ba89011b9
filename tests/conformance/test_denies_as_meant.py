"""A deny hides what the person meant by it, or they are told that it does not."""

import pytest


@pytest.fixture
def repo(bubblewrap_desk):
    bubblewrap_desk.make_repository()
    return bubblewrap_desk


@pytest.mark.parametrize(
    ("rule", "secret"), [(".env", ".env"), (".env", "app/.env"), ("**/*.pem", "other/key.pem")]
)
def test_the_persons_own_deny_holds_from_a_subfolder_too(repo, rule, secret):
    path, inner = repo.write(secret), repo.write("app/src/main.py", "").parent
    assert repo.sh(f"cat {path}", cwd=inner).stdout == repo.canary
    repo.write(repo.home / ".config/cerco/cerco.toml", f'[files]\ndeny = ["{rule}"]\n')
    assert repo.sh(f"cat {path} ../../README", cwd=inner).stdout == "hello\n"


@pytest.mark.parametrize(
    ("rule", "meant"),
    [("/.env", ".env"), ("/keys/", "keys"), ("/keys/*.pem", "keys/*.pem"), ("/.en*", ".en*")],
)
def test_a_deny_that_is_spelt_as_in_gitignore_hides_the_projects_file(repo, rule, meant):
    repo.write(".env" if "en" in rule else "keys/a.pem")

    def run_with(written):
        repo.write("cerco.toml", f'[files]\ndeny = ["{written}"]\n')
        return repo.sh("cat .env keys/a.pem 2>/dev/null")

    warned, respelt = run_with(rule), run_with(meant)
    assert (warned.stdout, respelt.stdout) == ("", "")
    assert f'write "{meant}"' in warned.stderr and "files.deny has" not in respelt.stderr
    assert run_with(f"/.{rule}").stdout == repo.canary


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_the_first_run_says_that_history_holds_a_denied_file(repo, index):
    repo.write("secrets/key")
    repo.git("add", "secrets")
    repo.git("commit", "-qm", "oops")
    repo.git("update-index", index)
    repo.write(".env")
    assert repo.sh("true", "--deny", ".env").stderr == ""
    first = repo.sh("git show HEAD:secrets/key", "--deny", "secrets", "--deny", ".env")
    assert first.stdout == repo.canary and "git tracks secrets, so" in first.stderr
    assert repo.sh("true", "--deny", "secrets").stderr == ""
    assert repo.sh("git show HEAD:secrets/key", "--deny", "secrets", "--deny", ".git").stdout == ""
