"""Hangs provoked in real trainers on gloo and in real engines, each of which must get the right name."""

import os
import signal
from dataclasses import replace

import psutil
import pytest

from relax.runtime.monitor import trainer_stalled
from relax.stacks import probe, report
from relax.stacks.collectives import pending
from relax.stacks.culprit import judge
from tests.logs.helpers import diagnose
from tests.stacks.parts import NODE, Parts, has_reached, line_of, train

OTHERS = {0: "ranks 1 and 2", 1: "ranks 0 and 2", 2: "ranks 0 and 1"}
# What follows the loss: FSDP gathers a layer for the backward pass, and Megatron adds up the gradients.
NEXT_COLLECTIVE = {"torch": "all-gather", "megatron": "all-reduce"}


@pytest.fixture
def parts():
    with Parts() as parts:
        yield parts


def three_ranks(parts, model, fault, backend="torch"):
    return parts.ranks(3, train, model, fault, {"train_backend": backend, "rollout_batch_size": 3})


def verdict_on(processes, culprit):
    """It must be the same for a live job as after a time limit, and be what triage reports."""
    live, overdue = judge(processes, overdue=False), judge(processes, overdue=True)
    assert live == overdue and [process.name for process in live.culprits] == [culprit]
    line = f"relax: error: {trainer_stalled(9, 'train')} {report.explain_stall(processes)}"
    diagnosis = diagnose(f"{report.as_text(processes)}\n{line}\n")
    assert (diagnosis.cause, diagnosis.line) == ("stalled", line)
    return live.summary


@pytest.mark.parametrize(("backend", "rank"), [("torch", 2), ("megatron", 0)])
def test_a_rank_stuck_in_python(parts, tiny_model, backend, rank):
    processes = three_ranks(parts, tiny_model, f"wait_for_lock {rank}", backend).watch(has_reached("wait_for_lock", 2))
    assert verdict_on(processes, f"rank {rank}") == (
        f"rank {rank} is in `wait_for_lock` (stuck.py:{line_of('lock.acquire')}), while {OTHERS[rank]} wait in "
        f"{NEXT_COLLECTIVE[backend]}. Rank {rank} is pid {parts.pids[f'rank {rank}']} on {NODE}."
    )
    assert report.as_text(processes).count("learner.py") == 2  # The two stacks that are alike are given once.


def test_a_rank_that_spins_in_a_loop_is_stuck_although_it_is_busy(parts, tiny_model):
    processes = three_ranks(parts, tiny_model, "spin 1").watch(has_reached("spin", 2))
    assert verdict_on(processes, "rank 1").startswith("rank 1 is in `spin` (stuck.py:")


def test_a_rank_stuck_in_c_with_the_gil_held(parts, tiny_model, monkeypatch):
    expected = (
        f"rank 1 is in `lock_twice` (stuck.py:{line_of('libc.pthread_mutex_lock')}), in a native call that holds the "
        "GIL, while ranks 0 and 2 wait in all-gather."
    )
    three_ranks(parts, tiny_model, "hold_the_gil 1")
    processes = parts.watch(has_reached("hold_the_gil", 2))
    assert verdict_on(processes, "rank 1").startswith(expected)
    assert [process.source for process in processes] == ["itself", "py-spy" if may_trace(parts) else "signal", "itself"]

    monkeypatch.setattr(probe.shutil, "which", lambda *_, **__: None)
    processes = parts.watch(has_reached("hold_the_gil", 2))
    assert verdict_on(processes, "rank 1").startswith(expected) and processes[1].source == "signal"


def may_trace(parts):
    """Reading another process's memory takes the same right that py-spy needs."""
    try:
        os.close(os.open(f"/proc/{parts.pids['rank 1']}/mem", os.O_RDONLY))
    except PermissionError:
        return False
    return True


@pytest.mark.parametrize(
    ("backend", "rank", "why"),
    [
        ("torch", 0, "on rank 0, and all-reduce of Float [3] on ranks 1 and 2."),
        ("megatron", 1, "rank 1 never began number"),  # Its next collective is in another group.
    ],
)
def test_a_skipped_collective(parts, tiny_model, backend, rank, why):
    processes = three_ranks(parts, tiny_model, f"skip_a_collective {rank}", backend).watch(has_reached("loss", 3))
    summary = verdict_on(processes, f"rank {rank}")
    assert summary.startswith(f"rank {rank} waits in {NEXT_COLLECTIVE[backend]} from ")
    assert f"while {OTHERS[rank]} wait in all-reduce from `loss` (stuck.py:{line_of('dist.all_reduce')})." in summary
    assert why in summary.partition("The collectives do not match: ")[2]


def test_ranks_that_train_are_not_blamed_until_one_is_frozen_or_gone(parts, tiny_model):
    three_ranks(parts, tiny_model, "wait_for_lock 9")
    processes = parts.watch(lambda processes: all(process.moved for process in processes))
    live = judge(processes, overdue=False)
    assert live.culprits == [] and live.summary.endswith("the job is at work.")
    overdue = judge(processes, overdue=True)
    assert overdue.culprits == [] and "may only be slow" in overdue.summary

    os.kill(parts.pids["rank 0"], signal.SIGSTOP)
    processes = parts.watch(lambda processes: processes[0].stopped and all(map(pending, processes[1:])))
    assert judge(processes, overdue=False).summary.startswith("rank 0 is stopped by a signal")
    still = [replace(process, moved=False) for process in processes[1:]]
    assert judge(still, overdue=True).summary.startswith("rank 0 could not be found, while rank")


def test_a_frozen_engine_is_named_and_left_as_it_is(parts, tiny_model):
    parts.engines(3, tiny_model)
    assert judge(parts.watch(lambda processes: all(p.moved for p in processes)), overdue=False).culprits == []
    frozen = psutil.Process(parts.pids["engine 1"])
    frozen.suspend()
    summary = verdict_on(parts.watch(lambda processes: processes[1].stopped), "engine 1")
    assert summary.startswith("engine 1 is stopped by a signal")
    assert summary.endswith(f"Engine 1 is pid {frozen.pid} on {NODE}.")
    assert frozen.status() == psutil.STATUS_STOPPED
    frozen.resume()
    assert len(parts.watch(lambda processes: all(process.moved for process in processes))) == 3


def test_another_runs_processes_are_not_seen(parts, tiny_model):
    with Parts() as other:
        other.engines(1, tiny_model).watch()
        assert [process.pid for process in parts.engines(1, tiny_model).watch()] == [parts.pids["engine 0"]]
