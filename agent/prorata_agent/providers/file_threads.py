"""File work that may never return, as on a dead network filesystem."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from prorata_core.errors import StorageError

T = TypeVar("T")


class FileThreads:
    """Runs a bounded number of calls at a time, each on a thread that nobody ever joins.

    An executor would not do: stuck calls would use up the threads that the rest of the agent
    needs, and keep the process from exiting.
    """

    def __init__(self, most: int) -> None:
        self._room = asyncio.Semaphore(most)

    async def run(self, work: Callable[[], T]) -> T:
        """The caller may give up; the call then keeps its place until it does return."""
        await self._room.acquire()
        loop = asyncio.get_running_loop()
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def call() -> None:
            try:
                outcome.set_result(work())
            except OSError as error:
                outcome.set_exception(StorageError(str(error)))
            except Exception as error:
                outcome.set_exception(error)
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(self._room.release)

        threading.Thread(target=call, name="prorata-files", daemon=True).start()
        return await asyncio.wrap_future(outcome)
