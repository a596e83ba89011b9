"""The gateway's log: one JSON object on each line of stderr, with no secret in it."""

import contextlib
import json
import logging
import sys
from datetime import UTC, datetime

from cerco.gateway.config.current import CurrentConfig

NOTICE = logging.WARNING - 5  # no fault, and yet worth a line by default
logging.addLevelName(NOTICE, "NOTICE")


class _JsonLines(logging.Handler):
    def __init__(self, current: CurrentConfig) -> None:
        super().__init__()
        self._current = current

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = logging.Formatter().formatException(record.exc_info)
        # In ASCII, so that nobody's text can control a terminal or begin another line.
        line = json.dumps(self._current.secrets.redact(entry))
        with contextlib.suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)


def start_logging(current: CurrentConfig, *, has_requests: bool) -> None:
    """Libraries are heard only from warnings up, since below that they log URLs and bodies."""
    logging.getLogger().addHandler(_JsonLines(current))
    logging.getLogger("cerco.gateway").setLevel(logging.INFO if has_requests else NOTICE)
