"""Which escape sequences reach a terminal."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.api import escapes
from cerco.api.escapes import EscapeFilter

ST = "\x1b\\"
COPY, PASTE = "\x1b]52;c;aGk=\a", f"\x1b]52;c;?{ST}"
NOTIFICATIONS = ["\x1b]9;done\a", f"\x1b]99;i=1:d=0:p=title;done{ST}", "\x1b]777;notify;a;b\a"]
KEPT = {
    "text": "caf\u00e9 \u045d \u201d \U0001f600\t\b\a\r\n\x0e\x0f",
    "colours": "\x1b[m\x1b[1;38;2;1;2;3m\x1b[4:3m\x1b[58:5:1m",
    "cursor": "\x1b[3;4H\x1b[2A\x1b7\x1b8\x1bM\x1b[5 q\x1b[?25l\x1b[1;24r",
    "erasing": "\x1b[2J\x1b[3J\x1b[K\x1b[2P\x1b[4h\x1bc\x1b[!p",
    "line drawing": "\x1b(0lqk\x1b(B",
    "modes": "\x1b[?1049h\x1b[?1000;1006h\x1b[?1004h\x1b[?2004h\x1b[?2026h\x1b[?2031l\x1b=",
    "keyboard": "\x1b[>1u\x1b[?u\x1b[<u\x1b[=5;1u\x1b[>4;2m\x1b[?4m",
    "queries": "\x1b[6n\x1b[c\x1b[>c\x1b[>0q\x1b[?2026$p\x1b[?996n\x1b[14t\x1b[18t",
    "colour queries": f"\x1b]11;?\a\x1b]10;?{ST}\x1b]4;1;?\a\x1b]12;#ff0000\a\x1b]112\a",
    "capabilities": f"\x1bP+q544e{ST}\x1bP$qm{ST}\x1bP$q q{ST}",
    "titles": f"\x1b[22;0;0t\x1b]0;\u2733 a\a\x1b]2;b{ST}\x1bkc{ST}\x1b[23;0t",
    "links": f"\x1b]8;id=1;https://example.com/a;b{ST}a\x1b]8;;{ST}\x1b]8;;file://pc/a\a",
    "prompts and progress": "\x1b]133;A;click_events=1\a\x1b]133;D;0\a\x1b]9;4;1;50\a\x1b]9;4;0;\a",
    "status": f"\x1b]7501;?\a\x1b]7501;state=idle:app=codex{ST}",
    "sixel": f"\x1bP0;1q#0;2;0;0;0~~$-\r\n~~{ST}",
    "kitty's images": f"\x1b_Ga=T,t=d,f=100,m=1;AAAA{ST}\x1b_Gm=0;{ST}\x1b_Ga=d{ST}",
    "iTerm2's images": "\x1b]1337;File=name=YQ==;inline=1;width=50%:AAAA\a",
}
DROPPED = {
    "clipboard": COPY + PASTE + "\x1b]052;c;aGk=\a\x1b]52;c;aGk=\r\naGk=\a",
    "kitty's clipboard": f"\x1b]5522;type=read;{ST}\x1b[?5522h",
    "iTerm2's clipboard": "\x1b]1337;Copy=:aGk=\a\x1b]1337;CopyToClipboard=\a\x1b]50;EndCopy\a",
    "notifications": "".join(NOTIFICATIONS) + "\x1b]1337;RequestAttention=yes\a",
    "file transfer": f"\x1b]5113;ac=send;id=a{ST}\x1b]1337;RequestUpload=format=tgz\a\x18",
    "download": "\x1b]1337;File=name=YQ==:AAAA\a\x1b]1337;File=inline=1;inline=0:AAAA\a",
    "download by a name": "\x1b]1337;File=name=inline=1:AAAA\a",
    "image from a file": f"\x1b_Ga=T,t=f;L2E={ST}\x1b_Gt=d,t=t;L2E={ST}\x1b_Gt=dt=s;L2E={ST}",
    "windows": "\x1b[2t\x1b[3;0;0t\x1b[8;1;1t\x1b[140t\x1b[?3h\x1b[?1043h\x1b]1337;StealFocus\a",
    "title report": "\x1b[21t\x1b[20t\x1b[021t\x1b[>1t",
    "other reports": f"\x05\x1bP$qid{ST}\x1bP+qid{ST}\x1b]50;?\a\x1b]21;id=?{ST}\x1b]4;a`;?\a",
    "reading the screen": "\x1b[1;1;1;1;1;1*y\x1b[1;1;1;1#|",
    "printing and logging": "\x1b[5i\x1b[i\x1b[?5i\x1b[?46h\x1b]46;a\a",
    "keys": f"\x1bP1;1|17/6964{ST}\x1b[0;59;105p\x1b[2h",
    "remote control": f'\x1bP@kitty-cmd{{"cmd":"ls"}}{ST}\x1bP1000p{ST}\x1b]9;7;id\a\x1b]51;Eid\a',
    "the shell's state": "\x1b]7;file:///a\a\x1b]633;E;id\a\x1b]133;C;cmdline=id\a",
    "opening": "\x1b]8;;ssh://a.test\a\x1b]1337;OpenURL=:YQ==\a\x1b]1337;SetProfile=a\a",
    "passthrough": f"\x1bPtmux;\x1b{COPY}{ST}\x1bP{COPY}{ST}",
    "another parser": '\x1b%@\x1b G\x1b 7\x1b[?2l\x1b[?38h\x1b[62;0"p',
    "other strings": f"\x1b^a{ST}\x1bXa{ST}\x1b_a{ST}",
    "control in a title": "\x1b]0;a\x9c\x9d52;c;aGk=\a\x1b]0;a\rb\a",
    "the console's palette": "\x1b]R\x1b]P1ff0000",
}


def shown(*pieces, grants=(), encoding="utf-8"):
    each = EscapeFilter(grants, encoding)
    return b"".join(map(each.feed, pieces)) + each.finish()


def cuts(text):
    """Whole, byte by byte, and in two at every place."""
    data = text.encode()
    halves = ([data[:n], data[n:]] for n in range(len(data)))
    return [[data], [bytes([byte]) for byte in data], *halves]


@pytest.mark.parametrize("kind", KEPT)
def test_what_only_draws_passes_unchanged(kind):
    assert {shown(*pieces) for pieces in cuts(KEPT[kind])} == {KEPT[kind].encode()}


@pytest.mark.parametrize("kind", DROPPED)
def test_what_acts_beyond_the_screen_is_dropped_whole(kind):
    text = f"<{DROPPED[kind]}>"
    assert {shown(*pieces) for pieces in cuts(text)} == {b"<>"}
    assert shown(text.encode(), grants=["all"]) == text.encode()


@pytest.mark.parametrize(
    ("grant", "sequences"),
    [("clipboard-write", [COPY]), ("clipboard-read", [PASTE]), ("notifications", NOTIFICATIONS)],
)
def test_a_grant_lets_only_its_own_pass_and_is_named_when_it_is_lacking(grant, sequences):
    others = "\x1b]9;7;id\a\x1b]99;i=a:p=?;\a\x1b[21t"
    everything = "".join([COPY, PASTE, *NOTIFICATIONS, others]).encode()
    assert shown(everything, grants=[grant]) == "".join(sequences).encode()
    for sequence in sequences:
        each = EscapeFilter((), "utf-8")
        each.feed((sequence + others).encode())
        assert each.lacked == {grant}


@pytest.mark.parametrize(
    ("data", "encoding", "expected"),
    [
        (b"\x9d52;c;?\x9c", "utf-8", b"52;c;?"),
        (b"\xc2\x9d52;c;?\xc2\x9c", "utf-8", b"52;c;?"),
        (b"\xc2\x05\x9b21t", "utf-8", b"\xc221t"),
        (b"\xc0\x9b[21t \xe0\x82\x9b21t", "utf-8", b"\xc0[21t \xe021t"),
        (b"\xd1\x9b21t caf\xe9", "iso-8859-1", b"\xd121t caf\xe9"),
        (b"\xd1\x9b caf\xe9", "ascii", b"\xd1\x9b caf\xe9"),
        (b"\x9b\x9d", "gbk", b"\x9b\x9d"),
        (b"\x1b[2\x001t \x1b\x05]52;c;?\a", "utf-8", b"\x001t ]52;c;?\a"),
        (b"\x1b[?1000;1042;1006h", "utf-8", b"\x1b[?1000h\x1b[?1006h"),
    ],
)
def test_other_spellings_leave_no_sequence(data, encoding, expected):
    assert shown(data, encoding=encoding) == expected


@pytest.mark.parametrize("ending", [b"", b"\x1b[m", b"\x18"])
def test_a_string_that_never_ends_costs_only_its_line(ending):
    assert shown(b"a\x1b]52;c;aGk=", b"\r\nb", ending) == b"a\r\nb" + ending.strip(b"\x18")


def test_an_endless_string_is_not_held_for_ever():
    each, piece = EscapeFilter(["clipboard-write"], "utf-8"), b"A" * (1 << 20)
    each.feed(b"\x1b]52;c;")
    assert not any(each.feed(piece) for _ in range(escapes.LONGEST_STRING >> 20))
    assert each.feed(b"after\a") == b"after\a"


PARTS = b"""\x1b \x1b \x1b[ \x1b] \x1bP \x1b_G \x1b\\ \a \x18 \x05 \x00 [ ] \\ ; 52;c; 0; 2 1 t i m
    ? P aGk= \xc2 \x9b \x9d \xe2\x80 \x1b[m \x1b]0;""".split()
WHOLE = re.compile(r"\x1b(?:\[[0-?]*[@-~]|[1-9=>]|[]P_][^\0-\x1f]*(?:\a|\x1b\\))")


@pytest.mark.lengthy
@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=14))
def test_any_mixture_leaves_only_text_and_whole_sequences(pieces):
    result = shown(*pieces)
    assert result == shown(b"".join(pieces)) == shown(result)
    text = result.decode(errors="surrogateescape")
    assert not re.search("[\x05\x18\x1b\x80-\x9f\udc80-\udc9f]", WHOLE.sub("", text))
    assert not re.search(r"\x1b\]52|\x1b\[21t|\x1b\[[0-?]*i", text)
