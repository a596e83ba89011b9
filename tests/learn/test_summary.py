from cerco.core.denials import OTHERS, Denial
from cerco.core.host.paths import abbreviate
from cerco.learn.summary import MOST_LINES, summarise


def denial(target, operation="read", **more):
    usual = Denial("file", operation, target, "strict", True, 1, "/usr/bin/cc", "--read X", "why")
    return usual._replace(**more)


def lines(*denials):
    return summarise(denials, lambda path: abbreviate(path, "/home/dev/ws", "/home/dev"))


def test_line_names_the_access_the_program_the_rule_and_the_fix():
    assert lines(denial("/home/dev/a.h", count=2), denial("/srv/b", "create", blocked=False)) == [
        "let through creating /srv/b by cc (strict: why). To allow it: --read X",
        "blocked reading ~/a.h by cc, 2 times (strict: why). To allow it: --read X",
    ]


def test_many_files_in_a_folder_take_one_line():
    assert lines(*(denial(f"/home/dev/my sdk/{n}.h") for n in range(50))) == [
        "blocked reading 50 paths in ~/my sdk by cc (strict: why). To allow it: --read ~/'my sdk'"
    ]


def test_neither_home_nor_a_credential_store_is_offered_for_a_group():
    home = [denial(f"/home/dev/{n}") for n in range(9)]
    keys = [denial(f"/home/dev/.ssh/{n}", rule="credentials") for n in range(9)]
    assert "--read" not in "".join(lines(*home, *keys))


def test_looks_on_the_way_to_a_file_are_left_out():
    looks = [denial(path, "stat") for path in ("/srv", "/srv/a", "/srv/a/b")]
    assert len(lines(*looks, denial("/srv/a/b"))) == 1


def test_summary_is_bounded_and_a_change_that_stayed_comes_first():
    hosts = [denial(f"h{n}.test:443", "connect", kind="network") for n in range(500)]
    stayed = denial("/home/dev/ws/.envrc", "write", reason="", blocked=False, suggestion="check it")
    shown = lines(*hosts, denial(OTHERS, count=7), stayed)
    assert shown[0] == "WARNING: .envrc is protected, but check it"
    assert shown[MOST_LINES:] == [
        "and 481 more; --report FILE lists them",
        "and 7 accesses to other targets, too many to list",
    ]


def test_names_cannot_steer_the_terminal_or_fill_it():
    [line] = lines(denial("/srv/\x1b[2J\n\udcff" + "x" * 4000, program="/bin/\x1b]0;"))
    assert line.isprintable() and len(line) < 400
