import contextlib
import os

import pytest

from cerco.cli import gateway as command
from cerco.cli.parser import Parser
from cerco.errors import CercoError
from desk import PATIENCE
from gateway.browser import Browser
from gateway.office import Office
from servers import serving


@pytest.fixture
def world():
    with serving() as server:
        yield server


@pytest.fixture
def office(here, world):
    """Not yet started, so that a test can configure it first."""
    office = Office(here, world)
    with contextlib.ExitStack() as stack:
        stack.callback(office.stop)
        yield office


@pytest.fixture
def gateway(here, capsys):
    """Runs the command in this process. Gives its status and output, or 125 and its error."""

    def run(*words):
        command.configure(parser := Parser(prog="cerco gateway"))
        try:
            status = command.execute(parser.parse_args(list(map(str, words))))
        except CercoError as error:
            return 125, str(error)
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def browser(desk, need, tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --no-proxy-server
        --window-size=1280,1000"""
    for flag in (*flags.split(), *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.add_argument(
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    )
    options.add_argument(f"--user-data-dir={desk.root}/browser")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(need("chromedriver"), env=desk.env)
    with webdriver.Chrome(options, service) as driver:
        driver.implicitly_wait(PATIENCE)
        yield Browser(driver, tmp_path)
