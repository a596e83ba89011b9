"""A real Debian root, from a real registry: package managers, plots, and a trial of Harbor's."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from inspect_ai.util import SandboxUserUnsupportedError

import cerco
from cerco.integrations.inspect_ai import CercoSandboxEnvironment
from desk import Desk
from images import registry, skopeo_copy, write_layout
from servers import serving

CONTROL = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: hi\n"
POSTINST = "#!/bin/sh -e\nadduser --system greeter\nchown greeter /usr/bin/greet\n"


@pytest.fixture(scope="module")
def desk():
    with Desk(None) as desk:
        yield desk


@pytest.fixture(scope="module")
def image(desk):
    root = Path(os.environ["DEBIAN_ROOT"]).read_bytes()
    layout = write_layout(desk.root / "layout", [root], WorkingDir="/app")
    with registry(desk, "docker-registry") as (address, _):
        skopeo_copy(
            desk, "--dest-tls-verify=false", f"oci:{layout}", f"docker://{address}/debian:12"
        )
        yield f"{address}/debian:12"


def mirror(desk):
    desk.write("greeter/DEBIAN/control", CONTROL)
    desk.write("greeter/DEBIAN/postinst", POSTINST).chmod(0o755)
    desk.write("greeter/usr/bin/greet", "#!/bin/sh\necho hello\n").chmod(0o755)
    subprocess.run(["dpkg-deb", "--root-owner-group", "-b", "greeter"], cwd=desk.ws, check=True)
    package = (desk.ws / "greeter.deb").read_bytes()
    listing = f"{CONTROL}Filename: greeter.deb\nSize: {len(package)}\n"
    listing += f"SHA256: {hashlib.sha256(package).hexdigest()}\n"
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("answer.py", "print(42)")
        information = {
            "METADATA": "Metadata-Version: 2.1\nName: answer\nVersion: 1\n",
            "RECORD": "",
        }
        information["WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        for name, text in information.items():
            archive.writestr(f"answer-1.dist-info/{name}", text)
    routes = {"/Packages": listing.encode(), "/greeter.deb": package}
    routes["/answer/"] = b'<a href="/answer-1-py3-none-any.whl">answer</a>'
    routes["/answer-1-py3-none-any.whl"] = wheel.getvalue()
    for name in [
        "InRelease",
        "Release",
        "Packages.xz",
        "Packages.bz2",
        "Packages.lzma",
        "Packages.gz",
    ]:
        routes[f"/{name}"] = lambda handler: handler.send(b"", 404)
    routes["/Packages.lz4"] = routes["/Packages.zst"] = routes["/Release"]
    return serving(routes=routes)


def test_an_ordinary_user_installs_as_root_from_an_allowed_mirror(desk, image):
    assert os.getuid() != 0
    with mirror(desk) as server:
        host = f"mirror.test:{server.port}"
        policy = cerco.Policy(network={"allow": [host], "hosts": {"mirror.test": "127.0.0.1"}})
        script = f"""
            rm -f /etc/apt/sources.list.d/*
            echo 'deb [trusted=yes] http://{host} /' > /etc/apt/sources.list
            apt-get update -o Acquire::Languages=none -o Acquire::Retries=0
            apt-get install -y greeter
            export PIP_RETRIES=0 PIP_BREAK_SYSTEM_PACKAGES=1
            pip install --trusted-host {host} -i http://{host} answer
            greet && python3 -m answer
        """
        with cerco.Sandbox(policy, disposable=True, image=image, user="root") as box:
            with box.fork() as offline:
                offline.set_network(allow=[])
                assert offline.run(script, shell=True).returncode != 0 and not server.seen
            result = box.run(script, shell=True, text=True)
            assert result.stdout.endswith("hello\n42\n"), result.stdout + result.stderr
    assert cerco.run(["greet"], disposable=True, image=image).returncode == 127


def test_the_readmes_example_runs(image):
    blocks = re.findall(r"(?s)```python\n(.*?)```", Path(os.environ["README"]).read_text())
    (example,) = (block for block in blocks if "image=" in block)
    code = "import cerco\n" + re.sub(r'image="[^"]+"', f'image="{image}"', example)
    assert "+" in subprocess.check_output([sys.executable, "-c", code], text=True)


async def test_inspect_does_with_one_user_where_it_can_have_no_more():
    environments = await CercoSandboxEnvironment.sample_init("checks", None, {})
    assert (await environments["default"].exec(["true"])).success
    with pytest.raises(SandboxUserUnsupportedError, match="accounts"):
        await environments["default"].exec(["true"], user="root")
    await CercoSandboxEnvironment.sample_cleanup("checks", None, environments, False)


def test_the_interpreter_draws_a_plot():
    policy = cerco.Policy(files={"read": [sys.prefix]})
    with cerco.Sandbox(policy, disposable=True) as box:
        python = box.python(executable=sys.executable)
        result = python.run("import matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert [each[:4] for each in result.images] == [b"\x89PNG"], result


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_runs_a_trial_and_its_verifier(desk, image, agent, reward):
    environment = f'docker_image = "{image}"\ncpus = 1\nmemory_mb = 1024\n'
    desk.write("task/task.toml", f"[environment]\n{environment}")
    desk.write("task/instruction.md", "Double the number in given.txt, into answer.txt.")
    desk.write("task/environment/given.txt", "21")
    desk.write("task/solution/solve.sh", "#!/bin/bash\necho $(($(cat given.txt) * 2)) > answer.txt")
    check = "grep -qx 42 /app/answer.txt; echo $((! $?)) > /logs/verifier/reward.txt"
    desk.write("task/tests/test.sh", f"#!/bin/bash\n{check}")
    harbor = [sys.executable, Path(sys.executable).with_name("harbor"), "trial", "start"]
    options = ["-p", "task", "-a", agent, "--trials-dir", agent]
    options += ["--env", "cerco.integrations.harbor:CercoEnvironment"]
    subprocess.run([*harbor, *options], cwd=desk.ws, check=True)
    (path,) = desk.ws.glob(f"{agent}/*/result.json")
    result = json.loads(path.read_text())
    assert result["exception_info"] is None, result["exception_info"]
    assert result["verifier_result"]["rewards"] == {"reward": reward}
