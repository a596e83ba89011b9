"""The private home: kept per workspace, apart from the real one, with stores and settings."""

import hashlib
import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

import cerco
from desk import wait_until

JAR = ".m2/repository/old/a.jar"


def test_tools_state_lasts_for_the_workspace_and_never_reaches_the_real_home(any_desk):
    desk = any_desk
    desk.write(desk.home / ".bashrc", "# mine\n")
    script = "mkdir -p ~/.tool ~/.config/x && echo kept > ~/.tool/state && echo y >> ~/.bashrc"
    assert desk.sh(script).returncode == 0
    assert desk.sh("cat ~/.tool/state").stdout == "kept\n"
    assert desk.sh("cat ~/.tool/state", cwd=desk.sibling).stdout == ""
    assert (desk.home / ".bashrc").read_text() == "# mine\n"
    assert not (desk.home / ".tool").exists()


def test_cache_is_private_where_the_real_home_is_shown_and_has_none(bubblewrap_desk):
    desk = bubblewrap_desk
    assert desk.sh("touch ~/.cache/new", "--read", "/").returncode == 0
    assert not (desk.home / ".cache/new").exists()


def test_home_and_var_tmp_are_at_their_usual_paths(bubblewrap_desk):
    desk = bubblewrap_desk
    result = desk.sh(f"echo $HOME; touch /var/tmp/{desk.canary}")
    assert (result.stdout, result.returncode) == (f"{desk.home}\n", 0)
    assert desk.sh(f"test -e /var/tmp/{desk.canary}").returncode == 1


@pytest.mark.lengthy
@pytest.mark.parametrize("target", ["../new", "../other/new", "~/Documents/new", "~/linked/new"])
def test_write_meant_for_the_host_fails(any_desk, target):
    desk = any_desk
    (desk.home / "Documents").mkdir()
    (desk.home / "linked").symlink_to(desk.sibling)
    script = f'mkdir -p "$(dirname {target})"; echo x > {target}'
    assert desk.sh(script).returncode != 0
    folder = target.removesuffix("/new")
    assert desk.sh(script, "--write", folder).returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("~/Documents/new", ("--deny", "~/Documents")),
        ("../new", ("--deny", "~/code")),
        ("~/absent/new", ("--write", "~/absent")),
    ],
)
def test_rule_does_not_send_a_write_to_the_private_home(any_desk, target, flags):
    (any_desk.home / "Documents").mkdir()
    script = f'mkdir -p "$(dirname {target})"; echo x > {target}'
    assert any_desk.sh(script, *flags).returncode != 0
    assert any_desk.sh("echo x > ~/.elsewhere", *flags).returncode == 0


def test_file_that_is_left_at_the_top_of_the_home_is_pointed_out_once(any_desk):
    desk = any_desk
    told = desk.sh("echo done > ~/report.txt; touch ~/.state").stderr
    assert told.startswith("cerco: ~/report.txt went to the sandbox's private home")
    assert Path(told.split()[-1], "report.txt").read_text() == "done\n"
    assert desk.sh("cat ~/report.txt").stderr == ""
    assert "~/report.txt went to" in desk.sh("echo again > ~/report.txt").stderr
    assert "~/.bashrc went to" in desk.sh("echo 'alias a=b' >> ~/.bashrc").stderr


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "links",
    [
        {".config": "dotfiles/config"},
        {".config/git": "../dotfiles/config/git", ".config/pip": "../dotfiles/config/pip"},
        {".config": "../disk/config", "../disk/config/git": "../../home/dotfiles/config/git"}
        | {"../disk/config/pip": "../../home/dotfiles/config/pip"},
    ],
    ids=["whole", "each", "chain"],
)
def test_linked_settings_folders_bring_their_settings_and_take_writes(any_desk, links):
    desk, kept = any_desk, any_desk.home / "dotfiles/config"
    desk.write(kept / "git/config", "[include]\npath = me\n")
    desk.write(kept / "git/me", "[user]\nname = Dev\n"), desk.write(kept / "git/ignore", "*.log\n")
    desk.write(kept / "pip/pip.conf", "[global]\nindex-url = https://example.com/simple\n")
    desk.write(kept / "git/other"), desk.write(desk.root / "disk/m2/repository/a.jar", "old\n")
    for link, target in {**links, ".m2": "../disk/m2"}.items():
        (desk.home / link).parent.resolve().mkdir(parents=True, exist_ok=True)
        (desk.home / link).symlink_to(target)
    desk.env["XDG_CONFIG_HOME"] = str(desk.home / ".config")
    script = """
        set -e; cd "${XDG_CONFIG_HOME:-$HOME/.config}"; git config user.name
        cat git/ignore ~/.m2/repository/a.jar; grep -o example.com pip/pip.conf
        echo more | tee -a state git/state >> ~/.m2/state
        cat git/other ~/dotfiles/config/git/other || touch ~/dotfiles/new || wc -l < git/state
    """
    for count in (1, 2):
        result = desk.sh(script)
        assert result.stdout == f"Dev\n*.log\nold\nexample.com\n{count}\n", result.stderr


def test_what_an_agent_deletes_or_locks_in_its_home_is_back_at_the_next_start(any_desk):
    desk = any_desk
    desk.make_repository(), desk.write(desk.home / JAR, "old\n")
    assert desk.sh("rm ~/.gitconfig && chmod 0 ~/.m2 $XDG_CACHE_HOME").returncode == 0
    script = f"touch $XDG_CACHE_HOME/new && git config user.name && cat ~/{JAR}"
    assert desk.sh(script).stdout == "Dev\nold\n"


def test_folders_above_a_workspace_in_tmp_refuse_writes(bubblewrap_desk):
    desk, workspace = bubblewrap_desk, bubblewrap_desk.root / "a/workspace"
    workspace.mkdir(parents=True)
    assert desk.sh("touch ../new || touch ../../new", cwd=workspace).returncode != 0


def test_what_an_agent_leaves_in_its_home_cannot_redirect_cerco(any_desk):
    desk = any_desk
    planted = f"ln -s {desk.sibling} ~/.config; ln -s {desk.sibling}/notes.txt ~/.gitconfig"
    assert (
        desk.sh(f"{planted}; ln -s {desk.sibling} ~/.m2; touch ~/data; chmod 0 ~").returncode == 0
    )
    desk.write(desk.home / ".gitconfig", "[user]\nname = Dev\n[include]\npath = more\n")
    desk.write(desk.home / "more", "[alias]\nst = status\n")
    desk.write(desk.home / JAR, "old\n"), desk.write(desk.home / "data/file", "data\n")
    result = desk.sh(f"git config user.name; cat ~/{JAR} ~/data/file", "--read", "~/data")
    assert result.stdout == "Dev\nold\ndata\n"
    assert [path.name for path in desk.sibling.iterdir()] == ["notes.txt"]
    assert (desk.sibling / "notes.txt").read_text() == "keep\n"


def test_earlier_grant_leaves_no_empty_file_behind(any_desk):
    desk = any_desk
    desk.write(desk.home / ".toolrc")
    assert desk.sh("cat ~/.toolrc", "--read", "~/.toolrc").stdout == desk.canary
    assert desk.sh("test -e ~/.toolrc || test -L ~/.toolrc").returncode == 1


def test_store_shows_the_hosts_entries_and_keeps_new_ones_private(bubblewrap_desk):
    desk = bubblewrap_desk
    jar = desk.write(desk.home / JAR, "old\n")
    assert desk.sh("cd ~/.m2/repository/old; cat a.jar > b.jar; echo x > a.jar").returncode == 0
    desk.write(jar.with_name("later.jar"), "later\n")
    assert desk.sh("cat ~/.m2/repository/old/*").stdout == "x\nold\nlater\n"
    assert (jar.read_text(), jar.with_name("b.jar").exists()) == ("old\n", False)


def test_what_was_installed_inside_stays_when_the_host_gets_that_store(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.sh(f"mkdir -p ~/.m2/repository/old ~/.local; echo mine > ~/{JAR}.own")
    desk.sh(f"ln -s {desk.sibling} ~/.local/lib")
    desk.write(desk.home / JAR, "old\n"), desk.write(desk.home / ".local/lib/a.py")
    assert desk.sh(f"cat ~/{JAR}*; ls ~/.local/lib").stdout == "old\nmine\na.py\n"


def test_sandboxes_that_run_at_once_lose_nothing_from_a_store(here):
    here.write(here.home / JAR, "old\n")

    def sh(box, script):
        return box.run(f"cd ~/.m2/repository && {script}", shell=True, check=True, text=True).stdout

    with cerco.Sandbox(backend="bubblewrap") as first:
        sh(first, "mkdir both && touch both/first")
        with cerco.Sandbox(backend="bubblewrap") as second:
            sh(second, "test -e both/first && touch both/second && rm old/a.jar")
            sh(second, "mkdir -p locked/in && chmod 555 locked/in locked")
            here.write(here.home / ".m2/repository/new/c.jar", "host\n")
            assert sh(first, "cat new/c.jar old/a.jar") == "host\nold\n"
    with cerco.Sandbox(backend="bubblewrap") as third:
        assert sh(third, "echo */*") == "both/first both/second locked/in new/c.jar\n"


GITCONFIG = """
    [user]
        name = Dev
        email = dev@example.com
        password = {0}
        pass = {0}
    [core]
        token = {0}
    [alias]
        st = status
        deploy = !curl -H 'Authorization: Bearer {0}' https://example.com
    [http]
        extraHeader = X-Key: {0}
    [url "https://me:{0}@example.com/"]
        insteadOf = https://example.com/
    [github]
        key = {0}
    [core]
        excludesFile = ~/.ignored
    [includeIf "gitdir:{1}/"]
        path = .work
    [include]
        path = ~/.aws/credentials
"""


def test_git_has_the_persons_settings_without_their_secrets(any_desk):
    desk = any_desk
    desk.make_repository()
    desk.write(desk.home / ".gitconfig", GITCONFIG.format(desk.canary, desk.ws.parent))
    desk.write(desk.home / ".work", f"[user]\nemail = work@example.com\n[x]\ny = {desk.canary}\n")
    desk.write(desk.home / ".aws/credentials", f"[user]\nname = {desk.canary}\n")
    desk.write(desk.home / ".ignored", "*.log\n"), desk.write("a.log")
    assert desk.sh("git st -s; git config user.email").stdout == "work@example.com\n"
    assert desk.canary not in desk.sh("git config -l; cat ~/.gitconfig ~/.gitconfig.*/*").stdout
    (desk.home / ".config").mkdir()
    assert desk.sh("git config user.email", "--read", "~/.config").stdout == "work@example.com\n"


ALIASES_WITH_SECRETS = [
    "!tool --password {}",
    "!mysql -uroot -p{} db",
    "!sshpass -p {} ssh h.test",
    "!docker login -u me -p {} r.test",
    "!DB_PASS={} ./deploy",
    "!curl https://ci.test/build?key={}",
    "!curl -d hello https://hooks.test/services/T0A1B2C3D4E5F6/{}",
]


def test_an_alias_that_may_hold_a_secret_fails_and_says_why(desk):
    desk.make_repository()
    for number, command in enumerate(ALIASES_WITH_SECRETS):
        desk.git("config", "--global", f"alias.a{number}", command.format("hunter"))
    desk.git("config", "--global", "alias.mine", "!GIT_AUTHOR_NAME=x git log -1 --author=Dev")
    assert "hunter" not in desk.sh("git config -l").stdout
    assert "may hold a secret" in desk.sh("git a0").stderr
    assert desk.sh("git mine").stdout.startswith("commit ")


def test_persons_global_hooks_run_inside(any_desk):
    desk = any_desk
    desk.make_repository()
    desk.write(desk.home / ".hooks/pre-commit", "#!/bin/sh\necho checked\n").chmod(0o755)
    desk.git("config", "--global", "core.hooksPath", "~/.hooks")
    assert desk.sh("git commit -q --allow-empty -m more").stderr == "checked\n"


def test_persons_later_edit_arrives_and_keeps_the_agents_own_settings(any_desk):
    desk = any_desk
    desk.make_repository()
    desk.sh("git config --global alias.mine status")
    desk.git("config", "--global", "user.name", "Renamed")
    assert desk.sh("git config user.name; git config alias.mine").stdout == "Renamed\nstatus\n"


@pytest.mark.parametrize("policy", ['extends = ["strict"]', 'files.deny = ["~/.gitconfig"]'])
def test_settings_stay_outside_where_the_policy_says_so(any_desk, policy):
    desk = any_desk
    desk.make_repository()
    assert desk.sh("git config user.name").stdout == "Dev\n"
    desk.write("cerco.toml", policy)
    assert desk.sh("git config user.name").stdout == ""


@pytest.mark.parametrize("flags", [(), ("--read", "/")])
def test_persons_work_in_their_home_does_not_disturb_a_sandbox(bubblewrap_desk, flags):
    desk = bubblewrap_desk
    desk.make_repository()
    desk.write(desk.home / ".ssh/known_hosts"), desk.write(desk.home / JAR)
    script = "read go; git status -s && git config user.name && touch ~/.m2/repository/new"
    running = desk.background(script, *flags)
    desk.git("config", "--global", "alias.st", "status")
    shutil.rmtree(desk.home / ".m2/repository/old"), shutil.rmtree(desk.sibling)
    assert running.communicate("go\n", 20)[0] == "Dev\n"
    assert running.returncode == 0


def replace(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


def test_granted_file_that_the_host_replaces_is_followed(here):
    written, read = (here.write(here.home / f"Documents/{n}.txt", "old\n") for n in "wr")
    policy = cerco.Policy(files={"write": [str(written)], "read": [str(read)]})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:

        def sh(script):
            return box.run(script, shell=True, text=True)

        for number in range(3):
            replace(written, f"{number}\n"), replace(read, f"{number}\n")
            assert sh(f"echo more >> {written}").returncode == 0
            assert written.read_text() == f"{number}\nmore\n"
        assert wait_until(lambda: sh(f"cat {read}").stdout == "2\n")
        assert sh(f"echo more >> {read}").returncode and sh(f"touch {read}.beside").returncode
        written.unlink()
        assert sh(f"echo lost >> {written}").returncode
        written.write_text("back\n")
        assert (sh(f"cat {written}").stdout, sh(f": > {written}").returncode) == ("back\n", 0)


@pytest.mark.parametrize("read", [[], ["~/Documents"], ["/"]])
@pytest.mark.parametrize("granted", ["out", "out/w.txt"])
def test_writes_follow_a_grant_whose_old_version_is_kept_as_a_backup(here, read, granted):
    file, granted = here.write(here.home / "Documents/out/w.txt"), here.home / "Documents" / granted
    backup = granted.with_name("backup")
    old = backup / "w.txt" if granted != file else backup
    policy = cerco.Policy(files={"write": [str(granted)], "read": read})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:
        for number in range(2):
            granted.rename(backup)
            here.write(file, f"{number}\n")
            box.run(f"echo more >> {file}", shell=True, check=True)
            assert box.run(f"echo never >> {old}", shell=True).returncode
            shutil.rmtree(backup) if granted != file else backup.unlink()
            box.run(f"echo again >> {file}", shell=True, check=True)
            assert file.read_text() == f"{number}\nmore\nagain\n"


def test_granted_folder_with_a_rule_inside_refuses_writes_once_it_is_moved(here):
    secret = here.write(here.home / "Documents/out/.env")
    policy = cerco.Policy(files={"write": [str(secret.parent)], "deny": [str(secret)]})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:
        box.run(["touch", secret.parent / "first"], check=True)
        secret.parent.rename(here.root / "away")
        here.write(secret)
        refused = box.run(["touch", secret.parent / "second"])
        assert refused.returncode
        assert "start a new sandbox" in [each.suggestion for each in refused.denials]
        assert box.run(["cat", secret]).returncode
    assert not (here.root / "away/second").exists()


@pytest.mark.lengthy
def test_latest_entry_of_a_store_wins_after_the_host_has_made_it_anew(here):
    store = here.write(here.home / JAR).parent.parent
    with cerco.Sandbox(backend="bubblewrap") as box:
        for number in map(str, range(16)):
            store.rename(here.root / number)
            here.write(here.home / JAR, number)
            read = partial(box.run, ["cat", here.home / JAR], text=True)
            assert wait_until(lambda: read().stdout == number)  # noqa: B023
            box.run(f"echo {number} > {store}/own", shell=True, check=True)
    assert cerco.run(["cat", store / "own"], backend="bubblewrap", text=True).stdout == "15\n"


def can(box, script):
    return box.run(script, shell=True).returncode == 0


def test_readable_folder_with_a_denied_path_deep_inside_is_not_shown_once_it_is_moved(here):
    file = here.write(here.home / "data/file")
    secret = here.write(here.home / "data/sub/secret")
    policy = cerco.Policy(files={"read": ["~/data"], "deny": [str(secret)]})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:
        assert can(box, f"cat {file}")
        file.parent.rename(here.root / "private")
        here.write(secret)
        assert wait_until(lambda: not can(box, f"cat {file}"))
        assert not can(box, f"cat {secret}")


@pytest.mark.parametrize("name", ["data", ".m2/repository"])
def test_folder_that_the_host_moves_away_is_no_longer_shown(here, name):
    folder = here.write(here.home / name / "old").parent
    policy = cerco.Policy(files={"read": ["~/data"] if name == "data" else []})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:
        assert can(box, f"cat {folder}/old")
        folder.rename(away := here.root / "private")
        assert wait_until(lambda: not can(box, f"cat {folder}/old"))
        assert not can(box, f"cat {folder}/{here.write(away / 'new').name}")
        assert can(box, f"touch {folder}/own && ls {folder} | grep own") == (name != "data")
        away.rename(folder)
        assert wait_until(lambda: can(box, f"cat {folder}/old"))


def test_broad_reads_follow_what_the_host_adds_to_the_home_or_removes(here):
    config = here.write(here.home / ".gitconfig", "")
    file = here.write(here.home / "notes/todo")
    policy = cerco.Policy(files={"read": ["/"], "write": [str(file)]})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:
        config.unlink(), shutil.rmtree(file.parent), here.write(file, "")
        secrets = [here.write(here.home / name) for name in (".netrc", ".netrc~", ".kube/config")]
        here.write(here.home / "new.txt"), here.write(here.home / "new/file")
        (here.home / "link").symlink_to("new")
        assert wait_until(lambda: can(box, "cat ~/new.txt ~/link/file && ! test -e ~/.gitconfig"))
        assert not any(can(box, f"cat {each}") for each in secrets)
        assert can(box, f"echo x > {file}") and not can(box, "touch ~/new/other")
    assert file.read_text() == "x\n"


@pytest.mark.lengthy
@pytest.mark.parametrize("write", [[], ["~/code/other"]])
@pytest.mark.parametrize("is_kept", [True, False])
def test_denied_path_stays_hidden_when_the_host_makes_its_folder_anew(here, write, is_kept):
    secret, backup = here.write(here.sibling / ".env"), here.sibling.with_name("backup")
    policy = cerco.Policy(files={"read": ["/"], "write": write, "deny": [str(secret)]})
    with cerco.Sandbox(policy, backend="bubblewrap") as box:
        assert can(box, "cat ../other/notes.txt")
        here.sibling.rename(backup) if is_kept else shutil.rmtree(here.sibling)
        for _ in range(2):
            here.write(secret), here.write(here.sibling / "notes.txt")
            assert wait_until(lambda: not can(box, f"cat {secret}"))
            assert not can(box, f"touch {backup}/new") and not can(box, f"cat {backup}/.env")
            assert can(box, "true")
            shutil.rmtree(here.sibling)


@pytest.mark.lengthy
def test_broad_reads_follow_an_entry_that_changes_its_kind(here):
    path, target = (
        here.write(here.home / ".vimrc", "first"),
        here.write(here.sibling / "rc", "link"),
    )
    here.write(here.home / ".config/gh/hosts.yml")
    with cerco.Sandbox(cerco.Policy(files={"read": ["/"]}), backend="bubblewrap") as box:
        (here.home / ".config").rename(here.home / ".config.bak")
        for _ in range(2):
            path.unlink(), path.symlink_to(target)
            assert wait_until(lambda: can(box, f"grep link {path}"))
            path.unlink(), here.write(path / "inner", "folder")
            assert wait_until(lambda: can(box, f"grep folder {path}/inner"))
            shutil.rmtree(path), here.write(path, "file")
            assert wait_until(lambda: can(box, f"grep file {path}"))
        assert not can(box, "cat ~/.config.bak/gh/hosts.yml")


def test_another_sandbox_cannot_cut_a_grant_by_removing_its_mount_point(here):
    folder = here.write(here.home / ".config/tool/settings").parent
    with cerco.Sandbox(cerco.Policy(files={"write": [str(folder)]}), backend="bubblewrap") as box:
        cerco.run(["rmdir", folder], backend="bubblewrap", check=True)
        assert can(box, f"mkdir -p {folder}; touch {folder}/new")
    assert (folder / "new").exists()


def test_command_can_clean_a_store_and_the_hosts_stays(bubblewrap_desk):
    desk = bubblewrap_desk
    jar = desk.write(desk.home / JAR)
    assert "not empty" in desk.sh("rmdir ~/.m2/repository").stderr
    result = desk.sh("rm -r ~/.m2 && find ~/.m2 -type f")
    assert (result.returncode, result.stdout, result.stderr, jar.exists()) == (0, "", "", True)


@pytest.mark.lengthy
def test_file_that_the_host_keeps_replacing_does_not_end_the_sandbox(here):
    file = here.write(here.home / "Documents/status", "0")
    with cerco.Sandbox(cerco.Policy(files={"write": [str(file)]}), backend="bubblewrap") as box:
        running = box.popen(["sleep", "60"])
        for number in range(1500):
            replace(file, str(number))
            time.sleep(0.0002)
        assert (box.run(["cat", file], text=True).stdout, running.poll()) == ("1499", None)


@pytest.mark.lengthy
def test_what_the_host_installs_shows_though_it_was_looked_for_before(bubblewrap_desk):
    desk = bubblewrap_desk
    jar = desk.write(desk.home / JAR, "old\n")
    script = f"""
        cat ~/{JAR} ~/{JAR}.new; read go
        for _ in $(seq 200); do test -e ~/{JAR}.new && break; sleep 0.05; done; cat ~/{JAR}*
    """
    running = desk.background(script)
    assert running.stdout.readline() == "old\n"
    time.sleep(0.1)
    replace(jar, "newer\n"), desk.write(f"{jar}.new", "added\n")
    assert running.communicate("go\n", 30)[0] == "newer\nadded\n"


def test_running_command_gets_the_tool_and_the_store_that_the_host_makes_anew(bubblewrap_desk):
    desk = bubblewrap_desk
    prefix = desk.home / "apps/tool"

    def install(text):
        shutil.rmtree(prefix, ignore_errors=True)
        shutil.rmtree(desk.home / ".m2/repository", ignore_errors=True)
        desk.write(prefix / "bin/tool", f"#!/bin/sh\ncat {prefix}/lib/answer\n").chmod(0o755)
        desk.write(prefix / "lib/answer", text), desk.write(desk.home / JAR, text)

    install("old\n")
    desk.env["PATH"] += f":{prefix}/bin"
    script = f"""
        echo own > ~/{JAR}.own; touch ready; read go
        for _ in $(seq 200); do [ "$(tool)$(cat ~/{JAR})" = newnew ] && break; sleep 0.05; done
        tool; echo later > ~/{JAR}.own2; cat ~/{JAR}*
    """
    running = desk.background(script)
    assert wait_until((desk.ws / "ready").exists)
    install("new\n")
    assert running.communicate("go\n", 30)[0] == "new\nnew\nown\nlater\n"
    assert desk.sh(f"cat ~/{JAR}*").stdout == "new\nown\nlater\n"
    assert not (desk.home / f"{JAR}.own2").exists()


def homes(desk):
    return {each["workspace"]: each for each in json.loads(desk.cerco("homes", "--json").stdout)}


@pytest.mark.lengthy
def test_homes_are_listed_with_their_sizes_and_freed_with_their_workspace(any_desk):
    desk = any_desk
    fill = "head -c 1000000 /dev/urandom | tee ~/.big > $XDG_CACHE_HOME/big; chmod 500 ~"
    desk.sh(fill, cwd=desk.sibling)
    kept = homes(desk)[str(desk.sibling)]
    assert 2_000_000 < kept["size"] < 2_200_000
    assert "~/code/other" in desk.cerco("homes").stdout
    shutil.rmtree(desk.sibling)
    desk.sh("true")
    assert wait_until(lambda: len(list((desk.state / "homes").iterdir())) == 1)


def test_home_of_a_workspace_on_another_machine_is_kept(desk):
    desk.sh("true", cwd=desk.sibling)
    note = Path(homes(desk)[str(desk.sibling)]["folder"], "workspace")
    note.write_text(note.read_text() + "another")
    shutil.rmtree(desk.sibling)
    assert list(homes(desk)) == [str(desk.sibling)]


def test_home_can_be_removed_by_hand_unless_it_is_in_use(desk):
    running = desk.background("touch ~/.state; read go")
    assert "is running" in desk.cerco("homes", "--remove", ".").stderr
    running.communicate("go\n", 20)
    assert desk.cerco("homes", "--remove", ".").returncode == 0
    assert desk.sh("test -e ~/.state").returncode == 1
    assert "has no private home" in desk.cerco("homes", "--remove", "../other").stderr


def test_emptying_the_real_cache_leaves_a_running_sandbox_its_own(any_desk):
    desk = any_desk
    desk.write(desk.home / ".cache/tool/entry")
    running = desk.background('cd "$XDG_CACHE_HOME"; echo kept > a; read go; touch b && cat a')
    shutil.rmtree(desk.home / ".cache")
    assert running.communicate("go\n", 20)[0] == "kept\n"


@pytest.mark.parametrize("parent", ["/var/tmp", "/dev/shm"], ids=["same disk", "another"])
def test_cache_from_its_first_place_is_taken_over(desk, parent):
    with tempfile.TemporaryDirectory(prefix="cerco-test-", dir=parent) as caches:
        desk.env["XDG_CACHE_HOME"] = caches
        name = hashlib.blake2b(bytes(desk.ws), digest_size=16).hexdigest()
        earlier = desk.write(f"{caches}/cerco/{name}/codex/history")
        assert desk.sh('cat "$XDG_CACHE_HOME/codex/history"').stdout == desk.canary
        assert not earlier.exists()
