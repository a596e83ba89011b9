"""A person's saved log-in: read for each request, and renewed on the host when it runs out.

The file stays the only copy, since the person's own agent and other sandboxes use it too. A refresh
token works once, and the answer holds its successor. So whoever renews must be alone in doing so,
must look at the file again once it is, and must not lose the answer: any of these would log the
person out. The sandbox has no part in it. It cannot reach the token's host, and sees no answer.
"""

import contextlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from glob import escape, glob
from typing import NoReturn
from urllib.parse import urlencode

import h11

from cerco.core.host import locks
from cerco.core.host.files import Descriptor, Draft, read_small, write_all
from cerco.core.host.text import printable, say
from cerco.core.policy.addresses import Endpoint
from cerco.core.policy.logins import Login, Renewal, Table, read_login, token_at, with_answer
from cerco.proxy.dialler import Dialler
from cerco.proxy.messages import Peer
from cerco.proxy.refusal import RefusedError
from cerco.proxy.upstream import Upstream

# The agents renew five minutes ahead, so one that runs on the host gets there first.
_SECONDS_AHEAD = 60
# The sandbox can provoke a 401, and must not make the host renew without end.
_SECONDS_BETWEEN_REJECTIONS = 60
_ANSWER_SECONDS = 30
_LOCK_SECONDS = 75
_STALE_LOCK_SECONDS = 60
_LARGEST_ANSWER = 1 << 20
_LARGEST_PROGRAM = 1 << 26


class SavedLogin:
    def __init__(self, login: Login, file: str, command: str, environ: Mapping[str, str]) -> None:
        """`command` is how the person logs in again."""
        self._login, self._file, self._command, self._environ = login, file, command, environ
        self._lock = threading.Lock()
        self._is_closed = False
        self._last_rejection = -float("inf")
        self._refused_refresh = ""  # a refresh token that the vendor no longer accepts
        # A refresh token with the answer that it got, while that could not be saved.
        self._unsaved: tuple[str, Table] | None = None
        #: Every token seen so far, to be kept out of the answers.
        self.secrets: frozenset[str] = frozenset()

    def token(self, dialler: Dialler) -> str:
        """Returns the access token, renewed if it is about to run out. Raises RefusedError."""
        with self._lock:
            self._try_to_save()
            saved = self._read()
            if self._login.renewal and self._login.seconds_left(saved) < _SECONDS_AHEAD:
                try:
                    saved = self._renew(self._login.access_token(saved), dialler)
                except RefusedError:
                    if self._login.seconds_left(saved) <= 0:
                        raise
            return self._login.access_token(saved)

    def rejected(self, token: str, dialler: Dialler) -> NoReturn:
        """Handles a 401 from the server. The proxy no longer has the request's body, so if there is
        another token, the client gets a 503, on which it sends the request again."""
        if self._replace(token, dialler):
            raise RefusedError(503, f"{self._login.label} has been renewed; try again")
        raise RefusedError(401, f"the server does not accept {self._login.label}. {self._advice}")

    def _replace(self, rejected: str, dialler: Dialler) -> bool:
        with self._lock:
            if self._login.access_token(self._read()) != rejected:
                return True
            is_too_soon = time.monotonic() - self._last_rejection < _SECONDS_BETWEEN_REJECTIONS
            if is_too_soon or not self._login.renewal:
                return False
            self._last_rejection = time.monotonic()
            return self._login.access_token(self._renew(rejected, dialler)) != rejected

    def close(self) -> None:
        """Waits for a renewal that is under way."""
        self._is_closed = True
        with self._lock:
            if not self._try_to_save():
                say(f"{self._login.label} was renewed, but could not be saved. {self._advice}.")

    @property
    def _advice(self) -> str:
        return f"Run `{self._command}` outside the sandbox"

    def _read(self) -> Table:
        saved, renewal = read_login(self._file), self._login.renewal
        if renewal and self._unsaved and token_at(saved, renewal.refresh) == self._unsaved[0]:
            saved = self._unsaved[1]
        if not self._login.access_token(saved):
            raise RefusedError(401, f"{self._login.label} is gone. {self._advice}")
        self.secrets = self.secrets.union(self._login.secrets(saved))
        return saved

    def _renew(self, old: str, dialler: Dialler) -> Table:
        login, renewal = self._login, self._login.renewal
        assert renewal is not None
        try:
            with self._holding(renewal.locks, lambda: self._is_closed):
                saved = self._read()
                if login.access_token(saved) != old and login.seconds_left(saved) > 0:
                    return saved
                self._ask_and_save(renewal, saved, dialler)
        except OSError as error:
            problem = printable(error.strerror or str(error))
            raise RefusedError(
                503, f"cannot renew {login.label} in {printable(self._file)} ({problem})"
            ) from None
        return self._read()

    def _ask_and_save(self, renewal: Renewal, saved: Table, dialler: Dialler) -> None:
        refresh, label = token_at(saved, renewal.refresh), self._login.label
        if refresh in ("", self._refused_refresh):
            raise RefusedError(401, f"{label} has run out. {self._advice}")
        client = renewal.client or _client_of_gemini(self._environ)
        fields = {"grant_type": "refresh_token", "refresh_token": refresh, **client}
        # A full disk or a read-only folder must show before the token is spent.
        _save(self._file, saved, is_trial=True)
        status, answer = _post(renewal, fields, dialler)
        if status == 200 and token_at(answer, "access_token"):
            on_disk = refresh
            if self._unsaved:
                on_disk = token_at(read_login(self._file), renewal.refresh)
            self._unsaved = (on_disk, with_answer(self._login, saved, answer))
            self._try_to_save()
        elif token_at(self._read(), renewal.refresh) != refresh:
            return  # Codex takes its lock only to write, so it may have been quicker
        elif status in (400, 401):
            self._refused_refresh = refresh
            raise RefusedError(401, f"{renewal.host} no longer accepts {label}. {self._advice}")
        else:
            raise RefusedError(503, f"{renewal.host} did not renew {label} (status {status})")

    def _try_to_save(self) -> bool:
        renewal = self._login.renewal
        if not (renewal and self._unsaved):
            return True
        spent, renewed = self._unsaved
        try:
            with self._holding(renewal.write_locks, lambda: False):
                saved = read_login(self._file)
                # Otherwise the person has logged out, or in anew.
                if token_at(saved, renewal.refresh) == spent:
                    # Claude Code keeps the log-ins of MCP servers in the same file.
                    section = self._login.access.rpartition(".")[0]
                    ours = (section, renewal.time_renewed) if section else renewed
                    saved |= {name: renewed[name] for name in ours if name in renewed}
                    _save(self._file, saved)
        except OSError:
            return False
        self._unsaved = None
        return True

    @contextlib.contextmanager
    def _holding(self, endings: Sequence[str], gives_up: Callable[[], bool]) -> Iterator[None]:
        assert self._login.renewal is not None
        folder = os.path.realpath(os.path.dirname(self._file))
        lock = _folder_lock if self._login.renewal.locks_are_folders else _file_lock
        deadline = time.monotonic() + _LOCK_SECONDS
        while not gives_up() and time.monotonic() < deadline:
            # All or none, so that the order in which another program takes them does not matter.
            with contextlib.ExitStack() as held:
                if all(held.enter_context(lock(folder + ending)) for ending in endings):
                    yield
                    return
            time.sleep(0.05)
        raise TimeoutError("another program holds its lock")


@contextlib.contextmanager
def _file_lock(path: str) -> Iterator[bool]:
    with Descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as fd:
        _give_to_owner(fd, os.path.dirname(path))
        yield locks.try_lock(fd)


@contextlib.contextmanager
def _folder_lock(path: str) -> Iterator[bool]:
    """Locks as npm's proper-lockfile does, by making a folder and touching it while it is held."""
    try:
        os.mkdir(path)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.stat(path).st_mtime > _STALE_LOCK_SECONDS:
                os.rmdir(path)
        is_taken = False
    else:
        is_taken = True
    if not is_taken:
        yield False
        return
    released = threading.Event()

    def keep_fresh() -> None:
        with contextlib.suppress(OSError):
            while not released.wait(1):
                os.utime(path)

    try:
        threading.Thread(target=keep_fresh, name="cerco-login", daemon=True).start()
        yield True
    finally:
        released.set()
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _save(file: str, saved: Table, *, is_trial: bool = False) -> None:
    """A trial takes every step but the last, which would replace the file."""
    draft = Draft(os.path.realpath(file), syncs=True)
    draft.is_wanted = not is_trial
    with draft as fd:
        _give_to_owner(fd, file)
        write_all(fd, json.dumps(saved, indent=2).encode())


def _give_to_owner(fd: int, model: str) -> None:
    """Under sudo, a private file of root's would lock the person out."""
    status = os.stat(model)
    if status.st_uid != os.fstat(fd).st_uid:
        os.fchown(fd, status.st_uid, status.st_gid)  # type: ignore[attr-defined, unused-ignore]


def _post(renewal: Renewal, fields: Mapping[str, str], dialler: Dialler) -> tuple[int, Table]:
    body = (urlencode(fields) if renewal.is_form else json.dumps(fields)).encode()
    kind = "application/x-www-form-urlencoded" if renewal.is_form else "application/json"
    headers = [
        ("Host", renewal.host),
        ("User-Agent", "cerco"),
        ("Accept", "application/json"),
        ("Content-Type", kind),
        ("Content-Length", str(len(body))),
    ]
    endpoint = Endpoint(renewal.host, 443)
    status, content = 0, b""
    with contextlib.closing(Upstream(dialler.only_for(endpoint))) as upstream:
        link = upstream.for_request(upstream.plan_for(endpoint, is_secure=True), is_secure=True)
        server, deadline = Peer(h11.CLIENT, link.stream), time.monotonic() + _ANSWER_SECONDS
        try:
            server.send(h11.Request(method="POST", target=renewal.path, headers=headers))
            server.send(h11.Data(data=body))
            server.send(h11.EndOfMessage())
            while len(content) < _LARGEST_ANSWER:
                event = server.receive(deadline)
                if isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data):
                    content += event.data
                elif not isinstance(event, h11.InformationalResponse):
                    break
        except (OSError, h11.ProtocolError):
            pass  # what has arrived may be whole all the same
    try:
        answer = json.loads(content)
    except (ValueError, RecursionError):
        answer = None
    return status, answer if isinstance(answer, dict) else {}


def _client_of_gemini(environ: Mapping[str, str]) -> dict[str, str]:
    """Google wants the client's "secret" too, which every copy of Gemini CLI carries."""
    program = shutil.which("gemini", path=environ.get("PATH"))
    folder = escape(os.path.dirname(os.path.realpath(program))) if program else None
    unbundled = "../node_modules/@google/gemini-cli-core/dist/src/code_assist/oauth2.js"
    pattern = rb"""OAUTH_CLIENT_ID =\s*["']([\w.-]+)["'];[^;]*?_SECRET =\s*["']([\w-]+)["']"""
    for file in [*glob(f"{folder}/{unbundled}"), *glob(f"{folder}/*.js")] if folder else ():
        with contextlib.suppress(OSError):
            if found := re.search(pattern, read_small(file, _LARGEST_PROGRAM)):
                return {"client_id": found[1].decode(), "client_secret": found[2].decode()}
    raise RefusedError(
        401,
        "your Google log-in has run out, and renewing it needs npm's Gemini CLI on PATH. Start "
        "`gemini` outside the sandbox once, which renews it",
    )
