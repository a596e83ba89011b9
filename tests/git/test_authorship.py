"""A start-up file that the person makes while a command runs is theirs, and no command's is."""

import time

import pytest

from desk import wait_until

SERVER = '{"mcpServers": {"a": {"command": "x"}}}\n'


@pytest.mark.lengthy
def test_the_persons_new_files_stay_while_a_command_runs(any_desk):
    d = any_desk
    d.make_repository()
    # So many calls that a process of its own answers them.
    script = "for n in $(seq 600); do : > $n; done; rm ???; mv 1 a; echo busy; read go; read go"
    process = d.background(f"{script}; echo x > .mcp.json")
    assert process.stdout.readline() == "busy\n"
    paths = (".mcp.json", ".vscode/tasks.json", ".git/hooks/pre-commit")

    def stay():
        """Cerco knows that the sandbox is still only a moment after its last call."""
        written = [d.write(path, SERVER) for path in paths]
        time.sleep(0.3)
        return all(path.exists() for path in written)

    assert wait_until(stay)
    process.communicate("go\ngo\n", 30)
    assert [(d.ws / path).read_text() for path in paths] == [SERVER] * 3


@pytest.mark.lengthy
def test_a_file_that_a_command_fills_much_later_is_held(desk):
    desk.make_repository()
    script = """
        exec 3> .mcp.json; sleep 0.5; echo x >&3; exec 3>&-
        sleep 0.3; echo x > opencode.json; sleep 0.3
    """
    desk.sh(script)
    assert not any((desk.ws / name).exists() for name in (".mcp.json", "opencode.json"))


@pytest.mark.lengthy
def test_another_sandboxs_file_is_not_the_persons(desk):
    desk.make_repository()
    process = desk.background("read go")
    desk.sh("sleep 0.3; echo x > .mcp.json; sleep 0.3")
    process.communicate("go\n", 30)
    assert not (desk.ws / ".mcp.json").exists()
