"""Writing the report of one run, as JSON or as a page."""

import json
import os
from collections.abc import Mapping, Sequence

from cerco.core.denials import Denial
from cerco.core.host import fs
from cerco.core.host.files import open_folder, replace_file
from cerco.core.host.folders import Host
from cerco.core.host.paths import name_of, parent_of
from cerco.core.host.text import printable
from cerco.errors import UsageError
from cerco.learn.origin import Origin, sealed

REPORT_VERSION = 1


def check_report_path(path: str) -> None:
    """Fails before the run, not after it. `path` has its folder resolved."""
    is_special = fs.path.exists(path) and not fs.path.isfile(path)
    if is_special or not fs.access(parent_of(path), os.W_OK | os.X_OK):
        raise UsageError(
            f"cannot write the report to {printable(path)}. "
            "Name a file in a folder that exists and that you can write."
        )


def write_report(
    path: str,
    *,
    run: str,
    backend: str,
    mode: str,
    exit_code: int,
    limit_hit: str | None,
    coverage: Mapping[str, Mapping[str, object]],
    observed: Sequence[str],
    denials: Sequence[Denial],
    origin: Origin,
    host: Host,
    cpu_time: float = 0,
    peak_memory: int = 0,
) -> None:
    report: dict[str, object] = {
        "version": REPORT_VERSION,
        "run": run,
        "backend": backend,
        "mode": mode,
        "exit_code": exit_code,
        "limit_hit": limit_hit,
        "cpu_time": round(cpu_time, 3),
        "peak_memory": peak_memory,
        "coverage": coverage,
        "observed": observed,
        "denials": [denial._asdict() for denial in denials],
    }
    if path.lower().endswith((".html", ".htm")):
        from cerco.learn.page import render

        content = render(report, coverage, observed, denials, origin, host.folders.home).encode()
    else:
        report["policy"] = sealed(origin, host)
        content = (json.dumps(report, indent=2) + "\n").encode()
    try:
        # The report may lie in the workspace, where the agent may have left links.
        with open_folder(parent_of(path)) as folder:
            replace_file(name_of(path), content, dir_fd=folder, mode=0o644)
    except OSError as error:
        raise UsageError(
            f"cannot write the report to {printable(path)} ({error.strerror})."
        ) from None
