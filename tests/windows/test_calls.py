"""How each kind of result reports a failure, with the functions themselves played by stand-ins."""

from types import SimpleNamespace

import pytest

from cerco.backends.windows import world_writable
from cerco.backends.windows.win32 import calls
from cerco.backends.windows.win32 import constants as c
from cerco.backends.windows.win32.prototypes import PROTOTYPES
from cerco.errors import BackendError
from cerco.windows_host import winpaths


@pytest.fixture
def kernel32(monkeypatch):
    played = {}
    system = SimpleNamespace(get_last_error=lambda: 5, FormatError=lambda code: "Refused.")
    monkeypatch.setattr(calls, "_windows", system)
    monkeypatch.setattr(
        calls, "function", lambda name: (played[name], PROTOTYPES["kernel32"][name].split()[0])
    )
    return played


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("CloseHandle", 1, 0),
        ("CreateFileW", 4, calls.INVALID_HANDLE),
        ("OpenProcess", 4, None),
        ("ResumeThread", 1, 0xFFFFFFFF),
        ("WaitForSingleObject", 0, 0xFFFFFFFF),
    ],
)
def test_failure_is_raised(kernel32, name, good, bad):
    kernel32[name] = iter([good, bad]).__next__
    assert calls.call(name) == good
    with pytest.raises(calls.Win32Error, match=f"{name} failed with error 0x5"):
        calls.call(name)


def test_drives_that_cannot_be_listed_are_not_taken_for_closed(kernel32):
    kernel32["GetLogicalDrives"] = lambda: 0
    with pytest.raises(BackendError, match="cannot list the drives"):
        world_writable.open_drives_and_top_folders()


def test_survey_finds_a_ram_disk_and_passes_an_empty_drive_without_a_dialog(kernel32):
    kinds, modes = {"A:\\": c.DRIVE_REMOVABLE, "C:\\": c.DRIVE_RAMDISK}, [0]

    def set_mode(mode, _):
        modes.append(getattr(mode, "value", mode))
        return True

    def describe(root, *_):
        assert modes[-1] == c.SEM_FAILCRITICALERRORS
        return root != "A:\\"

    kernel32.update(
        GetLogicalDrives=lambda: 0b101,
        GetDriveTypeW=kinds.get,
        SetThreadErrorMode=set_mode,
        GetVolumeInformationW=describe,
    )
    assert world_writable.open_drives_and_top_folders() == [winpaths.internal("C:\\")]
    assert modes[-1] == 0
