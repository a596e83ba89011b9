"""The command line's short cut to compiled code gives what Python's own import would."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cerco


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "gateway", "backends", "undo")
    return shutil.copytree(Path(cerco.__file__).parent, tmp_path / "cerco", ignore=ignored)


def overview(package, *flags):
    program = f"import sys; sys.path[0] = {str(package.parent)!r}; import cerco.cli as c; c.main()"
    argv = [sys.executable, *flags, "-c", program, "--help"]
    return subprocess.run(argv, capture_output=True, text=True, check=True, env={}).stdout


@pytest.mark.parametrize("word", ["PERIMETER", "wall"], ids=["same size", "same time"])
def test_an_edited_module_is_not_taken_from_the_cache(package, word):
    assert "shell inside the perimeter" in overview(package)
    source = package / "cli/commands.py"
    before = source.stat()
    source.write_text(source.read_text().replace("inside the perimeter", f"inside the {word}"))
    later = before.st_mtime + (2 if source.stat().st_size == before.st_size else 0)
    os.utime(source, (later, later))
    assert f"shell inside the {word}" in overview(package)


@pytest.mark.parametrize("flags", [["-B"], ["-O"], ["-X", "pycache_prefix=/dev/null/none"]])
def test_it_starts_with_no_cache_or_with_another(package, flags):
    for _ in range(2):
        assert "usage: cerco" in overview(package, *flags)


def test_a_cache_that_goes_by_hashes_is_left_to_python(package):
    by_hash = compileall.py_compile.PycInvalidationMode.CHECKED_HASH
    compileall.compile_dir(package / "cli", quiet=1, invalidation_mode=by_hash)
    source = package / "cli/commands.py"
    source.write_text(source.read_text().replace("inside the perimeter", "inside the PERIMETER"))
    assert "shell inside the PERIMETER" in overview(package)
