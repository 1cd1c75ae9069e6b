"""The threads on which a model works, and the queue for them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from castiron._server.errors import ApiError

T = TypeVar("T")


class Slots:
    """`count` works run at once. Up to `queue` more requests wait, in their order of arrival."""

    def __init__(self, count: int, queue: int) -> None:
        self._threads = ThreadPoolExecutor(count, "castiron-slot")
        self._free, self._room = asyncio.Semaphore(count), count + queue
        self.admitted = 0  # requests that run or wait

    @contextlib.contextmanager
    def admit(self) -> Iterator["Ticket"]:
        if self.admitted >= self._room:
            raise ApiError(429, "the model's queue is full. Try again soon", code="queue_full")
        self.admitted += 1
        try:
            with contextlib.closing(Ticket(self)) as ticket:
                yield ticket
        finally:
            self.admitted -= 1

    async def start(self, work: Iterable[Any], ticket: "Ticket") -> None:
        """It waits here, and not in the executor, which would keep the work of one who left."""
        await self._free.acquire()
        future = asyncio.get_running_loop().run_in_executor(self._threads, ticket.drain, work)
        future.add_done_callback(lambda _: self._free.release())


class _End(NamedTuple):
    error: Exception | None


class Ticket:
    """A request's place. Once it is closed, none of its works starts or takes another step."""

    def __init__(self, slots: Slots) -> None:
        self._slots, self._loop = slots, asyncio.get_running_loop()
        self._made: asyncio.Queue[Any] = asyncio.Queue()
        self._starter: asyncio.Task[None] | None = None
        self._is_closed = False

    async def run(self, works: Sequence[Iterable[T]]) -> AsyncIterator[T]:
        """Goes through each of them in a slot, and gives their items as they come."""

        async def start_all() -> None:
            for work in works:
                await self._slots.start(work, self)

        self._starter = asyncio.create_task(start_all())
        for _ in works:
            while not isinstance(item := await self._made.get(), _End):
                yield item
                await asyncio.sleep(0)  # or a backlog would all be sent to a client that has left
            if item.error:
                raise item.error

    def drain(self, work: Iterable[Any]) -> None:
        """It runs on a slot's thread."""
        try:
            for item in work:
                if not self._hand_over(item):
                    return
        except Exception as error:
            self._hand_over(_End(error))
        else:
            self._hand_over(_End(None))

    def close(self) -> None:
        self._is_closed = True
        if self._starter:
            self._starter.cancel()

    def _hand_over(self, item: object) -> bool:
        if not self._is_closed:
            self._loop.call_soon_threadsafe(self._made.put_nowait, item)
        return not self._is_closed
