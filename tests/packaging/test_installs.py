"""Each form of the package installs far from the checkout, and does the main job there."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

pytestmark = pytest.mark.slow

PATIENCE = 600


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """The sdist, and the wheel that is made from it."""
    folder = tmp_path_factory.mktemp("built")
    subprocess.run(["git", "clone", "-q", repository, folder / "clone"], check=True)
    build = [sys.executable, "-m", "build", "--outdir", folder, folder / "clone"]
    subprocess.run(build, check=True, capture_output=True)
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://localhost{repository}"}


def test_the_wheel_is_pure_and_holds_every_source_file(built):
    assert built["wheel"].name.endswith("-py3-none-any.whl")
    source = built["wheel"].parent / "clone/src"
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    with zipfile.ZipFile(built["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
    assert "cerco/py.typed" in files


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_install_confines_and_undoes(desk, built, pip_settings, form):
    programs = desk.root / "venv/bin"
    for step in (
        [sys.executable, "-m", "venv", programs.parent],
        [programs / "pip", "install", "--quiet", built[form]],
    ):
        process = desk.start(step, env=desk.env | pip_settings)
        errors = process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0, errors

    def cerco(*arguments):
        return desk.host(programs / "cerco", *arguments)

    job = ("--", "sh", "-c", "rm README; echo started; echo new > ../other/new")
    refused = cerco("run", "--checkpoint", *job)
    assert (refused.stdout, (desk.sibling / "new").exists()) == ("started\n", False)
    assert not (desk.ws / "README").exists()
    assert cerco("undo").returncode == 0 and (desk.ws / "README").exists()
    assert cerco("run", "--write", "../other", *job).returncode == 0
    assert (desk.sibling / "new").read_text() == "new\n"

    code = "import cerco; print(cerco.__file__, cerco.run(['echo', 'hi'], text=True).stdout)"
    place, output = desk.host(programs / "python", "-c", code).stdout.split()
    assert (place.startswith(str(programs.parent)), output) == (True, "hi")
    assert "complete -F" in cerco("completion", "bash").stdout

    for extra, *arguments in (("gateway", "check", "."), ("mcp",), ("cluster", "run", "jobs")):
        missing = cerco(extra, *arguments)
        assert missing.returncode == 125 and f'pip install ".[{extra}]"' in missing.stderr


@pytest.mark.parametrize("form", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pipx", "uv tool"])
def test_an_installer_of_tools_gives_a_working_command(desk, built, pip_settings, installer, form):
    name, *words = installer.split()
    if not (program := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    # uv reads none of pip's settings, so it is told where pip finds its packages.
    index = desk.host(sys.executable, "-m", "pip", "config", "get", "global.index-url").stdout
    index = pip_settings.get("PIP_INDEX_URL", index.strip())
    env = desk.env | pip_settings | {"UV_PYTHON_DOWNLOADS": "never", "UV_NATIVE_TLS": "1"}
    env |= {"UV_DEFAULT_INDEX": index} if index else {}
    process = desk.start([program, *words, "install", built[form]], env=env)
    errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, errors

    cerco = desk.home / ".local/bin/cerco"
    job = "echo started; echo new > ../other/new; cerco --version"
    refused = desk.host(cerco, "run", "--", "sh", "-c", job)
    assert refused.stdout.startswith("started\ncerco "), refused.stderr
    assert not (desk.sibling / "new").exists()
    assert desk.host(cerco, "run", "--write", "../other", "--", "sh", "-c", job).returncode == 0
    assert (desk.sibling / "new").read_text() == "new\n"
    assert f'{installer} install --force ".[mcp]"' in desk.host(cerco, "mcp").stderr
