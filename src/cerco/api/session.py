"""One sandbox over its whole life, shared by the library and the command line.

A `Session` owns these parts:

- `ApprovedAccess` loads the policy with the approved requests, and owns the current `Launch`, which
  is the backend's instance with its proxy. It replaces the launch when it must.
- `SandboxEvents` takes what a launch reports, and passes it on to the recorder or as a request.
- `Recorder` writes the audit log, and collects the denials of each command.
- `ChangeTracker` keeps the checkpoints or the review, if there are any.

A start (`_open`, then `_start`) takes these steps:

1. Finish the runs that crashed, and make the state folder and the private cache.
2. Create the parts.
3. Load the policy, and take the requests that were approved for this run.
4. Make the overlay for a review, launch the backend, and take the first checkpoint.
5. Note the files in the private home, and collect the warnings.

`close` ends the launch, stops taking requests, releases the private home, tells of misplaced files
and changed remotes, and closes the log. The caller then calls `record_changes`.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from cerco.api.approved import ApprovedAccess
from cerco.api.events import SandboxEvents
from cerco.api.facts import SandboxFacts
from cerco.api.launch import LINUX_BACKENDS, Launch
from cerco.api.misplaced_files import MisplacedFiles
from cerco.api.options import FILE_WORKER, Options
from cerco.api.recording import RecordedCommand, Recorder
from cerco.api.relay import LAST_WORDS_BYTES, OutputRelay
from cerco.api.remotes import Remotes
from cerco.backends import registry
from cerco.core.backend import Command, Instance, Overlay, OwnTerminal, ResourceUsage, SpawnRequest
from cerco.core.coverage import Coverage
from cerco.core.denials import Denial
from cerco.core.host import fs
from cerco.core.host.disk import Disk, real_path
from cerco.core.host.folders import Host, make_own_folder
from cerco.core.host.homes import free_abandoned, make_cache
from cerco.core.host.light_typing import TYPE_CHECKING
from cerco.core.host.paths import is_within
from cerco.core.host.text import printable, quoted, say
from cerco.core.policy.loader.workspace import absolute, resolve_workspace
from cerco.core.policy.perimeter import Perimeter
from cerco.core.posix.home_lock import HomeInUse, reachable
from cerco.errors import CercoError, SandboxClosedError, SandboxError, UsageError
from cerco.requests.pending import take_pending_grants
from cerco.undo.recovery import finish_interrupted

if sys.platform == "linux":
    from cerco.core.linux import early_start

if TYPE_CHECKING:
    from cerco.api.change_tracker import ChangeTracker
    from cerco.api.network_control import NetworkControl
    from cerco.core.policy.ceiling import Ceiling
    from cerco.requests.grant import Grant
    from cerco.requests.handler import RequestHandler
    from cerco.undo.handles import Changes
    from cerco.undo.parallel_check import ParallelCheck

NOT_OWNER = "this sandbox belongs to the parent process. Start a new one."


def finish_crashed_runs(host: Host) -> None:
    for denial in registry.recover(real_path(host.state_folder)):
        say(f"after a run that was cut short: {denial.describe(printable(denial.target))}")
    for line in finish_interrupted(host):
        say(line)


class Session:
    def __init__(self, options: Options, host: Host | None = None) -> None:
        options.check()
        self._owner = os.getpid()
        self._home_in_use: HomeInUse | None = None
        self._tracker: ChangeTracker | None = None
        self._network: NetworkControl | None = None
        self._remotes: Remotes | None = None
        self._misplaced_files: MisplacedFiles | None = None
        may_start_early = options.backend in (None, "bubblewrap") and not options.accounts
        if sys.platform == "linux" and may_start_early:  # accounts take another init
            early_start.begin(as_root=options.user == "root")
        try:
            self._open(options, host)
        except BaseException:
            if self._home_in_use:
                self._home_in_use.release()
            raise
        finally:
            if sys.platform == "linux":
                early_start.abandon()

    def _open(self, options: Options, host: Host | None) -> None:
        self._host = host or Host.current()
        self._workspace = resolve_workspace(options.workspace, self._host, Disk())
        if isinstance(options.policy, str) and options.policy and options.keeps_running:
            options = options._replace(policy=absolute(options.policy))  # it may be read again
        self._options = options
        self._prepare_folders()
        self._create_parts()
        try:
            approved = self._start()
        except CercoError as error:
            with contextlib.suppress(CercoError):
                self.audit("refusal", mode=options.mode, reason=str(error))
            raise
        finally:
            if self._parallel_check:
                self._parallel_check.dismiss()
        self.backend = self._access.launch.backend
        self.observed = self._access.launch.observed
        if self._home_in_use:
            has_mounts = self.backend in ("bubblewrap", "microvm")
            self._misplaced_files = MisplacedFiles(self.perimeter, has_mounts=has_mounts)
        self.warnings = self._collect_warnings(approved)

    def _prepare_folders(self) -> None:
        """This changes the disk, so it comes before the look at the disk that the plan rests on."""
        host, workspace = self._host, self._workspace
        finish_crashed_runs(host)
        make_own_folder(host.state_folder, "XDG_STATE_HOME")
        if not self._options.disposable:
            kept_folder = host.kept_folder(workspace)
            if sys.platform != "win32":
                self._home_in_use = HomeInUse(kept_folder)
            with reachable(kept_folder, host.private_cache(workspace)) as cache:
                make_cache(host, workspace, cache)

    def _create_parts(self) -> None:
        options, host, workspace = self._options, self._host, self._workspace
        self.run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self._started = time.time_ns()
        self._recorder = Recorder(host.state_folder, self.run_id, workspace, options.agent or "")
        self._access = ApprovedAccess(self.run_id, workspace, options, host, self._prove)
        self._events = SandboxEvents(options, host, self._recorder, self._access)
        self._parallel_check = self._begin_parallel_check()

    def _start(self) -> Sequence[Grant]:
        """Returns the requests that were approved for the first command."""
        options, disk = self._options, Disk()
        policy = self._access.load(disk)
        options.check_against_ceiling(policy)
        if not options.disposable and not options.review:
            self._remotes = Remotes(policy)
        approved = [] if options.disposable else take_pending_grants(self._host, self._workspace)
        try:
            overlay = self._begin_review(policy) if options.review else None
            checkpoint = self._checkpoint_under(policy)
            # A small checkpoint costs nothing while the init boots. A large one waits, since the
            # backend may yet refuse.
            if checkpoint is None and self._was_small_last_time():
                self._track_changes(policy, checkpoint)
            self._access.start(policy, disk, approved, self._events, overlay)
            if checkpoint is not False:
                tracker = self._tracker or self._track_changes(policy, checkpoint)
                if options.keeps_running:
                    tracker.watch_for_idleness()
        except BaseException:
            self._access.close()
            if self._tracker:
                self._tracker.abandon()
            raise
        self._recorder.policy = self._access.launch.digest
        return approved

    def _collect_warnings(self, approved: Sequence[Grant]) -> list[str]:
        warnings = [*map(printable, self.perimeter.warnings), *self._access.launch.warnings]
        has_denials = any(r.level == "deny" and not r.is_built_in for r in self.perimeter.rules)
        if has_denials and not self._options.disposable:
            from cerco.api.denied_history import warn_once

            warnings += warn_once(self.perimeter)
        if self._tracker:
            warnings += self._tracker.notices
        for grant in approved:
            target = printable(grant.target)
            warnings.append(f"approved for the next command: {grant.operation} {target}")
        return warnings

    def _prove(self, backend: str) -> None:
        from cerco.api import first_use_proof

        first_use_proof.require(backend, self._host, Session)

    def _begin_parallel_check(self) -> ParallelCheck | None:
        options = self._options
        if not options.is_attached or options.checkpoint is not None or options.review:
            return None
        from cerco.undo.parallel_check import ParallelCheck

        return ParallelCheck(self._host.state_folder, self._workspace)

    def _checkpoint_under(self, policy: Perimeter) -> bool | None:
        """Returns True for a full checkpoint, False for none, and None for one within a budget."""
        if self._options.checkpoint is not None or self._options.review:
            return bool(self._options.checkpoint)
        # Within another sandbox the store would be in memory, and that one has a checkpoint itself.
        is_wanted = policy.changes.checkpoint is not False and not self._host.is_sandboxed
        is_writable = policy.rules.is_writable(self._workspace) or any(
            rule.level == "write" and is_within(rule.path, self._workspace) for rule in policy.rules
        )
        return None if is_wanted and is_writable else False

    def _was_small_last_time(self) -> bool:
        from cerco.undo.scan_cache import LARGE_CACHE, size_of_scan_cache

        return 0 < size_of_scan_cache(self._host.state_folder, self._workspace) <= LARGE_CACHE

    def _begin_review(self, policy: Perimeter) -> Overlay | None:
        folders = self._track_changes(policy, False).overlay
        return Overlay(*folders) if folders else None

    def _track_changes(
        self, policy: Perimeter, checkpoint: bool | None, started: int | None = None
    ) -> ChangeTracker:
        from cerco.api.change_tracker import ChangeTracker

        self._tracker = ChangeTracker(
            self._host,
            policy,
            self.run_id,
            checkpoint=checkpoint,
            review=self._options.review,
            started=started,
            has_run=self._access.has_run,
            has_guard=sys.platform == "linux",
            parallel_check=self._parallel_check,
        )
        return self._tracker

    @property
    def tracker(self) -> ChangeTracker:
        """A sandbox that started without a checkpoint gets its tracker on first use."""
        with self._access.lock:
            tracker = self._tracker or self._track_changes(self.perimeter, False, self._started)
            if self._access.is_closed:
                tracker.finish()
            return tracker

    @property
    def folder(self) -> str:
        """The folder in which commands start, by its path inside the sandbox."""
        return self._workspace

    def changes(self) -> Changes:
        return self.tracker.changes()

    def fork(self) -> Session:
        raise UsageError("only a disposable sandbox can be forked. Start it with disposable=True.")

    def record_changes(self, *, tells: bool = True) -> list[str]:
        """Call this after `close`. Returns lines for the person; without `tells`, only errors."""
        is_own = os.getpid() == self._owner
        return self._tracker.finish(tells=tells) if self._tracker and is_own else []

    def pause(self) -> None:
        """Call this before the process stops: nothing may run inside while the guard cannot."""
        self.instance.pause()
        if self._tracker:
            self._tracker.pause()

    def resume(self) -> None:
        if self._tracker:
            self._tracker.resume()
        self.instance.resume()

    @property
    def perimeter(self) -> Perimeter:
        return self._access.launch.policy

    @property
    def coverage(self) -> Mapping[str, Coverage]:
        return self._access.launch.coverage

    @property
    def instance(self) -> Instance:
        return self._access.launch.instance

    @property
    def temporary_folder(self) -> str:
        return self.instance.env.get("TMPDIR", "/tmp")

    @property
    def is_closed(self) -> bool:
        return self._access.is_closed

    @property
    def terminal_grants(self) -> Sequence[str]:
        return self.perimeter.terminal

    def timeout_for(self, given: float | None) -> float | None:
        """A command's own timeout replaces the policy's, but cannot exceed the ceiling's."""
        perimeter = self.perimeter
        timeout, ceiling = given or perimeter.timeout, perimeter.ceiling
        return min(timeout, ceiling.timeout) if timeout and ceiling and ceiling.timeout else timeout

    def why_ended(self) -> str | None:
        if self.is_closed:
            return "the sandbox was closed"
        if os.getpid() == self._owner:
            # A command hears of the end before the sandbox has cleared up. A question waits for it.
            self._access.launch.is_idle()
        return self.instance.why_ended()

    @property
    def has_proxy(self) -> bool:
        """Without a proxy, no host can be approved for this sandbox."""
        return self._access.launch.has_proxy

    def upcoming_perimeter(self) -> Perimeter:
        """Returns the perimeter with the approved files that the next command will get."""
        return self._access.upcoming_policy()

    def get_ready(self) -> None:
        """Take in the approvals that wait, so that the next `spawn` is quick."""
        with self._access.lock:
            self._access.ready_launch(tells_of_delay=False)

    def restart(self) -> None:
        """Replaces an instance that has died. The run keeps its requests and recorded changes."""
        self._access.restart()

    def facts(self) -> SandboxFacts:
        perimeter, options = self.perimeter, self._options

        def limits_of(holder: Perimeter | Ceiling | None) -> dict[str, float]:
            timeout = {"timeout": holder.timeout} if holder and holder.timeout else {}
            return {**timeout, **(holder.limits if holder else {})}

        return SandboxFacts(
            run=self.run_id,
            backend=self.backend,
            mode=options.mode,
            coverage=self.coverage,
            observed=self.observed,
            workspace=self._workspace,
            home=perimeter.home,
            limits=limits_of(perimeter),
            ceilings_limits=limits_of(perimeter.ceiling),
            policy_file=absolute(options.policy) if isinstance(options.policy, str) else None,
            flags=options.flags.settings._asdict() if options.flags else {},
            terminal_grants=perimeter.terminal,
            folder="" if self.folder == self._workspace else self.folder,
        )

    def _as_account(self, name: str, variables: dict[bytes, bytes]) -> str:
        """Suits the variables to an account, and returns its name for the backend."""
        if name:
            raise UsageError(
                f"this sandbox has one user, so nothing can run as {quoted(name)}. Start it with "
                "disposable=True and accounts=True."
            )
        return ""

    def _completed(self, asked: SpawnRequest, launch: Launch) -> SpawnRequest:
        """Adds the policy's variables beneath those asked for, and makes the folder absolute."""
        folder = os.fsencode(self.folder)
        variables, own = {**launch.env, b"PWD": folder}, asked.env
        if asked.cwd:
            folder = os.fsencode(fs.path.join(self.folder, os.fsdecode(asked.cwd)))
            variables[b"PWD"] = os.path.normpath(folder)
        if sys.platform == "win32":
            variables = {name.upper(): value for name, value in launch.env.items()}
            own = {name.upper(): value for name, value in own.items()}
        account = self._as_account(asked.account, variables)
        argv = asked.argv
        if argv[0] == FILE_WORKER.encode():
            from cerco.api.file_commands import for_backend

            argv = for_backend(argv, self.backend)
        return asked._replace(argv=argv, env={**variables, **own}, cwd=folder, account=account)

    def spawn(self, asked: SpawnRequest, /) -> Command:
        """Starts a command. Its `env` is laid over the policy's, and its `cwd` may be relative."""
        if os.getpid() != self._owner:
            # The parent's guard would take this command's changes for the host's, and keep them.
            raise SandboxError(NOT_OWNER)
        with self._access.lock:
            launch = self._access.ready_launch()
            self._access.has_run = True
            self._recorder.policy = launch.digest
            if launch.desktop:
                launch.desktop.keep_running()
            request = self._completed(asked, launch)
            on_close = self._access.use_grants_for_once()
            try:
                command = RecordedCommand(
                    launch.instance, request, self._recorder, on_close, self._note_busy()
                )
            except OSError as error:
                raise SandboxError(f"cannot start the command: {error.strerror}.") from None
        try:
            # The log is written while the command starts, so that a warm run does not wait for it.
            words = [os.fsdecode(word) for word in asked.argv]
            mode, backend = self._options.mode, self.backend
            self._recorder.audit(
                "run", argv=words, mode=mode, backend=backend, policy=launch.digest
            )
            if self._tracker:
                self._tracker.describe(words)
        except BaseException:
            command.close()
            raise
        return command

    def _note_busy(self) -> Callable[[bool], None] | None:
        """Tells the tracker that a command begins, and returns what to call at its end."""
        idleness = self._tracker.idleness if self._tracker else None
        if not idleness:
            return None
        ticket = idleness.command_begins()
        return lambda others_remain: idleness.command_ends(ticket, others_remain=others_remain)

    def open_terminal(self) -> OwnTerminal:
        """Opens a terminal inside, which the caller passes to the next `spawn`."""
        with self._access.lock:
            return self._access.ready_launch().instance.open_terminal()

    def adopt_output(self, pipe: int) -> None:
        """Keeps reading a pipe, so that a server in the background does not die of SIGPIPE."""
        OutputRelay(pipe, None)

    def publish(self, port: int) -> int:
        """Returns the port on the host's loopback."""
        with self._access.lock:
            on_host = self._network_control().publish(port)
        self.audit("publish", port=port, host_port=on_host)
        return on_host

    def set_network(self, allow: Sequence[str] | None, deny: Sequence[str]) -> None:
        """If `allow` is None, the hosts that the policy allows apply again."""
        with self._access.lock:
            self._network_control().set_rules(allow, deny)
            self._recorder.policy = self._access.launch.digest
        self.audit("network", allow=allow, deny=deny)

    def _network_control(self) -> NetworkControl:
        from cerco.api.network_control import NetworkControl

        if os.getpid() != self._owner:
            raise SandboxError(NOT_OWNER)
        if reason := self.why_ended():
            raise SandboxClosedError(f"{reason.rstrip('.')}. Start a new one.")
        self._network = self._network or NetworkControl(self._access, self._options.mode)
        return self._network

    def usage(self) -> ResourceUsage:
        return self.instance.usage()

    def let_processes_end(self, seconds: float) -> None:
        """Send SIGTERM to all, and wait for them at most this long."""
        deadline = time.monotonic() + seconds
        launch = self._access.launch
        with contextlib.suppress(SandboxError):
            launch.instance.terminate()
        while not launch.is_idle() and time.monotonic() < deadline:
            time.sleep(0.005)

    def screenshot(self) -> bytes:
        with self._access.lock:
            desktop = self._access.launch.desktop
            if desktop is None:
                raise SandboxError(
                    'this sandbox has no desktop of its own. Start it with display = "private" '
                    "under [ui]."
                )
            desktop.keep_running()
        return desktop.screenshot()

    def audit(self, event: str, **fields: object) -> None:
        with contextlib.closing(self._recorder):
            self._recorder.audit(event, **fields)

    def explain_failure(self, outputs: Sequence[bytes], cwd: str | None) -> list[Denial]:
        """Returns a denial for each hidden path that the end of a command's output complains of."""
        if self.backend not in LINUX_BACKENDS or "file" in self.observed or not any(outputs):
            return []
        from cerco.learn.complaints import hidden_paths

        text = os.fsdecode(b"\n".join(each[-LAST_WORDS_BYTES:] for each in outputs))
        folder = fs.path.join(self.folder, cwd or "")
        found = hidden_paths(text, folder, self.perimeter, has_mounts=self.backend == "bubblewrap")
        with contextlib.closing(self._recorder):
            self._recorder.log(found)
        return found

    def keep_denials(self, denials: Sequence[Denial]) -> None:
        """Passes the denials of a cancelled command on to the next command, or to `close`."""
        for denial in denials:
            self._recorder.by_command.record(denial)

    def note_exit(self, status: int, limit_hit: str | None) -> None:
        self.audit("exit", exit_code=status, limit_hit=limit_hit)

    def close(self) -> Sequence[Denial]:
        """Returns the denials that no command has reported. Closing twice is harmless."""
        # A forked child must not end its parent's sandbox on the way out.
        if os.getpid() != self._owner:
            return ()
        late = self._access.close()
        self._events.close()
        if self._home_in_use:
            with self._access.lock:  # a launch that is being replaced still needs the names
                self._home_in_use.release()
        self._tell_of_surprises()
        free_abandoned(self._host)
        self._recorder.log(late)
        self._recorder.close()
        return [*late, *self._recorder.by_command.rest()]

    def _tell_of_surprises(self) -> None:
        """Tells once of files left in the private home, and of git remotes that have changed."""
        misplaced, self._misplaced_files = self._misplaced_files, None
        if misplaced and (about_misplaced := misplaced.describe()):
            say(about_misplaced)
        remotes, self._remotes = self._remotes, None
        for line in remotes.describe_changes() if remotes else ():
            say(line)

    def request_handler(self) -> RequestHandler:
        return self._events.request_handler()
