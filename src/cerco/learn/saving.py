"""Saving rules into a policy file, without lending trust to anything else in it."""

import errno
import os
import stat
from collections.abc import Callable, Sequence

from cerco.core.host import fs, locks
from cerco.core.host.disk import Disk
from cerco.core.host.files import Descriptor, open_folder, read_small, replace_file
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.paths import name_of, parent_of
from cerco.core.host.text import decoded, printable, quoted
from cerco.core.policy.document import decode
from cerco.core.policy.loader.policy_file import LARGEST_POLICY
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.loader.trust import TrustStore, trust_command
from cerco.core.policy.loader.workspace import absolute
from cerco.core.policy.loader.written_rules import resolve_written
from cerco.core.policy.model import parse
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError, TrustError
from cerco.learn.editing import add_json_rule, add_rule, remove_read


def save_rules(
    file: str,
    rules: Sequence[tuple[str, str, str]],
    workspace: str,
    host: Host,
    *,
    without: Sequence[str] = (),
    before_writing: Callable[[], None] = lambda: None,
) -> None:
    """Adds all of the rules, each a key, a value and a comment, or none of them.

    `workspace` is resolved. The caller vouches that a person has agreed to each rule.
    `without` names entries of files.read to take out. `before_writing` is called once the new
    policy has passed its checks, and nothing is saved if it raises.
    """
    if host.is_sandboxed:
        raise TrustError("a policy cannot be widened from inside a sandbox. Ask a person to do it.")
    if not rules:
        return
    file = absolute(file)
    make_own_folder(host.state_folder, "XDG_STATE_HOME")
    # The lock is not beside the file, where an agent could hold it for ever.
    with Descriptor(fs.open(f"{host.state_folder}/saving", os.O_CREAT | os.O_RDWR, 0o600)) as lock:
        locks.flock(lock, locks.LOCK_EX)
        try:
            with open_folder(Disk().resolve_outside(parent_of(file), workspace)) as folder:
                _save(file, folder, rules, without, workspace, host, before_writing)
        except OSError as error:
            is_link = error.errno in (errno.ELOOP, errno.ENOTDIR)
            problem = (
                "it is reached through a link, which an agent could have made. Name the file itself"
                if is_link
                else f"{error.strerror}. Check the file and its folder"
            )
            raise PolicyError(f"cannot save the policy {printable(file)}: {problem}.") from None


def is_json(source: Source) -> bool:
    text = decode(source.label, source.content)
    return (source.file or "").lower().endswith(".json") or text.lstrip().startswith("{")


def _save(
    file: str,
    folder: int,
    rules: Sequence[tuple[str, str, str]],
    without: Sequence[str],
    workspace: str,
    host: Host,
    before_writing: Callable[[], None],
) -> None:
    disk, name = Disk(), name_of(file)
    store = TrustStore(workspace, host, disk)
    old, mode = Source(printable(file), Settings(), file), 0o644
    try:
        old = parse(old._replace(content=read_small(name, LARGEST_POLICY, dir_fd=folder)))
        mode = stat.S_IMODE(fs.stat(name, dir_fd=folder, follow_symlinks=False).st_mode) & 0o777
    except FileNotFoundError:
        if store.has_record(file):
            raise TrustError(
                f"{old.label} was trusted, and is gone. Restore it, or run "
                f"`{trust_command(old, workspace)} --revoke` to go on without it."
            ) from None
    # This refuses whatever a run would. What is recorded below comes from these very bytes.
    load_perimeter(workspace, old, None, host, disk)

    new = parse(old._replace(content=_edited(old, rules, without)))
    if len(new.content) > LARGEST_POLICY:
        raise OSError(errno.EFBIG, "it would be larger than 1 MiB")
    perimeter = load_perimeter(workspace, new, None, host, disk, as_if_trusted=True)
    written = resolve_written(new, workspace, perimeter.home, disk).rules
    added = {(key, value) for key, value, _ in rules}
    for rule in written:
        if (rule.name, rule.written) in added and any(map(perimeter.rules.is_writable, rule.links)):
            raise PolicyError(
                f"{quoted(rule.written)} goes through a link that an agent could have made. "
                f"If you mean {printable(rule.path)}, grant that path."
            )
    before_writing()
    # Trust comes first, or a running sandbox's guard could take the new file for the agent's.
    was_trusted = store.has_record(file)
    if store.is_in_workspace(file):
        store.record(new, written)
    try:
        replace_file(name, new.content, dir_fd=folder, mode=mode)
    except BaseException:
        if was_trusted:
            store.record(old, resolve_written(old, workspace, perimeter.home, disk).rules)
        else:
            store.revoke(file)
        raise


def _edited(source: Source, rules: Sequence[tuple[str, str, str]], without: Sequence[str]) -> bytes:
    """In UTF-8, with the line endings that it had."""
    content, as_json = source.content, is_json(source)
    text = decoded(content)
    for value in without:
        text = remove_read(text, value, as_json=as_json)
    for key, value, comment in rules:
        text = add_json_rule(text, key, value) if as_json else add_rule(text, key, value, comment)
    if b"\r\n" in content.replace(b"\0", b""):
        text = text.replace("\n", "\r\n")
    return text.encode("utf-8", "surrogateescape")
