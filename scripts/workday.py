"""Tries a day's ordinary jobs with this machine's real tools, and prints what works as Markdown.

    python scripts/workday.py BACKEND [JOB ...]

Each job has a new repository in a scratch home, under the default policy with the backend's gaps
accepted. One that fails inside is tried again unconfined, and counts only if it works there. No
job uses the network. This is a report, so the status is 0 unless the backend runs nothing at all.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PATIENCE = 300
JOBS = {}


def job(function):
    JOBS[function.__name__.replace("_", "-")] = function
    return function


def run(program, *arguments):
    found = shutil.which(program) or sys.exit(f"{program} is not installed")
    return subprocess.check_output([found, *arguments], stdin=subprocess.DEVNULL, text=True)


def git(*arguments):
    return run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@job
def edit_files():
    write("src/a.txt", "a")
    os.rename("src", "lib")
    shutil.copytree("lib", "copy")
    shutil.rmtree("lib")


@job
def temporary_files():
    with tempfile.TemporaryDirectory() as folder:
        write(f"{folder}/a", "a")


@job
def home_files():
    write(f"{os.environ['HOME']}/.tool/state", "a")


@job
def git_commit():
    git("switch", "-qc", "topic")
    write("a.txt", "a")
    git("add", "-A")
    git("commit", "-qm", "Add a file")


@job
def git_config():
    git("remote", "add", "origin", "https://example.com/project.git")


@job
def git_init_beneath():
    git("init", "-q", "inner")


@job
def git_worktree():
    git("worktree", "add", "-q", "other")


@job
def shell():
    if sys.platform == "win32":
        assert "b" in run("cmd", "/d", "/c", "echo b| findstr b")
    else:
        assert "b" in run("bash", "-c", "cat <(echo a) <<<x | tr a b")


@job
def git_shell():
    """On Windows this starts Git Bash."""
    assert "a" in git("-c", "alias.say=!echo a | cat", "say")


@job
def powershell():
    assert "2" in run("pwsh", "-NoProfile", "-Command", "1 + 1")


@job
def process_pool():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(2) as pool:
        assert list(pool.map(abs, [-1, -2])) == [1, 2]


@job
def shared_memory():
    from multiprocessing.shared_memory import SharedMemory

    memory = SharedMemory(create=True, size=64)
    memory.close()
    memory.unlink()


@job
def asyncio_loop():
    import asyncio

    asyncio.run(asyncio.sleep(0))


@job
def loopback_server():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname(), 10).close()


@job
def terminal():
    os.openpty()


@job
def sqlite():
    import sqlite3

    sqlite3.connect("a.db").executescript("pragma journal_mode = wal; create table t (a)")


@job
def virtual_environment():
    run(sys.executable, "-m", "venv", ".venv")


@job
def uv_environment():
    run("uv", "venv", "--quiet", "--offline", "--python", sys.executable)


@job
def node_child():
    run("node", "-e", "require('child_process').execFileSync(process.execPath, ['-v'])")


@job
def node_interfaces():
    run("node", "-e", "require('os').networkInterfaces(); require('os').cpus()")


@job
def node_watch():
    watch = "fs.watch('.', () => process.exit()); setTimeout(() => process.exit(1), 20000)"
    run("node", "-e", f"{watch}; setInterval(() => fs.writeFileSync('a', 'a'), 100)")


@job
def npm_script():
    write("library/package.json", '{"name": "library", "version": "1.0.0"}')
    write("package.json", '{"scripts": {"test": "node -v"}}')
    run("npm", "install", "--offline", "--no-audit", "./library")
    run("npm", "test")


@job
def c_build():
    write("a.c", "int main(void) { return 0; }\n")
    run("gcc", "a.c", "-o", "a.exe")
    run(os.path.abspath("a.exe"))


@job
def go_build():
    write("go.mod", "module example.com/a\n")
    write("a.go", "package main\nfunc main() {}\n")
    run("go", "run", ".")


@job
def cargo_build():
    write("Cargo.toml", '[package]\nname = "a"\nversion = "1.0.0"\nedition = "2021"\n')
    write("src/main.rs", "fn main() {}\n")
    run("cargo", "run", "--offline", "--quiet")


@job
def java_build():
    write("A.java", "class A { public static void main(String[] words) {} }\n")
    run("java", "A.java")


@job
def chromium():
    """The only job with a preset, `browser`."""
    browser = os.environ.get("CHROME_PATH") or sys.exit("CHROME_PATH is not set")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    page = run(browser, *flags, f"--user-data-dir={tempfile.mkdtemp()}", "--dump-dom", "data:,hi")
    assert "hi" in page


class Day:
    """The host's side. Cerco is imported only here, as the jobs run on a bare Python."""

    def __init__(self, backend, home):
        from cerco.backends import registry
        from cerco.core.host import runtime
        from cerco.core.host.paths import system_path

        self.backend, self.home, self.module = backend, home, registry.backend_named(backend)
        self.python = self.module.guest_python or system_path(runtime.interpreter())

    def verdict(self, name):
        inside = self.confined(name)
        if inside.returncode == 0:
            return "works", ""
        outside = self.unconfined(name)
        if outside.returncode:
            return "not testable", last_words(outside)
        return "**fails**", last_words(inside)

    def confined(self, name):
        import cerco
        from cerco.core.coverage import RULES

        policy = cerco.Policy(extends=["browser"] if name == "chromium" else [])
        options = {"workspace": self.repository(name), "backend": self.backend}
        with cerco.Sandbox(policy, accept_weaker=list(RULES), **options) as box:
            return box.run(self.argv(name), text=True, timeout=PATIENCE)

    def unconfined(self, name):
        folder, argv = self.repository(f"{name}-control"), self.argv(name)
        if in_guest := self.module.unconfined:
            argv = in_guest(argv, str(folder))
        try:
            return subprocess.run(
                argv, cwd=folder, capture_output=True, errors="replace", timeout=PATIENCE
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(argv, 124, "", "it did not finish")

    def argv(self, name):
        return [self.python, "-I", "workday.py", "--job", name]

    def repository(self, name):
        (folder := self.home / "code" / name).mkdir(parents=True)
        shutil.copyfile(__file__, folder / "workday.py")
        for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
            git("-C", str(folder), *arguments)
        return folder


def last_words(result):
    """The program's own, rather than the traceback of the job that ran it."""
    said = result.stderr.partition("Traceback (most recent call last)")[0].strip()
    lines = said.splitlines()[-4:] or result.stderr.strip().splitlines()[-1:]
    words = " ".join(" ".join(lines).split())[-400:].replace("|", r"\|")
    return f"status {result.returncode}: {words}"


def move_home(home):
    os.environ.setdefault("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        del os.environ[name]
    folders = {"HOME": home}
    if sys.platform == "win32":
        folders |= {"USERPROFILE": home, "APPDATA": home / "AppData/Roaming"}
        folders |= {"LOCALAPPDATA": home / "AppData/Local", "TEMP": home / "AppData/Local/Temp"}
    for name, folder in folders.items():
        folder.mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(folder)


def report(backend, names):
    import cerco

    if unknown := [name for name in names if name not in JOBS]:
        sys.exit(f"There is no job {unknown[0]}. These are the jobs: {' '.join(JOBS)}")
    parent = tempfile.gettempdir() if sys.platform == "win32" else "/var/tmp"
    root = Path(parent).resolve() / f"cerco-workday-{os.urandom(4).hex()}"
    # On Windows 0o700 writes an access list that not even a granted sandbox gets past.
    root.mkdir(0o777 if sys.platform == "win32" else 0o700)
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    print(f"## A working day under {backend}\n\n| job | result | |\n|---|---|---|")
    results = []
    try:
        move_home(root / "home")
        day = Day(backend, root / "home")
        for name in names or JOBS:
            result, words = day.verdict(name)
            results.append(result)
            print(f"| {name} | {result} | {words} |")
    except cerco.CercoError as error:
        print(f"\nThe backend ran nothing more: {error}")
        return 1
    finally:
        shutil.rmtree(root, ignore_errors=True)
    tried = len(results) - results.count("not testable")
    print(f"\n{results.count('works')} of {tried} work.")
    return 0


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    sys.exit(JOBS[sys.argv[2]]() if sys.argv[1] == "--job" else report(sys.argv[1], sys.argv[2:]))
