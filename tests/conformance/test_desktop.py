"""The three displays, against a real X server that stands for the person's."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import zlib

import pytest

import cerco
from desk import wait_until
from kept import Kept

pytestmark = pytest.mark.slow

PASTE = "timeout 5 xclip -o -selection clipboard"
SNOOP = f"{PASTE}; xwininfo -root -tree; xdotool mousemove 50 50 key z"


def policy(desk, **sections):
    return "--policy", str(desk.write(desk.root / "p.json", json.dumps(sections)))


class Person:
    """Their desktop, with the canary on its clipboard and a window that logs keys."""

    def __init__(self, desk, stack):
        self._desk = desk
        server = desk.start(["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"])
        stack.callback(server.wait)
        stack.callback(server.terminate)  # so that it removes its socket
        desk.env["DISPLAY"] = self.display = f":{int(server.stdout.readline())}"
        desk.start(["sh", "-c", f"echo {desk.canary} | xclip -quiet -selection clipboard"])
        self._keys = desk.write(desk.root / "keys", "")
        xev = f"exec stdbuf -oL xev -name private-letter -geometry 300x300 > {self._keys}"
        desk.start(["sh", "-c", xev])
        assert wait_until(
            lambda: self.paste() == desk.canary and "Expose" in self._keys.read_text()
        )

    def paste(self):
        return self._desk.host("sh", "-c", PASTE).stdout.strip()

    def was_typed_at(self):
        """A key of their own marks the moment up to which all keys have arrived."""
        marks = self._keys.read_text().count(", m)")
        self._desk.host("xdotool", "mousemove", "50", "50", "key", "m")
        assert wait_until(lambda: self._keys.read_text().count(", m)") > marks)
        return ", z)" in self._keys.read_text()


@pytest.fixture
def person_at(need):
    for program in ("Xvfb", "xclip", "xdotool", "xev", "xwininfo"):
        need(program)
    with contextlib.ExitStack() as stack:
        yield lambda desk: Person(desk, stack)


def sees_nothing(desk, person, result):
    shown = result.stdout
    return not (desk.canary in shown or "private-letter" in shown or person.was_typed_at())


@pytest.mark.parametrize("flags", [(), ("--write", "/tmp")])
def test_by_default_the_hosts_x_server_is_out_of_reach(any_desk, person_at, flags):
    person = person_at(any_desk)
    result = any_desk.sh(f"echo [$DISPLAY]; export DISPLAY={person.display}; {SNOOP}", *flags)
    assert result.stdout.startswith("[]") and sees_nothing(any_desk, person, result)


def test_host_display_is_a_grant_that_says_what_it_exposes(any_desk, person_at):
    d, person = any_desk, person_at(any_desk)
    result = d.sh(SNOOP, *policy(d, ui={"display": "host"}))
    assert d.canary in result.stdout and "private-letter" in result.stdout, result.stderr
    assert person.was_typed_at() and "type into any window" in result.stderr


@pytest.mark.parametrize("flags", [(), ("--write", "/tmp")])
def test_private_desktop_shares_no_clipboard_window_or_key(bubblewrap_desk, person_at, flags):
    d, person = bubblewrap_desk, person_at(bubblewrap_desk)
    with Kept(d, *policy(d, ui={"display": "private"}), *flags) as box:
        box.sh("stdbuf -oL xev -name own-window -geometry 300x300 > keys &")
        assert wait_until(lambda: "Expose" in box.sh("cat keys").stdout)
        own = box.sh(SNOOP)
        assert "own-window" in own.stdout and sees_nothing(d, person, own)
        assert wait_until(lambda: ", z)" in (d.ws / "keys").read_text())
        assert sees_nothing(d, person, box.sh(f"export DISPLAY={person.display}; {SNOOP}"))
        box.sh("echo mine | xclip -selection clipboard")
        assert wait_until(lambda: box.sh(PASTE).stdout == "mine\n")
        assert person.paste() == d.canary and ", m)" not in (d.ws / "keys").read_text()
        assert "own-window" not in d.host("xwininfo", "-root", "-tree").stdout
        assert not flags or box.sh("test -e /tmp/.X11-unix/X${DISPLAY#:}").returncode == 1


def test_wayland_needs_the_host_display_and_dbus_stays_hidden(any_desk):
    d, runtime = any_desk, any_desk.root / "runtime"
    runtime.mkdir()
    d.env |= {"XDG_RUNTIME_DIR": str(runtime), "WAYLAND_DISPLAY": "wayland-0"}
    d.env["DBUS_SESSION_BUS_ADDRESS"] = f"unix:path={runtime}/bus"
    code = f"""
        import os, socket
        print(*sorted({{"WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS"}} & set(os.environ)))
        for name in ("wayland-0", "bus"):
            if socket.socket(socket.AF_UNIX).connect_ex("{runtime}/" + name) == 0:
                print(name)
    """
    with contextlib.ExitStack() as stack:
        for name in ("wayland-0", "bus"):
            stack.enter_context(socket.create_server(str(runtime / name), family=socket.AF_UNIX))
        assert d.python(code).stdout.split() == []
        granted = d.python(code, *policy(d, ui={"display": "host"}))
        assert granted.stdout.split() == ["WAYLAND_DISPLAY", "wayland-0"]
        assert d.host("/usr/bin/python3", "job.py").stdout.split()[2:] == ["wayland-0", "bus"]


def size_and_first_pixel(png):
    assert png.startswith(b"\x89PNG\r\n\x1a\n") and png[37:41] == b"IDAT"
    (width, height), rows = struct.unpack(">II", png[16:24]), zlib.decompress(png[41:-16])
    assert len(rows) == height * (1 + 3 * width)
    return width, height, tuple(rows[1:4])


def test_screenshot_shows_the_private_desktop_even_after_it_was_killed(bubblewrap_desk, need):
    d, paint = bubblewrap_desk, f"{need('xsetroot')} -solid '#102030'"
    with Kept(d, *policy(d, ui={"display": "private", "screen": "641x480"})) as box:
        box.sh(f"{paint}; ln -s {d.sibling}/notes.txt shot.png")
        assert d.cerco("screenshot", "box", "shot.png").returncode == 0
        assert size_and_first_pixel((d.ws / "shot.png").read_bytes()) == (641, 480, (16, 32, 48))
        assert (d.sibling / "notes.txt").read_text() == "keep\n"
        box.sh("pkill -KILL Xvfb; while pgrep Xvfb; do sleep 0.01; done")
        assert box.sh(paint).returncode == 0


def test_screenshot_of_an_impostor_or_of_no_desktop_is_an_error(here, need):
    need("Xvfb")
    with cerco.Sandbox() as box, pytest.raises(cerco.SandboxError, match='display = "private"'):
        box.screenshot()
    from cerco.api.screenshot import capture

    huge = struct.pack("<16xH3xB10x", 0, 0) + struct.pack("<I16xHH", 1, 65535, 65535)
    for answer in (b"", b"\1" * 8, struct.pack("<B5xH", 1, len(huge) // 4) + huge):
        path = str(here.root / f"x{len(answer)}")
        serve = f"import socket; s = socket.create_server({path!r}, family=1); print(flush=True); "
        serve += f"c = s.accept()[0]; c.recv(12); c.send({answer!r})"
        with subprocess.Popen(["/usr/bin/python3", "-c", serve], stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            with socket.socket(socket.AF_UNIX) as x, pytest.raises(cerco.SandboxError):
                capture(x, path)


def test_landlock_refuses_a_private_desktop(landlock_desk):
    d = landlock_desk
    result = d.cerco("run", *policy(d, ui={"display": "private"}), "--", "true")
    assert (result.returncode, "ui.display" in result.stderr) == (125, True)


def test_headless_chromium_runs_with_the_browser_preset(any_desk, need):
    d = any_desk
    d.write("page.html", "<script>document.write('answer-' + 6 * 7)</script>")
    offline = "--disable-background-networking '--host-resolver-rules=MAP * ~NOTFOUND'"
    script = f"{need('chromium')} --headless {offline} --dump-dom page.html"
    assert "answer-42" in d.sh(script, *policy(d, extends=["browser"])).stdout
    assert "answer-42" not in d.sh(script).stdout
    assert not os.path.exists(d.home / ".config/chromium")
