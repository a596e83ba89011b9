"""Keeps a command's output from acting on anything but the screen.

A terminal obeys escape sequences that set or read the clipboard, fetch and save files, move its
window, or type text of the sender's choice into the shell. Each terminal has more of its own, so
the tables here list what may pass, and all else is dropped.

Terminals disagree about where a malformed sequence ends. So a sequence is held until it is
complete, and passes only in one plain form: with a 7-bit introducer, and with no control character
inside. What leaves the filter is thus text and whole sequences, and no later bytes can complete it
into something else.

The names are those of "XTerm Control Sequences", kitty's "Terminal protocol extensions" and
iTerm2's "Proprietary Escape Codes".
"""

import codecs
import functools
import re
from collections.abc import Collection

LONGEST_STRING = 16 << 20  # characters; enough for an image that fills a screen
_LONGEST_SEQUENCE = 256  # of any other kind

# NUL, BEL, BS, HT, LF, VT, FF, CR, SO and SI may pass. Among the other controls, ENQ asks for the
# answerback text and CAN starts a ZMODEM transfer.
_PLAIN_BYTES = bytes([0, *range(0x07, 0x10), *range(0x20, 0x80)])
# The last range is 8-bit controls that are no part of a character, as surrogateescape gives them.
_CONTROLS = r"\x01-\x06\x10-\x1a\x1c-\x1f\x80-\x9f\udc80-\udc9f"
_WORDS = r"[^\x00-\x1f\x7f-\x9f\udc80-\udc9f]"
_BASE64 = r"[A-Za-z0-9+/=\r\n]*+"
_NUMBERS = rf"[0-9;:]{{0,{_LONGEST_SEQUENCE - 8}}}+"

# Of the cursor, wrapping, keys, the mouse, the alternate screen, pasting and redrawing.
_MODE = (
    "(?:1|4|5|6|7|9|12|25|45|47|66|67|69|80|100[02-7]|101[56]|103[469]|104[7-9]|1070|2004|202[67]"
    "|2031|2048|7727|8452|9001)"
)

# After ESC [
_CSI = (
    rf"{_NUMBERS}[m@-MPSTXZ^`abcdefgrsu]",  # colours, the cursor, erasing, scrolling and DA
    rf"\?{_MODE}(?:;{_MODE}){{0,30}}[hlrs]",
    r"(?:4|20|34)[hl]",  # insertion, newline, and screen's cursor
    r"(?:5|6|\?6|\?996)n",  # status, the cursor's place, and light or dark
    r"(?:1[468](?:;[02])?|2[23](?:;[012]){0,2})t",  # the window's size, and the stack of titles
    rf"[<=>?]{_NUMBERS}u|>{_NUMBERS}[mns]|\?{_NUMBERS}m|>4;\?m",  # keyboard protocols
    rf"[=>]0?c|>0?q|\??{_NUMBERS}\$p",  # which terminal this is, and which modes it has
    rf"\?{_NUMBERS}[JKSc]|!p",  # selective erasing, sixel's limits, Linux's cursor, soft reset
    # The cursor's shape, columns, rectangles, stacks of colours, and kitty's unscrolling.
    rf"""{_NUMBERS}(?: [@Aq]|"q|'[}}~]|\$[rtvxz{{]|\*x|\#[PQpq{{}}]|\+T)""",
)
# After ESC ]
_OSC = (
    rf"[012];{_WORDS}*+",  # titles
    # Hyperlinks. A click on any other scheme could start whichever program has registered it.
    rf"8;[!-:<-~]*+;(?:(?ai:https?://|file:/|mailto:|(?:vscode|cursor|zed)://file/){_WORDS}*+)?",
    r"(?:4|1[0-2]|17|19);[-0-9A-Za-z#:/.;? ]*+",  # setting and asking for colours
    r"(?:104|11[0-2]|117|119)(?:;[0-9;]*+)?|30[01]01",  # restoring them
    r"9;4(?:;[0-9]{0,3}){1,2}",  # the progress bar
    r"7501;(?:\?|[-A-Za-z0-9_.,+/=:]++)",  # whether a program is working or waiting, for its tab
    r"22;[-a-z_<=>,]*+",  # the pointer's shape
    rf"66;[a-z0-9=:]*+;{_WORDS}*+",  # kitty's text sizes
    # Where prompts start and end, but not which command was run.
    r"133;[A-D](?:;(?:[0-9]+|(?:aid|cl|click_events|k|redraw|special_key)=[a-z0-9]*)){0,8}",
    r"(?:50|1337);CursorShape=[0-2]|1337;(?:SetMark|ReportCellSize)",
    # iTerm2's images. Without inline=1, the file is saved among the person's downloads.
    r"1337;File=(?=(?:[A-Za-z]+=[A-Za-z0-9+/=%]*+;){0,8}inline=1[;:])"
    rf"(?:(?:inline=1|(?:name|size|width|height|preserveAspectRatio|doNotMoveCursor)="
    rf"[A-Za-z0-9+/=%]*+)(?:;|(?=:))){{1,8}}:{_BASE64}",
)
# After ESC, and before ESC \
_OTHER_STRINGS = (
    r'P\$q(?:[mrs]| q|"[pq])',  # DECRQSS; some terminals type back a request that they do not know
    r"P\+q[0-9A-Fa-f;]*+",  # XTGETTCAP
    r"P[0-9;]*+q[ -~\r\n]*+",  # a sixel image
    # kitty's images. With any other medium than t=d, the terminal reads or deletes a file.
    rf"_G(?:(?:t=d|[a-su-zA-Z]=-?[0-9A-Za-z]++)(?:,|(?![^;\x1b]))){{0,40}}(?:;{_BASE64})?",
    rf"k{_WORDS}*+",  # the title, under screen and tmux
)
# After ESC: the cursor, the keypad, reset, line sizes, line drawing, and UTF-8.
_SHORT = r"[6-9=>DEHMcgno]|\#[3-68]|[()*+][012ABU]|%G"

# After ESC ], what each value of ui.terminal adds.
_GRANTED = {
    "clipboard-write": rf"52;[cpqs0-7]*+;(?:!|{_BASE64})|1337;Copy=:{_BASE64}",
    "clipboard-read": r"52;[cpqs0-7]*+;\?",
    # ConEmu runs programs by "9;7;", and kitty types back the answer to "p=?".
    "notifications": rf"9;(?![0-9]+(?:;|\x07|\x1b)){_WORDS}*+|777;notify;{_WORDS}*+"
    rf"|99;(?:(?:[ideo]=[-A-Za-z0-9_]*+|u=[0-2]|p=title|p=body|a=-?focus):?){{0,8}};{_WORDS}*+",
}


class _Patterns:
    def __init__(self, grants: frozenset[str]) -> None:
        osc = "|".join([*_OSC, *(_GRANTED[name] for name in sorted(grants))])
        text = rf"[^\x1b{_CONTROLS}]*+"
        # The last repeat is not possessive, since Python before 3.11.5 gets that wrong for a group.
        self.allowed = re.compile(
            rf"{text}(?:\x1b(?:\[(?:{'|'.join(_CSI)})|{_SHORT}"
            rf"|\](?:{osc})(?:\x07|\x1b\\)|(?:{'|'.join(_OTHER_STRINGS)})\x1b\\){text})*"
        )
        # The Linux console's palette sequences look like strings, but have no terminator.
        self.string_start = re.compile(r"\x1b(?:[PX^_k]|\](?!R|P[0-9A-Fa-f]{7}))")
        self.string_end = re.compile(r"[\x07\x18\x1a\x1b]")
        self.unfinished = re.compile(r"\x1b(?:\[[0-?]*+)?[ -/]*+\Z")
        self.other = re.compile(
            rf"\x1b(?:\]R|\]P.{{7}}|\[[0-?]*+[ -/]*+[@-~]?|[ -/]*+[0-~]?)|[{_CONTROLS}]++"
        )


# Compiling takes milliseconds, which plain text never pays.
_patterns = functools.cache(_Patterns)


class EscapeFilter:
    """Filters one stream, which may be cut into pieces anywhere."""

    def __init__(self, grants: Collection[str], encoding: str | None) -> None:
        self._grants = frozenset(grants)
        self._encoding = _terminals_encoding(encoding)
        self._decoder = codecs.getincrementaldecoder(self._encoding)("surrogateescape")
        self._held = ""  # the start of a sequence, or an ESC that may end `_string`
        self._string: list[str] = []  # the pieces of a string that has not ended yet
        self._string_size = 0
        self.lacked: set[str] = set()  # the grants that would have let something pass

    def feed(self, data: bytes) -> bytes:
        if "all" in self._grants:
            return data
        is_between = not (self._held or self._string or self._decoder.getstate()[0])
        if is_between and data.isascii() and not data.translate(None, _PLAIN_BYTES):
            return data
        return self._encode(self._filter(self._decoder.decode(data)))

    def finish(self) -> bytes:
        """What is left to show when the stream ends."""
        text = self._filter(self._decoder.decode(b"", final=True))
        self._held = ""
        return self._encode(text + self._abandon_string())

    def _encode(self, text: str) -> bytes:
        return text.encode(self._encoding, "surrogateescape")

    def _filter(self, text: str) -> str:
        text, self._held = self._held + text, ""
        shown: list[str] = []
        position = 0
        while position < len(text):
            step = self._continue_string if self._string else self._take_next
            position = step(text, position, shown)
        return "".join(shown)

    def _take_next(self, text: str, start: int, shown: list[str]) -> int:
        """Passes all that is allowed, then deals with the first thing that is not."""
        patterns = _patterns(self._grants)
        position = _end_of(patterns.allowed, text, start)
        shown.append(text[start:position])
        if position == len(text):
            return position
        is_short = len(text) - position <= _LONGEST_SEQUENCE
        if is_short and (patterns.unfinished.match(text, position) or _is_palette(text[position:])):
            self._held = text[position:]
            return len(text)
        if patterns.string_start.match(text, position):
            self._string, self._string_size = [text[position : position + 2]], 0
            return position + 2
        end = _end_of(patterns.other, text, position)
        shown.append(_known_modes(text[position:end]))
        return end

    def _continue_string(self, text: str, start: int, shown: list[str]) -> int:
        patterns = _patterns(self._grants)
        found = patterns.string_end.search(text, start)
        position = found.start() if found else len(text)
        self._string.append(text[start:position])
        self._string_size += position - start
        ending = text[position : position + 2]
        if self._string_size > LONGEST_STRING:
            shown.append(self._abandon_string())
        elif ending in ("", "\x1b"):
            self._held = ending
            return len(text)
        elif ending[0] == "\x07" or ending == "\x1b\\":
            ending = "\x07" if ending[0] == "\x07" else ending
            shown.append(self._end_string(ending))
            return position + len(ending)
        else:
            shown.append(self._abandon_string())
        return position

    def _end_string(self, ending: str) -> str:
        whole, self._string = "".join([*self._string, ending]), []
        if _end_of(_patterns(self._grants).allowed, whole, 0) == len(whole):
            return whole
        for name, pattern in _GRANTED.items():
            if re.fullmatch(rf"\x1b\](?:{pattern})(?:\x07|\x1b\\)", whole):
                self.lacked.add(name)
        return ""

    def _abandon_string(self) -> str:
        """A string that never ends would swallow all later output, so it costs only its line."""
        rest = re.search(r"(?s)[\r\n].*", "".join(self._string)) if self._string else None
        self._string = []
        return re.sub(f"[{_CONTROLS}]", "", rest[0]) if rest else ""


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    assert found is not None
    return found.end()


def _is_palette(text: str) -> bool:
    """Whether it may yet become one of the Linux console's palette sequences."""
    return text.startswith("\x1b]") and bool(re.fullmatch("(?:P[0-9A-Fa-f]{0,6})?", text[2:]))


def _known_modes(sequence: str) -> str:
    """Of a sequence that was not allowed, the part that is: one may set many modes at once."""
    if not (sequence.startswith("\x1b[?") and sequence[-1] in "hl"):
        return ""
    kept = [mode for mode in sequence[3:-1].split(";") if re.fullmatch(_MODE, mode)]
    return "".join(f"\x1b[?{mode}{sequence[-1]}" for mode in kept)


def _terminals_encoding(named: str | None) -> str:
    """It decides which bytes are 8-bit controls. A locale that was never set says ASCII."""
    try:
        name = codecs.lookup(named or "utf-8").name
    except LookupError:
        return "utf-8"
    return "utf-8" if name == "ascii" else name
