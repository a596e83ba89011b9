"""Bad input stops the run with the place and the fix, and names cannot drive the terminal."""

import os

import pytest

BAD_POLICIES = {
    "empty": ("", "is empty", "version = 1"),
    "only comments": ("# soon\n", "is empty", "version = 1"),
    "newer": ("version = 2\nfuture = 1", "line 1: version 2", "Upgrade"),
    "quoted version": ('version = "1"', "line 1", "no quotes"),
    "endless version": ("version = 0x" + "f" * 9000, "line 1", "too large"),
    "unknown section": ("version = 1\n[file]", 'line 2: unknown key "file"', '"files"?'),
    "wrong section": ("[env]\ndeny = []", 'line 2: unknown key "env.deny"', "under [files]"),
    "wrong type": ('[files]\n\ndeny = "a"', 'line 3: "files.deny"', "must be a list"),
    "unknown preset": ('extends = ["pyhton"]', "line 1", '"python"?'),
    "mode": ('mode = "permissive"', "line 1", "--mode"),
    "syntax": ("[files]\ndeny = [a]", "line 2", "with quotes"),
    "curly quotes": ("extends = [\u201cstrict\u201d]", "line 1", "straight quotes"),
    "markdown": ("```toml\nversion = 1\n```", "line 1", "Remove the ```"),
    "json syntax": ('{\n"version": 1,\n}', "line ", "comma"),
    "json repeats": ('{"files": {"deny": ["a"]}, "files": {}}', '"files" appears twice', "Merge"),
    "binary": (bytes(range(255, -1, -1)), "not a text file", "UTF-8"),
    "huge": ("#" * (1 << 20) + "\nversion = 1", "larger than 1 MiB", "globs"),
    "huge key": ("k" * 900_000 + " = 1", "unknown key", "Choose from"),
    "too many globs": (f"files.deny = {['{a,b}' * 8] * 20_000}", "line 1", "Use fewer"),
    "nested lists": ("a = " + "[" * 500_000, "nested", "schema"),
    "nested keys": ("a." * 400_000 + "a = 1", "nested", "schema"),
    "nested json": ('{"a":' * 100_000, "nested", "schema"),
}


def refusal(desk, *flags):
    result = desk.cerco("run", *flags, "--", "touch", "ran")
    assert (result.returncode, result.stdout) == (125, ""), result.stderr
    assert not (desk.ws / "ran").exists()
    assert result.stderr.startswith("cerco: ")
    assert result.stderr.count("\n") == 1
    assert len(result.stderr) < 600
    return result.stderr


@pytest.mark.lengthy
@pytest.mark.parametrize("case", BAD_POLICIES)
def test_a_bad_policy_stops_the_run(desk, case):
    content, *expected = BAD_POLICIES[case]
    desk.write("cerco.toml", content if isinstance(content, bytes) else content.encode())
    message = refusal(desk)
    assert all(part in message for part in ("cerco.toml", *expected)), message


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--policy", "missing.toml"], "missing.toml does not exist"),
        (["--policy", ""], "path is empty"),
        (["--policy", "."], "not a regular file"),
        (["--policy", "fifo"], "not a regular file"),
        (["--policy", "/dev/zero"], "not a regular file"),
        (["--workspace", "~"], "home folder"),
        (["--write", ""], "cannot be empty"),
        (["--write", "*.log"], "only with --deny"),
        (["--deny", "*/../a"], "cannot follow a wildcard"),
        (["--preset", "claude"], 'Did you mean "claude-code"?'),
        (["--preset", ""], "Choose from: default"),
        (["--registry", "yarn"], "Choose from: pip, npm"),
        (["--publish", "8080:80"], "one number"),
        (["--publish", "0"], "from 1 to 65535"),
        (["--publish", "9" * 5000], "from 1 to 65535"),
        (["--env", "=a"], "name"),
        (["--env", "A B"], "Repeat it"),
        (["--env", "A*=b"], "name"),
        (["--timeout", "soon"], '"30s"'),
        (["--wrte=a"], 'Did you mean "--write"?'),
    ],
)
def test_a_bad_flag_stops_the_run(desk, flags, expected):
    os.mkfifo(desk.ws / "fifo")
    assert expected in refusal(desk, *flags)


def test_a_bad_user_config_is_named(desk):
    desk.write(desk.home / ".config/cerco/cerco.toml", "verison = 1")
    assert "~/.config/cerco/cerco.toml, line 1" in refusal(desk)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("explian", 'Did you mean "explain"?'),
        ("policy", "cerco policy --help"),
        ("policy show extra", "cerco policy show --help"),
        ("policy show --backend landlok", 'Did you mean "landlock"?'),
        ("explain exec no-such-program", "Give its path"),
    ],
)
def test_a_mistyped_command_says_what_to_type(desk, args, expected):
    result = desk.cerco(*args.split())
    assert (result.returncode, expected in result.stderr) == (125, True), result.stderr


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_accents_hide_the_same_files_in_any_locale(desk, locale):
    """Started without -I, which would ignore the variables that keep Python to ASCII."""
    desk.env |= {"LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    paths = [desk.write(name) for name in ("cafe\u0301/a", "sub/ni\u00f1o.txt")]
    text = 'files.deny = ["caf\u00e9/", "**/ni\u00f1o*"]\r\nenv.set.WORD = "\u00e9"\r\n'
    policy = desk.write(desk.home / "p.toml", text.encode("utf-16"))
    command = desk.command(
        "run", "--policy", policy, "--", "sh", "-c", 'cat "$@"; echo $WORD', "sh"
    )
    command.remove("-I")
    assert desk.host(*command, *paths).stdout == "\u00e9\n"


NAME = "a\x1b]0;x\x07\x9b\r\u202e"
ESCAPED = "a\\u001b]0;x\\u0007\\u009b\\r\\u202e"


@pytest.mark.parametrize(
    ("policy", "args"),
    [
        ('files.deny = ["*.pem"]', ["policy", "show"]),
        ('files.deny = ["*.pem"]', ["policy", "show", "--backend", "bubblewrap"]),
        ('files.deny = ["*.pem"]', ["explain", "read", NAME + ".pem"]),
        (f'"{ESCAPED}" = 1', ["policy", "check"]),
        (NAME, ["policy", "check"]),
        (f'files.write = ["link"]\nenv.set.A = "{ESCAPED}"', ["trust"]),
        ("", ["policy", "check", NAME]),
        ("", ["init", "--workspace", NAME]),
        ("", ["trust", "--" + NAME]),
    ],
)
def test_control_characters_never_reach_the_terminal(desk, policy, args):
    (desk.ws / "link").symlink_to(desk.write(NAME + ".pem"))
    desk.write("cerco.toml", policy)
    result = desk.cerco(*args)
    output = (result.stdout + result.stderr).replace("\n", "")
    assert "\\x1b" in output
    assert output.isprintable()


def test_a_closed_stdout_is_not_a_crash(desk):
    result = desk.host("sh", "-c", '"$@" >&-', "sh", *desk.command("explain", "read", "README"))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_grant_that_this_backend_cannot_give_is_said_to_grant_nothing(desk):
    policy = desk.write(desk.root / "p.toml", 'network.services = ["trustd"]')
    assert "network.services grants nothing" in desk.sh("true", "--policy", policy).stderr
    assert "grants nothing" not in desk.sh("true").stderr
