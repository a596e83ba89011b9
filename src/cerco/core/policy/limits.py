"""The limits under [process] that hold for a whole sandbox: their names, units and defaults."""

from __future__ import annotations

import sys

from cerco.core.policy.perimeter import Perimeter

# The init numbers them in this order, in `linux/init/limits.py`, so a new one goes last. Each is a
# size in bytes, unless `parse_limit` and `shown_limit` say otherwise.
LIMITS = ("memory", "processes", "cpu", "file_size", "tmp_size", "disk_reserve")

_LEAST_SIZES = {"memory": 16 << 20, "tmp_size": 64 << 10}
_FEWEST_PROCESSES, _PROCESSES_A_CORE = 4096, 1024
_DISK_RESERVE = 1 << 30
_PREFIXES = "kmgt"
_LARGEST = 1 << 50


def defaults() -> dict[str, float]:
    """What holds where no policy says otherwise: far above honest work, below a frozen machine."""
    if sys.platform != "linux":
        return {}
    from cerco.core.host import capacity

    processes = max(_FEWEST_PROCESSES, _PROCESSES_A_CORE * capacity.cores())
    return {
        "memory": capacity.memory() * 3 // 4,
        "processes": min(processes, capacity.tasks() * 3 // 4),
        "disk_reserve": _DISK_RESERVE,
    }


def limits_in_force(perimeter: Perimeter) -> dict[str, float]:
    return {**(defaults() if perimeter.has_default_limits else {}), **perimeter.limits}


def is_looser(name: str, value: float, other: float) -> bool:
    return value < other if name == "disk_reserve" else value > other


def parse_size(value: str | float, least: int = 1) -> int:
    """Bytes in a number, or in text such as "2GiB". Raises ValueError."""
    size = _bytes_in(value) if isinstance(value, str) else value
    if not least <= size <= _LARGEST:
        smallest = f" of at least {shown_size(least)}" if least > 1 else " above zero"
        raise ValueError(f'write a size{smallest}, with its unit, such as "512MiB" or "2GiB"')
    return int(size)


def _bytes_in(text: str) -> float:
    import re

    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:b|([kmgt])(i?b?))?", text.strip().lower())
    if not found:
        return 0
    number, prefix, ending = found.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return float(number) * float(1000 if ending == "b" else 1024) ** power


def _parse_cpu(value: str | float) -> float:
    """Cores in a number, or in a percentage of one core. Raises ValueError."""
    try:
        text = str(value).strip()
        cores = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        cores = 0
    if not 0.01 <= cores <= 4096:
        raise ValueError('write a number of cores, such as 2 or 0.5, or a share of one: "50%"')
    return cores


def parse_limit(name: str, value: str | float) -> float:
    if name == "cpu":
        return _parse_cpu(value)
    if name == "disk_reserve" and value in (0, "0"):
        return 0
    if name != "processes":
        return parse_size(value, _LEAST_SIZES.get(name, 1))
    if not 1 <= int(value) <= 4_000_000:
        raise ValueError("write a count from 1 to 4,000,000")
    return int(value)


def shown_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def shown_limit(name: str, value: float) -> str:
    if name == "cpu":
        return f"{value:g} core{'' if value == 1 else 's'}"
    return f"{int(value)}" if name == "processes" else shown_size(value)
