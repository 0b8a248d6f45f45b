"""Whole runs in one process that hang, and `relax stacks` on their directories."""

import json
import os
import signal

import psutil
import pytest

import relax
from relax.errors import RelaxError
from relax.record import Run
from tests import forked
from tests.logs.helpers import diagnose
from tests.runtime.jobs import Job
from tests.stacks.parts import STUCK, line_of

HANGS = f"--in-process --num-rollout 1 --policy-loss {STUCK}:loss"
IN_THE_LOCK = f"the process is in `wait_for_lock` (stuck.py:{line_of('lock.acquire')})"
STALLED = "the trainer stalled: it took over 5 s (--stall-timeout) to train. The stacks show that "


def with_fault(name):
    return os.environ | {"FAULT": f"{name} 0"}


@pytest.fixture
def small(tiny_model, tmp_path):
    sizes = {"num_rollout": 1, "rollout_batch_size": 2, "n_samples_per_prompt": 4, "rollout_max_response_len": 5}
    rows = [{"prompt": f"Say {n}:"} for n in range(2)]
    return sizes | {"hf_checkpoint": tiny_model, "prompt_data": rows, "run_dir": tmp_path, "stall_timeout": 5}


def letters(response):
    return sum(map(ord, response)) % 7


def test_a_stuck_loss_raises_in_the_callers_program_and_leaves_nothing_behind(small, monkeypatch):
    monkeypatch.setenv("FAULT", "wait_for_lock 0")
    before = set(psutil.Process().children()), signal.getsignal(signal.SIGRTMIN)
    with pytest.raises(RelaxError) as raised:
        relax.train(reward=letters, policy_loss=f"{STUCK}:loss", **small)
    assert str(raised.value).startswith(STALLED + IN_THE_LOCK)
    assert Run.open(small["run_dir"]).status == "failed"
    assert (set(psutil.Process().children()), signal.getsignal(signal.SIGRTMIN)) == before


def test_a_reward_that_never_returns_is_named(small):
    with pytest.raises(RelaxError, match=r"^the rollout stalled: .* the process waits in `never_rewards` \(stuck.py:"):
        relax.train(custom_rm_path=f"{STUCK}:never_rewards", **small)


def test_a_debuggers_prompt_is_no_stall(tiny_model, tmp_path):
    with Job(tiny_model, tmp_path, f"{HANGS} --stall-timeout 5").start(env=with_fault("debug")) as job:
        job.finish()
    assert len(job.steps()) == 1 and "stalled" not in job.log


def test_a_trainer_stuck_on_its_own_thread_does_not_keep_the_process(tiny_model, tmp_path):
    with Job(tiny_model, tmp_path, f"{HANGS} --stall-timeout 5 --max-staleness 1") as job:
        job.start(env=with_fault("wait_for_lock")).finish(status=1)
    assert diagnose(job.log).line.startswith(f"relax: error: {STALLED}{IN_THE_LOCK}")


def test_a_command_that_no_signal_can_interrupt_is_named_and_killed(tiny_model, tmp_path):
    with Job(tiny_model, tmp_path, f"{HANGS} --stall-timeout 5") as job:
        job.start(prefix=[], env=with_fault("hold_the_gil")).finish(status=-signal.SIGKILL)
    found = diagnose(job.log)
    assert found.cause == "stalled" and found.line.startswith(f"relax: error: {STALLED}the process is in `lock_twice`")


def test_stacks_names_the_culprit_of_a_live_run_and_ends_nothing(tiny_model, tmp_path):
    def stacks(*flags):
        return forked.relax("stacks", job.run_dir, "--seconds", 1, *flags)

    def files():
        return {path: path.read_bytes() for path in job.run_dir.glob("*.jsonl")}

    with Job(tiny_model, tmp_path, HANGS).start(env=with_fault("wait_for_lock")) as job:
        job.until(lambda: job.events("engine_started") and f"Culprit: {IN_THE_LOCK}" in stacks().stdout)
        before, text, everything, data = files(), stacks(), stacks("--all"), stacks("--json")
        assert job.process.poll() is None and files() == before
    assert (text.returncode, data.returncode) == (1, 1)
    assert text.stdout.splitlines()[-3] == f'  File "{STUCK}", line {line_of("lock.acquire")} in wait_for_lock'
    assert "record/writer.py" in everything.stdout and "record/writer.py" not in text.stdout
    (culprit,) = json.loads(data.stdout)["culprits"]
    assert culprit["pid"] == job.process.pid
    assert culprit["frame"] == {"function": "wait_for_lock", "file": str(STUCK), "line": line_of("lock.acquire")}
    ended = stacks()
    assert ended.returncode == 2 and "is not running" in ended.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["./no-such-run"], "no-such-run"),
        (["."], "run"),
        ([".", "--seconds", "nan"], "from 1 to 3600"),
        ([".", "--seconds", "0"], "from 1 to 3600"),
    ],
)
def test_bad_input(tmp_path, words, message):
    done = forked.relax("stacks", *words, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
