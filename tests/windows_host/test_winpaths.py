import ntpath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerco.windows_host import winpaths


@pytest.mark.parametrize(
    ("typed", "held"),
    [
        (r"c:\Users\ana", "/C:/Users/ana"),
        ("C:/Users//ana/", "/C:/Users/ana"),
        ("C:\\", "/C:"),
        (r"C:\a\..\..\b\.\c", "/C:/b/c"),
        (r"\\?\C:\a", "/C:/a"),
        (r"\\.\C:\a", "/C:/a"),
        (r"\??\C:\a", "/C:/a"),
        (r"\\Server\Share\Notes", "/UNC:/server/share/Notes"),
        (r"\\server\share\..\..\x", "/UNC:/server/share/x"),
        (r"\\?\unc\server\share\x", "/UNC:/server/share/x"),
        (r"\\LOCALHOST\c$\Users", "/C:/Users"),
        (r"C:\a.\.envrc. .", "/C:/a/.envrc"),
        (r"\\?\C:\a\name.", "/C:/a/name."),
        (r"C:\a\.env:stream:$DATA", "/C:/a/.env"),
        (r"C:\.git::$INDEX_ALLOCATION\hooks", "/C:/.git/hooks"),
        (r"..\..\a\b.", "../../a/b"),
        (r"~\.ssh", "~/.ssh"),
        (r"~\..\other", "~/../other"),
        (r".\~\x", "./~/x"),
        (r"\Users", "/Users"),
        ("/", "/"),
        (".", "."),
        ("/c:/name.", "/C:/name."),
    ],
)
def test_every_spelling_comes_to_one_form(typed, held):
    assert winpaths.internal(typed) == held


@pytest.mark.parametrize(
    "typed",
    [r"\\.\pipe\x", r"\\?\GLOBALROOT\Device\x", r"\\.\PhysicalDrive0", "C:notes", r"\\server"],
)
def test_what_names_no_file_is_refused(typed):
    with pytest.raises(ValueError, match=r"device|slash|share"):
        winpaths.internal(typed)


@pytest.mark.parametrize(
    ("held", "native"),
    [
        ("/C:", "C:\\"),
        ("/C:/a b/c", r"C:\a b\c"),
        ("/UNC:/server/share/x", r"\\server\share\x"),
        ("/C:/a/name.", r"\\?\C:\a\name."),
        ("/C:/a/nul.txt", r"\\?\C:\a\nul.txt"),
        ("/UNC:/server/share/" + "x" * 250, "\\\\?\\UNC\\server\\share\\" + "x" * 250),
    ],
)
def test_native_form_is_plain_unless_windows_would_misread_it(held, native):
    assert winpaths.native(held) == native


NAMES = st.lists(st.text("aB. é$~", min_size=1, max_size=4).filter(lambda n: n not in (".", "..")))


@settings(max_examples=60, deadline=None)
@given(st.sampled_from(["/C:", "/UNC:/server/share"]), NAMES)
def test_native_form_leads_back(root, names):
    path = "/".join([root, *names])
    assert winpaths.internal(winpaths.native(path)) == path


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(["a", "Bc", ".", "..", ""])), st.sampled_from("/\\"))
def test_dots_are_settled_as_ntpath_settles_them(names, separator):
    typed = "C:\\" + separator.join(names)
    assert winpaths.native(winpaths.internal(typed)) == ntpath.normpath(typed)
