"""Runs that lose parts, or are killed outright, and must end as if nothing had happened."""

import json
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest
import requests

from tests.forked import relax
from tests.logs.helpers import diagnose
from tests.runtime.jobs import BATCH, ROWS, Job, without_timings
from tests.stacks.parts import STUCK, line_of

pytestmark = pytest.mark.cluster

# Each kill costs a start-up. RELAX_TEST_KILLS=10 adds kills at random moments.
KILLS = int(os.environ.get("RELAX_TEST_KILLS", "2"))
STEPS = max(9, 3 * KILLS + 3)
# Everything that a resume must carry: the schedule, the reference, the adaptive KL, and several updates a step.
STATEFUL = (
    f"--num-rollout {STEPS} --global-batch-size 8 --lr-decay-style cosine --lr-warmup-iters 3 "
    "--use-kl-loss --kl-loss-coef 0.1 --kl-target 0.001 --kl-horizon 20"
)
# Loaded by every process of a run, it makes the trainer's first write of a checkpoint hang.
HANG = """
import sys, time

def hung_disk(event, arguments):
    if event == "open" and ".unfinished/model" in str(arguments[0]):
        time.sleep(1000)

sys.addaudithook(hung_disk)
"""


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    with Job(tiny_model, tmp_path_factory.mktemp("unbroken"), STATEFUL).start("--in-process") as job:
        return job.finish()


def kill_repeatedly(job, on_ray=None):
    """First when a checkpoint lies on an epoch's edge, then in the middle of a save, then at seeded moments.

    The start numbered `on_ray` is on Ray, and the others are in one process.
    """
    rng, edge = random.Random(0), ROWS // BATCH
    for kill in range(KILLS):
        starts = len(job.events("engine_started"))
        job.allow(edge * (kill + 1) + (2 if kill else 0)).start(*["--in-process"] * (kill != on_ray))
        job.until(lambda starts=starts: len(job.events("engine_started")) > starts)
        if kill == 0:
            job.until(lambda: (job.run_dir / "checkpoints" / f"step-{edge:06d}").exists())
        elif kill == 1:
            job.until(lambda: any((job.run_dir / "checkpoints").glob(".unfinished/model/config.json")), pause=0)
        else:
            lines = job.log.count("\nstep ")
            job.until(lambda lines=lines: job.log.count("\nstep ") > lines, pause=0.005)
            time.sleep(rng.uniform(0, 0.3))
        job.kill()
        assert not job.survivors()
    return job.start("--in-process").finish()


@pytest.mark.timeout(450 * KILLS)
def test_a_run_killed_again_and_again_ends_bit_identical(tiny_model, tmp_path, unbroken):
    with Job(tiny_model, tmp_path, f"{STATEFUL} --save-interval 1 --keep-checkpoints 99") as job:
        kill_repeatedly(job)
    assert job.weights() == unbroken.weights()
    assert without_timings(job.steps()) == without_timings(unbroken.steps())
    assert job.log.count("Resuming") == KILLS
    assert job.steps()[-1]["kl_scale"] > 1.5


@pytest.mark.timeout(450 * KILLS)
def test_an_asynchronous_run_killed_again_and_again_trains_each_prompt_once_an_epoch(tiny_model, tmp_path):
    flags = f"{STATEFUL} --save-interval 1 --keep-checkpoints 99 --max-staleness 2 --partial-rollout"
    with Job(tiny_model, tmp_path, flags) as job:
        kill_repeatedly(job, on_ray=1)
    samples = job.samples()
    assert sorted(sample["id"] for sample in samples) == list(range(STEPS * BATCH * 4))
    assert set(Counter((sample["group"] // ROWS, sample["row"]) for sample in samples).values()) == {4}
    assert max(sample["step"] - 1 - sample["weight_version"] for sample in samples) in (1, 2)
    assert [row["step"] for row in job.steps()] == list(range(1, STEPS + 1))


def replica(job, name):
    for process in job.descendants():
        try:
            if f":{name}" in " ".join(process.cmdline()) and "ServeReplica" in " ".join(process.cmdline()):
                return process.pid
        except psutil.NoSuchProcess:
            continue


def test_a_run_outlives_its_engine_its_router_and_its_trainer(tiny_model, tmp_path, unbroken):
    with Job(tiny_model, tmp_path, f"{STATEFUL} --save-interval 5 --engine-timeout 10").allow(1).start() as job:
        for step, number in ((1, signal.SIGKILL), (2, signal.SIGSTOP)):
            job.reach(step)
            engine = job.until(lambda step=step: job.events("engine_started")[step - 1 :])[0]
            job.signal(engine["pid"], number)
        job.reach(3)
        job.signal(replica(job, "Router"), signal.SIGKILL)
        job.reach(6)
        assert job.log.count("\nstep ") == 6  # None was lost or repeated.
        _, frozen = job.events("engine_lost")
        assert "The stacks show that engine 0 is stopped by a signal" in frozen["reason"]
        assert f"is pid {engine['pid']} on 127.0.0.1." in frozen["reason"]
        job.until(lambda: job.events("checkpoint"))
        job.signal(job.events("trainer_started")[-1]["pids"][0], signal.SIGKILL)
        job.finish()
    assert "restart 1 of 3, from" in job.log and "step-000005: trainer rank 0" in job.log
    assert job.weights() == unbroken.weights()
    assert [row["step"] for row in job.steps()] == list(range(1, STEPS + 1))
    assert not job.survivors()


def test_engines_come_freeze_in_mid_request_and_go_and_sigterm_saves(tiny_model, tmp_path):
    flags = "--num-rollout 99 --rollout-max-response-len 400 --lr 1e-5 --engine-timeout 10"
    with Job(tiny_model, tmp_path, flags).allow(1).start() as job:
        job.reach(1)
        assert relax("scale", job.run_dir, 2).returncode == 0
        actor = psutil.Process(job.until(lambda: job.events("engine_started")[1:])[0]["pid"])
        with open(actor.environ()["RAY_AUTH_TOKEN_PATH"]) as file:  # noqa: PTH123
            headers = {"Authorization": f"Bearer {file.read().strip()}"}
        route = job.events("routes")[0]["rollout"] + "/engines"

        def busy():
            return [e for e in requests.get(route, headers=headers, timeout=60).json()["engines"] if e["load"]]

        healthy = relax("stacks", job.run_dir, "--seconds", 2, "--json")
        names = {process["name"] for process in json.loads(healthy.stdout)["processes"]}
        assert healthy.returncode == 0, healthy.stdout
        assert names == {"the controller", "the controller's reward worker", "rank 0", "engine 0", "engine 1"}

        job.allow(2).until(lambda: len(busy()) == 2, pause=0)
        job.signal(actor.pid, signal.SIGSTOP)
        job.reach(3)
        assert job.steps()[2]["generation_time_s"] > 5  # The step waited, and its requests were sent again.
        job.until(lambda: job.events("engine_started")[2:])
        assert requests.post(route, json={"count": 1}, headers=headers, timeout=60).json() == {"requested": 1}
        job.until(lambda: job.events("engine_removed"))
        job.reach(5)
        job.descendants()
        job.process.terminate()
        assert job.process.wait(60) == 143, job.log
    assert [path.name for path in (job.run_dir / "checkpoints").iterdir()] == ["step-000005"]
    assert [event["slot"] for event in job.events("engine_lost")] == [1]
    assert max(row["logprob_gap_max"] for row in job.steps()) < 1e-3
    assert not job.survivors()
    assert relax("scale", job.run_dir, 2).returncode == 2


def test_a_stall_names_the_rank_that_the_others_wait_for(tiny_model, tmp_path):
    flags = f'--num-rollout 9 --resource {{"actor":[3,0],"rollout":[1,0]}} --policy-loss {STUCK}:loss'
    with Job(tiny_model, tmp_path, f"{flags} --stall-timeout 20 --max-restarts 0") as job:
        job.start(env=os.environ | {"FAULT": "wait_later 2"}).finish(status=1)
    found, pids = diagnose(job.log), job.events("trainer_started")[0]["pids"]
    assert found.cause == "stalled"
    assert found.line.startswith(
        "relax: error: the trainer stalled: it took over 20 s (--stall-timeout) to train. The stacks show that rank 2 "
        f"is in `wait_for_lock` (stuck.py:{line_of('lock.acquire')}), while ranks 0 and 1 wait in all-gather. "
        f"Rank 2 is pid {pids[2]} on 127.0.0.1."
    )
    assert job.steps()[1]["slowest_rank"] in range(3)
    assert not job.survivors()


def test_a_collective_that_times_out_names_the_rank_that_never_came(tiny_model, tmp_path):
    flags = f'--num-rollout 9 --resource {{"actor":[2,0],"rollout":[1,0]}} --policy-loss {STUCK}:loss'
    with Job(tiny_model, tmp_path, f"{flags} --distributed-timeout-minutes 1 --max-restarts 0") as job:
        job.start(env=os.environ | {"FAULT": "wait_later 1"}).finish(status=1)
    line = diagnose(job.log).line
    assert (
        f"rank 1 is in `wait_for_lock` (stuck.py:{line_of('lock.acquire')}), while rank 0 waits in all-gather" in line
    )
    assert not job.survivors()


def test_a_second_ctrl_c_does_not_wait_for_the_save(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANG)
    with Job(tiny_model, tmp_path, "--num-rollout 5").allow(1) as job:
        job.start(env=os.environ | {"PYTHONPATH": str(tmp_path)}).reach(1)
        job.descendants()
        os.killpg(job.process.pid, signal.SIGINT)
        job.until(lambda: (job.run_dir / "checkpoints" / ".unfinished").exists())
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.process.wait(120) == 130
    assert job.log.endswith("No checkpoint was kept, so the same command starts again.\n")
    assert "Traceback" not in job.log and not job.survivors()
