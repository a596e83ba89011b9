"""Carries out `cerco exec`. For a quick start, it loads neither argparse nor the session."""

import os
import sys
from collections.abc import Mapping

from cerco.api.attached import run_attached
from cerco.api.named.exec_client import ExecClient
from cerco.api.named.registry import outside_host
from cerco.cli.outcome import conclude, report_path

if sys.platform != "linux":
    raise ImportError("this module needs Linux")


def run_in_named_sandbox(
    name: str,
    command: list[str],
    timeout: float | None = None,
    report_name: str | None = None,
    cwd: str = "",
    env: Mapping[str, str] = {},
) -> int:
    host = outside_host()
    argv = [os.fsencode(word) for word in command]
    report = report_path(report_name)
    variables = {os.fsencode(key): os.fsencode(value) for key, value in env.items()}
    has_terminal = any(map(os.isatty, range(3)))
    target = ExecClient(host, name, argv, terminal=has_terminal, cwd=cwd, env=variables)
    facts = target.facts
    if timeout:
        target.timeout = min(timeout, facts.ceilings_limits.get("timeout", timeout))
        facts = facts._replace(limits={**facts.limits, "timeout": target.timeout})
    return conclude(run_attached(target), facts, report)
