"""The git config parser, held against git itself."""

import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cerco.core.git.gitconfig import parse, rewrite


def joined(*pieces, most):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


HEADERS = st.sampled_from(
    [
        *("[core]", "[Core]", '[remote "Origin"]', "[remote.Origin]", '[a.b "c"]', '[a ""]'),
        *('[a "q\\"\\\\\\n]"]', '[a\t "b"]', "[a.]", '[ "b"]', "[a ]", '[a "b" ]', "[]"),
    ]
)
VALUES = joined(
    "v", "v", " ", " ", "\t", '"#"', '" "', '""', "\\\n", "\\n", "\\\\", "#", "=", "é", most=6
)
NOISE = joined(*'k-1 \t\n\n"\\#;=[].\f\v', "\r\n", "[b]", "\ufeff", most=5)
ENTRIES = st.builds(
    "{}{}{}".format, st.sampled_from(["k", "\tKey-1"]), st.sampled_from(["=", " = "]), VALUES
)
LINES = st.one_of(ENTRIES, ENTRIES, HEADERS, st.sampled_from(["bare", "; c \\", "[a] k=v"]), NOISE)
CONFIGS = st.builds(
    lambda lines, end: end.join(["[top]", *lines]),
    st.lists(LINES, max_size=5),
    st.sampled_from(["\n", "\r\n"]),
)


def blurred(value):
    """Older versions of git turn a tab inside a value into a space."""
    return value and value.replace("\t", " ")


@pytest.mark.lengthy
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(text=CONFIGS)
@example(text='[core]\n\tbare = false \n[remote "a b.c"]\n\tURL = x = y\n\tk =  \n')
@example(text="\ufeff[a]\nk = v\\")
@example(text="[a]\n# c \\\nk = v \\\n[b]\n")
def test_the_parser_reads_what_git_reads(need, tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "gitconfig"
    file.write_bytes(text.encode())
    git = subprocess.run(
        [need("git"), "config", "--file", file, "--list", "-z"],
        capture_output=True,
        cwd=file.parent,
        env={"HOME": str(file.parent), "GIT_CONFIG_NOSYSTEM": "1"},
    )
    try:
        ours = [(each.name, blurred(each.value)) for each in parse(text)]
    except ValueError:
        assert git.returncode != 0
        return
    assert git.returncode == 0, git.stderr
    entries = [entry.partition("\n") for entry in git.stdout.decode().split("\0")[:-1]]
    assert ours == [(name, blurred(value) if sign else None) for name, sign, value in entries]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(text=CONFIGS, mask=st.integers(0, 63))
def test_a_rewrite_changes_only_what_was_asked(text, mask):
    try:
        before = parse(text)
    except ValueError:
        return
    drop = [each for index, each in enumerate(before) if mask >> index & 1]
    kept = [each for each in before if each not in drop]
    assert parse(rewrite(text, drop, [])) == kept
    assert parse(rewrite(text, drop, drop)) == kept + drop


def test_a_rewrite_keeps_comments_and_layout():
    text = "# mine\n[core] pager = x\n\tbare = false ; why\n\teditor = a \\\n b\n[user]\n"
    drop = [each for each in parse(text) if each.key != "bare"]
    assert rewrite(text, drop, []) == "# mine\n[core]\n\tbare = false ; why\n[user]\n"


@pytest.mark.parametrize("text", ["[a]\nk = v\0w", "[a]\n# c\rk = v"])
def test_what_git_versions_might_read_differently_is_refused(text):
    with pytest.raises(ValueError):
        parse(text)
