"""The judge's table of cases. Every backend and `cerco apply` get these answers."""

import hashlib
import struct

import pytest

from cerco.core.git.gitconfig import parse
from cerco.core.host.disk import Resolved
from cerco.core.judge.inventory import UserSettings, inventory
from cerco.core.judge.places import SearchedFolders
from cerco.core.judge.verdict import HELD_CONFLICT, Version, verdict

REPOSITORY = {".git/HEAD": "", ".git/objects/x": "", ".git/config": ""}
MINE = "#!/bin/sh\nmine\n"


class Link(str):
    pass


class Tree:
    """Files in memory, under /w."""

    def __init__(self, files):
        self.files = {f"/w/{path}": content for path, content in files.items()}

    def kind(self, path):
        if path in self.files:
            return "link" if isinstance(self.files[path], Link) else "file"
        return "folder" if self.names(path) else "missing"

    def names(self, folder):
        inside = (path for path in self.files if path.startswith(f"{folder}/"))
        return sorted({path[len(folder) + 1 :].split("/")[0] for path in inside})

    def present(self, folder, names):
        return names.intersection(self.names(folder))

    def read(self, path):
        return self.version(path).content if self.kind(path) == "file" else None

    def version(self, path):
        if (content := self.files.get(path)) is None:
            return None
        return Version(self.kind(path), content if isinstance(content, bytes) else content.encode())

    def resolve(self, path):
        real, links, pending = "", (), path.split("/")
        while pending:
            name = pending.pop(0)
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", ".") and self.kind(step := f"{real}/{name}") == "link":
                links += (step,)
                pending[:0] = self.files[step].split("/")
                real = "" if self.files[step].startswith("/") else real
            elif name not in ("", "."):
                real = step
        return Resolved(real, links)


class Scope:
    def is_judged(self, path):
        return f"{path}/".startswith("/w/")

    def is_out_of_reach(self, path):
        return not self.is_judged(path) and not path.startswith("/private")

    def is_denied(self, path):
        return path == "/w/secret"

    def was_there(self, path, version):
        return False

    def is_persons(self, item, version):
        return version.content == MINE.encode()

    def configs_like(self, item):
        return []


def held(changes, files=REPOSITORY, own=""):
    """What does not pass, with the content that takes its place."""
    before, after = Tree(files), Tree({**files, **changes})
    person = UserSettings("/home", parse(own), places=SearchedFolders(["/w"], ["/private"]))

    def items(tree):
        folders = {path.rsplit("/", n)[0] for path in tree.files for n in range(1, path.count("/"))}
        folders |= {path for path in tree.files if tree.kind(path) == "link"}
        found = (inventory(each, tree, person, is_opened=each == "/w") for each in sorted(folders))
        return {item.path: item for each in found for item in each}

    known, result = items(before), {}
    for path, item in items(after).items():
        old = before.version(path) if path in known else None
        found = verdict(item, old, after.version(path), after, Scope())
        if found.reason:
            result[path.removeprefix("/w/")] = found.instead and found.instead.content.decode()
    return result


def config(name, value):
    section, *subsection, key = name.split(".")
    quoted = f' "{".".join(subsection)}"' if subsection else ""
    return f'[{section}{quoted}]\n\t{key} = "{value}"\n'


def index(*names, version=2, extensions=b""):
    entries = b""
    for name in names:
        entry = struct.pack(">10I20sH", *[0] * 6, 0o160000, 0, 0, 0, b"\1" * 20, len(name))
        entry += b"\x7f" * (version == 4) + name + b"\0"
        entries += entry + b"\0" * (-len(entry) % 8 * (version < 4))
    data = struct.pack(">4sII", b"DIRC", version, len(names)) + entries + extensions
    return data + hashlib.sha1(data).digest()


def offsets(end, block):
    """The extensions by which several threads read an index of one entry, which ends at 76."""
    return struct.pack(">4s4I4sII20s", b"IEOT", 12, 1, block, 1, b"EOIE", 24, end, b"")


def index_of_endless_names(count=2000):
    """Each entry of version 4 repeats the last one's name of a megabyte, in 65 bytes."""
    start = bytes(60) + b"\x0f\xff\0"
    entries = start + b"a" * (1 << 20) + b"\0" + (start + b"a\0") * (count - 1)
    return b"DIRC" + (4).to_bytes(4) + count.to_bytes(4) + entries + bytes(20)


def index_with_misleading_block():
    """Read in order, its second name is "-../a". A thread that begins there reads "../a"."""
    fields = struct.pack(">10I20s", *[0] * 6, 0o160000, 0, 0, 0, b"\1" * 20)
    first = fields + struct.pack(">HB", 46, 0) + b"-" * 46 + b"\0"
    entries = first + fields + struct.pack(">HB", 5, ord("-")) + b"../a\0"
    blocks = struct.pack(">4s6I", b"IEOT", 20, 1, 12, 1, 12 + len(first), 1)
    data = struct.pack(">4sII", b"DIRC", 4, 2) + entries + blocks
    return data + hashlib.sha1(data).digest()


INERT = {
    "user.email": "dev@example.com",
    "pull.rebase": "true",
    "branch.main.remote": ".",
    "branch.main.merge": "refs/heads/main",
    "remote.a.url": "https://example.com/a.git",
    "remote.b.url": "git@example.com:a.git",
    "remote.c.url": "/srv/repo",
    "remote.d.url": "file:///srv/repo",
    "remote.e.url": "./in/the/workspace",
    "remote.f.url": "../beside",
    "remote.h.url": "ssh://[::1]/a",
    "remote.j.url": "./[a]/b/",
    "remote.k.url": "../../../../a/proc",
    "core.bare": "false",
    "remote.origin.prune": "true",
    "remote.https://example.com/a.promisor": "true",
    "i18n.commitEncoding": "UTF-8",
    "remote.g.url": "/w/../beside",
    "submodule.x.update": "rebase",
    "core.worktree": "..",
    "core.commentChar": "%",
    "pager.branch": "false",
    "http.postBuffer": "1000",
    "core.fsmonitor": "false",
    "alias.st": "status -sb",
    "color.diff.meta": "blue",
}
# Each of these runs a program, by git-config(1).
PROGRAMS = """
    browser.x.cmd browser.x.path core.alternateRefsCommand core.askPass core.editor core.fsmonitor
    core.gitProxy core.pager core.sshCommand credential.helper credential.x.helper diff.external
    diff.x.command diff.x.textconv difftool.x.cmd difftool.x.path filter.x.clean filter.x.process
    filter.x.smudge gc.recentObjectsHook gpg.program gpg.ssh.program gpg.ssh.defaultKeyCommand
    guitool.x.cmd hook.x.command imap.tunnel instaweb.httpd interactive.diffFilter man.x.cmd
    man.x.path merge.x.driver mergetool.x.cmd mergetool.x.path pager.log remote.x.receivepack
    remote.x.uploadpack sendemail.ccCmd sendemail.headerCmd sendemail.sendmailCmd
    sendemail.smtpServer sendemail.toCmd sequence.editor submodule.x.update tar.x.command
    trailer.x.cmd trailer.x.command uploadpack.packObjectsHook
""".split()  # noqa: SIM905
# And these choose a program, a file or a server, or are unknown.
OTHERS = """
    core.hooksPath include.path includeIf.x.path init.templateDir remote.x.vcs url.x.insteadOf
    protocol.ext.allow http.proxy safe.directory core.attributesFile hook.x.event merge.tool
    extensions.refStorage alias.x alias.x.command core.x.bare unknown.key
    rebase.instructionFormat log.unknown core.bare i18n.logOutputEncoding
    diff.submodule submodule.recurse push.recurseSubmodules remote.x.mirror
    remote.--upload-pack=x.url remote.--upload-pack=x.promisor remote.ext::x.promisor
    remote./private/x.fetch remote./private/x.url
""".split()  # noqa: SIM905
BAD_ADDRESSES = ["ext::x", "helper://x", "-x:y", "ssh://-x/y", "/private/x", "~/x", ""]
# The second could be made a link later, and the others lead to the first from some work tree.
BAD_ADDRESSES += ["/private/a/../../w/b", "../../../private/x", "../private/x", "a/../../b"]
BAD_ADDRESSES += ["[a]b", "./a@[b]c", "file:///a@[b]c"]  # git takes the end of each for the path


@pytest.mark.parametrize("name", INERT)
def test_an_inert_setting_passes(name):
    assert held({".git/config": config(name, INERT[name])}) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "x") for name in (*PROGRAMS, *OTHERS)),
        *(("remote.x.url", address) for address in BAD_ADDRESSES),
        ("submodule.x.url", "ext::x"),
        ("remote.x.push", "+refs/heads/*"),
        ("remote.x.push", ":refs/heads/main"),
        ("branch.main.merge", "--upload-pack=x"),
        ("branch.main.remote", "ext::x"),
        ("core.worktree", "/home"),
        ("core.worktree", "hooks"),
        ("core.worktree", "../tree"),
        ("core.commentChar", " exec x #"),
        ("core.commentString", "x"),
        ("core.worktree", "/private/a/../../w"),
        ("alias.st", "!status"),
        ("alias.st", "log --output=x"),
        ("alias.st", "-c core.pager=x log"),
    ],
)
def test_any_other_setting_is_held_and_the_inert_ones_beside_it_stay(name, value):
    (left,) = held({".git/config": config("user.name", "A") + config(name, value)}).values()
    assert [each.name for each in parse(left)] == ["user.name"]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("own", [False, True])
def test_a_script_that_a_setting_names_is_held(name, own):
    setting = config(name, "sh tools/run -x")
    files = {**REPOSITORY, ".git/config": "" if own else setting, "tools/run": "old"}
    changes = {"tools/run": "new", "tools/other": "new"}
    assert held(changes, files, setting if own else "") == {"tools/run": "old"}


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("./clean", "clean"),
        ("python3 -u clean %f", "clean"),
        ("python -m tools.clean", "tools/clean.py"),
        ("cat | sed -f a.sed", "a.sed"),
        ("'my tools/clean' %f", "my tools/clean"),
        ("sh -c 'cat; bin/clean'", "bin/clean"),
        ("$(git rev-parse --show-toplevel)/bin/clean", "bin/clean"),
    ],
)
def test_the_script_is_found_however_the_command_spells_it(command, script):
    files = {**REPOSITORY, ".git/config": config("filter.x.clean", command)}
    assert held({script: "new", "cat": "new"}, files) == {script: None}


def repository(folder, **files):
    names = {"HEAD": "", "objects/x": "", "refs/x": "", **files}
    return {f"{folder}/{name.replace('__', '/')}": content for name, content in names.items()}


CONFLICT = "<<<<<<< a\n=======\n>>>>>>> b\n"
PAGER = config("core.pager", "x")
WORKTREE = {".git/worktrees/t/HEAD": "", ".git/worktrees/t/commondir": "../..\n"}
# What the agent writes, and the paths that are held.
CASES = {
    "a hook": (
        {".git/hooks/pre-commit": "x", ".git/hooks/a.sample": "x"},
        [".git/hooks/pre-commit"],
    ),
    "the person's hook": ({".git/hooks/pre-commit": MINE}, []),
    "a linked hook": ({".git/hooks/update": Link("../../a"), "a": "x"}, [".git/hooks/update", "a"]),
    "a linked hooks folder": ({".git/hooks": Link("../a")}, [".git/hooks"]),
    "a worktree's config": ({".git/config.worktree": PAGER}, [".git/config.worktree"]),
    "an unreadable config": ({".git/config": "[core]\rpager = x"}, [".git/config"]),
    "an old kind of remote": ({".git/remotes/origin": "URL: x"}, [".git/remotes/origin"]),
    "a commondir": ({".git/commondir": "../a", **repository("a")}, [".git/commondir"]),
    "a new worktree": ({**WORKTREE, "t/.git": "gitdir: /w/.git/worktrees/t\n"}, []),
    "a commondir among the modules": (
        {".git/modules/worktrees/x/HEAD": "", ".git/modules/worktrees/x/commondir": "../..\n"},
        [".git/modules/worktrees/x/commondir"],
    ),
    "a linked module": ({".git/modules/a": Link("/private/a")}, [".git/modules/a"]),
    "a new repository": (repository("a/b/.git", config=config("core.bare", "false")), []),
    "a nested config": (repository("a/b/.git", config=PAGER), ["a/b/.git/config"]),
    "a config that awaits git init": ({"a/.git/config": PAGER}, ["a/.git/config"]),
    "a bare repository": (
        repository("a", config=PAGER, hooks__update="x"),
        ["a/config", "a/hooks/update"],
    ),
    "a folder that is no repository": ({"a/config": PAGER, "a/hooks/update": "x"}, []),
    "a submodule": (repository(".git/modules/a/b", config=PAGER), [".git/modules/a/b/config"]),
    "a pointer to a hiding place": (
        {"a/.git": "gitdir: ../.git/info/x", **repository(".git/info/x", config=PAGER)},
        [".git/info/x/config"],
    ),
    "a pointer out of the workspace": ({"a/.git": "gitdir: /private/x"}, ["a/.git"]),
    "a pointer that turns in a private folder": (
        {"a/.git": "gitdir: /private/x/../../w/.git"},
        ["a/.git"],
    ),
    "a remote that is a pointer": (
        {
            ".git/config": config("remote.a.url", "./a"),
            "a": "gitdir: .git/x\n",
            **repository(".git/x", hooks__update="x"),
        },
        [".git/x/hooks/update", "a"],
    ),
    "a remote that is a bundle": (
        {".git/config": config("remote.a.url", "./a"), "a": "# v2 git bundle\n"},
        [],
    ),
    "a link into git's data": ({"a/b": Link("../.git/objects/x"), "c": Link(".git/objects")}, []),
    "a link anywhere in them": ({".git/a/b": Link("/home")}, [".git/a/b"]),
    "a link that git would write through": (
        {".git/logs/HEAD": Link("/home/.bashrc"), ".git/COMMIT_EDITMSG": Link("config")},
        [".git/COMMIT_EDITMSG", ".git/logs/HEAD"],
    ),
    "one in a bare repository, and one in a work tree there": (
        repository("a", logs__HEAD=Link("/home/a"), main__logs__b=Link("/home/a")),
        ["a/logs/HEAD"],
    ),
    "git's own links": ({".git/tAbC123": Link("testing"), ".git/HEAD": Link("refs/heads/a")}, []),
    "a link through a process": ({"a": Link("/proc/9/root/tmp/a")}, ["a"]),
    "a pointer to nothing": ({"a/.git": "gitdir: ../b"}, ["a/.git"]),
    "a cache's empty pointer": ({"cache/.git": ""}, []),
    "a link for a pointer": ({"a/.git": Link("../.git")}, ["a/.git"]),
    "an editor's task": (
        {".vscode/tasks.json": "{}", ".vscode/other": "x"},
        [".vscode/tasks.json"],
    ),
    "the same through a link": (
        {".vscode": Link("a"), "a/tasks.json": "{}"},
        [".vscode", "a/tasks.json"],
    ),
    "a nested start-up file": ({**repository("a/.git"), "a/.mcp.json": "x"}, ["a/.mcp.json"]),
    "the person's start-up file": ({".mcp.json": MINE}, []),
    "an agent's hooks": ({".claude/hooks/a/b": "x"}, [".claude/hooks/a/b"]),
    "what asks before it runs": ({".envrc": "x", ".nvim.lua": "x", "Makefile": "x"}, []),
    "a policy": ({"cerco.toml": "x"}, ["cerco.toml"]),
    "a font size": (
        {".vscode/settings.json": '// a\n{"editor.fontSize": 9, "[c]": {"editor.a": 1,},}'},
        [],
    ),
    "an interpreter": (
        {".vscode/settings.json": '{"python.path": "x"}'},
        [".vscode/settings.json"],
    ),
    "one for a language": (
        {".vscode/settings.json": '{"[c]": {"a": 1}}'},
        [".vscode/settings.json"],
    ),
    "a rebase": ({".git/rebase-merge/git-rebase-todo": "pick a\n"}, []),
    "a rebase's command": (
        {".git/rebase-merge/git-rebase-todo": "pick a\n x b\n"},
        [".git/rebase-merge/git-rebase-todo"],
    ),
    "one of git's own strategies": (
        {
            ".git/rebase-merge/strategy": "ort\n",
            ".git/sequencer/opts": config("options.strategy", "ours"),
            ".git/rebase-apply/apply-opt": " '--whitespace=fix' '-p2'\n",
        },
        [],
    ),
    "another strategy": ({".git/rebase-merge/strategy": "a/b\n"}, [".git/rebase-merge/strategy"]),
    "one for a cherry-pick": (
        {".git/sequencer/opts": config("options.strategy", "a/b")},
        [".git/sequencer/opts"],
    ),
    "an option that writes elsewhere": (
        {".git/rebase-apply/apply-opt": " '-p1' '--build-fake-ancestor=/a'"},
        [".git/rebase-apply/apply-opt"],
    ),
    "a new mirror": (
        repository("a.git", config=config("core.bare", "true") + config("remote.a.mirror", "true")),
        [],
    ),
    "a strategy that takes any option": (
        {".git/rebase-merge/strategy": "resolve"},
        [".git/rebase-merge/strategy"],
    ),
    "a remote whose name is its address": (
        {".git/config": config("remote.a.fetch", "b"), "a": "gitdir: /private/x"},
        ["a"],
    ),
    "a conflict to remember": ({".git/MERGE_RR": "ab.1\ta\0ab\tb\0", "a": CONFLICT, "b": ""}, []),
    "one in a worktree elsewhere": (
        {
            **WORKTREE,
            ".git/worktrees/t/gitdir": "/t/.git\n",
            ".git/worktrees/t/MERGE_RR": "ab\ta\0",
        },
        [".git/worktrees/t/MERGE_RR"],
    ),
    "one in a comment": (
        {".vscode/settings.json": f"{{}}/*\n{CONFLICT}*/"},
        [".vscode/settings.json"],
    ),
    "one in a stand-in": ({".git/MERGE_RR": "ab\ta\0", "a": HELD_CONFLICT}, [".git/MERGE_RR"]),
    "a worktree with a line in its name": (
        {**WORKTREE, ".git/worktrees/t/gitdir": "/w/t\nexec a/.git\n"},
        [".git/worktrees/t/gitdir"],
    ),
    "a link in data that have no HEAD": (
        {"a/objects/x": "", "a/refs/x": "", "a/logs/b": Link("/home/a")},
        ["a/logs/b"],
    ),
    "what a fetch could make the shared data": (
        {f".git/{'a' * 40}/config": PAGER, f".git/{'a' * 40}/hooks/update": "x"},
        [f".git/{'a' * 40}/config", f".git/{'a' * 40}/hooks/update"],
    ),
    "a remote that a commit would complete": (
        {".git/config": config("remote.a.url", ".git/logs"), ".git/logs/hooks/update": "x"},
        [".git/logs/hooks/update"],
    ),
    "a submodule that a fetch could complete": (
        {".git/modules/a/config": PAGER, ".git/modules/b/hooks/update": "x"},
        [".git/modules/a/config", ".git/modules/b/hooks/update"],
    ),
    "submodules named like git's files": (
        repository(".git/modules/a/hooks", refs__heads__config="1")
        | repository(".git/modules/a/config"),
        [],
    ),
    "a remote whose source has hooks": (
        {".git/config": config("remote.a.url", "./a"), **repository("a/.git"), "a/hooks/b": "x"},
        [],
    ),
    "a block that seems to have a whole name": (
        {".git/index": index_with_misleading_block()},
        [".git/index"],
    ),
    "an index": ({".git/index": index(b"a.git/b", b"c/..d")}, []),
    "one with offsets": ({".git/index": index(b"a", extensions=offsets(76, 12))}, []),
    "one that ends elsewhere": (
        {".git/index": index(b"a", extensions=offsets(80, 12))},
        [".git/index"],
    ),
    "one with a hidden block": (
        {".git/index": index(b"a", extensions=offsets(76, 84))},
        [".git/index"],
    ),
    "one with a name too long": ({".git/index": index(b".git/annex\0")}, [".git/index"]),
    "one that spells gigabytes": ({".git/index": index_of_endless_names()}, [".git/index"]),
    "an empty index": ({".git/index": index()}, []),
    "an index that leads up": ({".git/index": index(b"a", b"b/../../c")}, [".git/index"]),
    "one that leads to the root": ({".git/index": index(b"/a", version=4)}, [".git/index"]),
    "one that leads into .git": ({".git/sharedindex.a": index(b".git/a")}, [".git/sharedindex.a"]),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_held(case):
    changes, expected = CASES[case]
    assert sorted(held(changes)) == expected


def test_the_persons_settings_stay_and_can_be_neither_changed_nor_removed():
    files = {**REPOSITORY, ".git/config": PAGER}
    assert held({".git/config": PAGER + config("user.name", "A")}, files) == {}
    for text in ("", config("core.pager", "y")):
        assert parse(held({".git/config": text}, files)[".git/config"]) == parse(PAGER)


@pytest.mark.parametrize(
    "record", ["ab.-1\ta", "ab\tsecret", "ab\t../w/a", "ab\t.git/a", "ab\tb/a"]
)
def test_rerere_is_left_no_file_that_the_agent_cannot_reach(record):
    files = {**REPOSITORY, "a": CONFLICT, ".git/a": CONFLICT, "secret": "x", "b": Link(".")}
    assert ".git/MERGE_RR" in held({".git/MERGE_RR": f"{record}\0"}, files)


@pytest.mark.parametrize("name", ["--upload-pack=x", "ext::x"])
def test_a_setting_of_the_persons_is_not_carried_to_a_harmful_name(name):
    files = {**REPOSITORY, ".git/config": config("remote.a.promisor", "true")}
    assert list(held({".git/config": config(f"remote.{name}.promisor", "true")}, files)) == [
        ".git/config"
    ]


def test_a_remote_of_the_persons_may_be_renamed_with_all_its_settings():
    files = {**REPOSITORY, ".git/config": config("remote.a.vcs", "hg")}
    assert held({".git/config": config("remote.b.vcs", "hg")}, files) == {}


@pytest.mark.parametrize(
    ("settings", "hook"),
    [(config("core.worktree", "../a"), "a/tools/pre-commit"), ("", ".git/tools/pre-receive")],
)
@pytest.mark.parametrize("folder", ["tools", ":(optional)tools"])
def test_relative_hooks_are_held_wherever_git_may_start(settings, hook, folder):
    files = {**REPOSITORY, ".git/config": settings}
    assert held({hook: "x"}, files, config("core.hooksPath", folder)) == {hook: None}


def test_source_files_are_not_taken_for_the_hooks_of_a_push():
    tree = Tree({**REPOSITORY, "hooks/use_it.js": "x", "hooks/update": "x"})
    items = inventory(
        "/w", tree, UserSettings("/home", parse(config("core.hooksPath", "../hooks")))
    )
    assert [item.path for item in items] == ["/w/.git/config", "/w/hooks/update"]


@pytest.mark.parametrize("name", ["rebase-merge/git-rebase-todo", "index", "config.worktree"])
def test_a_folder_in_place_of_a_file_lends_its_role_to_nothing(name):
    tree = Tree({**REPOSITORY, f".git/{name}/hooks/update": "x"})
    assert [item.path for item in inventory("/w", tree, UserSettings("/home", ()))] == [
        "/w/.git/config"
    ]


def test_a_flood_elsewhere_crowds_out_no_hook(monkeypatch):
    monkeypatch.setattr("cerco.core.judge.inventory._MOST_ELSEWHERE", 3)
    flood = {f"{folder}/{n}": "x" for folder in ("far", "a/.git/hooks/many") for n in range(9)}
    hooks = {"a/.git/hooks/far": Link("/w/far"), "a/.git/hooks/update": "x"}
    found = set(held({**repository("a/.git"), **flood, **hooks}))
    assert found >= {*hooks, *(path for path in flood if "many" in path)}
    assert len([path for path in found if path.startswith("far/")]) == 3


def test_what_a_hook_manager_reads_is_held_only_where_it_is_installed():
    changes = {".pre-commit-config.yaml": "x"}
    assert held(changes) == {}
    files = {**REPOSITORY, ".git/hooks/pre-commit": "exec python -mpre_commit"}
    assert held(changes, files) == {".pre-commit-config.yaml": None}
