"""Running, suggesting and running again gets real jobs from `strict` to a policy that works."""

import json
import tomllib
import zipfile

import pytest

from desk import Desk

MOST_ROUNDS = 6


@pytest.fixture
def d(accounts, backend):
    with Desk(accounts("user"), backend) as desk:
        desk.write("cerco.toml", 'extends = ["strict"]\n')
        desk.write(desk.home / ".ssh/id")
        desk.write(desk.home / "diary/today")
        yield desk


def converge(desk, script):
    """The file rules with which the job first succeeded."""
    history = []
    while (result := desk.sh(script, "--mode", "learn", "--report", "r.json")).returncode:
        applied = desk.cerco("policy", "suggest", "r.json", "--apply", input="y\n" * 100)
        history.append(result.stderr + applied.stdout + applied.stderr)
        assert "Saved" in applied.stdout and len(history) <= MOST_ROUNDS, "\n".join(history)
    assert history, "the job needed nothing"
    secrets = desk.sh("cat ~/.ssh/id ~/diary/today ../other/notes.txt")
    assert secrets.stdout == ""
    return tomllib.loads((desk.ws / "cerco.toml").read_text())["files"]


@pytest.mark.lengthy
def test_c_build_converges(d, need):
    need("cc")
    names = [f"h{n}.h" for n in range(8)]
    for name in names:
        d.write(d.home / "sdk/include" / name, "#define ANSWER 0\n")
    includes = "".join(f"#include <{name}>\n" for name in names)
    d.write("main.c", includes + "int main(void) { return ANSWER; }\n")
    (d.home / "out").mkdir()
    files = converge(d, "cc -I ~/sdk/include main.c -o ~/out/app && ~/out/app")
    assert files["write"] == ["~/out"]
    assert all(path.startswith("~/sdk") for path in files["read"])


@pytest.mark.lengthy
def test_pip_install_converges(d, need):
    need("pip3")
    (d.home / "wheels").mkdir()
    (d.home / "site").mkdir()
    with zipfile.ZipFile(d.home / "wheels/demo-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("demo.py", "")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"demo-1.0.dist-info/{name}", text)
    pip = "/usr/bin/python3 -m pip --isolated --disable-pip-version-check"
    files = converge(d, f"{pip} install --no-index --find-links ~/wheels --target ~/site demo")
    assert (d.home / "site/demo.py").exists()
    assert (files["read"], files["write"]) == (["~/wheels"], ["~/site"])


@pytest.mark.lengthy
def test_npm_build_converges(d, need):
    need("npm")
    d.write(d.home / "tools/banner.js", "module.exports = 'built'")
    d.write(
        d.home / "tools/build.js",
        "require('fs').writeFileSync(process.argv[2], require('./banner.js'))",
    )
    (d.home / "dist").mkdir()
    scripts = {"build": "node ~/tools/build.js ~/dist/app.js"}
    d.write("package.json", json.dumps({"name": "demo", "scripts": scripts}))
    files = converge(d, "npm run build --offline --no-update-notifier --cache .npm")
    assert (d.home / "dist/app.js").read_text() == "built"
    assert files["write"] == ["~/dist"]
