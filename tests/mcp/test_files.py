import base64
import os

import pytest


def test_any_name_and_content_come_back_as_written(agent):
    site = agent.desk
    for path in (
        "-n",
        "a b/$(touch pwned)/`x`;é\n.txt",
        f"{site.ws}/deep/er/x",
        "~/code/project/y",
    ):
        assert agent.call("write_file", path=path, content="ñ\r\n")["bytes"] == 4
        assert [block.text for block in agent.raw("read_file", path=path).content] == ["ñ\r\n"]
    assert (site.ws / "y").read_bytes() == "ñ\r\n".encode()
    assert not (site.ws / "pwned").exists()
    encoded = base64.b64encode(bytes(range(256))).decode()
    agent.call("write_file", path="binary", content=encoded, encoding="base64")
    assert (site.ws / "binary").read_bytes() == bytes(range(256))
    assert "256 bytes are not UTF-8" in agent.call("read_file", path="binary")["error"]
    assert agent.call("read_file", path="binary", encoding="base64")["content"] == encoded
    agent.call("write_file", path="y", content="")
    assert "has 0 bytes" in agent.call("read_file", path="y")["text"]


def test_a_file_is_read_in_pages_that_split_no_character(agent):
    site = agent.desk
    text = "a€😀é" * 3
    site.write("text", text)
    with open(site.write("huge", "x" * 40_000), "r+b") as file:
        file.seek(1 << 36)
        file.write(b"the end")
    pages, offset = [], 0
    while offset is not None:
        page = agent.call("read_file", path="text", offset=offset, limit=7)
        pages, offset = [*pages, page["content"]], page["next_offset"]
    assert "".join(pages) == text
    assert agent.call("read_file", path="text", offset=2)["content"] == text[2:]
    assert agent.call("read_file", path="text", offset=999)["content"] == ""
    first = agent.call("read_file", path="huge")
    assert (first["content"], first["size"]) == ("x" * 32_000, (1 << 36) + 7)
    assert '"offset": 32000' in first["text"]
    assert agent.call("read_file", path="huge", offset=-7)["content"] == "the end"


def test_only_regular_files_are_opened(agent):
    site = agent.desk
    os.mkfifo(site.ws / "fifo")
    (site.ws / "loop").symlink_to("loop")
    for path, words in (
        ("fifo", "Not a regular file"),
        ("/dev/zero", "Not a regular file"),
        ("/dev/stdout", "Not a regular file"),
        (".", "Is a directory"),
        ("loop", "Too many levels"),
        ("README/x", "Not a directory"),
    ):
        assert words in agent.call("read_file", path=path)["error"]
        assert words in agent.call("write_file", path=path, content="x")["error"]
    absent = agent.call("read_file", path="absent")
    assert "No such file" in absent["error"]
    assert absent["denials"] == []


def test_links_lead_nowhere_that_the_policy_denies(site, connect):
    key, notes = site.write(site.home / ".ssh/key"), site.sibling / "notes.txt"
    site.write(site.home / ".npmrc")
    (key.parent / "link").symlink_to(site.write(key.parent / site.canary))
    for name, target in (("key", key), ("notes", notes), ("inner", "README")):
        (site.ws / name).symlink_to(target)
    agent = connect("--mode", "enforce")
    for path in ("key", "~/.ssh/key", "~/.npmrc"):
        result = agent.call("read_file", path=path)
        assert site.canary not in str(result)
        assert (result["is_error"], result["denials"][0]["rule"]) == (True, "credentials")
    assert site.canary not in str(agent.call("read_file", path="~/.ssh/link"))
    assert site.canary not in str(agent.call("explain", operation="read", target="~/.ssh/link"))
    refused = agent.call("write_file", path="notes", content="x")
    assert (refused["denials"][0]["rule"], notes.read_text()) == ("default", "keep\n")
    agent.call("write_file", path="inner", content="through")
    assert (site.ws / "inner").is_symlink()
    assert (site.ws / "README").read_text() == "through"
    agent.get_approved(refused["denials"][0]["request_access"], "--sandbox")
    agent.get_approved({"operation": "read", "target": "key"}, "--sandbox")
    assert agent.call("read_file", path="key")["content"] == site.canary
    for content in ("longer than it was", "short"):  # only the file is granted, not its folder
        assert not agent.call("write_file", path="notes", content=content)["is_error"]
        assert notes.read_text() == content
    assert os.listdir(site.sibling) == ["notes.txt"]


def test_protected_and_denied_names_are_refused(site, connect):
    site.make_repository()
    agent = connect("--deny", "**/*.pem")
    for path in (".mcp.json", ".git/hooks/pre-commit", "cerco.toml", "new.pem"):
        result = agent.call("write_file", path=path, content="x")
        assert (result["is_error"], len(result["denials"])) == (True, 1), result
        assert not (site.ws / path).exists()
        assert (result["denials"][0]["request_access"] is None) is (path[0] != ".")
    assert not agent.call("write_file", path="new.txt", content="x")["is_error"]
    assert ".mcp.json" in site.cerco("log").stdout
    assert agent.get_approved({"operation": "write", "target": ".mcp.json"}, "--sandbox")["granted"]
    assert not agent.call("write_file", path=".mcp.json", content="x")["is_error"]
    assert (site.ws / ".mcp.json").read_text() == "x"


def test_a_write_that_fails_changes_nothing(site, connect):
    policy = site.write(site.home / "policy.toml", 'version = 1\nprocess.file_size = "1MiB"')
    site.write("script", "old").chmod(0o750)
    site.write("locked", "old").chmod(0o444)
    notes = site.sibling / "notes.txt"
    agent = connect("--policy", policy, "--write", notes)
    for path in ("script", "new/folder/file", str(notes)):
        assert "too large" in agent.call("write_file", path=path, content="x" * (2 << 20))["error"]
    assert "Permission denied" in agent.call("write_file", path="locked", content="x")["error"]
    assert sorted(os.listdir(site.ws)) == ["README", "locked", "script"]
    assert ((site.ws / "script").read_text(), notes.read_text()) == ("old", "keep\n")
    assert agent.call("write_file", path="script", content="x" * 900_000)["bytes"] == 900_000
    assert (site.ws / "script").stat().st_mode & 0o777 == 0o750


@pytest.mark.slow
def test_file_tools_see_the_sandboxs_own_files_under_strict_too(site, connect):
    agent = connect("--policy", site.write(site.home / "p.toml", 'extends = ["strict"]'))
    folder = agent.sh('cd "${TMPDIR:-/tmp}"; echo private > own; pwd')["stdout"].strip()
    assert agent.call("read_file", path=f"{folder}/own")["content"] == "private\n"
    assert not agent.call("write_file", path=f"{folder}/own", content="new")["is_error"]
    assert agent.sh(f"cat {folder}/own")["stdout"] == "new"
    assert agent.call("read_file", path="../other/notes.txt")["denials"][0]["rule"] == "strict"
    if site.backend == "landlock":
        assert "$TMPDIR" in agent.call("write_file", path=f"/tmp/{site.canary}", content="")["text"]


@pytest.mark.slow
def test_file_tools_work_where_the_policy_bans_python(site, connect):
    python, notes = os.path.realpath(site.account.python), site.sibling / "notes.txt"
    rules = f'[process]\ndeny_exec = ["{python}"]\nfile_size = "1MiB"'
    site.write("script", "old").chmod(0o750)
    (site.ws / "link").symlink_to("script")
    os.mkfifo(site.ws / "fifo")
    agent = connect("--policy", site.write(site.home / "p.toml", rules), "--write", notes)
    assert agent.call("run", command=[python, "-V"])["exit_code"] == 126
    for path in ("link", "new/-a $b", str(notes)):
        assert agent.call("write_file", path=path, content="abcdef")["bytes"] == 6
        assert agent.call("read_file", path=path, offset=2)["content"] == "cdef"
    assert agent.call("read_file", path="script", offset=-2)["content"] == "ef"
    assert "too large" in agent.call("write_file", path="script", content="x" * (2 << 20))["error"]
    assert (site.ws / "script").read_text() == "abcdef"
    assert (site.ws / "script").stat().st_mode & 0o777 == 0o750
    assert sorted(os.listdir(site.ws)) == ["README", "fifo", "link", "new", "script"]
    assert "Not a regular file" in agent.call("read_file", path="fifo")["error"]
    assert "No such file" in agent.call("read_file", path="absent")["error"]
    assert agent.call("write_file", path="../other/new", content="x")["denials"]


def test_an_edit_replaces_exactly_what_was_asked_or_nothing(agent):
    path = agent.desk.write("edited", b"one\r\ntwo\r\ntwo\r\n")
    agent.desk.host("true")  # gives the account the file
    assert "not in the file" in agent.call("edit_file", path="edited", old="six", new="")["error"]
    assert "2 times" in agent.call("edit_file", path="edited", old="two", new="")["error"]
    assert path.read_bytes() == b"one\r\ntwo\r\ntwo\r\n"
    together = [
        agent.begin("edit_file", path="edited", old="one\n", new="1\n1\n"),
        agent.begin("edit_file", path="edited", old="two", new="2", replace_all=True),
    ]
    assert [each.result(60).structured_content["replacements"] for each in together] == [1, 2]
    assert path.read_bytes() == b"1\r\n1\r\n2\r\n2\r\n"
    notes = agent.desk.sibling / "notes.txt"
    assert agent.call("edit_file", path=str(notes), old="keep", new="lost")["denials"]
    assert notes.read_text() == "keep\n"


def test_a_picture_comes_as_an_image(agent):
    picture = b"\x89PNG\r\n\x1a\n" + bytes(50_000)
    agent.desk.write("plot", picture)
    (block,) = agent.raw("read_file", path="plot").content
    assert (block.mime_type, base64.b64decode(block.data)) == ("image/png", picture)
    agent.desk.write("plot", picture + bytes(4 << 20))
    assert "smaller copy" in agent.call("read_file", path="plot")["error"]
    agent.desk.write("plot", "GIF89a is a format")
    assert agent.call("read_file", path="plot")["content"] == "GIF89a is a format"


def test_an_edit_beside_a_write_does_not_bring_the_old_text_back(agent):
    path = agent.desk.write("both", "old A\n")
    agent.desk.host("true")  # gives the account the file
    together = [
        agent.begin("edit_file", path="both", old="A", new="B"),
        agent.begin("write_file", path="both", content="new A\n"),
    ]
    assert not any(each.result(60).is_error for each in together)
    assert path.read_text() in ("new A\n", "new B\n")
