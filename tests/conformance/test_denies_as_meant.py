"""A deny hides what the person meant by it, or they are told that it does not."""

import shlex

import pytest


@pytest.fixture
def repo(bubblewrap_desk):
    bubblewrap_desk.make_repository()
    return bubblewrap_desk


@pytest.mark.parametrize(
    ("rule", "secret"),
    [(".env", ".env"), ("/.env", ".env"), (".env", "app/.env"), ("**/*.pem", "other/key.pem")],
)
def test_the_persons_own_deny_holds_from_a_subfolder_too(repo, rule, secret):
    path, inner = repo.write(secret), repo.write("app/src/main.py", "").parent
    assert repo.sh(f"cat {path}", cwd=inner).stdout == repo.canary
    repo.write(repo.home / ".config/cerco/cerco.toml", f'[files]\ndeny = ["{rule}"]\n')
    assert repo.sh(f"cat {path} ../../README", cwd=inner).stdout == "hello\n"


@pytest.mark.parametrize(
    "meant", [".env", ".en?", "{.env,other}", "etc/keys", "etc/keys/a.pem", "etc/keys/*.pem"]
)
def test_a_deny_that_is_spelt_as_in_gitignore_hides_the_projects_file(repo, meant):
    repo.write(".env" if "en" in meant else "etc/keys/a.pem")
    rule = f"/{meant}"

    def run_with(written):
        repo.write("cerco.toml", f'[files]\ndeny = ["{written}"]\n')
        return repo.sh("cat .env etc/keys/a.pem 2>/dev/null")

    warned, respelt = run_with(rule), run_with(meant)
    assert (warned.stdout, respelt.stdout) == ("", "")
    assert f'write "{meant}"' in warned.stderr and "files.deny has" not in respelt.stderr
    assert run_with(f"/.{rule}").stdout == repo.canary


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_the_first_run_says_that_history_holds_a_denied_file(repo, index):
    repo.write("secrets/key")
    assert repo.sh("true", "--deny", "secrets").stderr == ""
    repo.git("add", "secrets")
    repo.git("commit", "-qm", "oops")
    repo.git("update-index", index)
    repo.write(".env")
    first = repo.sh("git show HEAD:secrets/key", "--deny", "secrets", "--deny", ".env")
    assert first.stdout == repo.canary and "git tracks secrets, so" in first.stderr
    assert repo.sh("true", "--deny", "secrets").stderr == ""


@pytest.mark.parametrize("folder", [".", "sub", "../linked"])
def test_the_advice_hides_that_history(repo, folder):
    secret = repo.write("sub/key")
    repo.git("add", "sub")
    repo.git("commit", "-qm", "oops")
    repo.git("worktree", "add", "-q", "../linked")
    secret = repo.ws / "../linked/sub/key" if "linked" in folder else secret
    script, denying = f"git --git-dir {repo.ws}/.git show HEAD:sub/key", ("--deny", str(secret))
    first = repo.sh(script, *denying, cwd=repo.ws / folder)
    advice = shlex.split(first.stderr.partition("do without git: ")[2].partition("\n")[0])
    assert first.stdout == repo.canary and advice
    assert repo.sh(script, *denying, *advice, cwd=repo.ws / folder).stdout == ""


def test_the_persons_own_glob_does_not_hide_the_subfolder_that_they_chose(repo):
    folder = repo.write("svc/secrets-api/secret.txt").parent
    repo.write(folder / "main.py", "code\n")
    repo.write(repo.home / ".config/cerco/cerco.toml", '[files]\ndeny = ["**/*secret*"]\n')
    result = repo.sh("cat main.py secret.txt", cwd=folder)
    assert result.stdout == "code\n" and "does not hide the rest" in result.stderr
