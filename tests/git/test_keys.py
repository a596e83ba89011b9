"""Signing and pushing from a sandbox that never sees a key."""

import base64
import contextlib
import getpass
import http.server
import os
import pwd
import subprocess
import threading

import pytest

from desk import wait_until

COMMIT = "git commit -q --allow-empty -m signed"


@pytest.fixture
def repo(desk, backend, with_git):
    desk.backend = backend
    with_git(desk).make_repository()
    return desk


def with_preset(d, name):
    return "--policy", str(d.write(d.root / "p.toml", f'extends = ["{name}"]'))


def configure(d, settings):
    for name, value in settings.items():
        d.git("config", "--global", name, str(value))


def ssh_key(d, need):
    """Returns the public half. The private half is only in an agent."""
    key = d.write(d.home / ".ssh/config", "").with_name("key")
    d.host(need("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", key)
    d.env["SSH_AUTH_SOCK"] = str(d.root / "agent")
    d.start([need("ssh-agent"), "-Da", d.env["SSH_AUTH_SOCK"]])
    assert wait_until((d.root / "agent").exists)
    d.host("ssh-add", key)
    key.unlink()
    return key.with_suffix(".pub")


@pytest.mark.lengthy
@pytest.mark.parametrize("is_literal", [False, True])
def test_commits_are_signed_through_the_ssh_agent_and_say_why_not(repo, need, is_literal):
    d, public = repo, ssh_key(repo, need)
    signers = d.write(d.root / "signers", f"dev@example.com {public.read_text()}")
    key = f"key::{public.read_text().strip()}" if is_literal else "~/.ssh/key.pub"
    for name, value in (
        ("gpg.format", "ssh"),
        ("user.signingkey", key),
        ("commit.gpgsign", "true"),
    ):
        d.git("config", "--global", name, value)
    refused = d.sh(COMMIT)
    assert refused.returncode != 0 and "git-sign" in refused.stderr
    script = f"{COMMIT} && git tag -sm v v && ! ssh-add -l"
    result = d.sh(script, *with_preset(d, "git-sign"))
    assert result.returncode == 0, result.stderr
    for verb, name in (("verify-commit", "HEAD"), ("verify-tag", "v")):
        d.git("-c", f"gpg.ssh.allowedSignersFile={signers}", verb, name)


def another_key(d, name):
    d.host("ssh-keygen", "-qt", "ed25519", "-N", "", "-C", d.canary, "-f", d.root / name)
    d.host("ssh-add", d.root / name)
    return (d.root / f"{name}.pub").read_text().strip()


@pytest.fixture
def public(repo, need):
    """The key of a person who signs by ssh, but has not yet said with which."""
    public = ssh_key(repo, need)
    repo.write(repo.home / ".ssh/signers", f"dev@example.com {public.read_text()}")
    settings = {"gpg.format": "ssh", "gpg.ssh.allowedSignersFile": "~/.ssh/signers"}
    configure(repo, settings | {"commit.gpgsign": "true"})
    return public


@pytest.mark.lengthy
def test_the_default_key_command_picks_the_key_and_says_why_not(repo, public):
    d, flags = repo, with_preset(repo, "git-sign")
    configure(d, {"gpg.ssh.defaultKeyCommand": "ssh-add -L"})
    assert "git-sign" in d.sh(COMMIT).stderr
    # Neither the agent's own command nor its choice among the loaded keys is obeyed.
    other = another_key(d, "other")
    chosen = f"git -c gpg.ssh.defaultKeyCommand='echo {other}' commit -q --allow-empty -m chosen"
    result = d.sh(f"{COMMIT} && {chosen} && ! ssh-add -l", *flags)
    assert result.returncode == 0, result.stderr
    assert d.git("log", "-2", "--format=%s %G?") == "chosen G\nsigned G"
    d.host("ssh-add", "-D")
    assert "gave no public key" in d.sh(COMMIT, *flags).stderr


@pytest.mark.lengthy
def test_settings_for_other_folders_do_not_outweigh_the_default_key_command(repo, public):
    d, other = repo, another_key(repo, "other")
    ours = "[gpg \"ssh\"]\ndefaultKeyCommand = sh -c 'echo key::$(ssh-add -L 2>/dev/null)'\n"
    theirs = f'[user]\nsigningkey = {other}\n[gpg "ssh"]\ndefaultKeyCommand = echo {other}\n'
    for folder, text in (("code", ours), ("work", theirs)):
        configure(d, {f"includeIf.gitdir:~/{folder}/.path": d.write(d.root / folder, text)})
    result = d.sh(COMMIT, *with_preset(d, "git-sign"))
    assert d.git("log", "-1", "--format=%s %G?") == "signed G", result.stderr


@pytest.mark.lengthy
def test_a_key_command_is_not_run_from_the_workspace_and_shows_only_a_public_key(repo, public):
    d, flags = repo, with_preset(repo, "git-sign")
    script = f"touch {d.root}/ran; echo {d.canary}; echo {d.canary} >&2"
    for folder, message in ((d.ws, "the sandbox can write"), (d.root, "gave no public key")):
        assert not (d.root / "ran").exists()
        configure(d, {"gpg.ssh.defaultKeyCommand": f"sh {d.write(folder / 'key.sh', script)}"})
        result = d.sh(COMMIT, *flags)
        assert message in result.stderr and d.canary not in result.stdout + result.stderr
    assert (d.root / "ran").exists()


@pytest.mark.lengthy
@pytest.mark.parametrize("is_binary", [False, True])
def test_ssh_signatures_verify_as_outside_with_only_the_public_keys(repo, public, is_binary):
    d, flags, revoked = repo, with_preset(repo, "git-sign"), repo.home / ".ssh/revoked"
    good, stolen, unknown = public.read_text(), another_key(d, "stolen"), another_key(d, "unknown")
    for key in (good.strip(), stolen, unknown):
        d.git("commit", "--allow-empty", "-m", "signed", f"-S{key}")
    private = (d.root / "stolen").read_text()
    signers = f'# {d.canary}\ndev@example.com namespaces="git" {good}old@example.com {stolen}\n'
    d.write(d.home / ".ssh/signers", signers + private)
    if is_binary:
        d.host("ssh-keygen", "-kf", revoked, d.root / "stolen.pub")
    else:
        d.write(revoked, stolen + "\n")
    configure(d, {"gpg.ssh.revocationFile": revoked})
    log = "git log -3 --format=%G?"
    assert d.sh(log, *flags).stdout == d.host("sh", "-c", log).stdout == "U\nB\nG\n"
    copy = d.sh('cat "$(git config gpg.ssh.allowedSignersFile)"', *flags).stdout
    assert len(copy.splitlines()) == 2 and d.canary not in copy
    assert "G" not in d.sh(log, *flags, "--deny", str(revoked)).stdout


@pytest.mark.lengthy
def test_gpg_signatures_verify_as_outside_with_only_the_signers_public_key(repo, need):
    d, gpg = repo, (need("gpg"), "--batch", "--passphrase", "")
    (d.home / ".gnupg").mkdir(0o700)
    try:
        for name in ("good", "untrusted", "missing"):
            d.host(*gpg, "--quick-gen-key", f"{name}@example.com", "ed25519", "cert")
            listing = d.host(*gpg, "--with-colons", "-k", f"{name}@example.com").stdout
            fingerprint = listing.split("\nfpr")[1].split(":")[9]
            d.host(*gpg, "--quick-add-key", fingerprint, "ed25519", "sign")
            d.git("commit", "--allow-empty", "-m", name, f"-S{fingerprint}")
            if name == "untrusted":
                d.host(*gpg, "--import-ownertrust", input=f"{fingerprint}:2:\n")
        d.host(*gpg, "--yes", "--delete-secret-and-public-key", fingerprint)
        log = "git log -3 --format=%G?"
        result = d.sh(f"{log}; git verify-commit @~2 && gpg -k", *with_preset(d, "git-sign"))
        assert result.stdout == d.host("sh", "-c", log).stdout == "E\nU\nG\n", result.stderr
        assert result.returncode == 0
    finally:
        d.host("gpgconf", "--kill", "all")


@pytest.mark.lengthy
def test_commits_are_signed_through_the_gpg_agent_and_nothing_else_is(repo, need):
    d = repo
    (d.home / ".gnupg").mkdir(0o700)
    try:
        made = (
            "--batch",
            "--passphrase",
            "",
            "--quick-gen-key",
            "Dev <dev@example.com>",
            "ed25519",
        )
        assert d.host(need("gpg"), *made).returncode == 0
        d.git("config", "commit.gpgsign", "true")
        assert "git-sign" in d.sh(COMMIT).stderr
        script = f"{COMMIT}; echo release | $(git config gpg.program) -bsau dev"
        result = d.sh(script, *with_preset(d, "git-sign"))
        assert (result.stdout, "only git's commits" in result.stderr) == ("", True)
        assert d.git("log", "-1", "--format=%s %G?") == "signed G"
    finally:
        d.host("gpgconf", "--kill", "all")


@pytest.fixture
def remotes(repo):
    for name in ("own", "other"):
        repo.git("init", "-q", "--bare", str(repo.root / f"{name}.git"))
    return repo.root


def pushed(d, name):
    return d.git("-C", str(d.root / f"{name}.git"), "for-each-ref", "--format=%(refname:short)")


def test_a_push_over_ssh_without_the_preset_names_it(mounted, need):
    need("ssh")
    mounted.git("remote", "add", "origin", "git@git.test:own.git")
    result = mounted.sh("git push -q origin main")
    assert result.returncode == 128
    assert "--preset git-push" in result.stderr


@pytest.fixture
def over_ssh(repo, remotes, need):
    """The address of the remotes' folder."""
    if pwd.getpwuid(os.getuid()).pw_shell.endswith(("nologin", "false")):
        pytest.skip("sshd runs no command for an account without a shell")
    d, public = repo, ssh_key(repo, need)
    d.host("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", d.root / "host")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    settings = f"HostKey {d.root}/host\nAuthorizedKeysFile {public}\nStrictModes no\nUsePAM yes\n"
    server = f"{need('sshd')} -i -f {d.write(d.root / 'sshd', settings)}"
    config = f"ProxyCommand {server}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
    d.git("config", "--global", "core.sshCommand", f"ssh -qF {d.write(d.root / 'ssh', config)}")
    return f"{getpass.getuser()}@git.test:{remotes}"


@pytest.mark.lengthy
def test_a_push_over_ssh_reaches_only_the_repositorys_own_remote(repo, over_ssh):
    d, url = repo, over_ssh
    d.git("remote", "add", "origin", f"{url}/own.git")
    flags = with_preset(d, "git-push")
    script = f"git push -qu origin main && git fetch -q && ! git push {url}/other.git main"
    result = d.sh(f"{script} && git remote set-url origin {url}/other.git", *flags)
    assert result.returncode == 0, result.stderr
    assert (pushed(d, "own"), pushed(d, "other")) == ("main", "")
    assert "was set in a sandbox" in d.cerco("run", *flags, "--", "true").stderr
    d.git("config", "cerco.push", f"{url}/other.git")
    d.sh("git push -q", *flags)
    assert pushed(d, "other") == "main"


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("file", "beside"), [("shared", ""), ("shared", "[core] pager = x"), (".git/config", "[a] b")]
)
def test_an_address_that_a_sandbox_wrote_in_any_way_is_not_pushed_to(desk, file, beside):
    desk.backend = "landlock"  # where a file can be written in place
    desk.make_repository()
    desk.git("config", "include.path", "../shared")
    desk.sh(f"""printf '%s\\n' '[remote "origin"] url = git.test:a' '{beside}' >> {file}""")
    assert desk.git("config", "remote.origin.url") == "git.test:a"
    result = desk.cerco("run", *with_preset(desk, "git-push"), "--", "true")
    assert "was set in a sandbox" in result.stderr


@contextlib.contextmanager
def over_http(d, password):
    """The address of the remotes' folder. With no password, a request must have no log-in."""
    login = password and "Basic " + base64.b64encode(f"dev:{password}".encode()).decode()

    class Git(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != login:
                return self.send_error(403)
            path, _, query = self.path.partition("?")
            env = {**d.env, "GIT_PROJECT_ROOT": str(d.root), "GIT_HTTP_EXPORT_ALL": "1"}
            env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            env |= {"REMOTE_USER": "dev", "CONTENT_TYPE": self.headers["Content-Type"] or ""}
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            done = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
            return self.wfile.write(b"HTTP/1.0 200 OK\r\n" + done.stdout)

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Git) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://localhost:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.lengthy
def test_a_push_over_http_gets_the_saved_log_in_for_that_remote_alone(desk, with_git):
    d = with_git(desk)
    d.make_repository()
    for name in ("own", "other"):
        d.git("init", "-q", "--bare", str(d.root / f"{name}.git"))
    with over_http(d, d.canary) as url:
        d.git("remote", "add", "origin", f"{url}/own.git")
        d.git("config", "--global", "credential.helper", "store")
        flags = with_preset(d, "git-push")
        assert "none saved" in d.cerco("run", *flags, "--", "true").stderr
        d.write(d.home / ".git-credentials", url.replace("//", f"//dev:{d.canary}@") + "\n")
        result = d.sh(f"git push -qu origin main; git push {url}/other.git main; env", *flags)
    assert (pushed(d, "own"), pushed(d, "other")) == ("main", ""), result.stderr
    assert d.canary not in result.stdout + result.stderr


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("setting", "is_private"),
    [("pushInsteadOf", False), ("pushurl", False), ("pushInsteadOf", True)],
)
def test_a_remote_is_fetched_over_http_and_pushed_to_over_ssh(repo, over_ssh, setting, is_private):
    d = repo
    with over_http(d, d.canary if is_private else None) as url:
        d.git("remote", "add", "origin", f"{url}/own.git")
        if setting == "pushurl":
            d.git("config", "remote.origin.pushurl", f"{over_ssh}/own.git")
        else:
            configure(d, {f"url.{over_ssh}/.pushInsteadOf": f"{url}/"})
        if is_private:
            d.write(d.home / ".git-credentials", url.replace("//", f"//dev:{d.canary}@") + "\n")
        askpass = d.write(d.root / "askpass", f"#!/bin/sh\ntouch {d.root}/asked\n")
        askpass.chmod(0o755)
        configure(d, {"credential.helper": "store", "core.askPass": askpass})
        script = f"git push -q origin main && git ls-remote origin && ! git fetch {url}/other.git"
        result = d.sh(script, *with_preset(d, "git-push"))
    assert result.returncode == 0, result.stderr
    assert pushed(d, "own") == "main" and "refs/heads/main" in result.stdout
    assert not (d.root / "asked").exists()


@pytest.mark.lengthy
def test_an_ssh_command_is_not_run_from_the_workspace(repo):
    d = repo
    configure(d, {"core.sshCommand": f"sh {d.write('ssh.sh', f'touch {d.root}/ran')}"})
    d.git("remote", "add", "origin", "git.test:own.git")
    result = d.sh("git push origin main", *with_preset(d, "git-push"))
    assert "the sandbox can write" in result.stderr and not (d.root / "ran").exists()


def test_a_signing_program_on_path_is_not_run_if_it_links_into_the_workspace(repo):
    canary = repo.root / "ran"
    repo.write("tools/mygpg", f"#!/bin/sh\ntouch {canary}\n").chmod(0o755)
    repo.host("sh", "-c", "mkdir ~/bin; ln -s $PWD/tools/mygpg ~/bin")
    repo.env["PATH"] = f"{repo.home}/bin:{repo.env['PATH']}"
    repo.git("config", "--global", "gpg.program", "mygpg")
    result = repo.sh("git commit -S --allow-empty -m x", *with_preset(repo, "git-sign"))
    assert ("Move it out of there" in result.stderr, canary.exists()) == (True, False)
    repo.host("git", "commit", "-S", "--allow-empty", "-m", "x")
    assert canary.exists()
