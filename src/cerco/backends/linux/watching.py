"""Fitting an observer to a sandbox. Only a run that is observed imports this."""

import os
import sys
from collections.abc import Callable, Collection

from cerco.backends.linux import seccomp
from cerco.backends.linux.guard.supervisor import Supervisor
from cerco.backends.linux.observer.calls import notify_rules, watched_calls
from cerco.backends.linux.observer.files import FileJudge
from cerco.backends.linux.observer.observer import Observer
from cerco.backends.protocol import Observation
from cerco.policy.perimeter import Perimeter

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def prepare(
    observation: Observation,
    enforced: Perimeter,
    *,
    has_mounts: bool,
    decoys: tuple[int, ...],
    own_folders: Collection[str],
    is_writable: Callable[[str], bool],
    on_failure: Callable[[str], None],
    supervisor: Supervisor | None,
) -> tuple[Observer, bytes]:
    """The observer, and the filter that sends it the calls."""
    calls = watched_calls(files=observation.watches_files, mounts=has_mounts, decoys=bool(decoys))
    rules = notify_rules(calls, decoys) + (supervisor.rules if supervisor else ())
    program = seccomp.compile_filter(tuple(dict.fromkeys(rules)), os.uname().machine, notify=True)
    files = FileJudge(
        observation.policy,
        enforced,
        has_mounts=has_mounts,
        own_folders=own_folders,
        is_writable=is_writable,
    )
    by_number = {seccomp.number_of(name): call for name, call in calls.items()}
    observer = Observer(
        observation,
        by_number,
        files,
        has_own_network=has_mounts,
        on_failure=on_failure,
        supervisor=supervisor,
    )
    return observer, program
