"""Which cases of tests/conformance run in a guest: all of them, but for those in `LEFT_OUT`.

A case is named `MODULE.TEST`, without either "test_", and each of its parameters `NAME=VALUE`.
"""

import importlib
import inspect
import itertools
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parents[1] / "conformance"


class Gap(NamedTuple):
    """The coverage table admits it, in these words."""

    rule: str
    words: str


class Refused(NamedTuple):
    modes: tuple[str, ...]


class Elsewhere(NamedTuple):
    """It tests how another backend does its work."""

    why: str


class Row(NamedTuple):
    """It covers a case with one of the `names`, but only if its text bears the reason out."""

    reason: Gap | Refused | Elsewhere
    names: str
    evidence: str


LEFT_OUT = (
    Row(
        Refused(("learn", "permissive")),
        "modes.* convergence.* ceiling.floor_* programs_and_devices.denied_program_is_explained_* "
        "live_grants.learn_mode_*",
        r'LEARN|PERMISSIVE|"learn"|converge\(|floor=True',
    ),
    Row(
        Gap("ui.display", "the guest gets no display"),
        "desktop.*",
        r'"display": "(host|private)"',
    ),
    Row(
        Gap("process.devices", "none of the host's devices"),
        "programs_and_devices.*",
        r"with_own_devices\(",
    ),
    Row(
        Gap("files.grants", "may refuse to make a named pipe or a Unix socket"),
        "protected.protected_name_cannot_arrive_sideways isolation.facility_works_*",
        r"(?m)^(script=.*mkfifo|name=sockets)",
    ),
    Row(
        Gap("files.grants", "the host's named pipes lead nowhere"),
        "isolation.hosts_named_pipe_cannot_be_written",
        r"os\.mkfifo",
    ),
    Row(
        Gap("files.grants", "Cerco inside the guest, may refuse what it has granted"),
        "isolation.cerco_runs_inside_cerco_*",
        r"weaker landlock backend",
    ),
    Row(
        Gap("process.deny_exec", "Cerco's own Python is refused"),
        "programs_and_devices.cercos_own_python_can_be_denied",
        r"deny_exec=\[python\]",
    ),
    Row(
        Gap("process.defaults", "the machine's size bounds memory and processes"),
        "default_limits.*",
        r"shrink\(|capacity|small_disk|default reserve",
    ),
    Row(Elsewhere("it names the landlock backend"), "*", r'landlock_desk|backend="landlock"'),
    Row(
        Elsewhere("it tests how bubblewrap's mounts are made"),
        "live_grants.* view.roots_secrets_* view.ssh_accepts_*",
        r'range\(5000\)|CERCO_BWRAP|/proc/self/exe|"unshare"',
    ),
    Row(
        Elsewhere("it repeats a case on an older Landlock"),
        "files.* isolation.* oracle.*",
        r"(?m)^abi=[0-9]$",
    ),
    Row(
        Elsewhere("it looks for the command's cgroup or process in the host's kernel"),
        "limits.cgroup_is_cercos_own_* terminal.ctrl_z_stops_everything_inside_until_fg",
        r"/sys/fs/cgroup|states_beneath\(",
    ),
)

# These need nothing of a new machine, so they share one. Any other case boots its own.
SHARING = """
    stdio.*
    terminal.ctrl_c_* terminal.bg_* terminal.background_* terminal.stopped_*
    terminal.command_sees_* terminal.all_*
    terminal.pager_* terminal.prompt_* terminal.raw_mode_* terminal.keys_* terminal.vim_*
    terminal.settings_*
    files.workspace_is_writable files.nothing_changes_* files.hard_link_* files.stdin_file_*
    files.other_descriptors_* files.credentials_are_hidden_* files.names_in_a_hidden_*
    isolation.hosts_servers_* isolation.socket_made_* isolation.hosts_processes_* isolation.init_*
    isolation.kernel_settings_* isolation.dangerous_* isolation.other_system_call_*
    isolation.facility_* isolation.no_capability_*
    lifetime.command_may_tidy_*
    protected.new_protected_name_* protected.protected_name_*
    protected.a_pointer_* protected.what_git_init_* protected.link_and_*
    protected.everyday_git_* protected.copying_git_*
"""
# As root too, where that costs no boot.
EVERY_ACCOUNT = """
    files.workspace_is_writable files.nothing_changes_* files.hard_link_* files.stdin_file_*
    isolation.hosts_servers_* isolation.hosts_processes_* isolation.init_*
    isolation.kernel_settings_* isolation.dangerous_* isolation.facility_* isolation.no_capability_*
    protected.protected_name_*
"""


class Case(NamedTuple):
    name: str
    function: object
    parameters: dict

    def is_among(self, names):
        return any(fnmatchcase(self.name, each) for each in names.split())

    def is_covered_by(self, row):
        if not self.is_among(row.names):
            return False
        lines = [f"{name}={value}" for name, value in self.parameters.items()]
        return bool(re.search(row.evidence, "\n".join([inspect.getsource(self.function), *lines])))

    def is_left_out(self):
        return any(map(self.is_covered_by, LEFT_OUT))


def all_cases():
    for path in sorted(FOLDER.glob("test_*.py")):
        module = importlib.import_module(f"conformance.{path.stem}")
        for name, function in vars(module).items():
            # One that has no fixture starts no sandbox.
            if name.startswith("test_") and inspect.signature(function).parameters:
                for parameters in _parameters_of(function):
                    yield Case(f"{path.stem[5:]}.{name[5:]}", function, parameters)


def _parameters_of(function):
    choices = []
    for mark in getattr(function, "pytestmark", ()):
        if mark.name == "parametrize" and mark.args[0] != "backend":
            names, rows = mark.args
            if isinstance(names, str):
                names, rows = [names], [[row] for row in rows]
            choices.append([list(zip(names, row, strict=True)) for row in rows])
    return [dict(itertools.chain(*choice)) for choice in itertools.product(*choices)]
