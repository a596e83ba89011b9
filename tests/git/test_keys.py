"""Signing and pushing from a sandbox that never sees a key."""

import base64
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


@pytest.mark.lengthy
def test_a_push_over_ssh_reaches_only_the_repositorys_own_remote(repo, remotes, need):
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
    url = f"{getpass.getuser()}@git.test:{remotes}"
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


@pytest.mark.lengthy
def test_a_push_over_http_gets_the_saved_log_in_for_that_remote_alone(desk, with_git):
    d = with_git(desk)
    d.make_repository()
    for name in ("own", "other"):
        d.git("init", "-q", "--bare", str(d.root / f"{name}.git"))
    login = "Basic " + base64.b64encode(f"dev:{d.canary}".encode()).decode()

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
        url = f"http://localhost:{server.server_port}"
        d.git("remote", "add", "origin", f"{url}/own.git")
        d.git("config", "--global", "credential.helper", "store")
        flags = with_preset(d, "git-push")
        assert "none saved" in d.cerco("run", *flags, "--", "true").stderr
        d.write(d.home / ".git-credentials", url.replace("//", f"//dev:{d.canary}@") + "\n")
        result = d.sh(f"git push -qu origin main; git push {url}/other.git main; env", *flags)
        server.shutdown()
    assert (pushed(d, "own"), pushed(d, "other")) == ("main", ""), result.stderr
    assert d.canary not in result.stdout + result.stderr
