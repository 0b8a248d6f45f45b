from pathlib import Path

from relax.logs.triage import triage

CORPUS = Path(__file__).parent / "corpus"
NOISE = "(Engine pid=3) [2026-01-01 10:00:00 TP0] Decode batch, #running-req: 4, cuda graph: True, #queue-req: 0\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
TIMEOUT = (
    "(Trainer pid=2) [rank1]:[E101 10:10:00.1 ProcessGroupNCCL.cpp:632] [Rank 1] "
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n"
)
DRIVER_DIES = """\
Traceback (most recent call last):
  File "/job/train.py", line 9, in <module>
    main()
ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.
"""


def by(actor, text):
    return "".join(f"\x1b[36m({actor})\x1b[0m {line}\n" for line in text.splitlines())


def traceback(message, file="/job/framework/worker.py", function="run", code="result = work(batch)"):
    return f'Traceback (most recent call last):\n  File "{file}", line 7, in {function}\n    {code}\n{message}\n'


def steps(*numbers):
    return "".join(f"(Trainer pid=1) step {n}: {{'train/loss': 0.1, 'train/grad_norm': 0.5}}\n" for n in numbers)


def diagnose(*parts):
    return triage(["".join(parts).encode()])
