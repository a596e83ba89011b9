"""Cuts a perimeter down to the ceiling, with a warning for each grant that is cut.

`process` and `desktop` apply the ceiling to their own keys as they resolve them.
"""

from collections.abc import Sequence

from cerco.core.host.disk import Disk
from cerco.core.host.folders import Host
from cerco.core.host.text import native, printable, quoted
from cerco.core.policy.ceiling import Ceiling, cut_warning, reason_for_limit
from cerco.core.policy.environment import environment
from cerco.core.policy.loader import ceiling_files
from cerco.core.policy.loader.ceiling import CeilingFile
from cerco.core.policy.loader.git import GitLayout
from cerco.core.policy.perimeter import Perimeter
from cerco.core.policy.rules import SOCKETS
from cerco.core.policy.settings import Settings, Source
from cerco.errors import PolicyError


def apply_ceiling(
    perimeter: Perimeter,
    file: CeilingFile,
    sources: Sequence[Source],
    as_written: Perimeter,
    layout: GitLayout,
    host: Host,
    disk: Disk,
) -> Perimeter:
    """In permissive mode, `as_written` is the perimeter that the policy would give otherwise."""
    own = ceiling_files.resolve_own(file, as_written, layout, host, disk)
    sockets = frozenset(rule.path for rule in own.rules if rule.name == SOCKETS)
    ceiling = Ceiling(
        file.source.label,
        ceiling_files.ceiling_table(file, own, perimeter, layout, host, disk),
        sockets if "network" in file.named else None,
        file.source.settings.timeout,
        file.source.settings.limits,
    )
    perimeter = perimeter._replace(
        ceiling=ceiling, forbidden=file.forbidden, sources=(*perimeter.sources, ceiling.file)
    )
    perimeter = ceiling_files.intersect(perimeter, ceiling, own, disk)
    rule = perimeter.rules.governing(perimeter.workspace)
    if not rule.is_readable:
        raise PolicyError(
            f"{printable(perimeter.workspace)} cannot be a workspace: "
            f"{printable(reason_for_limit(rule))}. Choose another, or ask your administrator."
        )
    if not file.named.isdisjoint(("network", "credentials")):
        from cerco.core.policy.loader.ceiling_network import cut_network

        perimeter = cut_network(perimeter, file, sources, as_written, host, disk)
    if "env" in file.named:
        perimeter = _cut_env(perimeter, file.source, sources, host)
    perimeter = _cut_timeout(perimeter, ceiling)
    return perimeter._replace(warnings=tuple(dict.fromkeys(map(printable, perimeter.warnings))))


def _cut_env(
    perimeter: Perimeter, ceiling: Source, sources: Sequence[Source], host: Host
) -> Perimeter:
    """What the presets pass is not cut: no toolchain works without it."""

    def passed(settings: Settings) -> set[str]:
        only_pass = [Settings(env_pass=settings.env_pass)]
        return set(environment(perimeter.presets, only_pass, perimeter.env, host.folders.home))

    allowed = passed(ceiling.settings) | {
        name
        for name, value in ceiling.settings.env_set.items()
        if perimeter.env.get(name) == native(value)
    }
    env, warnings = dict(perimeter.env), list(perimeter.warnings)
    for source in sources:
        grants = [("env.set", name, {native(name)}) for name in source.settings.env_set]
        grants += [
            ("env.pass", name, passed(Settings(env_pass=[name])))
            for name in source.settings.env_pass
        ]
        for key, written, names in grants:
            if cut := sorted((names - allowed) & perimeter.env.keys()):
                env = {name: value for name, value in env.items() if name not in cut}
                outcome = f"the command does not get {', '.join(cut)}"
                grant = f"{key} {quoted(written)} ({source.label})"
                warnings.append(cut_warning(grant, ceiling.label, outcome))
    return perimeter._replace(env=env, warnings=tuple(warnings))


def _cut_timeout(perimeter: Perimeter, ceiling: Ceiling) -> Perimeter:
    asked, most = perimeter.timeout, ceiling.timeout
    if most is None or (asked is not None and asked <= most):
        return perimeter
    if asked is not None:
        warning = cut_warning(f"a timeout of {asked:g} s", ceiling.file, f"it is {most:g} s")
        perimeter = perimeter.with_warnings([warning])
    return perimeter._replace(timeout=most)
