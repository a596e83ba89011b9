"""Command lines, variables, ACLs and filters, as Windows is given them."""

import ctypes

import pytest

from cerco.backends.windows import acl, cmdline, firewall
from cerco.backends.windows.entries import CHANGE, EVERYONE, MODIFY, READ, AccessEntry, seal_for
from cerco.backends.windows.win32 import filtering, structures
from cerco.errors import UsageError

SID = "S-1-5-21-1-2-3-1002"
FILES = {
    "c:\\work\\git.exe",
    "c:\\work\\go.bat",
    "c:\\work\\notes",
    "c:\\bin\\npm",
    "c:\\bin\\npm.cmd",
    "c:\\bin\\python3.11.exe",
    "c:\\my tools\\git.exe",
}


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("git", "c:\\my tools\\git.exe"),
        ("npm", "c:\\bin\\npm.cmd"),
        ("python3.11", "c:\\bin\\python3.11.exe"),
        ("go", None),
        ("./go", "c:\\work\\go.bat"),
        (".\\go.bat. .", "c:\\work\\go.bat"),
        ("./notes", "c:\\work\\notes"),
    ],
)
def test_program_is_found_on_path_and_never_by_chance_in_the_workspace(name, found):
    env = {"PATH": ';c:\\bin;;"c:\\my tools"', "PATHEXT": ".JS;.EXE;.BAT;.CMD"}
    assert cmdline.find_program(name, "c:\\work", env, FILES.__contains__) == found


def test_variables_are_sorted_without_case_and_each_name_appears_once():
    block = cmdline.environment_block({"b": "1", "Path": "old", "_x": "", "PATH": "new", "A": "é"})
    assert block.decode("utf-16-le") == "A=é\0B=1\0PATH=new\0_X=\0\0"
    assert cmdline.environment_block({}) == bytes(4)


@pytest.mark.parametrize("env", [{"": "x"}, {"A=B": "x"}, {"A": "x\0B=y"}])
def test_a_variable_cannot_pass_for_another(env):
    with pytest.raises(UsageError, match="cannot be set"):
        cmdline.environment_block(env)


@pytest.mark.parametrize(
    ("program", "word", "words"),
    [
        ("a.exe", "x" * 33000, "32766"),
        ("a.cmd", "x" * 8200, "8191"),
        ("a.exe", "a\0b", "NUL"),
        ("c:\\5%\\a.BAT", "x", "batch file"),
    ],
    ids=range(4),
)
def test_what_windows_would_cut_or_change_is_refused(program, word, words):
    with pytest.raises(UsageError, match=words):
        cmdline.command_line(program, [word], "cmd.exe")


def test_entries_go_in_canonical_order_and_leave_no_trace():
    own = acl.ace_for(AccessEntry("", EVERYONE, "allow", READ, False))
    inherited, unknown = own[:1] + b"\x10" + own[2:], b"\x09\x00\x0c\x00 opaque!"
    before = acl.join([unknown, own, inherited], 4)
    grant, denial = (
        AccessEntry("", SID, "allow", MODIFY, True),
        AccessEntry("", SID, "deny", CHANGE, True),
    )
    changed = acl.with_entry(acl.with_entry(acl.with_entry(before, grant), denial), grant)
    assert acl.split(changed) == [acl.ace_for(denial), unknown, own, acl.ace_for(grant), inherited]
    assert acl.without_entry(acl.without_entry(changed, grant), denial) == before
    assert not acl.lets_everyone_write(changed)
    assert acl.lets_everyone_write(acl.with_entry(before, grant._replace(sid=EVERYONE)))


def inherited(entry):
    ace = acl.ace_for(entry)
    return ace[:1] + bytes([ace[1] | 0x10]) + ace[2:]


def test_a_folders_own_grant_to_everyone_is_not_closed_by_a_seal_above():
    grant, seal = AccessEntry("", EVERYONE, "allow", MODIFY, True), seal_for("")
    assert not acl.lets_everyone_write(acl.join([inherited(seal), inherited(grant)]))
    own = acl.join([acl.ace_for(grant), inherited(seal)])
    assert acl.lets_everyone_write(own) and not acl.lets_everyone_write(acl.with_entry(own, seal))


def test_a_sweep_takes_a_sids_own_and_inherited_entries_and_no_others():
    ours, other = (
        AccessEntry("", SID, "allow", MODIFY, True),
        AccessEntry("", EVERYONE, "allow", READ, True),
    )
    kept = [b"\x09" + acl.ace_for(ours)[1:], inherited(other)]
    before = acl.join([acl.ace_for(ours._replace(effect="deny")), *kept, inherited(ours)], 4)
    assert acl.without_sids(before, acl.sid_bytes(SID).__eq__) == acl.join(kept, 4)


def test_read_back_tells_a_filter_from_the_others_and_from_an_earlier_accounts():
    for planned in firewall.FILTERS:
        built = filtering.native_filter(planned, "cerco-0", SID)
        assert [each for each in firewall.FILTERS if filtering.matches(built, each, SID)] == [
            planned
        ]
        assert not filtering.matches(built, planned, SID[:-1] + "3")
    built.flags |= 0x20  # disabled
    assert not filtering.matches(built, planned, SID)
    conditions = (structures.FWPM_FILTER_CONDITION0 * 4).from_address(built.filterCondition)
    _, protocol, address, ports = (each.conditionValue.uint64 for each in conditions)
    span = ctypes.cast(ports, ctypes.POINTER(structures.FWP_RANGE0)).contents
    assert (protocol, address.to_bytes(4, "big")) == (6, bytes([127, 0, 0, 1]))
    assert range(span.valueLow.uint64, span.valueHigh.uint64 + 1) == firewall.PROXY_PORTS
