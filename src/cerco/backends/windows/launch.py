"""Carrying out a plan: first the ACL entries, then the token that they are for."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from cerco.backends.windows import acl, cmdline, run_files, sharing
from cerco.backends.windows import entries as e
from cerco.backends.windows.entries import ACCOUNT, AccessEntry
from cerco.backends.windows.firewall import PROXY_PORTS
from cerco.backends.windows.grants import ways_to
from cerco.backends.windows.instance import WindowsInstance
from cerco.backends.windows.journal import Change, NamedChange, SetupJournal
from cerco.backends.windows.layout import Layout
from cerco.backends.windows.machine import DedicatedAccount, password_of
from cerco.backends.windows.runner import RunnerClient
from cerco.backends.windows.setup import load_account
from cerco.backends.windows.starters import AppContainerStarter, ProcessStarter
from cerco.backends.windows.store import WindowsState, is_gone, local_data
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32 import containers, permissions, processes, tokens
from cerco.backends.windows.win32.calls import known_folder
from cerco.backends.windows.win32.processes import ProcessSpec, StartedProcess
from cerco.core.backend import LaunchOptions
from cerco.core.host import runtime
from cerco.core.host.folders import digest
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable, say
from cerco.errors import BackendError
from cerco.requests import wire
from cerco.requests.mailbox import Mailbox
from cerco.windows_host import winpaths

_OWNER_RIGHTS = "S-1-3-4"
# Every policy hides these, and every sandbox has one.
_PRIVATE_CACHE = re.compile(r"/cerco/[0-9a-f]{32}$")
_WORTH_A_WORD = 12  # folders to rewrite


def launch(plan: Layout, run: str, extras: LaunchOptions) -> WindowsInstance:
    account = load_account() if plan.kind == "windows-account" else None
    if plan.kind == "appcontainer":
        containers.require_containers()
    if account and extras.proxy_port and extras.proxy_port not in PROXY_PORTS:
        raise BackendError(
            f"the firewall does not open port {extras.proxy_port}, where the proxy is."
        )
    try:
        with contextlib.ExitStack() as held:
            return _launch(plan, run, extras, account, held)
    except OSError as error:
        raise BackendError(
            f"the {plan.kind} backend could not start: {printable(error.strerror or str(error))}. "
            "Run `cerco doctor`, or choose another with --backend."
        ) from None


def _launch(
    plan: Layout,
    run: str,
    extras: LaunchOptions,
    account: DedicatedAccount | None,
    held: contextlib.ExitStack,
) -> WindowsInstance:
    store, perimeter = WindowsState(), plan.perimeter
    folder, container = store.run_folder(run), f"cerco-{digest(perimeter.workspace)}"
    own = _own_entries(plan, folder)
    sids = list(dict.fromkeys([*plan.sids, *(each.sid for each in own if each.sid != ACCOUNT)]))
    wanted: list[Change] = (
        [NamedChange("container", container)] if plan.kind == "appcontainer" else []
    )
    wanted += [NamedChange("namespace", account.name)] if account else []
    entries = [
        each._replace(sid=account.sid) if account and each.sid == ACCOUNT else each
        for each in (*plan.entries, *own)
    ]

    def is_shared(entry: AccessEntry) -> bool:
        is_cercos = is_within(entry.path, store.folder) or _PRIVATE_CACHE.search(entry.path)
        return account is not None and entry.sid == account.sid and not is_cercos

    claim = sharing.Claim(perimeter.workspace, perimeter.rules, {*filter(is_shared, entries)})
    with store.journal() as journal:
        running = [each for each in store.live_runs().values() if each]
        journal.forget(is_gone)
        if account:
            standing = [
                each
                for each in journal.changes
                if isinstance(each, AccessEntry) and is_shared(each)
            ]
            _require(journal.undo(sharing.to_take_back(standing, claim, running)))
            _move_seals(journal, [claim, *running])
        held.callback(store.remove_run, run)
        held.enter_context(store.lease(run, claim if account else None))
        run_files.write(folder, perimeter, extras.files)
        held.callback(Mailbox(f"{folder}/shared", extras.on_request).close)
        _make(journal, [*wanted, *entries])

    owners = [tokens.user_sid(), own[0].sid]
    starter: ProcessStarter
    if plan.kind == "appcontainer":
        starter = AppContainerStarter(container, sids, own_desktop=plan.has_own_desktop)
    else:
        starter = RunnerClient(
            lambda stdio: _start_runner(account, folder, stdio),
            [*sids, e.SEAL] if account else sids,
            owners,
            is_account=account is not None,
            own_desktop=plan.has_own_desktop,
        )
    held.callback(starter.close)
    env = run_files.environment(plan, run, folder, system_variables())
    return WindowsInstance(plan, run, starter, env, f"{folder}/shared", held)


def _move_seals(journal: SetupJournal, claims: Sequence[sharing.Claim]) -> None:
    """One that stays only keeps a folder read-only; one that cannot be made is `files.shared`."""
    seals = sharing.seals_in(journal.changes)
    journal.suspend(lifted := sharing.in_the_way(seals, claims))
    journal.make(each for each in seals if not journal.changes[each] and each not in lifted)


def _own_entries(plan: Layout, folder: str) -> list[AccessEntry]:
    """The first names a SID that no other sandbox has."""
    sid_for = e.capability_sid if plan.kind == "appcontainer" else e.restricting_sid
    cache, sid = plan.perimeter.private_cache, sid_for("run", folder)
    found = [
        AccessEntry(f"{folder}/tmp", sid, "allow", e.MODIFY, True),
        AccessEntry(f"{folder}/shared", sid, "allow", e.READ, True),
        AccessEntry(f"{folder}/shared/{wire.FIFO}", sid, "allow", e.APPEND, False),
        AccessEntry(cache, sid_for("cache", cache), "allow", e.MODIFY, True),
    ]
    if plan.kind != "windows-account":
        return found
    found += [each._replace(sid=ACCOUNT) for each in found]
    return found + ways_to(found, plan.perimeter.home)


def _make(journal: SetupJournal, wanted: Sequence[Change]) -> None:
    lacking = journal.lacking(wanted)
    if (
        count := sum(isinstance(each, AccessEntry) and each.inherits for each in lacking)
    ) > _WORTH_A_WORD:
        say(f"setting permissions on {count} folders. This is done once, and can take minutes.")
    # A grant outlasts a refused launch, so none is made until every denial is in force.
    grants = [each for each in lacking if isinstance(each, AccessEntry) and each.effect == "allow"]
    for step in ([each for each in lacking if each not in grants], grants):
        failed = journal.make(step)
        _require({change: error for change, error in failed.items() if not _can_go_without(change)})


def _can_go_without(change: Change) -> bool:
    """A missing read grant opens nothing, and neither does a missing denial on a closed file."""
    if not isinstance(change, AccessEntry):
        return change.kind == "namespace"
    return change.only_shows or (change.mask == e.USE and permissions.is_closed(change.path))


def _require(failed: Mapping[Change, OSError]) -> None:
    for change, error in failed.items():
        if not isinstance(change, AccessEntry):
            raise error
        raise BackendError(
            f"cannot change the permissions of {printable(winpaths.native(change.path))}: "
            f"{error.strerror}. A rule needs a path that you own, on NTFS or ReFS. Change the rule."
        )


def system_variables() -> dict[str, str]:
    """Without these, sockets, cmd.exe or a container fail to start."""
    windows, system = known_folder(c.CSIDL_WINDOWS), known_folder(c.CSIDL_SYSTEM)
    return {
        "SYSTEMROOT": windows,
        "WINDIR": windows,
        "SYSTEMDRIVE": windows[:2],
        "COMSPEC": f"{system}\\cmd.exe",
        "PATH": system,
        "PATHEXT": ".COM;.EXE;.BAT;.CMD",
        "LOCALAPPDATA": winpaths.native(local_data()),
    }


def runner_start(folder: str, stdio: Sequence[int]) -> ProcessSpec:
    env, script = system_variables(), winpaths.native(f"{folder}/shared/{run_files.RUNNER}")
    python = winpaths.native(runtime.interpreter())
    program, line = cmdline.command_line(python, ["-I", "-S", "-B", script], env["COMSPEC"])
    return ProcessSpec(program, line, cmdline.environment_block(env), env["PATH"], stdio, ())


def _start_runner(
    account: DedicatedAccount | None, folder: str, stdio: Sequence[int]
) -> StartedProcess:
    start = runner_start(folder, stdio)
    if account is None:
        return processes.create(start, None, None)
    # The runner is not restricted, so the commands, which share its account, must not open it.
    rights = acl.granting(c.GENERIC_ALL, tokens.SYSTEM, tokens.user_sid())
    rights = acl.with_entry(rights, AccessEntry("", _OWNER_RIGHTS, "allow", c.READ_CONTROL, False))
    return processes.create_as(account.name, password_of(account), start, acl.descriptor_of(rights))
