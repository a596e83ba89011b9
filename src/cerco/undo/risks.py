"""Telling which changes the host may later execute. A guide for a reviewer, not a protection."""

import functools
import re
import stat

from cerco.core.judge.editors import STARTUP_FILES
from cerco.undo.entries import Edit, is_file, is_folder, is_link

# Their programs ask first, or wait for a key, so the judge leaves these alone.
_AFTER_ASKING = r"""\.envrc | \.nvimrc | \.nvim\.lua | \.dir-locals\.el | \.vscode/launch\.json
    | \.zed/tasks\.json | \.devcontainer/.*"""
# Matched against the end of a path, from the start of a name. The first match counts.
_BY_NAME = {
    "git configuration, which can run programs": r"""
        \.git | \.git/(.*/)?(config|config\.worktree|commondir|info/attributes)
        | \.gitmodules | \.gitattributes | \.gitconfig | \.lfsconfig""",
    "a git hook": r"""
        \.git/(.*/)?hooks/.*(?<!\.sample) | \.(githooks|husky)/.* | \.pre-commit-config\.ya?ml
        | \.?lefthook(-local)?\.(ya?ml|toml|json)""",
    "a CI script": r"""
        \.(github|gitea|forgejo)/(workflows|actions)/.* | \.(circleci|buildkite|woodpecker|ci)/.*
        | (\.gitlab-ci|\.travis|\.drone|\.woodpecker|\.?appveyor|azure-pipelines|cloudbuild
            |bitbucket-pipelines|buildspec|action)\.ya?ml | Jenkinsfile""",
    "run by an editor, a shell or an agent": "|".join(
        [*(re.escape(name) + "(/.*)?" for name in STARTUP_FILES.split()), _AFTER_ASKING]
    ),
    "a build script": r"""
        (GNU)?makefile(\.[a-z]+)? | [^/]*\.(mk|cmake|gradle|gradle\.kts|gemspec|bzl|nix|ninja)
        | [^/]*\.((cs|fs|vb|vcx)proj|targets|props|gyp|tf) | CMakeLists\.txt | meson\.build
        | configure(\.ac)? | (BUILD|WORKSPACE|MODULE)\.bazel | (?-i:BUILD|WORKSPACE) | \.bazelrc
        | \.?justfile | Taskfile\.ya?ml | (Rake|Gem|Pod|Vagrant|Brew|Proc)file | SConstruct
        | (Docker|Container)file(\.[^/]*)? | (docker-)?compose(\.[^/]*)?\.ya?ml
        | setup\.(py|cfg) | pyproject\.toml | tox\.ini | (noxfile|conftest)\.py | Pipfile
        | requirements[^/]*\.txt | package\.json | \.(npmrc|yarnrc|yarnrc\.yml|pnpmfile\.cjs)
        | [^/]*\.config\.[cm]?[jt]s | (gulp|grunt)file\.[cm]?[jt]s | composer\.json | mix\.exs
        | Cargo\.toml | build\.(rs|zig|sbt|xml) | \.cargo/config(\.toml)? | go\.mod | pom\.xml
        | gradlew | mvnw | gradle-wrapper\.(jar|properties) | \.mvn/.* | Package\.swift""",
    "run when Python starts": r"site-packages/[^/]*\.pth | (site|user)customize\.py",
    "a shell script": r"[^/]*\.(sh|bash|zsh|fish|ps1|bat|cmd)",
}


@functools.cache
def _pattern() -> re.Pattern[bytes]:
    choices = "|".join(f"(?P<n{n}>{each})" for n, each in enumerate(_BY_NAME.values()))
    return re.compile(f"(?:^|/)(?:{choices})\\Z".encode(), re.VERBOSE | re.IGNORECASE | re.DOTALL)


def risk_of(edit: Edit, target: bytes = b"") -> str | None:
    """`target` is where the path now leads, if it is a link."""
    path, before, after, _ = edit
    if after is None or is_folder(after):
        return None
    if is_file(after) and after.mode & (stat.S_ISUID | stat.S_ISGID):
        return "runs as its owner or group (setuid or setgid)"
    if match := _pattern().search(path[-1024:]):
        return list(_BY_NAME)[int((match.lastgroup or "n0")[1:])]
    if is_link(after):
        return "a link that leads out of the workspace" if _leaves(path, target) else None
    is_sample = path.endswith(b".sample") and b".git/" in path
    if is_file(after) and after.mode & 0o111 and not is_sample:
        was_executable = before is not None and is_file(before) and before.mode & 0o111
        return "an executable" if was_executable else "a new executable"
    return None


def _leaves(path: bytes, target: bytes) -> bool:
    depth = path.count(b"/")
    for part in target.split(b"/"):
        depth += -1 if part == b".." else part not in (b"", b".")
        if depth < 0:
            return True
    return target.startswith(b"/")
