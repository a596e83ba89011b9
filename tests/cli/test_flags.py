"""`--preset`, `--registry`, `--publish` and `--env` do what the policy's keys do."""

import json
import socket
import tomllib

import pytest

FLAGS = ("--preset", "strict,python", "--registry", "npm", "--publish", "3000", "--env", "CI")
POLICY = """
    extends = ["strict", "python"]
    network = { registries = ["npm"], publish = [3000] }
    env.pass = ["CI"]
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.lengthy
def test_the_flags_grant_what_the_same_keys_do(desk, need):
    need("npm")
    desk.env["CI"] = "1"
    file = desk.write(desk.root / "p.toml", POLICY)
    by_flag = desk.cerco("policy", "show", *FLAGS).stdout
    by_file = desk.cerco("policy", "show", "--policy", file).stdout
    assert "3000" in by_flag and "CI" in by_flag

    def rules(shown, source):
        lines = shown.replace(source, "").splitlines()
        return [line.split() for line in lines if "policy" not in line]

    assert rules(by_flag, "the command line") == rules(by_file, str(file))


def test_env_passes_or_sets_and_the_last_flag_counts(desk):
    desk.env |= {"A": "host", "B": "host", "C": "host", "MY_D": "host"}
    script = 'echo "$A,$B,$C,$MY_D,$E,${F-unset}"'
    assert desk.sh(script).stdout == ",,,,,unset\n"
    values = ("A", "B=x", "B", "C", "C=a=b, \u00e9", "MY_*", "E=", "F")
    flags = [f"--env={value}" for value in values]
    assert desk.sh(script, *flags).stdout == "host,host,a=b, \u00e9,host,,unset\n"


@pytest.mark.parametrize("flag", ["--env=a:{}", "--registry=https://dev:{}@example.com"])
def test_a_mistake_does_not_repeat_a_secret(desk, flag):
    result = desk.cerco("run", flag.format(desk.canary), "--", "true")
    assert (result.returncode, desk.canary in result.stderr) == (125, False)


def test_a_published_port_reaches_the_server_inside(desk):
    port = free_port()
    code = f"s = socket.create_server(('127.0.0.1', {port})); print(flush=True); "
    code += "s.accept()[0].sendall(b'inside'); input()"
    process = desk.background(f'/usr/bin/python3 -c "import socket; {code}"', f"--publish={port}")
    process.stdout.readline()
    with socket.create_connection(("127.0.0.1", port)) as client:
        assert client.recv(6) == b"inside"


def test_a_suggested_policy_keeps_the_flags_but_no_value(desk):
    port = free_port()
    desk.write("cerco.toml", '# mine\n[files]\ndeny = ["a"]\n')
    flags = ("--preset=strict", f"--publish={port}", "--env=CI", f"--env=KEY={desk.canary}")
    desk.sh("true", *flags, "--report", "r.json")
    assert desk.canary not in (text := (desk.ws / "r.json").read_text())
    assert json.loads(text)["policy"]["flags"]["publish"] == [port]
    assert tomllib.loads(desk.cerco("policy", "suggest", "r.json").stdout) == {
        "extends": ["strict"],
        "files": {"deny": ["a"]},
        "network": {"publish": [port]},
        "env": {"pass": ["CI"]},
    }
