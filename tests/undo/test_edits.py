"""A long list of edits behaves like a list, in a fraction of the memory."""

import os
import stat
import tracemalloc

from cerco.undo.edits import Edits
from cerco.undo.entries import Edit, Entry, in_order
from undo.trees import picture


def many(count):
    def entry(number):
        attributes = (b"", None, b"some")[number % 3]
        return Entry(stat.S_IFREG | 0o644, number, os.urandom(32), attributes=attributes)

    names = (b"a%c%d" % (b"/.-"[number % 3], number) for number in range(count))
    return in_order(Edit(name, entry(number), None) for number, name in enumerate(names))


def test_it_is_read_back_indexed_and_searched_across_chunks():
    plain = many(1300)
    edits = Edits.from_bytes(Edits(plain).as_bytes())
    assert (list(edits), list(reversed(edits))) == (plain, plain[::-1])
    assert (edits[-1], edits[510:515], len(edits)) == (plain[-1], plain[510:515], 1300)
    assert [edits.at(edit.path) for edit in plain] == plain
    assert [edits.at(path) for path in (b"", b"a", b"a/1", b"b")] == [None] * 4


def test_it_takes_little_memory():
    data = Edits(many(8000)).as_bytes()
    tracemalloc.start()
    try:
        assert len(Edits.from_bytes(data).backward()) == 8000
        assert tracemalloc.get_traced_memory()[1] < 8000 * 250
    finally:
        tracemalloc.stop()


def test_an_undo_of_many_chunks_is_exact(own_site):
    own_site.sh("for d in a b; do mkdir $d; for n in $(seq 600); do echo $n > $d/$n; done; done")
    original = picture(own_site.ws)
    own_site.run("mv a c; rm b/1*; echo new > b/2").undo()
    assert picture(own_site.ws) == original
