"""Many sandboxes in one process."""

import pytest

from harnesses import harness_command


@pytest.mark.slow
def test_five_hundred_live_under_the_usual_limit_on_open_files(desk):
    code = """
        import resource
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        boxes = [disposable() for _ in range(500)]
        for number, box in enumerate(boxes):
            box.files.write("/own", str(number))
        assert [sh(box, "cat /own") for box in boxes] == [str(number) for number in range(500)]
        for box in boxes:
            box.close()
    """
    process = desk.start(harness_command(desk, code))
    stderr = process.communicate(timeout=600)[1]
    assert (process.returncode, list((desk.state / "runs").iterdir())) == (0, []), stderr
