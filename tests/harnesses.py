"""Running a program that uses the library, as a desk's account."""

import os
import textwrap

_PRELUDE = """
import asyncio, os, subprocess, sys
sys.path[:0] = [{folder!r}, {folder!r} + "/libraries"]
import cerco

def disposable(policy=None, **options):
    return cerco.Sandbox(policy and cerco.Policy(**policy), disposable=True, **options)

def sh(box, script):
    result = box.run(["sh", "-ec", script], text=True)
    assert result.returncode == 0, (script, result.stdout, result.stderr)
    return result.stdout.strip()

def fails(box, script):
    result = box.run(["sh", "-c", "echo started; " + script], text=True)
    assert result.stdout.startswith("started"), result.stderr
    return result.returncode != 0

def refusal(work):
    try:
        work()
    except cerco.CercoError as error:
        return type(error).__name__ + ": " + str(error)
    raise AssertionError("it was not refused")
"""


def harness_command(desk, code, **values):
    prelude = _PRELUDE.format(folder=os.path.dirname(desk.account.launcher))
    given = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    return [desk.account.python, "-I", "-c", prelude + given + textwrap.dedent(code)]


def harness(desk, code, **values):
    """Returns its output. `values` become its variables."""
    result = desk.host(*harness_command(desk, code, **values))
    assert result.returncode == 0, result.stderr
    return result.stdout


def snapshot(desk):
    """All that is on the desk, but for the audit log and the folders that lead to it."""
    found = {}
    for path in desk.root.rglob("*"):
        is_log = path.is_relative_to(desk.state / "log") or (desk.state / "runs").is_relative_to(
            path
        )
        if not is_log:
            found[path] = (path.lstat().st_mode, path.is_file() and path.read_bytes())
    return found
