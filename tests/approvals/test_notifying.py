"""Notifications go to a message bus of the test's own, and to a terminal of its own."""

import json
import select

import pytest

from cerco.core.host.folders import Host
from cerco.core.policy.settings import Settings
from cerco.requests import notifying
from desk import PATIENCE
from screen import Screen

# It names no folder of services, so the bus can start no real notification daemon.
BUS = """
<busconfig>
  <type>session</type>
  <listen>unix:path={path}</listen>
  <policy context="default">
    <allow own="*"/> <allow send_destination="*"/> <allow receive_sender="*"/>
  </policy>
</busconfig>
"""
DAEMON = """
import json
from gi.repository import Gio, GLib

NAME = "org.freedesktop.Notifications"
REPLIES = {
    "Notify": ("(u)", (1,)),
    "GetCapabilities": ("(as)", (["body", "body-markup"],)),
    "GetServerInformation": ("(ssss)", ("test", "test", "1", "1.2")),
}

def answer(bus, message, is_incoming):
    if not is_incoming or message.get_member() not in REPLIES:
        return message
    if message.get_member() == "Notify":
        print(json.dumps(message.get_body().unpack()), flush=True)
    reply = Gio.DBusMessage.new_method_reply(message)
    reply.set_body(GLib.Variant(*REPLIES[message.get_member()]))
    bus.send_message(reply, 0)

bus = Gio.bus_get_sync(Gio.BusType.SESSION)
bus.add_filter(answer)
Gio.bus_own_name_on_connection(bus, NAME, 0, lambda *_: print("ready", flush=True), None)
GLib.MainLoop().run()
"""
ASK = "cerco request write ../other --why 'its own words' --wait 0 >/dev/null"
RING = "\x1b]9;Cerco: The sandbox in project asks to write "


@pytest.fixture
def bus(desk, need):
    """The variables of a desktop on which nothing shows notifications yet."""
    config = desk.write(desk.root / "bus.conf", BUS.format(path=desk.root / "bus"))
    daemon = desk.start([need("dbus-daemon"), f"--config-file={config}", "--print-address"])
    address = daemon.stdout.readline().strip()
    assert address.startswith(f"unix:path={desk.root}/")
    desk.env |= {"DBUS_SESSION_BUS_ADDRESS": address, "DISPLAY": ":none", "CERCO_NOTIFY": ""}


@pytest.fixture
def shown(desk, bus, need):
    """`shown()` waits for the next notification, and gives its arguments."""
    need("notify-send"), need("gdbus")
    daemon = desk.start(["/usr/bin/python3", "-c", DAEMON])
    assert daemon.stdout.readline() == "ready\n", daemon.stderr.read()

    def shown():
        assert select.select([daemon.stdout], [], [], PATIENCE)[0]
        return json.loads(daemon.stdout.readline())

    return shown


def test_a_request_reaches_the_desktop_and_no_program_on_path_is_run(desk, shown):
    desk.write("bin/notify-send", "#!/bin/sh\ntouch ~/planted").chmod(0o755)
    desk.env["PATH"] = f"{desk.ws}/bin:{desk.env['PATH']}"
    desk.sh(ASK)
    program, _, _, title, text, *_ = shown()
    assert (program, title) == ("Cerco", "Cerco: a request waits")
    assert text == f"The sandbox in project asks to write {desk.sibling}. Answer in: cerco watch"
    assert not (desk.home / "planted").exists()


@pytest.mark.parametrize("writable", [[], ["/usr/bin/notify-send"]])
def test_a_target_stays_text_through_either_program(office, desk, shown, writable):
    office.open(Settings(write=writable), host=Host.current(desk.env))
    office.send("read", f"{desk.root}/<a href='x'>\"\\033\x1b;$(x)")
    *_, text, _, hints, _ = shown()
    assert f"{desk.root}/?a?href??x????033????x?. " in text
    assert bool(hints) != bool(writable)  # only notify-send gives any


def test_many_blocked_hosts_interrupt_once_and_a_request_still_does(
    office, desk, shown, monkeypatch
):
    monkeypatch.setattr(notifying, "LEAST_SECONDS_APART", 0)
    for run in range(3):
        front = office.open(host=Host.current(desk.env))
        for number in range(3):
            front.note_blocked(f"host-{run}-{number}.test:443")
    assert "blocked when it tried to connect to host-0-0.test:443" in shown()[4]
    office.send("connect", "host-2-1.test:443")
    assert "asks to connect to host-2-1.test:443" in shown()[4]


@pytest.fixture
def on_terminal(desk):
    screens = []

    def start(script, *flags):
        screens.append(Screen(desk, desk.command("run", *flags, "--", "sh", "-c", script)))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()


def test_the_terminal_rings_between_the_commands_own_sequences(desk, on_terminal):
    desk.env["CERCO_NOTIFY"] = "terminal"
    screen = on_terminal(f"stty -echo; printf 'a\\033[3'; {ASK}; read line; printf '1mb'")
    assert screen.expect(RING) == "a"
    assert "own words" not in screen.expect("cerco watch\x07\x07")
    screen.type("\n")
    screen.expect("\x1b[31mb")


def test_the_terminal_rings_if_the_desktop_shows_nothing(bus, on_terminal):
    on_terminal(f"{ASK}; read line").expect(RING)


def test_it_can_be_turned_off(on_terminal):
    assert "\x07" not in on_terminal(f"{ASK}; echo asked").expect("asked")


@pytest.mark.lengthy
@pytest.mark.parametrize(("mode", "is_said"), [("raw", False), ("icanon", True)])
def test_a_held_connection_is_never_announced_in_an_input_box(
    desk, need, on_terminal, mode, is_said
):
    need("bwrap")
    desk.env["CERCO_NOTIFY"] = "terminal"
    screen = on_terminal(f"stty {mode}; {need('curl')} -s http://svc.test/; echo over", "--ask")
    before = screen.expect("\x1b]9;")
    (request,) = json.loads(desk.cerco("requests", "--json").stdout)
    desk.cerco("reject", request["id"])
    assert ("waits for you" in before + screen.expect("over")) == is_said
