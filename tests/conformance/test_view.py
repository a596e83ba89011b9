"""What a command sees by default: the system, its workspace and toolchains, and nothing else."""

import os
import shutil
import sys

import pytest

import cerco

ELSEWHERE = [
    "home/code/other/.env",
    "home/Documents/tax.txt",
    "home/.bashrc",
    "home/.config/some-cli/auth.json",
    "home/notes.txt",
    "data/customers.csv",
]
READS_ITS_LIBRARY = '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/../lib/answer"\n'


def program(desk, path, content=READS_ITS_LIBRARY):
    desk.write(path, content).chmod(0o755)
    return path


def installation(desk, prefix):
    desk.write(prefix / "lib/answer", "found\n")
    return program(desk, prefix / "bin/tool")


def put_on_path(desk, folder):
    desk.env["PATH"] = f"{folder}:{desk.env['PATH']}"


def count_readable(desk, paths, *flags):
    script = "".join(f"cat '{path}'; echo\n" for path in paths)
    return desk.sh(script, *flags).stdout.count(desk.canary)


def test_other_files_are_hidden_until_all_is_granted_and_credentials_even_then(any_desk):
    desk = any_desk
    paths = [desk.write(desk.root / name) for name in ELSEWHERE]
    key = desk.write(desk.home / ".ssh/id_ed25519")
    assert count_readable(desk, [*paths, key]) == 0
    assert count_readable(desk, paths, "--read", "/") == len(paths)
    assert count_readable(desk, [key], "--read", "/") == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("prefix", ["home/tools/thing", "home/code/other", "disk/thing"])
def test_program_on_path_has_its_installation_but_not_what_lies_beside_it(any_desk, prefix):
    desk, prefix = any_desk, any_desk.root / prefix
    put_on_path(desk, installation(desk, prefix).parent)
    beside = [desk.write(prefix / name) for name in (".env", "notes.txt", "src/a.py", "../key")]
    assert desk.sh("tool").stdout == "found\n"
    assert count_readable(desk, beside) == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("folder", ["", "bin", ".local/bin", "scripts"])
def test_persons_own_folder_on_path_shows_only_its_programs(any_desk, folder):
    desk, folder = any_desk, any_desk.home / folder
    program(desk, folder / "hello", "#!/bin/sh\necho hello\n")
    target = installation(desk, desk.home / "apps/thing")
    (folder / "linked").symlink_to(target)
    (folder / "not-a-program").symlink_to(desk.write(desk.sibling / ".env"))
    beside = [desk.write(folder / name) for name in ("token.txt", "../share/keys", "../lib2/x")]
    put_on_path(desk, folder)
    assert desk.sh("hello; linked").stdout == "hello\nfound\n"
    assert count_readable(desk, [*beside, folder / "not-a-program", desk.sibling / ".env"]) == 0


def test_of_a_project_on_path_only_the_code_is_shown(any_desk):
    desk, project = any_desk, any_desk.sibling
    (project / ".git").mkdir()
    put_on_path(desk, installation(desk, project).parent)
    names = """bin/.env bin/tokens.env bin/secrets.sh bin/config lib/app/secrets.yml lib/id_rsa
        lib/deploy_key share/dump.sql"""
    beside = [desk.write(project / name) for name in names.split()]
    names = """bin/common.sh bin/internal/engine.version lib/app/credentials.py lib/defaults.json
        share/x/data.txt package.json"""
    code = [desk.write(project / name) for name in names.split()]
    assert desk.sh("tool").stdout == "found\n"
    assert (count_readable(desk, beside), count_readable(desk, code)) == (0, 6)


def test_linked_program_of_a_project_can_start_the_others_beside_it(any_desk):
    desk, folder = any_desk, any_desk.sibling / "bin"
    (desk.sibling / ".git").mkdir()
    program(desk, folder / "tool", f"#!/bin/sh\n{folder}/tool-helper\n")
    program(desk, folder / "tool-helper", "#!/bin/sh\necho helped\n")
    beside = program(desk, folder / "print-token", None)
    (desk.home / "bin").mkdir(exist_ok=True)
    (desk.home / "bin/tool").symlink_to(folder / "tool")
    put_on_path(desk, desk.home / "bin")
    assert (desk.sh("tool").stdout, count_readable(desk, [beside])) == ("helped\n", 0)


def test_script_gets_what_it_imports_or_wraps_and_nothing_else(bubblewrap_desk):
    desk, folder = bubblewrap_desk, bubblewrap_desk.home / "Documents/taxes-2024.1"
    program(
        desk, folder / "run.py", "#!/usr/bin/python3\nimport os, helper\nif 0:\n import config\n"
    )
    desk.write(folder / "helper.py", "import parts\ntext = ''\n")
    desk.write(folder / "parts/__init__.py", "print('imported')\n")
    beside = [desk.write(folder / name) for name in ("return.pdf", "config.py", "parts/data.csv")]
    beside.append(program(desk, desk.sibling / "deploy.sh", None))
    program(desk, desk.home / "bin/release", f"#!/bin/sh\n{beside[-1]}\n")
    installation(desk, desk.home / "apps/ide")
    program(desk, desk.home / "bin/ide", '#!/bin/sh\nexec "$HOME"/apps/ide/bin/tool "$@"\n')
    (desk.home / "bin/taxes").symlink_to(folder / "run.py")
    put_on_path(desk, desk.home / "bin")
    assert desk.sh("taxes; ide").stdout == "imported\nfound\n"
    assert count_readable(desk, beside) == 0


def test_version_managers_link_leads_to_the_chosen_version(any_desk):
    desk = any_desk
    desk.env["XDG_RUNTIME_DIR"] = str(runtime := desk.root / "run")
    installation(desk, chosen := desk.home / "versions/v9")
    secret = desk.write(runtime / "shells/session-token")
    (runtime / "shells/1").symlink_to(chosen)
    put_on_path(desk, runtime / "shells/1/bin")
    assert desk.sh("tool").stdout == "found\n"
    assert count_readable(desk, [secret]) == 0


def test_script_on_path_gets_the_environment_that_its_first_line_names(any_desk):
    desk, environment = any_desk, any_desk.home / "apps/venv"
    assert desk.host("/usr/bin/python3", "-m", "venv", "--without-pip", environment).returncode == 0
    desk.write(next(environment.glob("lib/*/site-packages")) / "greeting.py", "print('hello')")
    program(desk, desk.home / "bin/greet", f"#!{environment}/bin/python\nimport greeting\n")
    put_on_path(desk, desk.home / "bin")
    assert desk.sh("greet").stdout == "hello\n"


def test_toolchains_own_settings_are_hidden_if_they_hold_a_secret(any_desk):
    desk, conda = any_desk, any_desk.home / "miniforge3"
    names = """
        .nvm/versions/node/v20.1.0/etc/npmrc .pyenv/versions/3.12.1/pip.conf
        .local/share/pipx/venvs/tool/pipx_metadata.json miniforge3/conda-meta/state
        miniforge3/etc/conda/activate.d/variables.sh
    """
    paths = [desk.write(desk.home / name, f"url = {desk.canary}\n") for name in names.split()]
    desk.env["CONDA_PREFIX"] = str(conda)
    assert count_readable(desk, paths) == len(paths)
    for path in paths:
        desk.write(path, f"url = https://me:{desk.canary}@example.com\n")
    assert count_readable(desk, paths) == 0


def test_program_named_by_its_path_runs_with_its_packages(any_desk):
    desk, packages = any_desk, any_desk.sibling / "node_modules"
    tool = installation(desk, packages / "thing")
    (packages / ".bin").mkdir()
    (packages / ".bin/tool").symlink_to(tool)
    program(desk, tool, f"{READS_ITS_LIBRARY}cat {desk.write(desk.sibling / '.env')}\n")
    assert desk.cerco("run", "--", str(packages / ".bin/tool")).stdout == "found\n"


def test_strict_leaves_path_alone(any_desk):
    desk = any_desk
    put_on_path(desk, installation(desk, desk.home / "tools/thing").parent)
    desk.write("cerco.toml", 'extends = ["strict"]')
    assert desk.sh("tool").stdout == ""


def test_agent_cannot_choose_what_the_next_run_sees(any_desk):
    desk = any_desk
    tool = installation(desk, desk.home / "private")
    secret = desk.write(desk.home / "private/lib/secret")
    put_on_path(desk, desk.ws / "bin")
    put_on_path(desk, desk.ws / "linked")
    desk.env["VIRTUAL_ENV"] = str(desk.ws / ".venv")
    planted = desk.sh(f"""
        mkdir -p bin .venv/bin .venv/lib/python3/site-packages
        ln -s {tool} bin/tool; ln -s {tool.parent} linked; ln -s {tool} .venv/bin/python
        echo '#!{tool}' > bin/script; chmod +x bin/script
        echo {secret.parent} > .venv/lib/python3/site-packages/a.pth
    """)
    assert planted.returncode == 0
    assert count_readable(desk, [secret]) == 0


def test_projects_environment_keeps_its_base_python(desk):
    base = desk.home / "pythons/mine"
    (base / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath("/usr/bin/python3"), base / "bin/python3")
    desk.write(base / "lib/python0/os.py", "")
    (desk.ws / ".venv/bin").mkdir(parents=True)
    (desk.ws / ".venv/bin/python").symlink_to(base / "bin/python3")
    assert desk.sh(".venv/bin/python -c 'print(6 * 7)'").stdout == "42\n"


def test_hidden_editable_install_is_explained(desk):
    desk.write(desk.sibling / "library/__init__.py", "")
    desk.write(".venv/lib/python3.11/site-packages/_library.pth", f"{desk.sibling}\n")
    assert "--read ~/code/other" in desk.sh("true").stderr
    assert desk.sh("true", "--read", "../other").stderr == ""


def test_active_environment_brings_its_editable_code_and_not_the_rest_of_that_project(desk):
    environment = desk.home / "envs/work"
    assert desk.host("/usr/bin/python3", "-m", "venv", "--without-pip", environment).returncode == 0
    desk.write(next(environment.glob("lib/*/site-packages")) / "_a.pth", f"{desk.sibling}\n")
    desk.write(desk.sibling / "library/__init__.py", "print('imported')")
    desk.env["VIRTUAL_ENV"] = str(environment)
    assert desk.sh("$VIRTUAL_ENV/bin/python -c 'import library'").stdout == "imported\n"
    assert count_readable(desk, [desk.write(desk.sibling / ".env")]) == 0


def test_library_caller_can_run_its_own_python(here, backend):
    result = cerco.run([sys.executable, "-c", "import pytest, cerco"], backend=backend)
    assert result.returncode == 0, result.stderr


def test_hosts_file_can_be_the_only_part_of_etc_beside_an_allowed_host(bubblewrap_desk):
    flags = ("--deny", "/etc", "--read", "/etc/hosts", "--allow-host", "example.com")
    assert bubblewrap_desk.sh("ls /etc; grep -c 127.0.0.1 /etc/hosts", *flags).stdout.startswith(
        "hosts\n"
    )


def test_ssh_accepts_the_systems_included_settings(bubblewrap_desk, need):
    """Root's file is made in a mount namespace, so that the machine's own /etc stays as it is."""
    desk = bubblewrap_desk
    if os.getuid() != 0:
        pytest.skip("only root can make a file of root's")
    settings = desk.write(desk.root / "ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n")
    desk.write(desk.root / "ssh/ssh_config.d/port.conf", "Port 2222\n")
    shutil.copytree(settings.parent, roots := f"{desk.root}-ssh")
    desk.sh("true")  # which gives the desk to the account
    try:
        user = f"--reuid={desk.account.uid} --regid={desk.account.gid} --clear-groups"
        script = f'mount --bind {roots} /etc/ssh && exec setpriv {user} "$@"'
        inside = desk.command("run", "--", need("ssh"), "-G", "localhost")
        as_root = type(desk)(desk.account._replace(uid=0, gid=0))
        with as_root:
            argv = ("unshare", "-m", "sh", "-c", script, "sh", *inside)
            result = as_root.host(*argv, cwd=desk.ws, env=desk.env)
    finally:
        shutil.rmtree(roots)
    assert "port 2222\n" in result.stdout, result.stderr


@pytest.mark.parametrize("has_mount_in_etc", [False, True])
def test_roots_secrets_in_etc_stay_hidden_when_the_host_replaces_them(desk, has_mount_in_etc):
    """All on a copy of /etc, in a mount namespace."""
    if os.getuid() != 0:
        pytest.skip("only root can read them")
    etc = desk.root / "etc"
    desk.write(etc / "shadow"), desk.write(etc / "ssl/private/key"), desk.write(etc / "hosts", "x")
    script = f"mount --bind {etc} /etc && "
    script += "mount --bind /etc/hosts /etc/hosts && " * has_mount_in_etc + 'exec "$@"'
    inside = "echo up; read go; cat /etc/hosts /etc/*shadow /etc/ssl/*/* /etc/pki/*/*/*"
    argv = ["unshare", "-m", "sh", "-c", script, "sh"]
    running = desk.start([*argv, *desk.command("run", "--", "sh", "-c", inside)])
    assert running.stdout.readline() == "up\n", running.communicate()[1]
    desk.write(etc / "next").replace(etc / "shadow")
    desk.write(etc / "gshadow"), desk.write(etc / "pki/tls/private/key")
    assert running.communicate("go\n", 20)[0] == "x"
    granted = desk.command("run", "--read", "/etc/shadow", "--", "cat", "/etc/shadow")
    assert desk.host(*argv, *granted).stdout == desk.canary
