"""Sweeping and repairing until the disk matches the baseline, and saying what was done."""

from collections.abc import Callable

from cerco.core.denials import Denial
from cerco.core.host.paths import abbreviate
from cerco.core.host.text import shell_word
from cerco.core.linux.guard.baseline import Baseline
from cerco.core.linux.guard.repair import repair
from cerco.core.linux.guard.sweep import Difference, Sweep
from cerco.errors import CercoError

# One repair can uncover another, as when a link stood where a folder is to be restored.
_MOST_PASSES = 5


def put_right(
    baseline: Baseline,
    store: int | None,
    quarantine: str,
    *,
    is_final: bool,
    is_hosts: Callable[[Difference], bool],
    hold_still: Callable[[], None] | None = None,
) -> tuple[list[Denial], Sweep]:
    """`is_hosts` picks the changes that a person made, which are left as they are.

    `hold_still` is called before the first repair, which would otherwise race with a git command.
    """
    denials: dict[str, Denial] = {}
    for _ in range(_MOST_PASSES):
        sweep = Sweep(baseline, store, is_final=is_final)
        try:
            differences = [each for each in sweep.differences() if not is_hosts(each)]
        except CercoError as error:
            denials[""] = protection_denial(baseline.workspace, "protected", False, str(error))
            break
        if not differences:
            break
        if hold_still:
            hold_still()
            hold_still = None
            continue
        for difference in differences:
            path = difference.path
            try:
                kept = repair(difference, quarantine, store)
            except FileNotFoundError:
                continue
            except OSError as error:
                if difference.remedy == "discard" and isinstance(error, PermissionError):
                    continue  # another user's, so not the agent's either
                advice = f"it could not be undone ({error.strerror}); check it before you use it"
                denials[path] = protection_denial(path, difference.expected.rule, False, advice)
                continue
            is_news = kept or path not in denials or not denials[path].blocked
            if difference.remedy != "discard" and is_news:
                advice = _advice(difference, kept, baseline.workspace)
                denials[path] = protection_denial(path, difference.expected.rule, True, advice)
    return list(denials.values()), sweep


def protection_denial(path: str, rule: str, is_undone: bool, advice: str) -> Denial:
    return Denial("file", "write", path, rule, is_undone, 1, None, advice)


def _advice(difference: Difference, kept: str | None, workspace: str) -> str:
    path = shell_word(abbreviate(difference.path, workspace, "/"))
    is_own = difference.expected.rule.startswith("files.")
    fix = "remove that rule" if is_own else f"--write {path}"
    return f"{fix} (the changed version is kept as {kept})" if kept else fix
