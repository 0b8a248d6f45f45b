"""Waiting on several things at once, in the background, and with deadlines."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def start_thread(function: Callable[[], T]) -> Future[T]:
    """On a daemon thread, so that a call that hangs cannot keep the process alive."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def in_background(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for the function to return."""
    return await asyncio.wrap_future(start_thread(partial(function, *arguments)))


async def race(interruption: Awaitable[Any], work: Awaitable[T]) -> T:
    """The result or the error of whichever ends first, and of `work` if both have. The other is cancelled."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(interruption)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return (tasks[0] if tasks[0].done() else tasks[1]).result()
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    """Cancels tasks, and lets them clean up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first failure as it is, and not in an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@contextlib.contextmanager
def outside_event_loop() -> Iterator[None]:
    """Hides this thread's running loop, such as a notebook's, so that blocking code may run a loop of its own."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)


async def best_effort(call: Awaitable[Any], seconds: float) -> None:
    """Ignores errors and a time-out, since the process that is called may have exited."""
    with contextlib.suppress(Exception):
        await asyncio.wait_for(call, seconds)


async def call_user_fn(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A user's function, async or not. A plain one gets a thread, since it may block or run a loop of its own."""
    call = partial(function, *arguments, **keywords)
    try:
        result = call() if inspect.iscoroutinefunction(function) else await in_background(call)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as stop:
        raise RuntimeError(f"it called sys.exit({stop.code!r})") from stop
