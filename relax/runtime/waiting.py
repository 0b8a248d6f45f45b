"""Waiting on other processes: in the background, with deadlines, and with a reason when it fails."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ray.exceptions import RayTaskError

from relax.errors import RelaxError

T = TypeVar("T")


class Lost(RelaxError):
    """A trainer rank is dead or stuck. The run can go on from its last checkpoint."""


async def in_background(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for the function to return."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def unless(interruption: Awaitable[Any], work: Awaitable[T]) -> T:
    """The result of `work`, unless `interruption`, which ends only by raising, does so first."""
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


async def all_of(*calls: Awaitable[Any]) -> list[Any]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def briefly(call: Awaitable[Any], seconds: float) -> None:
    """For a courtesy to a process that may be gone."""
    with contextlib.suppress(Exception):
        await asyncio.wait_for(call, seconds)


def explain(error: BaseException) -> str:
    """Our own message as it is; for anything else, its last line and then the remote traceback."""
    if not isinstance(error, RayTaskError):
        # Ray indents the ids of a dead actor, and follows the reason with a list of guesses.
        text = " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))
        return text.partition(" There are some potential root causes")[0].strip() or type(error).__name__
    if isinstance(error.cause, RelaxError):
        return str(error.cause)
    # Ray derives the error's class from its cause's, and for a native exception that loses the attribute.
    return f"{type(error.cause).__name__}: {error.cause}\n{getattr(error, 'traceback_str', '')}".rstrip()
