"""The jobs that hold one sandbox's processes.

Each command has its own, so that it can be ended alone. Windows documents that jobs nest only if
neither has UI limits. So with those, no job spans the sandbox, and each command's has the limits.
"""

from collections.abc import Mapping

from cerco.backends.windows.win32.jobs import JobObject


class JobSet:
    def __init__(self, limits: Mapping[str, float], ui_limits: int) -> None:
        self._limits, self._ui_limits = limits, ui_limits
        self._whole = None if ui_limits else JobObject.limited(limits)
        #: Each process is in exactly one of these.
        self.outermost = [self._whole] if self._whole else []

    def add(self) -> tuple[JobObject, list[int]]:
        """A command's job, which the caller closes, and those to start it in, outermost first."""
        if self._whole:
            job = JobObject()
            return job, [self._whole.handle, job.handle]
        for empty in [each for each in self.outermost if not each.count()]:
            self.outermost.remove(empty)
            empty.close()
        job = JobObject.limited(self._limits, self._ui_limits)
        self.outermost.append(job.copy())  # for what the command leaves in the background
        return job, [job.handle]

    def count(self) -> int:
        return sum(job.count() for job in self.outermost)

    def limit_hit(self) -> str | None:
        return self._whole.limit_hit() if self._whole else None

    def close(self) -> None:
        while self.outermost:
            self.outermost.pop().close()
