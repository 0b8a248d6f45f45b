"""The program that watches a controller's event loop: `python -m relax.stacks.watchdog KEY SECONDS kill|spare`.

It is a process, since no thread runs while a stuck call holds the GIL. Each line on its input is a sign of life, and
is also how a message should begin if no other follows. It then writes the whole message, and signals its parent.
"""

import os
import select
import signal
import sys

# A parent that has not reacted to the signal by then is inside a call that never returns to Python.
GRACE_SECONDS = 10
# After a time limit has passed, a short watch is enough to tell what still moves.
WATCH_SECONDS = 2


def tick_of(seconds: float) -> float:
    return min(1.0, seconds / 4)


def _has_news(seconds: float) -> bool:
    return bool(select.select([0], [], [], seconds)[0])


def _interrupt(parent: int, key: str, opening: str, may_kill: bool) -> bool:
    """Returns False if the parent is only paused, or has gone on meanwhile."""
    from relax.process import log_to_stderr  # Only now, so that a healthy run does not pay for these.
    from relax.stacks.frames import in_debugger
    from relax.stacks.probe import watch_this_node
    from relax.stacks.report import explain_stall, logger

    processes = watch_this_node([key], os.uname().nodename, WATCH_SECONDS)
    own = [process for process in processes if process.pid == parent]
    if _has_news(0) or os.getppid() != parent or any(process.stopped or in_debugger(process) for process in own):
        return False
    log_to_stderr()
    message = f"{opening} {explain_stall(processes, own)}"
    print(message, flush=True)
    os.kill(parent, signal.SIGRTMIN)
    if not _has_news(GRACE_SECONDS) and os.getppid() == parent:
        ending = "so the process is killed" if may_kill else f"so end it with `kill -9 {parent}`"
        logger.error("relax: error: %s That call cannot be interrupted, %s.", message, ending)
        if may_kill:
            os.kill(parent, signal.SIGKILL)
    return True


def main(key: str, seconds: float, may_kill: bool) -> None:
    parent, tick, opening, silence = os.getppid(), tick_of(seconds), "", 0.0
    while os.getppid() == parent:
        if _has_news(tick):
            if not (lines := os.read(0, 1 << 20).splitlines()):
                return
            opening, silence = lines[-1].decode(), 0.0
        # Counting ticks leaves out the time for which the machine or the container was suspended.
        elif (silence := silence + tick) > seconds + tick:
            silence = -float("inf") if _interrupt(parent, key, opening, may_kill) else 0.0


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3] == "kill")
