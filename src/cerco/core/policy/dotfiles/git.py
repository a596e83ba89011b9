"""Git's global config: who the person is, their aliases, and how they like git to behave."""

import os
import re

from cerco.core.git import gitconfig
from cerco.core.git.gitconfig import TEXT_FILES, Setting
from cerco.core.host.folders import digest
from cerco.core.judge.inventory import expand
from cerco.core.policy.dotfiles.copying import DotfileCopy
from cerco.core.policy.dotfiles.secrets import has_secret_argument, holds_secret

_WHOLE_SECTIONS = """
    add advice alias am apply blame branch checkout clean clone color column commit diff difftool
    feature fetch filter format gc gpg grep help i18n index init interactive log merge mergetool
    notes pack pager pretty protocol pull push rebase receive rerere revert safe sequence stash
    status submodule tag transfer url author committer versionsort worktree delta core
    commitgraph completion fsck hook mailinfo refs reftable remote repack showbranch sparse
    splitindex trailer
"""
# Git accepts any key, and people do write `user.password`.
_SINGLE_KEYS = """
    http.sslcapath http.sslverify http.version user.name user.email user.signingkey
    user.useconfigonly maintenance.auto maintenance.autodetach maintenance.strategy
"""
# These name a log-in helper, a key or a daemon of the host's.
_LEFT_OUT = ("core.askpass", "core.sshcommand", "core.gitproxy", "core.fsmonitor")
_WITH_COMMANDS = """
    alias core diff difftool filter hook interactive merge mergetool pager sequence trailer
"""
_CHECKS = ("filter.*.clean", "filter.*.smudge", "filter.*.process", "hook.*.command")
_REFUSAL = (
    "echo 'cerco: this {} is left out, as its command may hold a secret. Move the command into a "
    "script.' >&2; false"
)
_MOST_INCLUDES = 10  # deep, as in git
_FOLDER = ".gitconfig.from-host"  # not in ~/.config, which a grant may cover with the real one


def git(copy: DotfileCopy) -> None:
    files, home, read = copy.files, copy.home, copy.text

    def harmless_part(source: str, depth: int) -> str:
        kept = []
        for setting in _parsed(read(source)):
            name = f"{setting.section}.{setting.key}"
            is_include = name in ("include.path", "includeif.path")
            if _holds_secret(setting):
                kept += _failing_instead(setting)
            elif setting.value and (name in TEXT_FILES or (is_include and depth < _MOST_INCLUDES)):
                path = gitconfig.file_named_by(setting.value)
                path = home + path[1:] if path[:2] == "~/" else path
                if is_include or path.startswith("/"):
                    setting = setting._replace(value=bring(source, path, is_include, depth))
                condition = setting.subsection and _condition(setting.subsection, source, home)
                kept.append(setting._replace(subsection=condition))
            elif setting.value and name == "init.templatedir":
                kept.append(setting._replace(value=expand(setting.value, ".", home)))
            elif setting.value and name == "http.sslcainfo":
                kept.append(setting._replace(value=copy.certificates(setting.value)))
            elif name in _SINGLE_KEYS.split() or (
                setting.section in _WHOLE_SECTIONS.split() and name not in _LEFT_OUT
            ):
                kept.append(setting)
        return gitconfig.rewrite("", (), kept).lstrip()

    def bring(source: str, path: str, is_config: bool, depth: int) -> str:
        """Copies a named file, and returns its path inside. Git tests an include's condition."""
        path = os.path.join(os.path.dirname(source), path)
        inside = f"{_FOLDER}/{digest(path)[:12]}"
        if inside not in files:
            files[inside] = ""
            files[inside] = harmless_part(path, depth + 1) if is_config else read(path)
        return f"~/{inside}"

    files[".gitconfig"] = "".join(harmless_part(source, 0) for source in copy.sources())


def _holds_secret(setting: Setting) -> bool:
    subsection = setting.subsection or ""
    if setting.section == "includeif":  # a pattern for addresses may well name a user
        subsection = re.sub(r"(?<=://)[\w.-]{1,39}@", "", subsection)
    is_named_so = setting.section != "alias" and holds_secret(f"{setting.key}=")
    value = setting.value or ""
    is_command = setting.section in _WITH_COMMANDS.split() and " " in value
    if is_command and has_secret_argument(value):
        return True
    return is_named_so or holds_secret(subsection) or holds_secret(f" {value}")


def _failing_instead(setting: Setting) -> list[Setting]:
    """Without a filter or a hook, git would quietly commit what that was there to keep out."""
    if setting.family == "alias":
        return [setting._replace(value=f"!{_REFUSAL.format('alias')}")]
    if setting.pattern not in _CHECKS or holds_secret(setting.subsection or ""):
        return []
    failing = setting._replace(value=_REFUSAL.format("filter or hook"))
    required = setting._replace(key="required", value="true")
    return [failing, required] if setting.section == "filter" else [failing]


def _condition(written: str, source: str, home: str) -> str:
    """Gives an include's `gitdir` condition as a real path. Inside, the home may be at another
    path, no folder is reached through a link, and the copy is never where its source is."""
    kind, _, pattern = written.partition(":")
    starts = {"~/": home, "./": os.path.dirname(os.path.realpath(source))}
    if start := starts.get(pattern[:2]):
        pattern = start + pattern[1:]
    if kind not in ("gitdir", "gitdir/i") or not pattern.startswith("/"):
        return written
    folder = re.split(r"[*?[\\]", pattern)[0].rpartition("/")[0]
    return f"{kind}:{os.path.realpath(folder) if folder else ''}{pattern[len(folder) :]}"


def merged(old: str, own: str, new: str) -> str:
    """Keeps what was changed inside: `own` is the copy as it is now, which began as `old`."""
    given = set(_parsed(old))
    return gitconfig.rewrite(new, (), [each for each in _parsed(own) if each not in given]).lstrip()


def _parsed(text: str) -> list[Setting]:
    try:
        return gitconfig.parse(text)
    except ValueError:
        return []  # git refuses such a file too
