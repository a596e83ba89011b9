"""uvicorn's HTTP connection, with a deadline for the part that it does not time."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_SECONDS: float = 10


class TimedConnection(H11Protocol):
    """uvicorn's only timer runs between requests, and any byte stops it.

    So a stranger could fill every place with connections that send nothing, half a request's head,
    or the rest of a body that has been refused.
    """

    _cutoff: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_cutoff()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:
            self._stop_cutoff()
        else:
            self._start_cutoff()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_cutoff()
        super().connection_lost(exc)

    def _start_cutoff(self) -> None:
        self._cutoff = self._cutoff or self.loop.call_later(HEAD_SECONDS, self.transport.abort)

    def _stop_cutoff(self) -> None:
        if self._cutoff:
            self._cutoff.cancel()
        self._cutoff = None
