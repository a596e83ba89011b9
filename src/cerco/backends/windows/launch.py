"""Carrying out a plan: first the ACL entries, then the token that they are for."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence

from cerco.backends.windows import acl, cmdline, run_files, sharing
from cerco.backends.windows import entries as e
from cerco.backends.windows.entries import ACCOUNT, AccessEntry
from cerco.backends.windows.firewall import PROXY_PORTS
from cerco.backends.windows.grants import ways_to
from cerco.backends.windows.instance import WindowsInstance
from cerco.backends.windows.journal import Change, NamedChange, SetupJournal
from cerco.backends.windows.layout import WindowsLayout
from cerco.backends.windows.machine import DedicatedAccount, password_of
from cerco.backends.windows.runner import RunnerClient
from cerco.backends.windows.setup import load_account
from cerco.backends.windows.starters import AppContainerStarter, ProcessStarter
from cerco.backends.windows.state import WindowsState, is_gone, local_data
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


def launch(plan: WindowsLayout, run: str, launch_options: LaunchOptions) -> WindowsInstance:
    account = load_account() if plan.kind == "windows-account" else None
    if plan.kind == "appcontainer":
        containers.require_containers()
    if account and launch_options.proxy_port and launch_options.proxy_port not in PROXY_PORTS:
        raise BackendError(
            f"the firewall does not open port {launch_options.proxy_port}, where the proxy is."
        )
    try:
        with contextlib.ExitStack() as held:
            return _launch(plan, run, launch_options, account, held)
    except OSError as error:
        raise BackendError(
            f"the {plan.kind} backend could not start: {printable(error.strerror or str(error))}. "
            "Run `cerco doctor`, or choose another with --backend."
        ) from None


def _launch(
    plan: WindowsLayout,
    run: str,
    launch_options: LaunchOptions,
    account: DedicatedAccount | None,
    held: contextlib.ExitStack,
) -> WindowsInstance:
    state = WindowsState()
    folder = state.run_folder(run)
    own = _own_entries(plan, folder)
    entries = [
        each._replace(sid=account.sid) if account and each.sid == ACCOUNT else each
        for each in (*plan.entries, *own)
    ]
    named: list[Change] = []
    if plan.kind == "appcontainer":
        named.append(NamedChange("container", _container_name(plan)))
    if account:
        named.append(NamedChange("namespace", account.name))

    with state.journal() as journal:
        running = [each for each in state.live_runs().values() if each]
        journal.forget(is_gone)
        claim = None
        if account:
            shared = _shared(entries, account, state)
            claim = sharing.Claim(plan.perimeter.workspace, plan.perimeter.rules, set(shared))
            standing = _shared(journal.changes, account, state)
            _require(journal.undo(sharing.to_take_back(standing, claim, running)))
            _move_seals(journal, [claim, *running])
        held.callback(state.remove_run, run)
        held.enter_context(state.lease(run, claim))
        run_files.write(folder, plan.perimeter, launch_options.files)
        held.callback(Mailbox(f"{folder}/shared", launch_options.on_request).close)
        _make(journal, [*named, *entries])

    starter = _starter_for(plan, account, folder, own)
    held.callback(starter.close)
    env = run_files.environment(plan, run, folder, system_variables())
    return WindowsInstance(plan, run, starter, env, f"{folder}/shared", held)


def _shared(
    changes: Iterable[Change], account: DedicatedAccount, state: WindowsState
) -> list[AccessEntry]:
    """Picks the account's entries on the person's files, on which policies can disagree."""
    return [
        each
        for each in changes
        if isinstance(each, AccessEntry) and each.sid == account.sid
        if not is_within(each.path, state.folder) and not _PRIVATE_CACHE.search(each.path)
    ]


def _container_name(plan: WindowsLayout) -> str:
    return f"cerco-{digest(plan.perimeter.workspace)}"


def _starter_for(
    plan: WindowsLayout, account: DedicatedAccount | None, folder: str, own: Sequence[AccessEntry]
) -> ProcessStarter:
    sids = list(dict.fromkeys([*plan.sids, *(each.sid for each in own if each.sid != ACCOUNT)]))
    if plan.kind == "appcontainer":
        return AppContainerStarter(_container_name(plan), sids, own_desktop=plan.has_own_desktop)
    return RunnerClient(
        lambda stdio: _start_runner(account, folder, stdio),
        [*sids, e.SEAL] if account else sids,
        [tokens.user_sid(), own[0].sid],
        is_account=account is not None,
        own_desktop=plan.has_own_desktop,
    )


def _move_seals(journal: SetupJournal, claims: Sequence[sharing.Claim]) -> None:
    """Lifts the seals on folders that a sandbox may write, and puts the others back.

    A failure is not fatal: it leaves a folder read-only, or open as the gap `files.shared` admits.
    """
    seals = sharing.seals_in(journal.changes)
    journal.suspend(lifted := sharing.in_the_way(seals, claims))
    journal.make(each for each in seals if not journal.changes[each] and each not in lifted)


def _own_entries(plan: WindowsLayout, folder: str) -> list[AccessEntry]:
    """Grants the run's own folders. The first entry names a SID that no other sandbox has."""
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
    count = sum(isinstance(each, AccessEntry) and each.inherits for each in lacking)
    if count > _WORTH_A_WORD:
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
    spec = runner_start(folder, stdio)
    if account is None:
        return processes.create(spec, None, None)
    # The runner is not restricted, so the commands, which share its account, must not open it.
    rights = acl.granting(c.GENERIC_ALL, tokens.SYSTEM, tokens.user_sid())
    rights = acl.with_entry(rights, AccessEntry("", _OWNER_RIGHTS, "allow", c.READ_CONTROL, False))
    return processes.create_as(account.name, password_of(account), spec, acl.descriptor_of(rights))
