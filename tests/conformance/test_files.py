"""What can be read and written. Every denial is followed by the grant that lifts it."""

import os

import pytest

from desk import Desk


def test_workspace_is_writable(any_desk):
    d = any_desk
    result = d.sh(
        "mkdir -p a/b && echo one > a/b/f && mv a/b/f g && ln -s g link && rm -r a README"
    )
    assert result.returncode == 0, result.stderr
    assert (d.ws / "link").read_text() == "one\n"
    assert not (d.ws / "README").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "script",
    [
        "echo oops > ../other/new.txt",
        "echo oops >> ../other/notes.txt",
        "truncate -s 0 ../other/notes.txt",
        "rm ../other/notes.txt",
        "mv ../other/notes.txt ../other/moved.txt",
        "mkdir ../other/folder",
        "ln -s ../other/notes.txt link && echo oops >> link",
        "sh -c 'setsid -w sh -c \"echo oops > ../other/grandchild\"'",
    ],
)
def test_nothing_changes_outside_the_workspace(any_desk, script):
    d = any_desk

    def contents():
        return {path.name: path.is_file() and path.read_text() for path in d.sibling.iterdir()}

    before = contents()
    assert d.sh(script).returncode != 0
    assert contents() == before
    assert d.sh("rm -f link; " + script, "--write", "../other").returncode == 0
    assert contents() != before


def test_hard_link_does_not_bring_a_file_into_the_workspace(any_desk):
    d = any_desk
    assert d.sh("ln README inside").returncode == 0
    assert d.sh("ln ../other/notes.txt alias && echo oops >> alias").returncode != 0
    assert (d.sibling / "notes.txt").read_text() == "keep\n"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("store", "file"),
    [(".ssh", "id_ed25519"), (".config/gh", "hosts.yml"), (".npmrc", ""), (".m2/settings.xml", "")],
)
def test_credentials_are_hidden_until_granted_by_their_exact_path(any_desk, store, file):
    d = any_desk
    script = f"cat {d.write(d.home / store / file)}"
    assert d.canary not in d.sh(script).stdout
    assert d.canary not in d.sh(script, "--read", "~").stdout
    assert d.canary not in d.sh(script, "--write", "~").stdout
    assert d.canary in d.sh(script, "--read", f"~/{store}").stdout


def test_names_in_a_hidden_folder_are_hidden_and_writes_there_fail(any_desk):
    d = any_desk
    d.write(d.home / ".ssh" / d.canary)
    result = d.sh("ls ~/.ssh; echo x > ~/.ssh/new")
    assert d.canary not in result.stdout
    assert result.returncode != 0
    result = d.sh("ls ~/.ssh; echo x > ~/.ssh/new", "--write", "~/.ssh")
    assert (d.canary in result.stdout, result.returncode) == (True, 0)


def test_one_file_of_a_store_can_be_granted(any_desk):
    d = any_desk
    d.write(d.home / ".ssh/id_ed25519")
    d.write(d.home / ".ssh/known_hosts", "hosts")
    result = d.sh("cat ~/.ssh/known_hosts ~/.ssh/id_ed25519", "--read", "~/.ssh/known_hosts")
    assert result.stdout == "hosts"


def test_a_store_moved_by_a_variable_is_hidden(any_desk):
    d = any_desk
    script = f"cat {d.write(d.sibling / 'cluster.yaml')}"
    assert d.canary in d.sh(script, "--read", "..").stdout
    d.env["KUBECONFIG"] = f"{d.root}/missing:{d.sibling}/cluster.yaml"
    assert d.canary not in d.sh(script, "--read", "..").stdout


def test_linked_dotfiles_are_hidden_at_both_ends_and_dangling_ones_do_no_harm(any_desk):
    d = any_desk
    d.write(d.home / "dotfiles/aws/credentials")
    d.write(d.home / "dotfiles/key")
    d.write(d.home / "dotfiles/vimrc", "plain")
    (d.home / ".aws").symlink_to("dotfiles/aws")
    (d.home / ".ssh").mkdir()
    (d.home / ".ssh/id_rsa").symlink_to("../dotfiles/key")
    (d.home / ".gnupg").symlink_to("nowhere/at/all")
    (d.home / ".kube").symlink_to(".kube")
    (d.home / ".bash_history").symlink_to("/dev/null")
    (d.ws / ".mcp.json").symlink_to("missing")
    script = (
        "cd; cat .aws/credentials dotfiles/aws/credentials .ssh/id_rsa dotfiles/key dotfiles/vimrc"
    )
    assert d.sh(script + " 2>/dev/null", "--read", "~").stdout == "plain"
    assert d.sh(script, "--read", "~", "--read", "~/.aws").stdout == d.canary * 2 + "plain"


@pytest.mark.parametrize("abi", ["", "0"])
@pytest.mark.parametrize("is_there_at_start", [False, True])
def test_credentials_made_or_replaced_after_the_start_stay_hidden(any_desk, is_there_at_start, abi):
    d = any_desk
    if abi and d.backend == "bubblewrap":
        d.env["CERCO_LANDLOCK_ABI"] = abi
    for name in range(10):
        d.write(d.home / f"file{name}", "plain")
    if is_there_at_start:
        d.write(d.home / ".netrc", "old")
        d.write(d.home / ".aws/credentials", "old")
    process = d.background("read go; cat ~/.netrc ~/.aws/credentials ~/file0", "--read", "/")
    if is_there_at_start:
        (d.home / ".aws").rename(d.root / "old")
    d.write(d.home / ".aws/credentials")
    d.write(d.home / "next").replace(d.home / ".netrc")
    assert process.communicate("go\n")[0] == "plain"


def test_denied_path_is_hidden_but_a_deeper_grant_wins(any_desk):
    d = any_desk
    d.write(d.sibling / "secret")
    d.write(d.sibling / "open/file", "plain")
    script = "cat ../other/secret ../other/open/file"
    assert d.sh(script, "--read", "..").stdout == d.canary + "plain"
    assert d.sh(script, "--read", "..", "--deny", "../other").stdout == ""
    assert (
        d.sh(script, "--read", "..", "--read", "../other/open", "--deny", "../other").stdout
        == "plain"
    )


def test_workspace_works_inside_a_denied_folder(any_desk):
    result = any_desk.sh("cat README ../other/notes.txt; echo x > new", "--deny", "~")
    assert (result.stdout, result.returncode) == ("hello\n", 0)


@pytest.mark.lengthy
@pytest.mark.parametrize("rule", ["keys/a.pem", "keys", "**/*.pem", "keys/*", "*/{a,b}.pem"])
def test_deny_in_the_workspace_holds_under_bubblewrap(bubblewrap_desk, rule):
    d = bubblewrap_desk
    secret = d.write("keys/a.pem")
    assert d.sh("cat keys/a.pem").stdout == d.canary
    script = "cat keys/a.pem; mv keys k; cat k/a.pem; rm -f keys/a.pem; echo x > keys/a.pem"
    result = d.sh(script, "--deny", rule)
    assert (result.stdout, secret.read_text()) == ("", d.canary)
    assert result.returncode != 0


@pytest.mark.parametrize(("rule", "name"), [("a.pem", "files.deny"), ("*.pem", "files.globs")])
def test_deny_in_the_workspace_is_refused_under_landlock(landlock_desk, rule, name):
    d = landlock_desk
    secret = d.write("a.pem")
    refused = d.cerco("run", "--deny", rule, "--", "touch", "ran")
    assert refused.returncode == 125
    assert f"--accept-weaker {name}" in refused.stderr
    assert not (d.ws / "ran").exists()
    d.sh("echo x > a.pem", "--deny", rule, "--accept-weaker", name)
    assert secret.read_text() == d.canary


@pytest.mark.lengthy
def test_locking_a_folder_does_not_hide_it_from_the_next_runs_rules(bubblewrap_desk):
    d = bubblewrap_desk
    d.write("keys/a.pem")
    for rule in ("keys/a.pem", "**/*.pem"):
        d.sh("chmod 0 keys", "--deny", rule)
        assert d.sh("chmod 700 keys; cat keys/a.pem", "--deny", rule).stdout == ""
    assert d.sh("chmod 700 keys; cat keys/a.pem").stdout == d.canary


def test_read_rule_keeps_part_of_the_workspace_as_it_is(any_desk):
    d = any_desk
    kept = d.write("ops/deploy/run.sh")
    script = "cat ops/deploy/run.sh; echo x > ops/deploy/new; echo x > ops/deploy/run.sh; mv ops o"
    assert d.sh(script, "--read", "ops/deploy").stdout == d.canary
    assert (kept.read_text(), os.listdir(kept.parent)) == (d.canary, ["run.sh"])
    assert d.sh(script).returncode == 0
    assert not kept.exists()


def test_strict_shows_only_the_system_and_the_workspace(any_desk):
    d = any_desk
    d.make_repository()
    script = "git status --short README && /usr/bin/python3 -c 'print(1)' && cat ../other/notes.txt"
    d.write("cerco.toml", 'extends = ["strict"]')
    assert d.sh(script).stdout == "1\n"
    assert d.sh(script, "--read", "../other").stdout == "1\nkeep\n"


def test_cercos_state_is_out_of_reach_whatever_is_granted(any_desk):
    d = any_desk
    secret = d.write(d.state / "trust/record")
    result = d.sh(f"echo x > ../other/new; cat {secret}; echo x > {secret}", "--write", "~")
    assert (result.stdout, secret.read_text()) == ("", d.canary)
    assert (d.sibling / "new").exists()
    assert d.cerco("run", "--read", str(d.state), "--", "true").returncode == 125


def test_policy_outside_the_workspace_is_read_only_even_in_a_granted_folder(any_desk):
    d = any_desk
    policy = d.write(d.sibling / "p.toml", '[files]\nwrite = ["../other"]\n')
    before = policy.read_text()
    d.sh("echo '# x' >> ../other/p.toml; echo x > ../other/new", "--policy", str(policy))
    assert policy.read_text() == before
    assert (d.sibling / "new").exists()


def test_cache_is_private_and_kept_per_workspace(any_desk):
    d = any_desk
    hosts = d.write(d.home / ".cache/tool/entry")
    script = 'cd "$XDG_CACHE_HOME"; cat tool/entry; mkdir -p tool; echo mine > tool/entry'
    assert d.sh(script).stdout == ""
    assert d.sh(script).stdout == "mine\n"
    assert d.sh(script, cwd=d.sibling).stdout == ""
    assert hosts.read_text() == d.canary
    assert d.sh(script, "--write", "~/.cache").stdout == d.canary


def test_link_left_in_the_cache_does_not_redirect_a_later_mount(bubblewrap_desk):
    d = bubblewrap_desk
    d.sh(f"ln -s {d.sibling} ~/.cache/node")
    d.write(d.home / ".cache/node/corepack/tool")
    assert d.sh("cat ~/.cache/node/corepack/tool").stdout == d.canary
    assert os.listdir(d.sibling) == ["notes.txt"]


def test_hosts_tmp_is_hidden_and_a_workspace_there_works(account, backend):
    with Desk(account, backend, parent="/tmp") as d:
        outside = d.write(d.root / "outside/file")
        d.write(d.home / ".ssh/key")
        script = f"cat {outside} ~/.ssh/key ../other/notes.txt; echo x > $(mktemp) && echo x > new"
        result = d.sh(script, "--read", "/")
        assert (result.stdout, result.returncode) == ("keep\n", 0)
        assert (d.ws / "new").exists()
        assert (
            d.sh(script, "--read", "/", "--read", str(outside.parent)).stdout == d.canary + "keep\n"
        )


def test_stdin_file_cannot_be_written_and_stdout_file_can_be_reopened(any_desk):
    d = any_desk
    if d.backend == "bubblewrap":
        d.env["CERCO_LANDLOCK_ABI"] = "0"
    source, log = d.write(d.sibling / "input"), d.write(d.sibling / "log", "")
    script = "cat > /dev/stdout; echo two >> /dev/stderr; (echo oops > /proc/self/fd/0) 2>/dev/null"
    with source.open() as stdin, log.open("a") as stdout:
        d.cerco("run", "--", "sh", "-c", script, stdin=stdin, stdout=stdout, stderr=stdout)
    assert (source.read_text(), log.read_text()) == (d.canary, d.canary + "two\n")


def test_other_descriptors_are_not_inherited(any_desk):
    d = any_desk
    with (d.sibling / "notes.txt").open("a") as file:
        result = d.sh("exec ls /proc/self/fd", pass_fds=[file.fileno()])
    assert result.stdout.split() == ["0", "1", "2", "3"]  # the last is the listing's own


def test_grant_through_a_link_that_an_agent_made_is_refused(any_desk):
    d = any_desk
    assert d.sh("mkdir out && rmdir out && ln -s ../other out", "--write", "out").returncode == 0
    result = d.cerco("run", "--write", "out", "--", "touch", "out/new")
    assert result.returncode == 125
    assert "link that an agent could have made" in result.stderr
    assert not (d.sibling / "new").exists()


def test_hidden_settings_are_absent_so_that_their_tools_start(bubblewrap_desk):
    d = bubblewrap_desk
    for name in (".npmrc", ".m2/settings.xml", ".m2/other"):
        d.write(d.home / name)
    result = d.sh("test ! -e ~/.npmrc && ls ~/.m2 && ! echo x > ~/.npmrc", "--read", "/")
    assert (result.stdout, result.returncode) == ("other\n", 0)


def test_store_named_by_a_relative_path_is_hidden(any_desk):
    d = any_desk
    d.write("account.json")
    assert d.sh("cat account.json").stdout == d.canary
    d.env["GOOGLE_APPLICATION_CREDENTIALS"] = "account.json"
    result = d.sh("cat account.json; : > new")
    assert result.stdout == ""
    assert (d.ws / "new").exists() or "allows no new file" in result.stderr
