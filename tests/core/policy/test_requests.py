"""The methods and paths that a credential may be used for."""

import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.core.policy.requests import normalise_path, parse_request_rule

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
PIECES = r"/ / / repos acme x . .. %2e %2E%2e %252e %2f %252f %5c \ ; ;a %00 %20 %3f %41 é"
tails = st.lists(st.sampled_from(PIECES.split()), max_size=10).map("".join)


def covers(rule, request):
    method, path = request.split(" ")
    return parse_request_rule(rule).covers(method, normalise_path(path))


@pytest.mark.parametrize(
    ("path", "normal"),
    [
        ("/", "/"),
        ("//a///b", "/a/b"),
        ("/a/./b/../c", "/a/c"),
        ("/../../a", "/a"),
        ("/a/b/..", "/a/"),
        ("/a/%2e%2E/b", "/b"),
        ("/%61%7e", "/a~"),
        ("/a%2fb", "/a%2Fb"),
        ("/a\\b c/é", "/a%5Cb%20c/%C3%A9"),
    ],
)
def test_a_path_has_one_normal_form(path, normal):
    assert normalise_path(path) == normal


@pytest.mark.parametrize("path", ["", "*", "a/b", "/%", "/%zz", "/%%32e", "/\ud800"])
def test_a_malformed_path_is_refused(path):
    with pytest.raises(ValueError):
        normalise_path(path)


@pytest.mark.parametrize(
    ("rule", "request_line", "expected"),
    [
        ("GET /repos/acme/**", "GET /repos/acme", True),
        ("GET /repos/acme/**", "GET /repos/%61cme//a/b/", True),
        ("GET /repos/acme/**", "GET /repos/acme/a%2Fb;v=1", True),
        ("GET /repos/acme/**", "GET /repos/acme/compare/a...b", True),
        ("GET /repos/acme/**", "GET /repos/acme-corp", False),
        ("GET /repos/acme/**", "GET /Repos/acme", False),
        ("GET /repos/acme/**", "POST /repos/acme", False),
        ("GET /repos/acme/**", "HEAD /repos/acme", False),
        ("get /user", "GET /user", True),
        ("* /user", "DELETE /user/", True),
        ("GET /", "GET /user", False),
        ("GET /repos/*/issues", "GET /repos/a/issues", True),
        ("GET /repos/*/issues", "GET /repos/a/b/issues", False),
        ("GET /café", "GET /caf%C3%A9", True),
        ("GET /projects/acme%2Fapp/**", "GET /projects/acme%2fapp/issues", True),
        ("GET /projects/acme%2Fapp/**", "GET /projects/acme/app/issues", False),
    ],
)
def test_a_rule_covers_its_method_and_paths(rule, request_line, expected):
    assert covers(rule, request_line) is expected


@pytest.mark.parametrize(
    "way_up",
    [
        "..",
        "%2e%2e",
        "%252e%252e",
        "%2525252e%2525252e",
        "..;a",
        "..%00",
        "..%20",
        "a%2f..%2f..",
        "a\\..\\..",
    ],
)
def test_no_spelling_of_the_parent_folder_leaves_the_rule(way_up):
    assert not covers("GET /repos/acme/**", f"GET /repos/acme/{way_up}/other")


@pytest.mark.parametrize("segment", ["a%2Fb", "a%5Cb", "%252e", ";a", "%20"])
def test_a_star_is_one_segment_however_a_server_reads_it(segment):
    assert not covers("GET /repos/*/issues", f"GET /repos/{segment}/issues")


@pytest.mark.parametrize("name", ["key;.txt", "key%00.txt", "key%3F.txt"])
def test_an_ending_that_a_server_may_drop_does_not_count(name):
    assert covers("GET /files/*.txt", "GET /files/key.txt")
    assert not covers("GET /files/*.txt", f"GET /files/{name}")


@seeded
@given(tails)
def test_normalising_twice_changes_nothing(tail):
    normal = normalise_path("/" + tail)
    assert normalise_path(normal) == normal
    assert not re.search(r"//|/\.\.?(/|$)|[^!-~]", normal)


@seeded
@given(tails)
def test_what_a_rule_covers_stays_within_it_however_often_it_is_decoded(tail):
    path = normalise_path("/repos/acme/" + tail)
    if parse_request_rule("GET /repos/acme/**").covers("GET", path):
        for _ in range(4):
            for seen in (path, path.replace("\\", "/"), re.sub(r";[^/]*", "", path)):
                assert (posixpath.normpath(seen) + "/").startswith("/repos/acme/")
            path = unquote(path)
