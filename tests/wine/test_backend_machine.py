"""Changes to the machine, and the refusals that Wine must end in.

Only under Wine, where an account is pretence and the store is in a scratch prefix.
"""

import ctypes
import json
import os
import re

import pytest

import cerco
from cerco.backends.windows import account, acl, launch, setup
from cerco.backends.windows.entries import (
    CHANGE,
    MODIFY,
    READ,
    SEAL,
    AccessEntry,
    restricting_sid,
    seal_for,
)
from cerco.backends.windows.journal import NamedChange
from cerco.backends.windows.leftover_sids import LeftoverSids
from cerco.backends.windows.machine import DedicatedAccount, account_name
from cerco.backends.windows.sharing import Claim
from cerco.backends.windows.state import WindowsState, is_gone
from cerco.backends.windows.win32 import namespace, permissions, tokens, users
from cerco.backends.windows.win32.calls import buffer_of, call, closing, function
from cerco.backends.windows.win32.constants import (
    DACL_SECURITY_INFORMATION,
    READ_CONTROL,
    WRITE_DAC,
)
from cerco.backends.windows.win32.jobs import JobObject
from cerco.backends.windows.win32.prototypes import PROTOTYPES
from cerco.core.backend import LaunchOptions
from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.paths import is_within
from cerco.core.policy.loader.resolve import load_perimeter
from cerco.core.policy.rules import Rule, RuleTable
from cerco.doctor.checkup import examine_backends
from cerco.errors import BackendError
from cerco.windows_host import winpaths

pytestmark = pytest.mark.skipif(
    not hasattr(ctypes.windll.ntdll, "wine_get_version"), reason="it would change a real machine"
)

EVERYTHING = "files.write,credentials,network"


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        ("windows-account", "cerco setup"),
        ("appcontainer", "AppContainer"),
        ("wsl", "WSL"),
    ],
)
def test_a_backend_that_wine_lacks_says_what_is_missing(profile, backend, words):
    flags = ("--backend", backend, "--accept-weaker", EVERYTHING)
    result = profile.cerco("run", *flags, "--", "cmd", "/c", "echo x>ran")
    assert (result.returncode, words in result.stderr) == (125, True), result.stderr
    assert not (profile.ws / "ran").exists()


def test_lists_are_what_the_system_makes_of_the_same_entries():
    """On a job, because Wine keeps no ACL for a file."""
    sid, job, descriptor = restricting_sid("test"), JobObject(), ctypes.c_void_p()
    text = f"D:(D;;{CHANGE:#x};;;{sid})(A;;{READ:#x};;;WD)(A;OICI;{MODIFY:#x};;;{sid})"
    call(
        "ConvertStringSecurityDescriptorToSecurityDescriptorW",
        text,
        1,
        ctypes.byref(descriptor),
        None,
    )
    ours = acl.with_entry(
        acl.granting(READ, "S-1-1-0"), AccessEntry("", sid, "allow", MODIFY, True)
    )
    ours = acl.with_entry(ours, AccessEntry("", sid, "deny", CHANGE, False))
    owned = buffer_of(acl.descriptor_of(ours, owner=tokens.SYSTEM))
    assert ctypes.windll.advapi32.IsValidSecurityDescriptor(owned)
    with closing(job.handle):
        for given in (descriptor, buffer_of(acl.descriptor_of(ours)), owned):
            call("SetKernelObjectSecurity", job.handle, DACL_SECURITY_INFORMATION, given)
            assert acl.split(permissions.list_of(job.handle)[0]) == acl.split(ours)


def test_remove_undoes_what_the_journal_lists(store, profile, folder):
    sid, said = restricting_sid("test"), []
    file = winpaths.internal(str(profile.ws / "README"))
    with store.journal() as journal:
        entries = [
            AccessEntry(folder, sid, "allow", MODIFY, True),
            AccessEntry(file, sid, "deny", CHANGE, False),
        ]
        assert journal.make(entries) == {}
    (profile.ws / "README").unlink()
    setup.remove(said.append)
    setup.remove(said.append)
    assert (said[0], said[-1]) == ("Changes undone: 2.", "There is nothing to remove.")
    assert "entries on C:" in said[1]


def test_the_store_is_the_same_whatever_home_is_named(profile, monkeypatch):
    before = WindowsState().folder
    for name in ("USERPROFILE", "LOCALAPPDATA"):
        monkeypatch.setenv(name, profile.env[name])
    assert WindowsState().folder == before


def test_the_account_is_launched_up_to_the_logon_which_wine_lacks(
    store, profile, folder, monkeypatch
):
    """No account can be made here, so only the journal and the clean-up are shown."""
    record = DedicatedAccount(account_name(), restricting_sid("account"), users.seal("none").hex())
    monkeypatch.setattr(launch, "load_account", lambda: record)
    profile.write(profile.home / ".ssh/key")
    perimeter = load_perimeter(folder, None, None, Host.current(profile.env), disk := Disk())
    plan = account.compile_plan(perimeter, disk)
    # Under Wine an entry changes a file's mode, and the package is outside the prefix.
    plan = plan._replace(entries=[e for e in plan.entries if is_within(e.path, perimeter.home)])
    with pytest.raises(BackendError, match="does not open port 1,"):
        plan.launch("one", terminal=False, launch_options=LaunchOptions(print, proxy_port=1))

    def refuse(name, password, start, descriptor):
        raise OSError(0, f"no logon for {name} with {password}")

    monkeypatch.setattr(launch.processes, "create_as", refuse)
    with pytest.raises(BackendError, match=f"no logon for {record.name} with none"):
        plan.launch("two", terminal=False, launch_options=LaunchOptions(print))
    with store.journal() as journal:
        entries = [each for each in journal.changes if isinstance(each, AccessEntry)]
        made = {(each.path, each.effect) for each in entries if each.sid == record.sid}
        assert NamedChange("namespace", record.name) in journal.changes
        assert store.live_runs() == {}
    assert made >= {(folder, "allow"), (f"{perimeter.home}/.ssh", "deny")}
    setup.remove(print)


def test_an_entry_is_forgotten_with_its_file_but_not_with_its_drive(folder):
    paths = (folder, f"{folder}/deleted", "/Q:/unplugged")
    assert [is_gone(AccessEntry(path, "", "allow", READ, True)) for path in paths] == [
        False,
        True,
        False,
    ]


def test_a_denial_that_cannot_be_made_stops_the_launch(store, folder):
    missing = AccessEntry(f"{folder}/missing", restricting_sid("test"), "allow", READ, False)
    grant = missing._replace(path=folder, mask=MODIFY)
    with store.journal() as journal:
        launch._make(journal, [missing])
        with pytest.raises(BackendError, match="cannot change the permissions"):
            launch._make(journal, [grant, missing._replace(effect="deny", mask=CHANGE)])
        assert grant not in journal.changes


def test_named_objects_are_opened_to_the_account_and_closed_again(store):
    def current():
        with namespace.opened(READ_CONTROL) as handle:
            return acl.split(permissions.list_of(handle)[0])

    # Wine leaves the folder without a list.
    everyone = buffer_of(acl.descriptor_of(acl.granting(0xF000F, "S-1-1-0")))
    with namespace.opened(WRITE_DAC) as handle:
        call("SetKernelObjectSecurity", handle, DACL_SECURITY_INFORMATION, everyone)
    before, change = current(), NamedChange("namespace", account_name())
    with store.journal() as journal:
        assert not store.machine.has(change)
        assert (journal.make([change]), store.machine.has(change)) == ({}, True)
    assert current() == [*before, acl.ace_for(AccessEntry("", SEAL, "allow", 0xF, False))]
    setup.remove(print)
    assert current() == before


@pytest.mark.parametrize("kind", ["account", "firewall", "entry"])
def test_remove_does_not_act_on_what_is_somebody_elses(store, folder, kind):
    row = {"kind": kind, "name": "cerco-0123456789ab", "state": "whole"}
    row |= AccessEntry(folder, tokens.user_sid(), "deny", CHANGE, True)._asdict()
    with store.journal(), open(winpaths.native(f"{store.folder}/journal.json"), "w") as file:
        json.dump({"version": 1, "changes": [row]}, file)
    with pytest.raises(BackendError, match="did not make for you"):
        setup.remove(print)


def test_a_record_that_names_another_account_is_not_believed(store, monkeypatch):
    record = DedicatedAccount(os.getlogin(), tokens.user_sid(), users.seal("any").hex())
    with store.journal(), open(winpaths.native(f"{store.folder}/account.json"), "w") as file:
        json.dump({"version": 1, **record._asdict()}, file)
    assert store.machine.account() is None
    monkeypatch.setattr("cerco.backends.windows.machine.account_name", os.getlogin)
    assert store.machine.account() == record


def test_a_live_run_is_seen_by_others_and_holds_off_removal(store, folder):
    rules = RuleTable([Rule("/", "read", "default"), Rule(folder, "deny", "files.deny", "flags")])
    claim = Claim(folder, rules, {AccessEntry(folder, "S-1-1-0", "deny", CHANGE, True)})
    with store.journal():
        lease = store.lease("one", claim)
    with lease:
        (seen,) = store.live_runs().values()
        assert (list(seen.rules), seen.entries) == (list(rules), claim.entries)
        with pytest.raises(BackendError, match="running"):
            setup.remove(print)
    assert store.live_runs() == {}


def test_set_up_that_fails_half_way_is_on_record_and_is_not_trusted(store):
    with pytest.raises(BackendError, match="cerco setup --remove"):
        setup.set_up(print)
    with store.journal() as journal:
        ((change, is_whole),) = journal.changes.items()
    assert (type(change), change.kind, is_whole) == (NamedChange, "account", False)
    with pytest.raises(BackendError, match="cerco setup"):
        setup.load_account()
    assert is_listed(change.name)
    setup.remove(print)
    with store.journal() as journal:
        assert (journal.changes, is_listed(change.name)) == ({}, False)


def is_listed(name):
    """Wine's list of accounts lasts as long as the process, and gives none of them a SID."""
    return (
        ctypes.windll.netapi32.NetUserGetInfo(None, name, 0, ctypes.byref(ctypes.c_void_p())) == 0
    )


def test_the_command_reports_a_failed_set_up_and_removes_it(profile):
    # that is the whole host
    assert "/Z:" not in LeftoverSids(winpaths.native(WindowsState().folder)).drives()
    for arguments, status, words in (
        (["--accept-weaker", "network"], 125, "cannot be accepted once"),
        (["--accept-weaker", "network.dns,files.shared"], 125, "has no such account"),
        (["--remove", "--accept-weaker", "none"], 125, "Leave out --accept-weaker"),
        (["--remove"], 0, "Changes undone"),
        (["--remove"], 0, "nothing to remove"),
    ):
        done = profile.cerco("setup", *arguments)
        assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done


def test_acceptance_is_kept_in_a_record_that_had_none_and_can_be_taken_back(
    store, profile, folder, monkeypatch
):
    """The user's own account stands for the dedicated one, which Wine cannot make."""
    monkeypatch.setattr("cerco.backends.windows.machine.account_name", os.getlogin)
    monkeypatch.setattr(tokens, "is_elevated", lambda: False)
    old = {"version": 1, "name": os.getlogin(), "sid": tokens.user_sid()}
    with store.journal(), open(winpaths.native(f"{store.folder}/account.json"), "w") as file:
        json.dump({**old, "sealed_password": users.seal("any").hex()}, file)
    perimeter = load_perimeter(folder, None, None, Host.current(profile.env), Disk())
    assert perimeter.rules.governing(f"{store.folder}/account.json").level == "deny"
    assert account.accepted_once() == ()
    for flag, accepted in (("files.shared", ("files.shared",)), ("none", ())):
        setup.set_up(print, [flag])
        assert account.accepted_once() == accepted


@pytest.mark.parametrize("text", ['[network]\nallow = ["*"]', 'forbid = ["accept-weaker"]'])
def test_a_ceiling_that_rules_the_account_out_is_named_at_every_step(
    store, inside, monkeypatch, text
):
    """Under Wine no file is an administrator's, and no account can be made."""
    file = inside.write(inside.root / "ceiling.toml", text)
    monkeypatch.setattr(
        "cerco.core.policy.loader.sources.CEILING_FILE", winpaths.internal(str(file))
    )
    monkeypatch.setattr("cerco.core.policy.loader.ceiling.flaw_of", lambda path: None)
    why = r"^the ceiling, .*ceiling\.toml, .*carry data out.* Use --backend wsl, or ask your"
    with pytest.raises(BackendError, match=why):
        setup.set_up(print)
    with store.journal() as journal:
        assert journal.changes == {}
    made = account.BACKEND._replace(examine=lambda: "cerco-test", identity=lambda: "cerco-test")
    monkeypatch.setattr(account, "BACKEND", made)
    with pytest.raises(BackendError, match=why):
        cerco.run(["cmd", "/c", "echo x>ran"])
    assert not (inside.ws / "ran").exists()
    assert re.search(why, next(examine_backends()).detail)


def test_set_up_does_not_survey_under_a_running_sandbox(store, folder):
    with store.journal():
        lease = store.lease("one", Claim(folder, RuleTable([Rule("/", "read", "default")]), ()))
    with lease, pytest.raises(BackendError, match="sandboxes are running"):
        setup.set_up(print)


def test_the_real_store_is_hidden_whatever_home_is_named(inside, folder):
    perimeter = load_perimeter(folder, None, None, Host.current(), Disk())
    assert perimeter.rules.governing(f"{WindowsState().folder}/account.json").name == "state"


def test_a_seal_is_lifted_while_a_sandbox_may_write_there_and_then_put_back(store, folder):
    seal = seal_for(folder)
    inside, outside = (
        Claim(folder, RuleTable([Rule("/", level, "default")]), ()) for level in ("write", "read")
    )
    with store.journal() as journal:
        journal.make([seal])
        for claims, is_whole in (([inside], False), ([outside, inside], False), ([outside], True)):
            launch._move_seals(journal, claims)
            assert journal.changes == {seal: is_whole}


def test_password_is_sealed_and_accounts_are_looked_up():
    sealed = users.seal("pass-é")
    assert (b"pass-" in sealed, users.unseal(sealed)) == (False, "pass-é")
    assert users.sid_of(os.getlogin()) == tokens.user_sid()
    assert users.sid_of("cerco-nobody") is None


def test_functions_are_in_the_libraries_named_for_them():
    lacking = set()
    for name in (name for names in PROTOTYPES.values() for name in names):
        try:
            function(name)
        except OSError:
            lacking.add(name)
    assert all(name in PROTOTYPES["userenv"] for name in lacking), lacking
