"""The chain's walk where numbers have gaps, as the gateway's do. `test_log.py` has the rest."""

import pytest

from cerco.audit.chain import Link, Walk

FIRST, SECOND, THIRD = Link(2, "A", "b"), Link(5, "B", "c"), Link(9, "C", "d")


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ([FIRST, SECOND, THIRD], []),
        ([SECOND, THIRD], ["entries before it were removed"]),
        ([FIRST, THIRD], ["entries before it were removed"]),
        ([FIRST, SECOND], ["the newest entries were removed"]),
        ([], ["the newest entries were removed"]),
        ([FIRST, SECOND._replace(is_intact=False), THIRD], ["altered"]),
        ([FIRST._replace(is_intact=False), THIRD], ["altered", "entries before it were removed"]),
    ],
)
def test_each_change_is_found_once_and_hides_no_other(links, expected):
    walk = Walk(Link(0, "", "a"))
    found = [*(walk.step(link, str.upper) for link in links), walk.finish("d")]
    for problem, start in zip(filter(None, found), expected, strict=True):
        assert problem.startswith(start)
