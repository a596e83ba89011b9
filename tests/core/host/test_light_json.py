"""The stand-in for `json` must give what the real one does."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.core.host import light_json

TEXTS = st.text(st.characters(), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.lengthy
@settings(max_examples=100, derandomize=True)
@given(VALUES)
def test_it_writes_and_reads_what_json_does(value):
    assert light_json.dumps(value) == json.dumps(value).encode()
    spread = f" {json.dumps(value, indent=1)}\r\n".encode("utf-8-sig")
    assert light_json.loads(spread) == json.loads(spread)


@pytest.mark.parametrize("data", [b"", b"{", b'{"a" 1}', b"[1,]", b"1 2", b'"\\x"', b"\xff", b"\0"])
def test_what_is_not_json_is_a_value_error_in_a_process_without_json(data):
    code = f"""
import sys
from cerco.core.host import light_json
assert "json" not in sys.modules
try:
    light_json.loads({data!r})
except ValueError:
    print("refused")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "refused\n"


def test_it_refuses_what_json_cannot_hold():
    with pytest.raises(TypeError, match="bytes"):
        light_json.dumps([b""])


def test_a_python_that_has_not_been_tested_gives_the_same_results(monkeypatch):
    value = {"é": [1, 2.5, None, True]}
    encoded = light_json.dumps(value)
    monkeypatch.setattr(light_json, "_IS_KNOWN", False)
    assert (light_json.dumps(value), light_json.loads(b"\xef\xbb\xbf" + encoded)) == (
        encoded,
        value,
    )
