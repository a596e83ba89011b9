"""`box.files` for asyncio. Each call waits in a thread."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from cerco.api.call import Word
from cerco.api.files import Content, FileInfo, Files
from cerco.api.threads import in_thread

Value = TypeVar("Value")
_CLEARING_UP_SECONDS = 2
_Names = list[str]  # within `AsyncFiles`, `list` is a method


class AsyncFiles:
    """See `Files`. A call that is cancelled may still take effect."""

    def __init__(self, files: Callable[[], Awaitable[Files]]) -> None:
        self._files = files

    def as_account(self, account: str | int | None) -> "AsyncFiles":
        async def files() -> Files:
            return (await self._files()).as_account(account)

        return AsyncFiles(files)

    async def _call(self, work: Callable[[Files], Value]) -> Value:
        files = await self._files()
        return await asyncio.wrap_future(in_thread(lambda: work(files)))

    async def read(self, path: Word, *, offset: int = 0, limit: int | None = None) -> bytes:
        return await self._call(lambda files: files.read(path, offset=offset, limit=limit))

    async def stream(
        self, path: Word, *, offset: int = 0, limit: int | None = None
    ) -> AsyncIterator[bytes]:
        chunks = (await self._files()).stream(path, offset=offset, limit=limit)
        reading = in_thread(lambda: next(chunks, b""))
        try:
            while chunk := await asyncio.wrap_future(reading):
                yield chunk
                reading = in_thread(lambda: next(chunks, b""))
        finally:
            # A generator cannot be closed while a thread is in it.
            reading.add_done_callback(lambda _: in_thread(chunks.close))

    async def write(self, path: Word, content: Content | AsyncIterable[bytes]) -> None:
        if not isinstance(content, AsyncIterable):
            await self._call(lambda files: files.write(path, content))
            return
        files, loop, source = await self._files(), asyncio.get_running_loop(), aiter(content)
        given_up = loop.create_future()

        async def next_chunk() -> bytes | None:
            if not given_up.done():
                coming = asyncio.ensure_future(anext(source, None))
                await asyncio.wait((coming, given_up), return_when=asyncio.FIRST_COMPLETED)
                if not given_up.done():
                    return coming.result()
                coming.cancel()
            raise asyncio.CancelledError  # which leaves the old file

        def chunks() -> Iterator[bytes]:
            return iter(lambda: asyncio.run_coroutine_threadsafe(next_chunk(), loop).result(), None)

        writing = asyncio.wrap_future(in_thread(lambda: files.write(path, chunks())))
        writing.add_done_callback(lambda _: writing.exception())  # or asyncio would log it
        try:
            await asyncio.shield(writing)
        finally:
            given_up.set_result(None)
            # The sandbox may be closed next, and the worker must have removed its draft by then.
            await asyncio.wait([writing], timeout=_CLEARING_UP_SECONDS)

    async def stat(self, path: Word, *, follow_symlinks: bool = True) -> FileInfo:
        return await self._call(lambda files: files.stat(path, follow_symlinks=follow_symlinks))

    async def exists(self, path: Word) -> bool:
        return await self._call(lambda files: files.exists(path))

    async def list(self, path: Word = ".") -> Sequence[FileInfo]:
        return await self._call(lambda files: files.list(path))

    async def realpath(self, path: Word) -> str:
        return await self._call(lambda files: files.realpath(path))

    async def mkdir(self, path: Word) -> None:
        await self._call(lambda files: files.mkdir(path))

    async def remove(self, path: Word, *, recursive: bool = False) -> None:
        await self._call(lambda files: files.remove(path, recursive=recursive))

    async def rename(self, path: Word, to: Word) -> None:
        await self._call(lambda files: files.rename(path, to))

    async def upload(self, source: Word, path: Word) -> None:
        await self._call(lambda files: files.upload(source, path))

    async def download(
        self, path: Word, destination: Word, *, max_size: int | None = None
    ) -> _Names:
        return await self._call(lambda files: files.download(path, destination, max_size=max_size))
