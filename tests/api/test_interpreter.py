"""`box.python()`, on the real Jupyter kernel."""

import asyncio

import pytest

import cerco

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("disposable", [False, True])
def test_variables_last_through_errors_timeouts_and_not_through_a_crash(here, disposable):
    here.write("random.py", "raise SystemExit")
    with cerco.Sandbox(disposable=disposable) as box:
        python = box.python()
        first = python.run("import sys\nx = 20\nprint('out'); print('err', file=sys.stderr); x + 1")
        assert (first.stdout, first.stderr, first.value) == ("out\n", "err\n", "21")
        error = python.run(f"open('{here.sibling}/notes.txt')").error
        assert error.name == "FileNotFoundError" and "\x1b" not in error.traceback
        late = python.run("import time; time.sleep(600)", timeout=0.5)
        assert (late.timed_out, late.error.name) == (True, "KeyboardInterrupt")
        shown = python.run("from IPython.display import Image; Image(b'\\x89PNG\\r\\n\\x1a\\n')")
        assert shown.images == [b"\x89PNG\r\n\x1a\n"]
        assert python.run("print('a' * 99)", max_output=10).truncated
        assert box.python().run("x").value == "20"
        assert python.run("import os; os._exit(1)").restarted
        assert python.run("x").error.name == "NameError"
    with pytest.raises(cerco.SandboxClosedError):
        python.run("1")


def test_an_async_cell_is_interrupted_or_cancelled(here):
    async def main():
        async with cerco.AsyncSandbox(disposable=True) as box:
            python = await box.python()
            for name in ("interrupted", "cancelled"):
                code = f"import time; name = '{name}'; open(name, 'w'); time.sleep(600)"
                cell = asyncio.create_task(python.run(code))
                while not await box.files.exists(name):
                    await asyncio.sleep(0.02)
                if name == "cancelled":
                    cell.cancel()
                else:
                    await python.interrupt()
                    assert (await cell).error.name == "KeyboardInterrupt"
            return (await python.run("name")).value

    assert asyncio.run(main()) == "'cancelled'"
