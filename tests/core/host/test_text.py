"""Text that somebody else chose."""

import pytest

from cerco.core.host.text import printable, quoted, say, shell_word


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("café 日本", "café 日本"),
        ("\x1b[2J\r\n", "\\x1b[2J\\r\\n"),
        ("\x9b\u202e", "\\x9b\\u202e"),
        ("\udcff", "\\xff"),
    ],
)
def test_control_characters_are_spelled_out(text, shown):
    assert printable(text) == shown


def test_a_long_value_is_cut():
    assert len(quoted("x" * 10_000)) < 300


@pytest.mark.parametrize(("text", "word"), [("~/a b", "~/'a b'"), ("$(x)", "'$(x)'"), ("~", "~")])
def test_a_suggested_word_is_safe_to_paste(text, word):
    assert shell_word(text) == word


def test_cercos_own_words_go_to_stderr(capsys):
    say("a\x07")
    assert capsys.readouterr() == ("", "cerco: a\\x07\n")
