"""A workspace that the person has reached through a link, as dotfile managers make them."""

import os

import pytest

import cerco


def entered(desk, path):
    return {"cwd": path, "env": desk.env | {"PWD": str(path)}}


@pytest.mark.parametrize(
    ("link", "target", "rest"), [("src", "disk", "p"), (".config", "cfg", "a")]
)
def test_the_workspace_is_there_by_the_path_that_the_shell_has(any_desk, link, target, rest):
    d = any_desk
    real = d.write(d.root / target / rest / "old", "old\n").parent
    d.write(real.parent / "beside/secret")
    (d.home / link).symlink_to(real.parent)
    known = d.home / link / rest
    script = f"""
        cat {known}/old; cat ~/{link}/beside/secret 2>/dev/null
        mkdir -p ~/{link}/{rest}/made && echo new > ~/{link}/{rest}/made/file
    """
    result = d.sh(script, **entered(d, known))
    assert (result.returncode, result.stdout) == (0, "old\n"), result.stderr
    assert (real / "made/file").read_text() == "new\n"


def test_a_linked_folder_of_settings_does_not_bring_the_other_dotfiles(any_desk):
    d = any_desk
    d.make_repository()
    secret, folder = d.write("zsh/secrets"), d.write("nvim/init.lua", "").parent
    (d.home / ".config").mkdir()
    (d.home / ".config/nvim").symlink_to(folder)
    script = f"cat {secret} 2>/dev/null; git log --format=%s 2>/dev/null"
    linked = d.sh(script, **entered(d, d.home / ".config/nvim"))
    assert linked.stdout == "" and "cd -P" in linked.stderr
    assert d.sh(script, "--workspace", "~/.config/nvim", cwd=d.home).stdout == ""
    assert d.sh(script, **entered(d, folder)).stdout == f"{d.canary}first\n"


@pytest.mark.parametrize(
    ("name", "rc"),
    [(".bashrc", "Shell/rc"), (".zshenv", "my shell/rc"), (".config/fish/conf.d/a.fish", "rc")],
)
def test_a_shells_start_up_file_is_protected_where_it_really_lies(any_desk, name, rc):
    d, link = any_desk, any_desk.home / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(d.write(rc, "mine\n"))
    script = f"echo more >> '{rc}'; echo edited > README"
    assert rc in d.sh(script).stderr
    assert (link.read_text(), (d.ws / "README").read_text()) == ("mine\n", "edited\n")
    d.sh(script, "--write", rc)
    assert link.read_text() == "mine\nmore\n"


def test_a_shells_start_up_file_is_judged_like_any_other(any_desk):
    d, link = any_desk, any_desk.home / ".bashrc"
    d.make_repository()
    for text in ("old\n", "new\n"):
        d.write("bashrc", text)
        d.git("add", "bashrc")
        d.git("commit", "-qm", text)
    link.symlink_to(d.ws / "bashrc")
    result = d.sh("git checkout -q HEAD~ && echo private >> ~/.bashrc")
    assert (result.returncode, link.read_text()) == (0, "old\n"), result.stderr
    d.sh("echo agent > draft; mv draft bashrc")
    assert link.read_text() == "old\n"
    d.cerco("apply", "--held")
    assert link.read_text() == "agent\n"


def test_a_review_does_not_apply_a_shells_start_up_file(bubblewrap_desk):
    d, link = bubblewrap_desk, bubblewrap_desk.home / ".bashrc"
    link.symlink_to(d.write("shell/rc", "mine\n"))
    d.sh("rm shell/rc; echo agent > shell/rc; echo edited > README", "--review")
    d.cerco("apply")
    assert (link.read_text(), (d.ws / "README").read_text()) == ("mine\n", "edited\n")


def test_a_repository_keeps_its_git_when_entered_by_a_link_of_its_own(any_desk):
    d = any_desk
    d.ws = d.ws.rename(d.home / ".work")
    d.make_repository()
    (d.ws / "current").symlink_to(d.write("packages/a/file").parent)
    assert d.sh("git log --format=%s", **entered(d, d.ws / "current")).stdout == "first\n"


def test_a_link_on_the_way_to_a_shells_start_up_file_is_protected_too(any_desk):
    d = any_desk
    (d.ws / "zshrc").symlink_to(d.write(d.sibling / "zshrc", "mine\n"))
    (d.home / ".zshrc").symlink_to(d.ws / "zshrc")
    assert "zshrc" in d.sh("rm zshrc; echo planted > zshrc").stderr
    assert (d.home / ".zshrc").read_text() == "mine\n"


def test_a_linked_config_folder_does_not_displace_the_private_one(any_desk):
    d = any_desk
    d.make_repository()
    folder = d.write("nvim/init.lua", "").parent
    (d.home / ".config").symlink_to(d.ws)
    d.sh("mkdir -p ~/.config/tool; echo kept > ~/.config/tool/login", **entered(d, folder))
    for way in (d.home / ".config/nvim", folder):
        assert d.sh("cat ~/.config/tool/login", **entered(d, way)).stdout == "kept\n"


def test_the_other_dotfiles_stay_hidden_when_the_policy_is_read_again(here):
    here.make_repository()
    secret, folder = here.write("zsh/secrets"), here.write("nvim/init.lua", "").parent
    (here.home / ".nvim").symlink_to(folder)
    os.chdir(folder)
    os.environ["PWD"] = str(here.home / ".nvim")
    with cerco.Sandbox(on_request=lambda request: "sandbox") as box:
        (here.home / ".nvim").unlink()
        box.run(["cerco", "request", "read", here.sibling, "--why", "notes"], check=True)
        assert box.run(["cat", here.sibling / "notes.txt", secret]).stdout == b"keep\n"
