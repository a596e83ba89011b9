import os
import shutil

import cerco
from cerco.api import file_commands
from cerco.core.host import runtime


def write(box, path, content, sent=None):
    result = box.run(file_commands.writing(path, content), input=sent or content)
    return file_commands.failure_of(result)


def read(box, path, count=100):
    result = box.run(file_commands.reading(path, 0, count))
    return file_commands.failure_of(result) or file_commands.read_from(result)


def mode_of(path):
    return path.stat().st_mode & 0o7777


def test_an_ordinary_file_is_read_and_replaced_without_starting_python(here, box, monkeypatch):
    monkeypatch.setattr(runtime, "interpreter", lambda: "/bin/false")
    (script := here.write("script", "old")).chmod(0o750)
    with open(script) as earlier_reader:
        for path in ("script", "-n", "a $b\n*"):
            assert write(box, path, b"\0\xff\n12\n") is None
            assert read(box, path) == (6, b"\0\xff\n12\n")
        assert earlier_reader.read() == "old"
    assert read(box, "script", 2) == (6, b"\0\xff")
    assert (write(box, "-n", b""), read(box, "-n")) == (None, (0, b""))
    assert (mode_of(script), mode_of(here.ws / "-n")) == (0o750, mode_of(here.ws / "README"))
    assert sorted(os.listdir(here.ws)) == ["-n", "README", "a $b\n*", "script"]


def test_content_that_is_cut_short_replaces_nothing(here, box):
    for path in ("README", "new", "folder/new"):
        assert "did not arrive whole" in write(box, path, b"whole", sent=b"who").words
    assert os.listdir(here.ws) == ["README"]
    assert (here.ws / "README").read_text() == "hello\n"


def test_new_content_does_not_inherit_a_set_id_bit(here, box):
    for mode in (0o4755, 0o2755):
        (here.ws / "README").chmod(mode)
        assert write(box, "README", b"new") is None
        assert mode_of(here.ws / "README") == 0o755


def test_no_program_is_needed(here, backend):
    programs = [shutil.which(name) for name in ("sh", "cat", "python3")]
    with cerco.Sandbox(cerco.Policy(process={"deny_exec": programs}), backend=backend) as box:
        assert box.run([programs[1], "--version"]).returncode == 126
        assert write(box, "new/file", b"content") is None
        assert read(box, "new/file") == (7, b"content")


def test_the_worker_also_runs_as_a_program_as_it_does_on_other_backends(here, box):
    def run(command, **options):
        argv = file_commands.for_backend([os.fsencode(word) for word in command], "seatbelt")
        return box.run(argv, check=True, **options)

    run(file_commands.writing("new", b"\xff\n"), input=b"\xff\n")
    assert file_commands.read_from(run(file_commands.reading("new", 0, 9))) == (2, b"\xff\n")
