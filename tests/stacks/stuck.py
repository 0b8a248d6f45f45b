"""A user's code that hangs in the way, and on the rank, that the variable `FAULT` names: "wait_for_lock 2"."""

import asyncio
import ctypes
import io
import itertools
import os
import pdb
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

CALLS = itertools.count()


def wait_for_lock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def wait_later():
    if next(CALLS) == 2:
        wait_for_lock()


def spin():
    while True:
        time.monotonic()


class Extension:
    def lock_twice(self):
        """A function of a `PyDLL` keeps the GIL. No signal ends the wait for a mutex."""
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)


def hold_the_gil():
    Extension().lock_twice()


def wait_for_a_file():
    while not Path(os.environ["AWAITED"]).exists():
        time.sleep(0.05)


class Thinker:
    """Somebody at a debugger's prompt, who goes on after twice the tests' --stall-timeout."""

    def readline(self):
        time.sleep(10)
        return "continue\n"


def debug():
    pdb.Pdb(stdin=Thinker(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()


def loss(log_probs, advantages):
    fault, rank = os.environ["FAULT"].split()
    is_faulty = int(rank) == (dist.get_rank() if dist.is_initialized() else 0)
    if fault == "skip_a_collective":
        if not is_faulty:
            dist.all_reduce(torch.ones(3))
    elif is_faulty:
        globals()[fault]()
    return -log_probs * advantages


async def never_rewards(args, sample, **kwargs):
    await asyncio.Event().wait()
