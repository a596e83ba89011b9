"""Reading the file, and what `cerco policy import` and `export` print."""

import json
import tomllib

import pytest

from cerco import PolicyError

SRT = {"filesystem": {"allowWrite": ["."], "denyRead": ["caf\u00e9"]}}


@pytest.mark.slow
def test_an_imported_policy_is_enforced(any_desk):
    desk = any_desk
    out = desk.write(desk.home / "out/file", "").parent
    config = {"version": "1.0.0", "filesystem": {"readwritePaths": [str(out)]}}
    result = desk.cerco("policy", "import", "-", input=json.dumps(config))
    assert result.returncode == 0, result.stderr
    policy = str(desk.write(desk.root / "imported.toml", result.stdout))
    script = f"echo new > {out}/file; cat README ../other/notes.txt; touch made"
    assert desk.sh(script, "--policy", policy).stdout == ""
    assert (out / "file").read_text() == "new\n"
    assert not (desk.ws / "made").exists()
    assert desk.sh(script, "--read", "../other").stdout == "hello\nkeep\n"
    assert (desk.ws / "made").exists()


@pytest.mark.slow
def test_srts_settings_are_enforced_from_a_trusted_file(bubblewrap_desk):
    desk = bubblewrap_desk
    desk.write("caf\u00e9"), desk.write(".bashrc", "")
    text = desk.cerco("policy", "import", "-", input=json.dumps(SRT)).stdout
    desk.write("cerco.toml", text)
    assert desk.cerco("policy", "check").returncode == desk.cerco("trust", "--yes").returncode == 0
    result = desk.sh("git init -q && cat README; cat caf*; echo x >> .bashrc")
    assert result.stdout == "hello\n"
    assert (desk.ws / ".bashrc").read_text() == ""


def test_a_loss_fails_the_import_unless_it_is_accepted(desk):
    desk.write("srt.json", json.dumps({**SRT, "allowAppleEvents": True, "\x1b[2J\nversion": 1}))
    refused = desk.cerco("policy", "import", "srt.json")
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "--lossy" in refused.stderr
    accepted = desk.cerco("policy", "import", "srt.json", "--lossy")
    assert accepted.returncode == 0
    assert tomllib.loads(accepted.stdout)["files"]["deny"] == ["caf\u00e9"]
    for text in (refused.stderr, accepted.stderr, accepted.stdout):
        assert "allowAppleEvents: " in text
        assert "\\x1b[2J\\nversion: " in text


def test_a_host_without_a_port_imports_with_a_note_in_both_outputs(desk):
    settings = json.dumps({"network": {"allowedDomains": ["example.com"]}})
    result = desk.cerco("policy", "import", "-", input=settings)
    assert result.returncode == 0, result.stderr
    assert tomllib.loads(result.stdout)["network"]["allow"] == ["example.com"]
    assert all("narrowed from every port" in text for text in (result.stdout, result.stderr))


def test_a_loss_fails_the_export_unless_it_is_accepted(desk):
    command = ("policy", "export", "--to", "mxc", "--allow-host", "example.com")
    refused = desk.cerco(*command)
    assert (refused.returncode, refused.stdout) == (125, "")
    accepted = desk.cerco(*command, "--lossy", "--command", "make")
    assert json.loads(accepted.stdout)["process"]["commandLine"] == "make"
    assert all('network.allow "example.com"' in each.stderr for each in (refused, accepted))


def test_an_untrusted_policy_is_not_exported(desk):
    desk.write("cerco.toml", '[files]\nwrite = ["~"]\n')
    result = desk.cerco("policy", "export", "--to", "mxc")
    assert (result.returncode, result.stdout) == (125, "")
    assert "not trusted" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_encoding_does_not_matter(bench, encoding):
    content = json.dumps(SRT, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert bench.convert(content).text == bench.convert(SRT).text


def test_a_whole_number_may_have_a_point(bench):
    assert bench.mxc(process={"timeout": 30000.0})["process.timeout"] == "30s"
    with pytest.raises(PolicyError, match="must be a whole number"):
        bench.mxc(process={"timeout": 0.5})


def test_a_repeated_key_is_read_as_its_own_tool_reads_it(bench):
    result = bench.convert(b'{"filesystem": {"denyRead": ["a"], "denyRead": ["b"]}}')
    assert result["files.deny"] == ["b"]
    assert 'repeated keys "denyRead"' in result.notes
    with pytest.raises(PolicyError, match='"deniedPaths" appears twice'):
        bench.convert(b'{"filesystem": {"deniedPaths": ["/a"], "deniedPaths": []}}')


def test_keys_of_the_other_format_are_unknown(bench):
    result = bench.mxc(filesystem={"denyRead": ["a"], "deniedPath": ["/a"]})
    assert "filesystem.denyRead: Cerco does not know" in result.losses
    assert 'Did you mean "deniedPaths"?' in result.losses


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"[]", "not a JSON object"),
        (b'{"network": {}}', "--from mxc or --from srt"),
        (b'{\n// why\n"version": "1.0.0"}', "line 2: not valid JSON .* Remove the comment"),
        (b'{"cwd": "C:\\work"}', "each backslash twice"),
        (b'{"version": "\xe9"}', "not UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_gets_its_cause_and_fix(bench, content, message):
    with pytest.raises(PolicyError, match=message):
        bench.convert(content)
