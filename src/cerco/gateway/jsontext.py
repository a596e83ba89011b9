"""JSON from outside, with bounded nesting, and one spelling for each value."""

from typing import Any

import msgspec

DEEPEST = 32
MOST_VALUES = 10_000  # a schema takes microseconds for each, and every session waits meanwhile
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"


def parse(text: bytes | str, *, any_number: bool = False) -> Any:
    """Raises ValueError, also for NaN and for broken characters."""
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    level, count = [value], 0
    for _ in range(DEEPEST + 1):
        count += len(level)
        if count > MOST_VALUES and not any_number:
            raise ValueError(f"it holds more than {MOST_VALUES:,} values")
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return value
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
    raise ValueError(_TOO_DEEP)


def canonical(value: Any) -> str:
    return msgspec.json.encode(value, order="sorted").decode()


def with_whole_numbers(value: Any) -> Any:
    """Turns 20.0 into 20. A model writes either as it pleases, and a repeat must be noticed."""
    if isinstance(value, dict):
        return {name: with_whole_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [with_whole_numbers(each) for each in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def parse_own(text: str) -> Any:
    """Parses what `canonical` wrote, with no limits, since it may wrap a value that is at one."""
    return msgspec.json.decode(text)
