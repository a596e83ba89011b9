"""From a Windows policy to the rules that the Linux sandbox in the distribution is given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cerco.backends.windows.gaps import first_of, none
from cerco.backends.windows.grants import lies_in_write
from cerco.backends.windows.plan import refuse_observing, refuse_review, require_windows
from cerco.backends.wsl import distribution, drives
from cerco.backends.wsl.distribution import unconfined
from cerco.core import coverage
from cerco.core.backend import Backend, Instance, LaunchOptions, Overlay
from cerco.core.coverage import ENFORCED, Coverage, partial
from cerco.core.host.disk import Disk
from cerco.core.host.paths import ancestors
from cerco.core.policy.limits import shown_limit
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import CEILING, DENY_EXEC, Rule

# The distribution has its own, or no use for them.
_WINDOWS_VARIABLES = (
    "PATH PATHEXT HOME USER LOGNAME SHELL PWD COMSPEC OS TEMP TMP TMPDIR PSMODULEPATH"
)
_OTHER_SPELLING = "Windows also opens it by another case or short name, which is not covered"


class WslPlan(NamedTuple):
    perimeter: Perimeter
    rules: Sequence[Rule]
    coverage: Mapping[str, Coverage]
    warning: str | None = None

    @property
    def presets(self) -> list[str]:
        root = self.perimeter.rules.governing("/")
        is_strict = not root.is_readable and root.name != "default"
        return list(dict.fromkeys([*self.perimeter.presets, *(["strict"] if is_strict else [])]))

    def describe(self) -> list[tuple[str, str]]:
        usual, limits = drives.usual(), self.perimeter.limits
        steps = [("start", f"bubblewrap in {distribution.name() or 'the default distribution'}")]
        steps += [("hide", path) for path in usual.hidden()]
        steps.append(("hide", "every other mount from Windows"))
        steps += [
            (rule.level if rule.is_readable else "hide", usual.translate(rule.path) or rule.path)
            for rule in self.rules
        ]
        steps += [("limit", f"{name} to {shown_limit(name, n)}") for name, n in limits.items()]
        if self.perimeter.network:
            steps.append(("relay", "one port inside, to the proxy on Windows"))
        return steps

    def order(self, launch_options: LaunchOptions) -> dict[str, Any]:
        """The first message to the distribution."""
        root = self.perimeter.rules.governing("/")
        return {
            "workspace": self.perimeter.workspace,
            "reads_all": root.is_readable and not root.is_built_in,  # of the distribution's files
            "presets": self.presets,
            "rules": [
                (rule.path, rule.level if rule.is_readable else "deny") for rule in self.rules
            ],
            "limits": dict(self.perimeter.limits),
            "deny_exec": [name for name in self.perimeter.deny_exec if _may_be_linux(name)],
            "files": {name: content.hex() for name, content in launch_options.files.items()},
            "proxy_port": launch_options.proxy_port,
        }

    def env(self) -> dict[str, str]:
        left_out = {*_WINDOWS_VARIABLES.split()} - {*self.perimeter.set_variables}
        return {name: value for name, value in self.perimeter.env.items() if name not in left_out}

    def launch(self, run: str, *, terminal: bool, launch_options: LaunchOptions) -> Instance:
        require_windows("wsl")
        refuse_observing("wsl", launch_options)
        from cerco.backends.wsl.instance import WslInstance

        return WslInstance(
            distribution.guest_command(), self.order(launch_options), self.env(), self.coverage
        )


def examine() -> str:
    require_windows("wsl")
    return distribution.examine()


def compile_plan(perimeter: Perimeter, disk: Disk, overlay: Overlay | None = None) -> WslPlan:
    """Drives are hidden whole, and only grants shown: no mask in one holds for every spelling."""
    refuse_review("wsl", overlay)
    table = perimeter.rules
    grants = {
        rule.path
        for rule in table
        if rule.level == "write"
        or (rule.level == "read" and not rule.is_built_in and rule.path != "/")
    }
    inner = [
        rule
        for rule in table
        if rule.level != "write"
        and rule.path != "/"
        and not grants.isdisjoint(ancestors(rule.path))
    ]
    # The Linux sandbox watches for the protected names that do not exist yet by itself.
    kept = {r.path for r in inner if not r.is_readable or disk.entry(r.path).exists}
    kept |= {r.path for r in table if not r.is_built_in and drives.is_in_a_distribution(r.path)}
    rules = [rule for rule in table if rule.path in grants | kept and rule.path != "/"]
    on_windows = [rule for rule in inner if not drives.is_in_a_distribution(rule.path)]
    found = coverage.complete(_gaps(perimeter, on_windows, disk), perimeter.plain)
    return WslPlan(perimeter, rules, found, _left_behind(perimeter))


def _may_be_linux(program: str) -> bool:
    """Whether it is a bare name, or an absolute path with no drive or server."""
    is_rooted = program.startswith("/") and not program.startswith("//")
    return "\\" not in program and (is_rooted or "/" not in program)


def _left_behind(perimeter: Perimeter) -> str | None:
    if not (files := perimeter.cache_files):
        return None
    tools = " and ".join(sorted({name.partition("/")[0] for name in files}))
    return (
        f"network.registries allows the hosts, but its settings ({tools}) stay on Windows. If you "
        "use a mirror, name it in the project's own settings"
    )


def _gaps(perimeter: Perimeter, inner: Sequence[Rule], disk: Disk) -> dict[str, Coverage]:
    found = {
        "files.grants": partial(
            "of the Windows drives, only the workspace and what a rule names show"
        ),
        "protected.new": partial("a new protected name is open for a moment, then put right"),
        "protected.home": partial("it can if the distribution's user is root"),
        "network.allow": partial("it serves only programs that obey proxy variables"),
        "cache": partial("it stands in for the distribution's ~/.cache, not the one on Windows"),
        "home": partial("it stands in for the distribution's, with the settings from there"),
        "terminals": partial("commands get pipes, not your terminal"),
    }
    found |= {f"process.{name}": ENFORCED for name in perimeter.limits}
    found[coverage.DEFAULT_LIMITS] = partial("they are polled, and are shares of what WSL has")
    if "disk_reserve" in perimeter.limits:
        found["process.disk_reserve"] = partial(
            "it is polled, and misses a Windows drive and the one that holds WSL's own disk"
        )
    if perimeter.read_globs:
        found["files.read"] = partial("a glob covers the files that were there at the start")
    if perimeter.globs:
        found["files.globs"] = partial("a glob covers the files that were there at the start")
    if perimeter.deny_exec:
        found[DENY_EXEC] = partial("it covers the programs found at the start, and not a copy")
    if not drives.is_in_a_distribution(perimeter.workspace):
        found["protected.new"] = partial(
            "a new protected name is open for a moment, then put right; one in another case, "
            "which Windows takes for the same, may not be noticed"
        )
    found |= _open_by_other_spellings(perimeter, inner, disk)
    if any(r.name == "files.read" and not disk.entry(r.path).exists for r in inner):
        found.setdefault("files.read", partial("a path that appears later is quarantined"))
    if perimeter.network and perimeter.network.publish:
        found["network.allow"] = none("no port can be published from the distribution")
    if perimeter.sockets:
        found["network.sockets"] = none("a Windows socket cannot be reached from Linux")
    if perimeter.devices:
        found["process.devices"] = none("devices cannot be granted from Windows")
    if perimeter.display != "none":
        found["ui.display"] = none("there is no display; run Cerco in the distribution for one")
    return found


def _open_by_other_spellings(
    perimeter: Perimeter, inner: Sequence[Rule], disk: Disk
) -> dict[str, Coverage]:
    """`inner` has the rules within granted Windows folders, where a mount covers one spelling."""

    def is_exposed(rule: Rule) -> bool:
        # A read-only name that does not exist is the guard's, which looks it up as Windows does.
        return not rule.is_readable or (
            lies_in_write(rule.path, perimeter.rules) and disk.entry(rule.path).exists
        )

    found = {}
    for names, row, judge in (
        (("protected", "policy", "code"), "protected", none),
        (("files.read",), "files.read", none),
        (("credentials", "state"), "credentials", partial),
        (("policy.outside",), "files.write", partial),
        (("files.deny", CEILING), "files.deny", none),
        (("files.globs",), "files.globs", none),
        ((DENY_EXEC,), DENY_EXEC, partial),
    ):
        if exposed := [rule for rule in inner if rule.name in names and is_exposed(rule)]:
            where = f"{first_of(perimeter, exposed)} is in a granted Windows folder"
            found[row] = judge(f"{where}, and {_OTHER_SPELLING}")
    return found


BACKEND = Backend(examine, compile_plan, guest_python="/usr/bin/python3", unconfined=unconfined)
