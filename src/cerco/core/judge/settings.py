"""Which of git's settings are inert, so that an agent may change them, and which name a program.

The keys are those of git-config(1) in git 2.56, with `*` for a subsection. Only the list of inert
keys lets anything pass, so a key that a later git adds is held until it is listed here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator

from cerco.core.git import gitconfig
from cerco.core.git.gitconfig import Setting

_ALL = "*"
# The inert keys by section. None starts a program, names a file, or sends a secret anywhere.
_INERT = {
    **dict.fromkeys(("advice", "color", "color.*", "column"), _ALL),
    "add": "ignoreerrors",
    "am": "keepcr messageid threeway",
    "apply": "ignorewhitespace whitespace",
    "checkout": "defaultremote guess thresholdforparallelism workers",
    "clean": "requireforce",
    "commitgraph": "changedpaths changedpathsversion generationversion readchangedpaths",
    "feature": "experimental manyfiles",
    "grep": "column extendedregexp fallbacktonoindex fullname linenumber patterntype threads",
    "index": "skiphash sparse threads version",
    "log": """abbrevcommit date decorate diffmerges excludedecoration follow graphcolors
        initialdecorationset mailmap showroot showsignature""",
    "notes": "displayref mergestrategy rewritemode rewriteref",
    "pack": """compression deltacachesize depth indexversion packsizelimit threads usebitmaps
        usesparse window windowmemory writereverseindex""",
    # `instructionFormat` is left out, since it can add an `exec` line to every rebase.
    "rebase": """abbreviatecommands autosquash autostash backend forkpoint missingcommitscheck
        rebasemerges reschedulefailedexec stat updaterefs""",
    "repack": "packkeptobjects updateserverinfo usedeltabaseoffset writebitmaps",
    "rerere": "autoupdate enabled",
    "revert": "reference",
    "splitindex": "maxpercentchange sharedindexexpire",
    "stash": "index showincludeuntracked showpatch showstat",
    "status": """aheadbehind branch displaycommentprefix relativepaths renamelimit renames short
        showstash showuntrackedfiles""",
    "versionsort": "suffix",
    "worktree": "guessremote userelativepaths",
    "core": """repositoryformatversion filemode logallrefupdates ignorecase symlinks eol
        precomposeunicode autocrlf safecrlf quotepath sparsecheckout sparsecheckoutcone
        untrackedcache longpaths compression loosecompression abbrev whitespace
        checkstat trustctime ignorestat splitindex preloadindex fscache commitgraph
        multipackindex bigfilethreshold fsync fsyncmethod warnambiguousrefs hidedotfiles""",
    "extensions": """objectformat compatobjectformat refstorage worktreeconfig relativeworktrees
        preciousobjects submodulepathconfig""",
    "user": "name email useconfigonly",
    "author": "name email",
    "committer": "name email",
    "init": "defaultbranch defaultobjectformat defaultrefformat",
    "blame": "date showemail showroot coloring blankboundary markignoredlines ignorerevsfile",
    "commit": "gpgsign verbose cleanup status",
    "gpg": "format",
    "tag": "gpgsign sort forcesignannotated",
    "diff": """algorithm renames renamelimit colormoved colormovedws context interhunkcontext
        mnemonicprefix noprefix relative ignoresubmodules indentheuristic
        wserrorhighlight statgraphwidth""",
    "fetch": "prune prunetags all parallel recursesubmodules writecommitgraph output",
    "pull": "rebase ff autostash",
    "push": "default autosetupremote followtags useforceifincludes",
    "merge": """ff conflictstyle log stat renames renamelimit directoryrenames renormalize
        autostash verbosity defaulttoupstream""",
    "format": "pretty signoff numbered subjectprefix coverletter",
    "gc": "auto autodetach autopacklimit writecommitgraph",
    "maintenance": "auto autodetach strategy",
    "http": "postbuffer lowspeedlimit lowspeedtime version",
    "lfs": "repositoryformatversion locksverify",
    "lfs.*": "access locksverify",
    "branch": "autosetupmerge autosetuprebase sort",
    "submodule": "active fetchjobs",
    "branch.*": "merge rebase description vscode-merge-base gh-merge-base",
    "remote.*": """fetch push tagopt prune prunetags promisor partialclonefilter
        skipdefaultupdate skipfetchall followremotehead gh-resolved""",
    "submodule.*": "active branch ignore shallow fetchrecursesubmodules",
}
# These are inert only with these values, which switch a program off or choose git's own way.
_INERT_VALUES = {
    # In another encoding, a commit's subject can add a line to a rebase's list.
    **dict.fromkeys(("i18n.commitencoding", "i18n.logoutputencoding"), ("UTF-8", "utf-8", "utf8")),
    # With these on, git enters a commit's path for a submodule, even one that leads up and out.
    **dict.fromkeys(
        ("push.recursesubmodules", "submodule.recurse", "status.submodulesummary"), ("no", "false")
    ),
    "diff.submodule": ("short",),
    # Git begins lines of a rebase's list with these, so a longer one could be a command.
    **dict.fromkeys(("core.commentchar", "core.commentstring"), ("auto", *"#;@!$%^&|:*/")),
    "core.fsmonitor": ("false",),
    "core.pager": ("cat",),
    "core.editor": ("true", ":"),
    "submodule.*.update": ("checkout", "rebase", "merge", "none"),
}
# An alias may stand for one of these, with options that run nothing and write nowhere.
_PLAIN_COMMANDS = "add blame branch checkout commit diff log restore show status switch"
_PLAIN_OPTIONS = """-- -1 -a -b -m -p -s -sb -v -vv --abbrev-commit --all --amend --branch --cached
    --decorate --graph --name-only --no-edit --oneline --short --staged --stat HEAD"""
# Every key whose value git runs, or hands to a shell. An alias is left out: a person types it.
_PROGRAMS = frozenset(
    """
    browser.*.cmd browser.*.path core.alternaterefscommand core.askpass core.editor core.fsmonitor
    core.gitproxy core.pager core.sshcommand credential.helper credential.*.helper diff.external
    diff.*.command diff.*.textconv difftool.*.cmd difftool.*.path filter.*.clean filter.*.process
    filter.*.smudge gc.recentobjectshook gpg.program gpg.*.program gpg.*.defaultkeycommand
    guitool.*.cmd hook.*.command imap.tunnel instaweb.httpd interactive.difffilter man.*.cmd
    man.*.path merge.*.driver mergetool.*.cmd mergetool.*.path remote.*.receivepack
    remote.*.uploadpack sendemail.cccmd sendemail.headercmd sendemail.sendmailcmd
    sendemail.smtpserver sendemail.tocmd sendemail.*.cccmd sendemail.*.headercmd
    sendemail.*.sendmailcmd sendemail.*.smtpserver sendemail.*.tocmd sequence.editor
    submodule.*.update tar.*.command trailer.*.cmd trailer.*.command uploadpack.packobjectshook
    lfs.*.path lfs.*.clean lfs.*.smudge
    """.split()  # noqa: SIM905
)
_INTERPRETERS = ("sh", "bash", "dash", "zsh", "python", "node", "perl", "ruby", "php", "awk", "sed")
SCRIPT_ENDINGS = (".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".pl", ".rb", ".jar", ".jq")
_SHELL_SIGNS = str.maketrans(dict.fromkeys("!;|&()<>`=", " "))

ADDRESSES = ("remote.*.url", "remote.*.pushurl", "submodule.*.url")
REMOTE_NAMES = ("branch.*.remote", "branch.*.pushremote", "remote.pushdefault")
_PARTIAL_CLONE = "extensions.partialclone"
_HANDED_ON = ("branch.*.merge", "remote.*.fetch", "remote.*.push", "submodule.*.branch")
_TRANSPORTS = ("https", "http", "ssh", "git")
# A remote may go, but a setting that keeps hooks or filters in check must not.
_REMOVABLE = ("remote", "branch", "submodule", "alias")

# Whether git may be sent to the folder that this setting names.
_MayLead = Callable[[Setting, str], bool]


def _is_inert(setting: Setting, remotes: Collection[str], may_lead: _MayLead) -> bool:
    """Whether git on the host can act on this setting without running the agent's code."""
    pattern, value = setting.pattern, setting.value or ""
    if not _has_safe_name(setting, may_lead):
        return False
    if pattern in _HANDED_ON and value.startswith("-"):
        return False  # git would hand it to another git, which takes it for an option
    if pattern == "remote.*.push" and value.startswith(("+", ":")):
        return False  # a plain push would overwrite or delete branches
    if pattern in (*REMOTE_NAMES, _PARTIAL_CLONE) and (value == "." or value in remotes):
        return True
    if pattern in (*ADDRESSES, *REMOTE_NAMES):
        return _is_safe_address(setting, value, may_lead)
    if pattern in ("core.worktree", "submodule.*.gitdir"):
        return bool(value) and may_lead(setting, value)
    if pattern in ("core.bare", "remote.*.mirror"):
        return value == "false" or may_lead(setting, ".")
    if pattern == "extensions.refstorage":
        return value in ("files", "reftable")  # anything longer names another folder
    if setting.family == "pager":
        return value in ("true", "false")  # anything else is a command
    if setting.family == "alias":
        command, *options = value.split(" ")
        return command in _PLAIN_COMMANDS.split() and set(options) <= {*_PLAIN_OPTIONS.split()}
    keys = _INERT.get(setting.family, "")
    return keys == _ALL or setting.key in keys.split() or value in _INERT_VALUES.get(pattern, ())


def _has_safe_name(setting: Setting, may_lead: _MayLead) -> bool:
    """Git may take a subsection for an option, or for the address of a remote that has no URL."""
    name = setting.subsection or ""
    if name.startswith("-"):
        return False
    is_plain = folder_named_by(name) == name and not name.startswith("/") and ".." not in name
    return setting.family != "remote.*" or is_plain or _is_safe_address(setting, name, may_lead)


def _is_safe_address(setting: Setting, address: str, may_lead: _MayLead) -> bool:
    folder = folder_named_by(address)
    if folder is None:
        return _is_network_address(address)
    return may_lead(setting._replace(key="url"), folder)


def addresses_in(settings: Collection[Setting]) -> Iterator[str]:
    """The address of every repository to which these settings may send git."""
    with_url = {each.subsection for each in settings if each.pattern == "remote.*.url"}
    for each in settings:
        if each.value and each.pattern in (*ADDRESSES, *REMOTE_NAMES):
            yield each.value
        if each.subsection and each.section == "remote" and each.subsection not in with_url:
            yield each.subsection


def folder_named_by(address: str) -> str | None:
    """The path in a remote's address, if it is plainly one."""
    if address.startswith("[") or "@[" in address:
        return None  # git takes what is in the brackets for a host, and the rest for the path
    if address.startswith("file:///") and "%" not in address:
        return address.removeprefix("file://")
    host, colon, _ = address.partition(":")
    is_remote = "://" in address or (colon and "/" not in host)
    return None if is_remote or _is_odd(address) else address


def _is_odd(address: str) -> bool:
    return not address or address[0] in "-~" or not address.isprintable() or "\\" in address


def _is_network_address(address: str) -> bool:
    if _is_odd(address):
        return False
    scheme, separator, rest = address.partition("://")
    if separator:
        return scheme in _TRANSPORTS and not rest.startswith("-")
    host, colon, rest = address.partition(":")
    if not colon or "/" in host:
        return False
    is_drive = sys.platform == "win32" and len(host) == 1
    return not is_drive and not rest.startswith(":")  # helper::address starts a program


def without_active_changes(old: list[Setting], text: str, may_lead: _MayLead) -> str:
    """`text`, with each change from `old` undone that could run a program.

    Raises ValueError if git may read the result otherwise.
    """
    new = set(gitconfig.parse(text))
    remotes = {
        each.subsection or ""
        for each in (*old, *new)
        if each.pattern == "remote.*.url" and (each in old or _is_inert(each, (), may_lead))
    }
    # `git remote rename` and `git branch -m` carry the person's own values to a new name, which
    # must be harmless itself.
    carried = {(each.pattern, each.value) for each in old if each.section in ("remote", "branch")}

    def is_carried(each: Setting) -> bool:
        return (each.pattern, each.value) in carried and _has_safe_name(each, may_lead)

    added = {
        each
        for each in new.difference(old)
        if not is_carried(each) and not _is_inert(each, remotes, may_lead)
    }
    gone = (each for each in old if each not in new and each.section not in _REMOVABLE)
    removed = [each for each in gone if not _is_inert(each, remotes, lambda *_: True)]
    if not added and not removed:
        return text
    safe = gitconfig.rewrite(text, added, removed)
    if not added.isdisjoint(gitconfig.parse(safe)):
        raise ValueError("a setting survived its removal")
    return safe


def names_files(setting: Setting) -> bool:
    """Whether a setting names a script or a folder of hooks. The inventory needs no others."""
    is_folder = setting.name in ("core.hookspath", "init.templatedir")
    return is_folder or any(scripts_named_by(setting))


def scripts_named_by(setting: Setting) -> Iterator[str]:
    """The words of a command that may be the path of a program or of its script."""
    if not setting.value or (setting.section != "pager" and setting.pattern not in _PROGRAMS):
        return
    # The usual ways to spell the top of the work tree, where git starts these programs anyway.
    command = setting.value.replace("$(git rev-parse --show-toplevel)", ".").replace("$PWD", ".")
    command = command.replace("${HOME}", "~").replace("$HOME", "~")
    words = _words(gitconfig.file_named_by(command))
    follows_interpreter = False
    for previous, word in zip(["", *words], words, strict=False):
        if word.startswith(("-", "%")) or "$" in word or "\0" in word:
            continue
        if follows_interpreter and previous == "-m":
            module = word.replace(".", "/")
            yield from (f"{module}.py", f"{module}/__init__.py", f"{module}/__main__.py")
        elif "/" in word or "\\" in word or word.endswith(SCRIPT_ENDINGS) or follows_interpreter:
            yield word
        follows_interpreter = word.rpartition("/")[2].rstrip("0123456789.") in _INTERPRETERS


def _words(command: str) -> list[str]:
    """Split a command. A quoted part counts both as one path and as a command for `sh -c`."""
    found = []
    for index, part in enumerate(command.replace('"', "'").split("'")):
        pieces = part.translate(_SHELL_SIGNS).split()
        is_quoted = index % 2 == 1
        found += [part, *pieces] if is_quoted and len(pieces) > 1 else pieces
    return found
