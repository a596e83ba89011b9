"""The limits that hold with no setting, on a machine that is made to look small."""

import json
import os
import shlex

import pytest

import cerco
from cerco.core import coverage
from cerco.core.host import capacity
from cerco.core.policy.limits import defaults

MIB = 1 << 20
PYTHON = "/usr/bin/python3"


def holding(mebibytes, seconds=20):
    code = f"import time; b = bytearray(b'x') * ({mebibytes} << 20); time.sleep({seconds})"
    return f'{PYTHON} -c "{code}"'


def shrink(desk, *, memory=256 * MIB, tasks=1 << 20):
    """Only what Cerco is told of the machine's size changes."""
    with open(desk.account.launcher) as launcher:
        paths, _, start = launcher.read().partition("if __name__")
    small = f"capacity.memory, capacity.tasks = (lambda: {memory}), (lambda: {tasks})"
    code = f"{paths}from cerco.core.host import capacity\n{small}\nif __name__{start}"
    desk.account = desk.account._replace(launcher=str(desk.write(desk.root / "small.py", code)))
    return desk


def run(desk, script):
    """The outcome, with the report's keys."""
    result = desk.sh(script, "--report", "report.json")
    vars(result).update(json.loads((desk.ws / "report.json").read_text()))
    return result


def test_defaults_are_shares_of_what_this_user_may_use(desk):
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < defaults()["memory"] <= installed * 3 // 4
    command = desk.command("policy", "show", "--json")
    shown = json.loads(desk.host("prlimit", "--nproc=4000", *command).stdout)
    assert shown["limits_in_force"] == {**defaults(), "processes": 3000}
    assert "disk_reserve 1 GiB (default)" in desk.cerco("policy", "show").stdout


@pytest.mark.parametrize(
    ("table", "files"),
    [
        ("0::/a/b", {"a/memory.max": "1000", "a/b/memory.max": "max", "c/memory.max": "5"}),
        ("0::/", {"memory.max": "1000\n"}),
        ("4:memory:/docker/x\n0::/", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_tightest_cgroup_above_is_what_the_user_has(tmp_path, monkeypatch, table, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    read = capacity._read
    monkeypatch.setattr(capacity, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(capacity, "_read", lambda p: table if p == "/proc/self/cgroup" else read(p))
    assert capacity.memory.__wrapped__() == 1000


@pytest.mark.lengthy
def test_runaway_memory_is_stopped_and_the_result_says_how_to_allow_more(any_desk):
    result = run(shrink(any_desk), f"{holding(250)}; echo $?")
    assert (result.stdout, result.limit_hit) == ("137\n", "memory")
    assert "default memory limit of 192 MiB. To allow more: raise memory under" in result.stderr
    assert result.coverage["process.defaults"]["level"] == "partial"
    any_desk.write("cerco.toml", '[process]\nmemory = "400MiB"')
    assert "a higher process.memory" in any_desk.cerco("run", "--", "true").stderr
    any_desk.cerco("trust")
    assert run(any_desk, holding(250, 0.2)).returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize("folder", ["/tmp", "/var/tmp", "/dev/shm"])
def test_files_in_memory_count(bubblewrap_desk, folder):
    result = run(shrink(bubblewrap_desk), f"head -c 200M /dev/zero > {folder}/big")
    assert (result.returncode, result.limit_hit) == (1, "memory")
    script = f"head -c 120M /dev/zero > {folder}/big; {holding(120)}"
    assert run(bubblewrap_desk, script).limit_hit == "memory"


@pytest.mark.lengthy
def test_memory_that_is_reserved_or_shared_is_not_mistaken_for_use(any_desk):
    code = """
        import ctypes, mmap, os, threading, time
        reserved = mmap.mmap(-1, 1 << 44, mmap.MAP_PRIVATE, 0)
        own = bytearray(b"x") * (110 << 20)
        # A child that waits between `vfork` and `exec`, in its parent's memory.
        os.mkfifo("gate")
        opener = os.posix_spawn("/bin/sh", ["sh", "-c", "sleep 0.4; : > gate"], {})
        wait = [(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)]
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}, file_actions=wait), 0)
        for _ in range(6):
            if not os.fork():
                os._exit(time.sleep(0.4) or 0)
        print(sum(os.wait()[1] for _ in range(7)))
    """
    result = shrink(any_desk).python(code)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


@pytest.mark.slow
def test_jvm_node_and_a_sanitizer_run_without_a_word(any_desk, need):
    main = "public static void main(String[] a) { System.out.println(42); }"
    any_desk.write("Main.java", f"class Main {{ {main} }}")
    any_desk.write("main.c", '#include <stdio.h>\nint main(void) { puts("42"); }')
    script = f"""
        {need("java")} Main.java && {need("node")} -p '6 * 7'
        {need("gcc")} -fsanitize=address main.c && ASAN_OPTIONS=detect_leaks=0 ./a.out
        echo "${{JAVA_TOOL_OPTIONS-}}" | grep -c MaxRAM
    """
    result = run(shrink(any_desk, memory=1024 * MIB), script)
    assert (result.stdout, result.limit_hit) == ("42\n42\n42\n0\n", None), result.stderr
    assert "cerco:" not in result.stderr


@pytest.mark.lengthy
def test_runaway_processes_are_stopped(any_desk):
    script = "for i in $(seq {}); do sleep 20 & done; sleep 0.5".format
    assert run(shrink(any_desk, tasks=40), script(20)).limit_hit is None
    result = run(any_desk, script(60))
    assert result.limit_hit == "processes"
    assert "default limit of 30 processes and threads. To allow more: raise" in result.stderr


@pytest.mark.lengthy
def test_runaway_threads_are_named_although_they_end_with_their_process(bubblewrap_desk):
    code = """
        import threading, time
        threading.stack_size(1 << 16)
        for number in range(1300):
            threading.Thread(target=time.sleep, args=[20], daemon=True).start()
            time.sleep(0.001 * (number > 850))
        time.sleep(20)
    """
    result = shrink(bubblewrap_desk, tasks=1500).python(code)
    assert result.returncode and "default limit of 1125 processes" in result.stderr


def test_library_result_names_the_limit_and_the_way_to_raise_it(here, backend, monkeypatch):
    monkeypatch.setattr(capacity, "memory", lambda: 128 * MIB)
    with pytest.raises(cerco.CommandError, match="default memory limit of 96 MiB") as caught:
        cerco.run(holding(150), shell=True, backend=backend, check=True)
    assert caught.value.result.limit_hit == "memory"
    assert caught.value.result.limit_advice.endswith("raise memory under [process]")


def test_backend_without_the_defaults_says_so_and_still_runs():
    rows = coverage.complete({}, ())
    assert (rows["process.defaults"].level, coverage.refused(rows, ())) == ("none", [])


# It writes 60 MiB a second, or less, so that a busy machine looks often enough.
WRITER = """
import os, sys, time
with open(sys.argv[1], "ab", buffering=0) as file:
    for _ in range(int(sys.argv[2]) * 4):
        file.write(bytes(1 << 18))
        time.sleep(0.004)
"""


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(request, desk, backend, need):
    """Runs a script in a workspace that is a file system of 96 MiB, in a mount namespace."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    mount = "mount -t tmpfs -o size=96m none ."
    if request.param == "ext4":
        image = desk.root / "image"
        make = f"{need('mkfs.ext4')} -Fqm0 -O ^has_journal {image} 104M >&2"
        mount = f"{make}; mount -o loop {image} ."
    if desk.host(*unshare, "sh", "-ec", mount).returncode:
        pytest.skip(f"no {request.param} can be mounted here")
    desk.backend = backend

    def run(script, reserve="64MiB"):
        limit = json.dumps({"process": {"disk_reserve": reserve}})
        policy = desk.write(desk.root / "policy.json", limit)
        command = shlex.join(desk.command("run", "--policy", str(policy), "--", "sh", "-c"))
        prepare = f"""
            {mount}; cd "$PWD"
            printf %s {shlex.quote(WRITER)} > write.py
            inside() {{ {command} "$1"; }}
            free() {{ echo $(($(stat -fc '%a * %S' .) >> 20)); }}
        """
        return desk.host(*unshare, "sh", "-c", f"{prepare}\n{script}")

    return run


@pytest.mark.lengthy
def test_writer_is_stopped_before_the_disk_is_full_and_the_rest_goes_on(small_disk):
    script = f"inside '{PYTHON} write.py big 200; echo $?; echo note > small; sleep 0.2; cat small'"
    result = small_disk(f"{script}; free; inside 'rm big'; free")
    status, note, left, cleared = result.stdout.split()
    assert (status, note) == ("137", "note"), result.stderr
    assert 16 < int(left) < 64 < int(cleared)
    assert "reserve of 64 MiB. To allow more: free some space, or lower disk_res" in result.stderr
    assert small_disk(f"inside '{PYTHON} write.py big 50'", "8MiB").returncode == 0


@pytest.mark.lengthy
def test_loop_that_keeps_starting_writers_is_stopped_too(small_disk):
    loop = f"for n in $(seq 300); do {PYTHON} -S write.py file$n %d; done"
    for size in (1, 200):
        result = small_disk(f"inside '{loop % size}'; echo $? $(free)")
        status, left = result.stdout.split()
        assert (status, int(left) > 4) == ("137", True), result.stderr


@pytest.mark.lengthy
def test_sandbox_is_not_killed_for_what_the_host_writes(small_disk):
    work = "touch ready; until [ -e done ]; do date >> log; sleep 0.02; done"
    fill = f"until [ -e ready ]; do sleep 0.02; done; {PYTHON} write.py film 70; touch done"
    result = small_disk(f"({fill}) & inside '{work}'")
    assert (result.returncode, "cerco:" in result.stderr) == (0, False), result.stderr


@pytest.mark.lengthy
def test_default_reserve_holds_for_the_home_and_leaves_room_on_a_full_disk(desk, backend):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    if desk.host(*unshare, "true").returncode:
        pytest.skip("no mount namespace can be made here")
    desk.backend = backend
    desk.write("write.py", WRITER.replace("0.004", "0.02"))
    inside = shlex.join(desk.command("run", "--", "sh", "-c"))
    script = f"""
        mkdir -p {desk.state}; mount -t tmpfs -o size=64m none {desk.state}
        fallocate -l 40M {desk.state}/taken
        {inside} '{PYTHON} write.py ~/.small 19' && {inside} '{PYTHON} write.py ~/.big 100'
    """
    result = desk.host(*unshare, "sh", "-ec", script)
    assert result.returncode and "default reserve of up to 1 GiB" in result.stderr
    assert result.stderr.count("cerco:") == 1
