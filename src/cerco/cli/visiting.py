"""Carrying out `cerco exec`, once its arguments are known."""

import os
import sys
from collections.abc import Mapping

from cerco.api.attached import run_attached
from cerco.api.named.registry import outside_host
from cerco.api.named.stage import NamedStage
from cerco.cli.outcome import conclude, report_path

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def visit(
    name: str,
    command: list[str],
    timeout: float | None = None,
    report_name: str | None = None,
    cwd: str = "",
    env: Mapping[str, str] = {},
) -> int:
    host, argv = outside_host(), [os.fsencode(word) for word in command]
    report = report_path(report_name)
    variables = {os.fsencode(key): os.fsencode(value) for key, value in env.items()}
    has_terminal = any(map(os.isatty, range(3)))
    stage = NamedStage(host, name, argv, terminal=has_terminal, cwd=cwd, env=variables)
    facts = stage.facts
    if timeout:
        stage.timeout = min(timeout, facts.ceilings_limits.get("timeout", timeout))
        facts = facts._replace(limits={**facts.limits, "timeout": stage.timeout})
    return conclude(run_attached(stage), facts, report)
