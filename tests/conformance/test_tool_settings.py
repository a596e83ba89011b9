"""Tools' settings and folders, where they are not in their usual places."""

import pytest

MIRROR = "https://mirror.test/simple"


@pytest.mark.lengthy
@pytest.mark.parametrize("config", [None, "home/.settings", "elsewhere"])
def test_pip_finds_its_mirror_and_follows_the_persons_changes(any_desk, config):
    d, ask = any_desk, "/usr/bin/python3 -m pip config get global.index-url"
    if config:
        d.env["XDG_CONFIG_HOME"] = str(d.root / config)
    file = d.root / (config or "home/.config") / "pip/pip.conf"
    d.write(file, f"[global]\nindex-url = https://dev:{d.canary}@mirror.test/simple")
    assert d.sh(f"{ask}; grep -rs {d.canary} ~/ {d.root}").stdout == f"{MIRROR}\n"
    file.unlink()
    assert d.sh("cat ${XDG_CONFIG_HOME:-~/.config}/pip/pip.conf").returncode == 1


def test_a_system_file_is_replaced_by_a_copy_only_if_it_holds_a_password(any_desk):
    d, text = any_desk, "<settings><!-- <password>example</password> --><offline>true</offline>{}"
    d.env["MAVEN_HOME"] = str(d.root / "maven")
    file = d.write(d.root / "maven/conf/settings.xml", text.format("</settings>"))
    assert d.sh(f"cat {file}").stdout == file.read_text()
    servers = f"<servers><server><password>{d.canary}</password></server></servers></settings>"
    d.write(file, text.format(servers))
    said = d.sh(f"cat {file} ~/.m2/settings.xml").stdout
    assert "<offline>true" in said
    assert d.canary not in said
    assert d.canary in d.sh(f"cat {file}", "--read", str(file)).stdout


def test_a_moved_folder_is_private_but_for_its_stores(bubblewrap_desk):
    """As in a container image, it lies in a folder that is shown."""
    d = bubblewrap_desk
    home = d.root / "local/cargo"
    d.env |= {"CARGO_HOME": str(home), "JAVA_HOME": str(home.parent)}
    d.write(home / "bin/tool", "tool\n")
    d.write(home / "config.toml", f'net.retry = 7\nregistry.token = "{d.canary}"')
    script = "cd $CARGO_HOME; mkdir registry; echo new > registry/a; cat bin/tool config.toml"
    assert d.sh(script).stdout == "tool\n[net]\nretry = 7\n"
    assert d.sh("cat $CARGO_HOME/registry/a").stdout == "new\n"
    assert sorted(path.name for path in home.iterdir()) == ["bin", "config.toml"]


def test_other_projects_patches_in_pre_commits_store_are_hidden(bubblewrap_desk):
    d = bubblewrap_desk
    d.write(d.home / ".cache/pre-commit/patch1700000000-1")
    d.write(d.home / ".cache/pre-commit/db.db", "hooks\n")
    result = d.sh("cd ~/.cache/pre-commit; cat db.db patch*; echo new > more")
    assert (result.stdout, result.returncode) == ("hooks\n", 0)


def test_without_mounts_tools_that_search_the_folders_above_find_harmless_files(landlock_desk):
    d = landlock_desk
    file = d.write(d.home / ".cargo/config.toml", "[net]\nretry = 7\n")
    assert d.sh(f"cat {file}").stdout == file.read_text()
    d.write(file, f'[env]\nDATABASE = "{d.canary}"\n')
    assert d.canary not in d.sh(f"cat {file} ~/.cargo/config.toml").stdout
