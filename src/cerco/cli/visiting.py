"""Carrying out `cerco exec`, once its arguments are known."""

import os
import sys

from cerco.cli.outcome import conclude, report_path
from cerco.named.registry import outside_host
from cerco.named.stage import NamedStage
from cerco.sandbox.attached import run_attached

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def visit(
    name: str, command: list[str], timeout: float | None = None, report_name: str | None = None
) -> int:
    host, argv = outside_host(), [os.fsencode(word) for word in command]
    report = report_path(report_name)
    stage = NamedStage(host, name, argv, terminal=any(map(os.isatty, range(3))))
    facts = stage.facts
    if timeout:
        stage.timeout = min(timeout, facts.ceilings_limits.get("timeout", timeout))
        facts = facts._replace(limits={**facts.limits, "timeout": stage.timeout})
    return conclude(run_attached(stage), facts, report)
