"""What a conversion could not keep, and what else its user should know."""

from cerco.core.host.text import printable, quoted

_MOST_VALUES = 12


class Remarks:
    """Reasons by key. Values that share a key and a reason share a line."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, key: str, reason: str, value: str | None = None) -> None:
        values = self._values.setdefault((key, reason), {})
        if value is not None:
            values[value] = None

    def lines(self, *, whole: bool = True) -> list[str]:
        lines = []
        for (key, reason), values in self._values.items():
            shown = list(map(quoted, values))
            if not whole and len(shown) > _MOST_VALUES:
                shown[_MOST_VALUES:] = [f"and {len(shown) - _MOST_VALUES} more"]
            lines.append(printable(f"{key} {', '.join(shown)}".rstrip() + f": {reason}"))
        return lines


class Findings:
    def __init__(self) -> None:
        self.losses, self.notes = Remarks(), Remarks()

    def lose(self, key: str, reason: str, value: str | None = None) -> None:
        """A rule that the result does not keep. The caller leaves less access in its place."""
        self.losses.add(key, reason, value)

    def note(self, key: str, reason: str, value: str | None = None) -> None:
        self.notes.add(key, reason, value)
