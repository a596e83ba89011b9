import ctypes
import os

import pytest

import cerco
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.policy.decide import Access, decide
from cerco.core.policy.loader import sources
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.workspace import absolute, resolve_workspace
from cerco.core.policy.model import source_of
from cerco.windows_host import winpaths


def load(**sections):
    host, disk = Host.current(), Disk()
    policy = source_of(cerco.Policy(**sections))
    return load_perimeter(resolve_workspace(".", host, disk), policy, None, host, disk)


def rule_for(perimeter, operation, path):
    """The name of the rule that refuses it; None if it is allowed."""
    decision = decide(perimeter, Access(operation, Disk().resolve(absolute(str(path))).path))
    return None if decision.allowed else decision.rule


def short_form(path):
    short = ctypes.create_unicode_buffer(1024)
    assert ctypes.windll.kernel32.GetShortPathNameW(str(path), short, 1024)
    assert "~" in short.value
    return short.value


def spellings(path):
    plain = str(path)
    return [
        plain,
        plain.upper(),
        plain.lower().replace("\\", "/"),
        plain + ". .",
        plain + ":stream",
        plain + "::$DATA",
        "\\\\?\\" + plain,
        "\\\\.\\" + plain,
        plain[2:],
        f"{path.parent}\\gone\\..\\{path.name}",
        short_form(path),
    ]


def test_every_spelling_of_a_credential_is_denied_until_it_is_granted(inside):
    key = inside.write(inside.home / ".ssh" / "id_ed25519_work")
    closed, opened = load(), load(files={"read": ["~\\.SSH"]})
    for spelling in spellings(key):
        assert rule_for(closed, "read", spelling) == "credentials", spelling
        assert rule_for(opened, "read", spelling) is None, spelling


def test_every_spelling_of_a_deny_hides_the_same_file(inside):
    secret = inside.write(inside.home / "Private Papers" / "Tax Return.txt")
    assert rule_for(load(files={"read": ["/"]}), "read", secret) is None
    for spelling in spellings(secret):
        rules = [rule for rule in load(files={"deny": [spelling]}).rules if not rule.is_built_in]
        assert [rule.path for rule in rules] == [winpaths.internal(str(secret))], spelling


@pytest.mark.parametrize(
    "name", [".MCP.JSON", ".mcp.json.", ".Git\\Hooks\\pre-commit", "CERCO.TOML"]
)
def test_a_protected_name_that_does_not_exist_is_protected_in_any_case(inside, name):
    inside.write(".git/HEAD", "ref: refs/heads/main\n")
    assert rule_for(load(), "write", name) in ("protected", "policy")
    assert rule_for(load(), "write", name + "x" if "\\" not in name else "hooks") is None


def test_a_deny_beats_a_grant_of_the_same_missing_name_in_another_case(inside):
    perimeter = load(files={"write": ["later"], "deny": ["LATER"]})
    assert rule_for(perimeter, "write", "later") == "files.deny"


def test_globs_ignore_case_and_take_backslashes_and_drives(inside):
    found = inside.write("Keys/Server.PEM")
    for pattern in ("keys\\**\\*.pem", f"{inside.ws}\\**\\*.Pem", "{%s/keys,x}/*.pem" % inside.ws):  # noqa: UP031
        perimeter = load(files={"deny": [pattern]})
        assert perimeter.rules.at(winpaths.internal(str(found))).name == "files.globs"
        assert rule_for(perimeter, "read", "KEYS/new.pEm") == "files.globs"
        assert rule_for(perimeter, "read", "KEYS/new.txt") is None


@pytest.mark.parametrize(
    "store",
    [
        "AppData/Roaming/Microsoft/Credentials",
        "AppData/Roaming/Microsoft/Protect",
        "AppData/Roaming/GitHub CLI",
        "AppData/Roaming/gcloud",
        "AppData/Local/Google/Chrome/User Data",
        ".config/gh",
        ".aws",
    ],
)
def test_the_systems_credential_stores_are_hidden(inside, store):
    assert rule_for(load(), "read", inside.home / store / "secret") == "credentials"
    assert (
        rule_for(wide := load(files={"read": ["/"]}), "read", inside.home / store) == "credentials"
    )
    assert rule_for(wide, "read", inside.home / f"{store}-notes") is None


def test_the_profile_is_hidden_but_for_toolchains_and_folders_on_path(inside, monkeypatch):
    tools, home = inside.local / "Some Tool", inside.home
    shown = [
        tools / "tool.dll",
        home / ".cargo/bin/cargo.exe",
        home / "kit/lib/a",
        inside.root / "a",
    ]
    hidden = [home / "code/other/.env", home / "notes", home / "kit/.env", inside.local / "App/a"]
    for path in (*shown, *hidden, home / "kit/bin/kit.exe"):
        inside.write(path)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']};{tools};{home};{home / 'kit/bin'};bin;C:x")
    assert {rule_for(load(), "read", path) for path in shown} == {None}
    assert {rule_for(load(), "read", path) for path in hidden} == {"default"}
    for wide in ("/", "~"):
        assert {rule_for(load(files={"read": [wide]}), "read", path) for path in hidden} == {None}


def test_a_store_that_a_variable_moved_is_hidden_in_both_places(inside, monkeypatch):
    monkeypatch.setenv("APPDATA", str(inside.root / "Redirected"))
    monkeypatch.setenv("KUBECONFIG", f"{inside.root / 'one'};{inside.root / 'two'}")
    perimeter = load()
    for path in ("Redirected/gcloud", "Ana Perez/AppData/Roaming/gcloud", "one", "two"):
        assert rule_for(perimeter, "read", inside.root / path) == "credentials"


def test_state_is_in_local_appdata_and_cannot_be_granted(inside):
    assert rule_for(load(), "read", inside.state / "trust") == "state"
    with pytest.raises(cerco.PolicyError, match="cannot be granted"):
        load(files={"write": [str(inside.state).upper()]})


def test_the_users_own_policy_is_in_appdata(inside):
    inside.write(inside.roaming / "cerco" / "cerco.toml", "[files]\ndeny = ['README']\n")
    assert rule_for(load(), "read", "readme") == "files.deny"


def test_strict_shows_the_system_and_nothing_of_linux(inside):
    perimeter = load(extends=["strict"])
    assert rule_for(perimeter, "read", os.environ["COMSPEC"]) is None
    assert rule_for(perimeter, "read", inside.home / "notes") == "strict"
    assert all(rule.path == "/" or winpaths.is_internal(rule.path) for rule in perimeter.rules)


def test_variables_have_no_case(inside, monkeypatch):
    monkeypatch.setenv("My_Token", inside.canary)
    assert "MY_TOKEN" not in load().env
    env = load(env={"pass": ["my_*"], "set": {"Path": "C:\\tools"}}).env
    assert (env["MY_TOKEN"], env["PATH"]) == (inside.canary, "C:\\tools")
    assert env["SYSTEMROOT"] == os.environ["SYSTEMROOT"]
    credential = {"env": "my_token", "host": "api.example.com"}
    assert inside.canary not in load(env={"pass": ["*"]}, credentials=[credential]).env.values()


def test_a_banned_program_is_found_by_its_ending(inside):
    assert rule_for(load(process={"deny_exec": ["CMD"]}), "exec", os.environ["COMSPEC"])
    assert rule_for(load(), "exec", os.environ["COMSPEC"]) is None


def test_a_worktrees_pointer_may_name_a_drive(inside):
    common = inside.home / "code" / "Main" / ".git"
    own = common / "worktrees" / "Project"
    inside.write(common / "HEAD")
    inside.write(common / "objects" / "x")
    inside.write(own / "HEAD")
    inside.write(own / "commondir", "../..\n")
    inside.write(own / "gitdir", (inside.ws / ".git").as_posix() + "\n")
    inside.write(".git", f"gitdir: {own.as_posix().lower()}\n")
    assert rule_for(load(), "write", common / "objects" / "new") is None
    assert rule_for(load(), "write", common / "hooks" / "pre-commit") == "protected"


@pytest.mark.parametrize("path", ["\\\\.\\pipe\\x", "C:notes", "%APPDATA%\\x", "\\\\server"])
def test_a_path_that_names_no_file_is_refused_with_the_fix(inside, path):
    with pytest.raises(cerco.PolicyError, match=r"device|slash|not expanded|share"):
        load(files={"deny": [path]})


def test_the_home_folder_and_whole_drives_are_no_workspaces(inside):
    for named in (str(inside.home).upper(), short_form(inside.home), "C:\\", "~\\", "Z:\\"):
        with pytest.raises(cerco.UsageError, match="cannot be the workspace"):
            resolve_workspace(named, Host.current(), Disk())


def test_a_ceiling_that_a_user_owns_stops_everything(inside, monkeypatch):
    assert sources.CEILING_FILE == "/C:/ProgramData/cerco/ceiling.toml"
    ceiling = inside.write(inside.root / "ceiling.toml", "")
    monkeypatch.setattr(sources, "CEILING_FILE", winpaths.internal(str(ceiling)))
    with pytest.raises(
        cerco.PolicyError, match=r"cannot be relied on.*not owned by Administrators"
    ):
        load()
