"""Receives one sandbox's requests on the host, and acts on the person's answers."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cerco.core.host.folders import Host
from cerco.core.host.paths import as_written
from cerco.core.host.text import printable, say
from cerco.core.policy.agents import is_unneeded
from cerco.core.policy.network import WEB_PORTS
from cerco.core.policy.perimeter import Perimeter
from cerco.errors import CercoError, SandboxError
from cerco.requests import decisions, intake, wire
from cerco.requests.assessment import Assessment, assess
from cerco.requests.grant import SCOPES, Grant, Operation
from cerco.requests.notifying import Notifier
from cerco.requests.places import LivenessLock
from cerco.requests.replies import CARRY_ON, Replies, reply_for
from cerco.requests.request import Callback, Effect, Request, with_written_paths
from cerco.requests.store import RequestStore
from cerco.requests.wire import Reply

ASK_SECONDS = 120
_POLL_SECONDS = 0.1
_MOST_ASKERS = 32
_MOST_BLOCKED = 1000
_HOLDING = "a connection is waiting"
# Time alone makes a request expire, so the store is read this often even if nobody writes to it.
_EXPIRY_SECONDS = 30


class RequestContext(NamedTuple):
    """What the handler needs of its sandbox."""

    host: Host
    run: str
    workspace: str
    agent: str
    policy: str  # the digest
    policy_file: str | None  # None for a policy built in code
    shared_folder: Callable[[], str]  # on the host
    perimeter: Callable[[], Perimeter]  # the one in force now
    # False if it waits for the next command. Raises CercoError if this sandbox cannot take it.
    apply: Callable[[Grant], bool]
    audit: Callable[..., None]
    on_request: Callback | None
    keeps_running: bool  # whether a next command can exist
    say: Callable[[str], None] = say  # on standard error, if that spoils no command's screen
    has_terminal: bool = False  # whether this process's terminal, if any, is Cerco's to write to


class _Unanswered:
    """A request without an answer, and who waits for one."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: collections.deque[str] = collections.deque(maxlen=_MOST_ASKERS)
        self.connections = 0
        self.answered = threading.Event()
        self.lets_through = False


class RequestHandler:
    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._replies = Replies(context.shared_folder)
        # Apart, so that a flood cannot push out answers that have not been read yet.
        self._error_replies = Replies(context.shared_folder)
        self._rate, self._blocked_rate = intake.RateLimit(), intake.RateLimit()
        self._blocked: set[str] = set()  # targets whose repeats need no further thought
        self._notifier = Notifier(context.host, context.perimeter, rings=context.has_terminal)
        self._lock = threading.RLock()
        self._wake = threading.Condition(self._lock)
        self._open: dict[str, _Unanswered] = {}
        self._store: RequestStore | None = None
        self._resources = contextlib.ExitStack()
        self._is_closed = False

    def receive(self, line: bytes) -> None:
        """Take one untrusted line. What is not a request is dropped."""
        if (message := wire.decode(line)) is None:
            return
        try:
            assessment = self._judge(message.operation, message.target)
            with self._lock:
                self._replies.send(message.token, self._take_in(message, assessment))
        except (CercoError, OSError, UnicodeError) as error:
            words = f"the request was not stored: {str(error).rstrip('.')}. {CARRY_ON}"
            self._error_replies.send(message.token, Reply("no", words))

    def submit(self, operation: Operation, target: str, why: str) -> Request | None:
        """Stores a request that the host makes for the agent. Returns None if none is needed."""
        assessment = self._judge(operation, target)
        if assessment.outcome == "allowed":
            return None
        with self._lock:
            request = self._submit_asked(operation, target, why, assessment)
            return self._as_acted_on(request)._replace(asked_as=target)

    def look_up(self, identifier: str) -> Request | None:
        """Finds a request, but only among this sandbox's own."""
        with self._lock:
            request = self._store.get(identifier) if self._store else None
            is_own = request is not None and request.run == self._context.run
            return self._as_acted_on(request) if request and is_own else None

    def _as_acted_on(self, request: Request) -> Request:
        """An answer counts as pending until this sandbox has acted on it."""
        return request._replace(status="pending") if request.id in self._open else request

    def _judge(self, operation: Operation, target: str) -> Assessment:
        with self._lock:
            self._rate.take()
        os.fsencode(target)  # it raises UnicodeError for a name that could not be stored
        return assess(self._context.perimeter(), operation, target)

    def _take_in(self, message: wire.RequestMessage, assessment: Assessment) -> Reply:
        if assessment.outcome == "allowed":
            words = f"already allowed: {message.operation} {as_written(message.target)}"
            return Reply("yes", f"{words}, but {assessment.reason}" if assessment.reason else words)
        request = self._submit_asked(message.operation, message.target, message.why, assessment)
        request = request._replace(asked_as=message.target)
        if waiting := self._open.get(request.id):
            waiting.tokens.append(message.token)
        return reply_for(self._as_acted_on(request))

    def _submit_asked(
        self, operation: Operation, asked: str, why: str, assessment: Assessment
    ) -> Request:
        """An agent usually asks for a host just after it was blocked, which has left a request
        already. The person should see one request, with the agent's reason."""
        blocked = []
        is_host = operation == "connect" and not assessment.target.startswith("/")
        if is_host and assessment.outcome == "askable":
            blocked = [each.request for each in self._open.values() if each.request.is_automatic]
        for earlier in reversed(blocked):
            if _covers(assessment.target, earlier.target):
                assessment = assessment._replace(target=earlier.target, warnings=earlier.warnings)
                break
        request = self._submit(operation, asked, why or "no reason was given", assessment)
        store = self._opened_store()
        for earlier in blocked:
            # A blocked look-up gave no port, and now the agent has named one.
            if earlier.id != request.id and earlier.target == _host_of(request.target):
                with store.transaction():
                    intake.withdraw(store, earlier.id, f"request {request.id} took its place")
        return request

    def note_blocked(self, target: str, program: str | None = None) -> None:
        """Leaves a request for a HOST[:PORT] that has been refused. Nothing waits for it."""
        if is_unneeded(program, target):
            return
        with self._lock, contextlib.suppress(CercoError, OSError):
            if target in self._blocked or len(self._blocked) >= _MOST_BLOCKED:
                return
            self._blocked_rate.take()
            assessment = assess(self._context.perimeter(), "connect", target)
            is_asked_for = any(
                _covers(each.request.target, assessment.target)
                or _host_of(each.request.target) == assessment.target
                for each in self._open.values()
            )
            if assessment.outcome == "askable" and not is_asked_for:
                self._submit("connect", target, "", assessment)
            self._blocked.add(target)

    def ask(self, target: str) -> bool:
        """Whether a blocked connection to HOST:PORT may go ahead. Waits for the answer."""
        try:
            assessment = assess(self._context.perimeter(), "connect", target)
            if assessment.outcome != "askable":
                return assessment.outcome == "allowed"
            with self._lock:
                self._rate.take()
                request = self._submit("connect", target, _HOLDING, assessment)
                if (waiting := self._open.get(request.id)) is None:
                    return False
                waiting.connections += 1
        except (CercoError, OSError):
            return False
        waiting.answered.wait(ASK_SECONDS)
        with self._lock:
            waiting.connections -= 1
            return waiting.lets_through

    def close(self) -> None:
        """Requests without an answer stay stored, for a person to approve for the next run."""
        with self._lock:
            self._is_closed = True
            for waiting in self._open.values():
                waiting.answered.set()
            self._open.clear()
            self._wake.notify()
            self._resources.close()

    def _opened_store(self) -> RequestStore:
        if self._is_closed:
            raise SandboxError("the sandbox is closing.")
        if self._store is None:
            store = self._resources.enter_context(RequestStore(self._context.host))
            self._resources.callback(LivenessLock(self._context.host, self._context.run).close)
            _in_background(self._watch, store)
            self._store = store
        return self._store

    def _submit(
        self, operation: Operation, asked: str, why: str, assessment: Assessment
    ) -> Request:
        context, now, store = self._context, time.time(), self._opened_store()
        draft = Request(
            id="",
            operation=operation,
            target=assessment.target,
            why=printable(why[: wire.LONGEST_WHY]),
            asked_as=asked,
            warnings=assessment.warnings,
            workspace=context.workspace,
            run=context.run,
            agent=context.agent,
            policy=context.policy,
            policy_file=context.policy_file,
            keeps_running=context.keeps_running,
            created=now,
            expires=now + intake.PENDING_SECONDS,
        )
        if assessment.outcome == "refused":
            draft = draft._replace(status="refused", decided_by="cerco", note=assessment.reason)
        request = intake.submit(store, draft, self._record_request)
        if request.status != "pending":
            return request
        waiting = self._open.get(request.id)
        is_new = waiting is None or waiting.request.why != request.why
        if waiting:
            waiting.request = request
        else:
            self._open[request.id] = _Unanswered(request)
        self._wake.notify()
        if is_new and context.on_request:
            _in_background(self._consult, store, context.on_request, request)
        elif is_new and intake.is_worth_notifying(store, request):
            self._notifier.notify(request)
            if why == _HOLDING:
                context.say(
                    f"a connection to {request.target} waits for you. In another terminal, run "
                    f"`cerco watch` or `cerco approve {request.id}`."
                )
        return request

    def _record_request(self, request: Request) -> None:
        self._context.audit("request", **decisions.request_fields(request))
        if request.status == "refused":
            self._record_decision(request)

    def _record_decision(self, request: Request) -> None:
        self._context.audit("decision", **decisions.decision_fields(request))

    def _consult(self, store: RequestStore, callback: Callback, request: Request) -> None:
        note = ""
        try:
            verdict = callback(with_written_paths(request))
            if verdict is None:
                return
            if verdict is not False:
                scope = "once" if verdict is True else verdict
                if scope not in SCOPES:
                    raise TypeError(f"it returned {verdict!r}, not a bool, None or one of {SCOPES}")
                decisions.approve(store, request.id, scope, "callback", self._record_decision)
        except BaseException as error:
            # The details are the host's, and are not for the sandbox.
            verdict, note = False, "the callback failed"
            if not self._is_closed:
                say(f"on_request failed for request {request.id}: {printable(repr(error))}")
        if verdict is False:
            with contextlib.suppress(CercoError, OSError):  # a person may have been quicker
                decisions.reject(store, request.id, note, "callback", self._record_decision)
        with self._lock:
            self._wake.notify()

    def _watch(self, store: RequestStore) -> None:
        """Answers come from other processes, so the store is polled while any is awaited."""
        last_seen = None
        while True:
            with self._lock:
                if self._is_closed:
                    return
                self._wake.wait(_POLL_SECONDS if self._open else None)
                awaited = list(self._open.items())
            with contextlib.suppress(CercoError):
                seen = (store.revision(), awaited, time.monotonic() // _EXPIRY_SECONDS)
                for identifier, waiting in awaited if seen != last_seen else ():
                    request = store.get(identifier)
                    if request is None or request.status != "pending":
                        self._settle(store, identifier, request, waiting)
                last_seen = seen

    def _settle(
        self, store: RequestStore, identifier: str, request: Request | None, waiting: _Unanswered
    ) -> None:
        reply = Reply("no", f"the request was lost. {CARRY_ON}", identifier)
        try:
            if request and request.status == "approved":
                request = self._put_in_force(store, request, waiting)
        except (CercoError, OSError) as error:
            request, reply = None, reply._replace(words=f"not granted: {error} {CARRY_ON}")
        with self._lock:
            self._open.pop(identifier, None)
            self._blocked.clear()  # a host that was approved once can be blocked anew
            if request:
                reply = reply_for(request)
                waiting.lets_through = request.effect in ("connection", "now")
            for token in waiting.tokens:
                self._replies.send(token, reply)
            waiting.answered.set()

    def _put_in_force(self, store: RequestStore, request: Request, waiting: _Unanswered) -> Request:
        effect, note = self._apply(request.grant, is_awaited=waiting.connections > 0)
        with store.transaction():
            if effect == "next run" and request.scope != "policy":
                decisions.mark_for_next_run(store, request)
            return store.put(request._replace(effect=effect, note=note))

    def _apply(self, grant: Grant, *, is_awaited: bool) -> tuple[Effect, str]:
        now = assess(self._context.perimeter(), grant.operation, grant.target)
        if now.target != grant.target:
            return "never", "its path has become a link"
        if now.outcome == "refused":
            return "never", now.reason
        if now.is_missing and self._context.perimeter().rules.above(now.target).level != "write":
            return "never", "it does not exist, and a grant does not create it. Ask for its folder"
        if is_awaited and grant.scope == "once":
            return "connection", ""
        try:
            return "now" if self._context.apply(grant) else "next command", ""
        except CercoError as error:
            return "next run", str(error).rstrip(".")


def _host_of(target: str) -> str:
    """A HOST[:PORT] without its port. A path is left as it is."""
    host, _, port = target.rpartition(":")
    return host if port.isdigit() and not target.startswith("/") else target


def _covers(wide: str, narrow: str) -> bool:
    """Whether a grant of one HOST[:PORT] includes another."""
    return narrow in (wide, *(f"{wide}:{port}" for port in WEB_PORTS))


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="cerco-requests", daemon=True).start()
