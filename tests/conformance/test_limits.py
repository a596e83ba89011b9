"""Limits over the whole tree. Root has cgroups here, if anybody does; others are polled."""

import json
import os
import time
from pathlib import Path

import pytest

import cerco
from desk import wait_until
from kept import Kept
from screen import Screen

MIB = 1 << 20
PYTHON = "/usr/bin/python3 -c"


def holding(mebibytes, seconds):
    code = f"import time; b = bytearray(b'x') * ({mebibytes} << 20); time.sleep({seconds})"
    return f'{PYTHON} "{code}"'


def burning(seconds):
    return f"{PYTHON} 'import time\nwhile time.process_time() < {seconds}: pass'"


def run(desk, script, **limits):
    """The outcome, with the report's keys."""
    policy = desk.write(desk.root / "limits.json", json.dumps({"process": limits}))
    result = desk.sh(script, "--policy", policy, "--report", "report.json")
    vars(result).update(json.loads((desk.ws / "report.json").read_text()))
    return result


@pytest.mark.lengthy
def test_memory_is_shared_by_the_whole_tree(any_desk):
    pair = "{0} & one=$!; setsid {0} & two=$!; {1}".format
    roomy = run(any_desk, pair(holding(50, 0.5), "wait $one && wait $two"), memory="256MiB")
    assert (roomy.returncode, roomy.limit_hit) == (0, None)
    until_one_dies = (
        "while [ $(pgrep -c -P $$ python3) = 2 ] || [ -z $up ]; do up=1; sleep .2; done"
    )
    tight = run(any_desk, pair(holding(50, 20), until_one_dies), memory="90MiB")
    assert tight.limit_hit == "memory"
    assert "memory limit of 90 MiB. To allow more: raise memory under [process]" in tight.stderr
    if tight.coverage["process.memory"]["level"] == "partial":
        assert "polled" in tight.coverage["process.memory"]["gap"]


@pytest.mark.lengthy
def test_sandbox_outlives_a_command_that_ran_out_of_memory(any_desk):
    any_desk.write("cerco.toml", '[process]\nmemory = "48MiB"')
    with Kept(any_desk) as box:
        assert box.sh(f"exec {holding(200, 20)}").returncode == 137
        # Each of these is smaller than the init, which the kernel would otherwise choose.
        small = "sh -c 'x=$(yes | head -c 1500000); sleep 25' || touch killed"
        crowd = f"for i in $(seq 40); do ({small}) & done"
        ending = "trap 'kill -KILL 0' EXIT; until [ -e killed ]; do sleep 0.1; done"
        assert "memory limit" in box.sh(f"{crowd}; {ending}").stderr
        assert wait_until(lambda: box.desk.host(*box.command("true")).returncode == 0)


@pytest.mark.lengthy
def test_private_tmp_counts_as_memory_and_cannot_end_the_sandbox(bubblewrap_desk):
    bubblewrap_desk.write("cerco.toml", '[process]\nmemory = "64MiB"')
    with Kept(bubblewrap_desk) as box:
        for _ in range(3):
            assert "memory limit" in box.sh("head -c 100M /dev/zero >> /tmp/big").stderr
        assert 48 * MIB <= box.status()["memory"] < 64 * MIB
        assert box.sh(holding(30, 20)).returncode == 137
        assert box.sh(f"rm /tmp/big && {holding(30, 0.2)}").returncode == 0


@pytest.mark.lengthy
def test_what_stays_within_its_limits_is_left_alone(bubblewrap_desk):
    code = """
        import mmap, time
        from multiprocessing.shared_memory import SharedMemory
        shared, file = SharedMemory(create=True, size=60 << 20), open("sparse", "w+b")
        file.truncate(120 << 20)
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        shared.buf[::4096] = mapped[::8192]
        time.sleep(0.3)
        shared.unlink()
    """
    bubblewrap_desk.write("job.py", code)
    script = "/usr/bin/python3 job.py && for i in $(seq 7); do sleep 20 & done"
    result = run(bubblewrap_desk, script, memory="100MiB", processes=10)
    assert (result.returncode, result.limit_hit) == (0, None), result.stderr


@pytest.mark.lengthy
def test_shell_keeps_its_job_in_the_foreground_under_a_cpu_limit(any_desk):
    any_desk.write("cerco.toml", "[process]\ncpu = 0.5")
    any_desk.write("burn.sh", burning(0.4))
    screen = Screen(any_desk, any_desk.command("run", "--", "bash", "--norc"))
    screen.type("sh burn.sh; exit $?\n")
    assert screen.status() == 0
    screen.close()


@pytest.mark.lengthy
def test_processes_are_counted_over_the_whole_tree(any_desk):
    script = "for i in $(seq 30); do (setsid sleep 20 &) || exit 9; done; sleep 0.3"
    assert run(any_desk, script, processes=60).limit_hit is None
    tight = run(any_desk, script, processes=12)
    assert tight.limit_hit == "processes" and "limit of 12 processes" in tight.stderr


@pytest.mark.lengthy
def test_processes_that_multiply_are_held_to_the_limit(any_desk):
    any_desk.write("cerco.toml", "[process]\nprocesses = 16")
    doubling = "import os, time\nfor _ in range(6):\n try: os.fork()\n except OSError: pass"
    with Kept(any_desk) as box:
        box.sh(f"{PYTHON} '{doubling}\ntime.sleep(20)' & exec sleep 0.7")
        assert 1 < box.status()["processes"] <= 16


@pytest.mark.lengthy
def test_cpu_share_slows_the_whole_tree(any_desk):
    began = time.monotonic()
    result = run(any_desk, f"{burning(0.3)} & {burning(0.3)}; wait", cpu="40%")
    # However busy the machine, it cannot have had more than its share.
    assert 0.6 <= result.cpu_time <= 0.4 * (time.monotonic() - began) + 0.25
    assert (result.returncode, result.limit_hit) == (0, None)


def test_no_file_grows_past_its_limit(any_desk):
    script = "ulimit -f unlimited; head -c 3000000 /dev/zero > big"
    assert run(any_desk, script, file_size="4MiB").returncode == 0
    result = run(any_desk, script, file_size="1MiB")
    assert (result.limit_hit, (any_desk.ws / "big").stat().st_size) == ("file_size", MIB)


@pytest.mark.lengthy
def test_private_tmp_has_a_size_and_can_be_cleared(any_desk):
    fill = 'cd "${TMPDIR:-/tmp}"; for n in 1 2 3; do head -c 1M /dev/zero > $n || exit; done'
    assert run(any_desk, fill, tmp_size="8MiB").limit_hit is None
    any_desk.write("cerco.toml", '[process]\ntmp_size = "2MiB"')
    with Kept(any_desk) as box:
        result = box.sh(f"{fill}; sleep 20")
        assert result.returncode != 0 and "size limit of 2 MiB" in result.stderr
        assert box.sh('sleep 0.2; cd "${TMPDIR:-/tmp}" && rm 1 2 && echo x > 4').returncode == 0


def test_tmp_size_is_refused_when_tmp_is_the_hosts(desk):
    desk.write("cerco.toml", '[process]\ntmp_size = "2MiB"')
    result = desk.cerco("run", "--write", "/tmp", "--", "true")
    assert (result.returncode, "process.tmp_size" in result.stderr) == (125, True)


@pytest.mark.slow
def test_node_and_the_jvm_work_within_512_mib(any_desk, need):
    churn = "for (int i = 0; i < 1500; i++) kept = new byte[1 << 20];"
    main = f"public static void main(String[] a) {{ {churn} System.out.println(42); }}"
    any_desk.write("Churn.java", f"class Churn {{ static byte[] kept; {main} }}")
    script = f"{need('node')} -p '6 * 7' && {need('java')} Churn.java"
    result = run(any_desk, script, memory="512MiB", processes=128)
    assert (result.stdout, result.limit_hit) == ("42\n42\n", None), result.stderr


@pytest.mark.skipif(not os.access("/sys/fs/cgroup/memory", os.W_OK), reason="no cgroup v1 to use")
def test_cgroup_is_cercos_own_cannot_be_left_and_is_removed(desk, backend):
    desk.backend = backend

    def own(table):
        path = next(row for row in table.splitlines() if ":memory:" in row).split(":")[2]
        return Path(f"/sys/fs/cgroup/memory{path}")

    ours = own(Path("/proc/self/cgroup").read_text())
    before = (ours / "memory.limit_in_bytes").read_text()
    script = f"""
        cd {ours}/cerco-$CERCO_SANDBOX && cat memory.limit_in_bytes
        echo 1G > memory.limit_in_bytes || echo $$ > ../tasks || echo stuck
    """
    result = run(desk, script, memory="64MiB")
    assert result.stdout == f"{64 * MIB}\nstuck\n"
    assert result.coverage["process.memory"]["level"] == "enforced"
    assert not (ours / f"cerco-{result.run}").exists()
    assert (ours / "memory.limit_in_bytes").read_text() == before


@pytest.mark.lengthy
def test_result_gives_the_cpu_time_and_peak_memory_of_that_command(here, backend):
    with cerco.Sandbox(backend=backend) as box:
        up = "import os, time; b = bytearray(b'x') * (40 << 20); print(flush=True); os.read(0, 1)"
        pair = f'{PYTHON} "{up}" <&3 & {PYTHON} "{up}" <&3'
        # Samples may be a second apart, so the wait counts from when both hold their memory.
        hold = "until [ $(wc -l <up) = 2 ]; do sleep 0.05; done; sleep 1.5"
        both = box.run(f": >up; ({hold}) | (exec 3<&0; {pair}; wait) >up", shell=True, timeout=60)
        orphans = box.run(f"({burning(0.2)}; touch done; sleep 60) & wait", shell=True, timeout=1.5)
        process = box.popen(["true"])
        process.wait()
    assert 80 * MIB < both.peak_memory < 140 * MIB
    assert orphans.limit_hit == "timeout" and orphans.cpu_time > 0.1
    assert 0 < process.cpu_time < 0.1 and 0 < process.peak_memory < 30 * MIB


def test_bystander_is_not_blamed_for_anothers_limit(here):
    with cerco.Sandbox(cerco.Policy(process={"memory": "64MiB"})) as box:
        bystander = box.popen("until [ -e go ]; do sleep 0.01; done", shell=True)
        assert box.run(holding(200, 20), shell=True).limit_hit == "memory"
        here.write("go")
        assert (bystander.wait(), bystander.limit_hit) == (0, None)
