"""A turn under asyncio: it runs on a thread of its own, so that the event loop stays free."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

PATIENCE_S = 0.4  # how long a cancelled task waits for what cannot be stopped, such as a tool


class Background:
    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.thread = ThreadPoolExecutor(1, "aidemo")
        self._loop = asyncio.get_running_loop()
        self._tool: Future[Any] = Future()

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        work = self.thread.submit(copy_context().run, function, *arguments)
        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            self.cancelled.set()
            self._tool.cancel()
            await asyncio.to_thread(wait, [work], PATIENCE_S)
            raise

    def result_of(self, coroutine: Any) -> Any:
        """An async tool runs on the caller's loop, where its connections are."""
        self._tool = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return self._tool.result()


def result_of(coroutine: Any) -> Any:
    """The same for a plain `ask`. A notebook's thread has a running loop, which cannot be used."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
