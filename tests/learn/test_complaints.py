"""Finding the path in an error message, as different programs word it."""

import pytest

from cerco.learn.complaints import complaints_in


@pytest.mark.parametrize(
    ("line", "error", "name"),
    [
        ("cat: /a/my notes: No such file or directory", "missing", "/a/my notes"),
        ("cat: .env: Permission denied", "denied", ".env"),
        ("ls: cannot access \u2018../a b\u2019: No such file or directory", "missing", "../a b"),
        ("sh: 1: cd: can't cd to /a/b", "unexplained", "/a/b"),
        ("sh: 1: /a/tool: not found", "missing", "/a/tool"),
        ("Error: ENOENT: no such file or directory, open '/a/b.json'", "missing", "/a/b.json"),
        ("Error: Cannot find module '/a/b.js'", "unexplained", "/a/b.js"),
        ("python3: can't open file '/a/b.py': [Errno 2] No such file", "missing", "/a/b.py"),
        ("java.io.FileNotFoundException: /a/b (No such file or directory)", "missing", "/a/b"),
        ("\x1b[31merror\x1b[0m: the file \x1b[1m~/a\x1b[0m does not exist.\r", "missing", "~/a"),
        ("touch: cannot touch '/a/b': No such file or directory", "unwritable", "/a/b"),
    ],
)
def test_path_is_found(line, error, name):
    assert (error, name) in complaints_in(f"starting\n{line}\ndone")


def test_other_lines_and_the_programs_own_name_are_passed_over():
    found = complaints_in("reading /a/b\n/bin/tool: /c/d: No such file or directory")
    assert [each.name for each in found] == ["/c/d"]


def test_a_flood_is_cut_short_and_its_end_is_kept():
    found = complaints_in("".join(f"/a/{n}: not found\n" for n in range(5000)))
    assert (len(found), found[0].name) == (500, "/a/4999")
