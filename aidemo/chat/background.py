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
        self.loop = asyncio.get_running_loop()
        self.tool: Future[Any] = Future()

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        work = self.thread.submit(copy_context().run, function, *arguments)
        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            self.cancelled.set()
            self.tool.cancel()
            await asyncio.to_thread(wait, [work], PATIENCE_S)
            raise


def result_of(coroutine: Any, background: Background | None) -> Any:
    """Wait for an async tool. Under asyncio it runs on the caller's loop, with its connections."""
    if background is None:  # on another thread, because a notebook's own has a running loop
        return ThreadPoolExecutor(1).submit(asyncio.run, coroutine).result()
    background.tool = asyncio.run_coroutine_threadsafe(coroutine, background.loop)
    if background.cancelled.is_set():  # in the moment before `tool` was set
        background.tool.cancel()
    return background.tool.result()
