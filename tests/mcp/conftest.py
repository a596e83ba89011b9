"""The official SDK's client, for tests that are not asynchronous.

Loading the SDK costs each server process over a second. So `connect` serves this user within this
process, and starts `cerco mcp` only for an ordinary user. Either way it covers both backends.
`agent` does the same, and shares those servers.

This folder is no package and has no module to import, as `mcp` must remain the SDK's name.
"""

import contextlib
import functools
import importlib.metadata
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from packaging.requirements import Requirement

from cerco.cli import mcp as command
from cerco.cli.parser import Parser
from cerco.mcp.box import Box
from cerco.mcp.server import server_for
from desk import PATIENCE, SCRATCH

USERS = ("root", "nobody") if os.getuid() == 0 else ("user",)
BACKENDS = ("bubblewrap", "landlock")


def _case(user, backend, *, is_remote=True):
    name = f"{user}-{backend}" if is_remote else f"in-process-{backend}"
    is_quick = not is_remote and backend == BACKENDS[0]
    return pytest.param(
        (user, backend, is_remote), id=name, marks=[pytest.mark.slow] * (not is_quick)
    )


IN_PROCESS = [_case(USERS[0], backend, is_remote=False) for backend in BACKENDS]
AS_ORDINARY_USER = [_case(USERS[-1], backend) for backend in BACKENDS]
EACH_USER_AND_BACKEND_ONCE = [_case(USERS[0], "bubblewrap"), _case(USERS[-1], "landlock")]
EVERYWHERE = [_case(user, backend) for user in USERS for backend in BACKENDS]


class Agent:
    def __init__(self, desk, portal, client):
        self.desk, self.portal, self.client = desk, portal, client

    def begin(self, tool, **arguments):
        """A future, which can be cancelled."""
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def raw(self, tool, **arguments):
        return self.begin(tool, **arguments).result(2 * PATIENCE)

    def call(self, tool, **arguments):
        """The structured result, with the text that goes with it."""
        result = self.raw(tool, **arguments)
        text = "\n".join(block.text for block in result.content)
        return {**result.structured_content, "text": text, "is_error": result.is_error}

    def sh(self, script, **arguments):
        """With proof that it started."""
        result = self.call("run", command=f"echo started-$((6 * 7))\n{script}", **arguments)
        assert result.get("stdout", "").startswith("started-42\n"), result
        return {**result, "stdout": result["stdout"].removeprefix("started-42\n")}

    def get_approved(self, ask, *flags):
        request = self.call("request_access", **ask, why="the task needs it")
        assert (request["status"], request["granted"]) == ("pending", False), request
        assert self.desk.cerco("approve", request["id"], *flags).returncode == 0
        return self.call("request_access", id=request["id"], wait=PATIENCE)


class Launcher:
    """Starts programs for the SDK's client, as a desk's account."""

    def __init__(self, stack, libraries):
        self._stack, self.libraries = stack, libraries

    def python(self, desk, script):
        """The argv of a Python that has the SDK."""
        prelude = f"import runpy, sys; sys.path.append({self.libraries(desk)!r}); del sys.argv[0]"
        run = "runpy.run_path(sys.argv[0], run_name='__main__')"
        return [desk.account.python, "-I", "-c", f"{prelude}; {run}", str(script)]

    def server(self, desk, *flags):
        backend = ["--backend", desk.backend] if desk.backend else []
        return [*self.python(desk, desk.account.launcher), "mcp", *backend, *map(str, flags)]

    def connect(self, desk, argv, **options):
        desk.host("true")  # gives the account its desk
        if (account := desk.account).uid != os.getuid():
            become = [f"--reuid={account.uid}", f"--regid={account.gid}", "--clear-groups"]
            argv = ["setpriv", *become, *argv]
        server = StdioServerParameters(command=argv[0], args=argv[1:], env=desk.env, cwd=desk.ws)
        log = self._stack.enter_context(open(desk.root / "stderr", "a"))  # noqa: SIM115
        return self.attach(desk, Client(stdio_client(server, log), **options))

    def attach(self, desk, client):
        portal = self._stack.enter_context(start_blocking_portal())
        return Agent(
            desk, portal, self._stack.enter_context(portal.wrap_async_context_manager(client))
        )

    def serve(self, desk, *flags):
        if desk.is_remote:
            return self.connect(desk, self.server(desk, *flags))
        return self.within_this_process(desk, flags)

    def within_this_process(self, desk, flags):
        self._stack.enter_context(desk.as_this_process())
        command.configure(parser := Parser())
        arguments = parser.parse_args(["--backend", desk.backend, *map(str, flags)])
        self.box = box = Box(command._options_of(arguments))
        self._stack.callback(box.close)
        return self.attach(desk, Client(server_for(box)))

    def close(self):
        self._stack.close()


def _distributions(name, extras=()):
    yield (distribution := importlib.metadata.distribution(name))
    for each in map(Requirement, distribution.requires or ()):
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras)):
            yield from _distributions(each.name, each.extras)


@pytest.fixture(scope="session")
def sdk_folder():
    """Where a desk's account can read the SDK: root's own copy may be closed to others."""
    with tempfile.TemporaryDirectory(prefix="cerco-test-", dir=SCRATCH) as folder:
        os.chmod(folder, 0o755)

        def for_desk(desk):
            if desk.account.uid == os.getuid():
                return str(importlib.metadata.distribution("mcp").locate_file(""))
            for each in () if os.listdir(folder) else _distributions("mcp"):
                for name in {file.parts[0] for file in each.files} - {"..", *os.listdir(folder)}:
                    source = Path(each.locate_file(name))
                    (shutil.copytree if source.is_dir() else shutil.copy)(
                        source, Path(folder, name)
                    )
            return folder

        yield for_desk


@pytest.fixture
def launcher(sdk_folder):
    with contextlib.ExitStack() as stack:
        yield Launcher(stack, sdk_folder)


def _site(request):
    """A desk on a backend that works for that user."""
    user, backend, is_remote = request.param
    account = request.getfixturevalue("accounts")(user)
    with request.getfixturevalue("desk_on")(account, backend) as desk:
        desk.is_remote = is_remote
        yield desk
        request.getfixturevalue("launcher").close()


@pytest.fixture(params=EVERYWHERE)
def remote_site(request, launcher):
    yield from _site(request)


@pytest.fixture(params=EACH_USER_AND_BACKEND_ONCE)
def sample_site(request, launcher):
    """For what needs a real server, but does not turn on its user or its backend."""
    yield from _site(request)


@pytest.fixture(params=[*IN_PROCESS, *AS_ORDINARY_USER])
def site(request, launcher):
    yield from _site(request)


@pytest.fixture
def connect(site, launcher):
    """`connect(*flags)` gives an `Agent`."""
    return functools.partial(launcher.serve, site)


@pytest.fixture(scope="module")
def shared_agents():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture(params=[*IN_PROCESS, *AS_ORDINARY_USER])
def agent(request, launcher, shared_agents, sdk_folder, accounts, desk_on):
    """For a test that passes no flag and gets nothing approved. A module's tests share a server."""
    user, backend, is_remote = request.param
    if not is_remote:
        for desk in _site(request):
            yield launcher.serve(desk)
        return
    stack, agents = shared_agents
    if backend not in agents:
        desk, lasting = (
            stack.enter_context(desk_on(accounts(user), backend)),
            Launcher(stack, sdk_folder),
        )
        agents[backend] = lasting.connect(desk, lasting.server(desk))
    yield agents[backend]
    agents[backend].desk.host("find", ".", "-mindepth", "1", "!", "-name", "README", "-delete")


@pytest.fixture
def speak(launcher):
    """`speak(desk, *flags)` starts a server whose process and raw streams the test holds."""

    def speak(desk, *flags):
        process = desk.start(launcher.server(desk, *flags))

        def send(method, identifier=None, **params):
            message = {"jsonrpc": "2.0", "method": method, "params": params}
            print(
                json.dumps(message | ({"id": identifier} if identifier else {})),
                file=process.stdin,
                flush=True,
            )

        client = {"name": "test", "version": "1"}
        send("initialize", 1, protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        assert "result" in json.loads(process.stdout.readline() or "{}"), process.communicate()
        send("notifications/initialized")
        process.call = lambda identifier, tool, **arguments: send(
            "tools/call", identifier, name=tool, arguments=arguments
        )
        return process

    return speak
