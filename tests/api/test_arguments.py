"""A wrong argument raises one of Cerco's errors, and runs nothing."""

import io
import subprocess

import pytest

import cerco


@pytest.mark.parametrize(
    "args", [[], "", [""], None, 7, ["echo", 7], ["a\0b"], ["\ud800"], "ls -l", {"ls", "-l"}]
)
def test_bad_command_is_refused(here, args):
    with pytest.raises(cerco.UsageError):
        cerco.run(args)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "options",
    [
        *({"timeout": value} for value in (0, -1, "soon", float("nan"), [])),
        *({"env": value} for value in (["A=1"], {"A": 1}, {"A=": "1"}, {"A": "\0"})),
        *({"stdout": value} for value in ("log", io.BytesIO(), 9999, 1 << 80, True)),
        *({"encoding": value} for value in ("nonsense", "hex", 8)),
        *({"workspace": value} for value in (None, "a\0b", "missing", "/")),
        *({"policy": value} for value in ({}, "missing.toml", "a\0b")),
        *({"backend": value} for value in ("docker", 7)),
        *({"accept_weaker": value} for value in (None, [7], ["nonsense"])),
        {"stdin": subprocess.STDOUT},
        {"errors": "nonsense"},
        {"input": 7},
        {"input": "ñ", "encoding": "ascii"},
        {"input": b"x", "stdin": subprocess.PIPE},
        {"cwd": 7},
        {"max_output": -1},
        {"mode": "off"},
        {"preexec_fn": print},
    ],
    ids=lambda options: "-".join(options),
)
def test_bad_option_is_refused(here, options):
    with pytest.raises(cerco.CercoError):
        cerco.run(["touch", "ran"], **options)
    assert not (here.ws / "ran").exists()


def test_mistyped_option_gets_a_suggestion(here):
    with pytest.raises(cerco.UsageError, match='Did you mean "timeout"'):
        cerco.run(["true"], timout=1)


def test_file_open_the_wrong_way_is_refused(here):
    with open("README") as file, pytest.raises(cerco.UsageError, match="not open for writing"):
        cerco.run(["true"], stdout=file)


def test_bad_arguments_to_a_process_are_refused(box):
    with pytest.raises(cerco.UsageError):
        box.popen(["true"], bufsize="big")
    with box.popen(["true"]) as process:
        for method, value in (("wait", "1s"), ("send_signal", 999), ("communicate", b"x")):
            with pytest.raises(cerco.UsageError):
                getattr(process, method)(value)


def test_a_commands_user_is_called_its_account(here):
    with cerco.Sandbox() as box, pytest.raises(cerco.UsageError, match="Pass account instead"):
        box.run(["id"], user="root")
