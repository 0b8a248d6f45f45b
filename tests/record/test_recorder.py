import errno
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import yaml

from relax.cli.training import read_settings
from relax.config.flags import Parser
from relax.errors import RelaxError, UsageError
from relax.record import Recorder, Run


def rewards(path):
    return [(row["step"], row.get("reward_mean")) for row in Run.open(path).steps()]


def test_a_second_call_joins_the_row_and_keeps_its_time(tmp_path):
    with Recorder(tmp_path) as recorder:
        recorder.log_step(0, {"eval": {"math": {"pass@1": 0.1}}})
        recorder.log_step(np.int64(1), {"reward_mean": np.float32(0.5), "kl_positional": np.array([1, 2]), "lr": None})
        between = time.time()
        recorder.log_step(1, {"eval.math.pass@1": 0.2, "loss": math.nan})
    zero, one = Run.open(tmp_path).steps()
    assert zero.pop("timestamp") <= one.pop("timestamp") <= between
    assert math.isnan(one.pop("loss"))
    assert zero == {"step": 0, "eval.math.pass@1": 0.1}
    assert one == {"step": 1, "reward_mean": 0.5, "kl_positional": [1, 2], "eval.math.pass@1": 0.2}


def test_a_resume_withdraws_what_came_after_its_step(tmp_path):
    def attempt(resume_step, steps, mark, lr):
        with Recorder(tmp_path, {"lr": lr}, resume_step=resume_step) as recorder:
            for step in steps:
                recorder.log_step(step, {"reward_mean": mark, f"only_{mark}": 1})
                recorder.log_samples(step, [{"response": str(mark)}])
                recorder.log_event("checkpoint", step, mark=mark)

    attempt(None, range(1, 7), 1, lr=0.1)
    attempt(4, [5], 2, lr=0.1)
    attempt(2, [3], 3, lr=0.2)
    run, expected = Run.open(tmp_path), [(1, 1), (2, 1), (3, 3)]
    assert rewards(tmp_path) == expected
    assert list(zip(run.columns()["step"], run.columns()["reward_mean"], strict=True)) == expected
    assert "only_1" not in run.steps()[2] and "only_2" not in run.columns()
    assert [(sample["step"], int(sample["response"])) for sample in run.samples()] == expected
    assert [(event["step"], event["mark"]) for event in run.events() if event["kind"] == "checkpoint"] == expected
    starts = [event for event in run.events() if event["kind"] == "start"]
    assert [event.get("changed") for event in starts] == [None, None, {"lr": [0.1, 0.2]}]
    attempt(0, [1], 4, lr=0.2)
    assert rewards(tmp_path) == [(1, 4)]


def test_a_rewind_does_the_same_in_place(tmp_path):
    with Recorder(tmp_path) as recorder:
        for step in (1, 2, 3):
            recorder.log_step(step, {"reward_mean": 1})
            recorder.log_samples(step, [{}])
        recorder.rewind(1)
        recorder.log_step(2, {"reward_mean": 2})
    run = Run.open(tmp_path)
    assert (rewards(tmp_path), run.sampled_steps()) == ([(1, 1), (2, 2)], [1])
    assert "timestamp" in run.steps()[1]


def test_the_saved_settings_can_be_trained_from_again(tmp_path):
    flags = ["--hf-checkpoint", "m", "--lr", "3e-5", "--record-samples", "all", "--eval-prompt-data", "a", "a.csv"]
    settings = read_settings([*flags, "--reward-key", "score", "--prompt-data", "p.csv"], Parser("relax", "", ""))
    Recorder.for_run(tmp_path, settings).close()
    assert read_settings([str(tmp_path / "settings.yaml")], Parser("relax", "", "")) == settings


def test_a_used_directory_is_not_mixed_into_by_accident(tmp_path):
    with Recorder(tmp_path, {"lr": 1}) as recorder:
        recorder.log_step(1, {"reward_mean": 1})
    with pytest.raises(UsageError, match="resume_step"):
        Recorder(tmp_path, {"lr": 2})
    assert (Run.open(tmp_path).settings, Run.open(tmp_path).status) == ({"lr": 1}, "finished")
    Recorder(tmp_path, resume_step=1).close()


def test_files_that_are_not_ours_are_not_lost(tmp_path):
    (tmp_path / "settings.yaml").write_text("lr: 1  # mine")
    (tmp_path / "events.jsonl").write_text("mine")
    with pytest.raises(UsageError, match=r"events\.jsonl is not part of a Relax run"):
        Recorder(tmp_path, resume_step=0)
    assert (tmp_path / "events.jsonl").read_text() == "mine"
    (tmp_path / "events.jsonl").unlink()
    Recorder(tmp_path, resume_step=0).close()
    assert (tmp_path / "settings.given.yaml").read_text() == "lr: 1  # mine"


WRITER = """
import os, sys, time
from relax.record import Recorder
recorder = Recorder(sys.argv[1])
if os.fork() == 0:  # As a data loader would. It outlives its parent.
    sys.stdin.read()
    os._exit(0)
for step in range(1, 10**6):
    recorder.log_step(step, {"reward_mean": step})
    recorder.log_samples(step, [{"response": "x" * 5000}])
    print(step, time.time(), flush=True)
    time.sleep(0.005)
"""


def test_kill_9_loses_under_a_second_and_frees_the_directory(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], **pipes) as child:
        try:
            logged = [child.stdout.readline().split() for _ in range(300)]
            assert Run.open(tmp_path).status == "running" and Run.open(tmp_path).problems == []
            with pytest.raises(UsageError, match=f"process {child.pid} on {socket.gethostname()}"):
                Recorder(tmp_path, resume_step=0)
        finally:
            killed = time.time()
            child.send_signal(signal.SIGKILL)
            child.wait()
        run = Run.open(tmp_path)
        due = max(int(step) for step, at in logged if float(at) < killed - 1)
        assert run.status == "died"
        assert rewards(tmp_path)[:due] == [(step, step) for step in range(1, due + 1)]
        assert len(run.samples()) >= due
        Recorder(tmp_path, resume_step=due).close()


def test_a_resume_mends_a_torn_line(tmp_path):
    with Recorder(tmp_path) as recorder:
        recorder.log_step(1, {"reward_mean": 1})
    for name in ("metrics", "samples", "events"):
        with (tmp_path / f"{name}.jsonl").open("a") as file:
            file.write('{"step":2,"rew')
    with Recorder(tmp_path, resume_step=1) as recorder:
        recorder.log_step(2, {"reward_mean": 2})
    run = Run.open(tmp_path)
    assert (rewards(tmp_path), run.samples(), run.problems) == ([(1, 1), (2, 2)], [], [])


class FaultyDisk:
    """Stands in for a journal's file: it stalls, or takes half a line and is then full."""

    def __init__(self, file):
        self.file, self.moving, self.space = file, threading.Event(), math.inf
        self.fileno, self.close = file.fileno, file.close

    def write(self, data):
        assert self.moving.wait(30)
        if not self.space:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = self.file.write(data[: min(len(data), self.space)])
        self.space -= written
        return written


def test_logging_outlasts_a_stalled_and_then_full_disk(tmp_path):
    with Recorder(tmp_path) as recorder:
        files = recorder._writer._files
        disk = files["metrics.jsonl"] = FaultyDisk(files["metrics.jsonl"])
        for step in (1, 2, 3):
            recorder.log_step(step, {"reward_mean": step})
        assert rewards(tmp_path) == []
        disk.space = 20
        disk.moving.set()
        with pytest.raises(RelaxError, match="No space left"):
            recorder.flush()
        disk.space = math.inf
        recorder.flush()
        assert rewards(tmp_path) == [(1, 1), (2, 2), (3, 3)]


def test_samples_kept_are_the_best_the_worst_the_unscored_and_others(tmp_path):
    batch = [{"reward": reward, "response": f"r{reward}"} for reward in [*range(20), None]]
    state = random.getstate()
    with Recorder(tmp_path / "some") as recorder:
        recorder.log_samples(1, iter(batch))
        recorder.log_samples(2, batch[:2])
    run, kept = Run.open(tmp_path / "some"), {}
    for sample in run.samples(1):
        kept.setdefault(sample["kept"], []).append(sample["reward"])
    others = kept.pop("random")
    assert kept == {"worst": [0, 1], "best": [18, 19], "unscored": [None]}
    assert len(set(others)) == 2 and set(others) <= set(range(2, 18))
    assert [sample["kept"] for sample in run.samples(2)] == ["worst", "best"]
    assert random.getstate() == state
    for keep, count in (("all", 21), (0, 0)):
        with Recorder(tmp_path / str(keep), keep_samples=keep) as recorder:
            recorder.log_samples(1, batch)
        assert len(Run.open(tmp_path / str(keep)).samples()) == count


def test_any_text_survives(tmp_path):
    text = 'a\nb\r\n\u2028\x00 "é" 数 🙂'
    with Recorder(tmp_path) as recorder:
        recorder.log_samples(1, [{"response": text, "prompt": "half \ud83d", "step": "mine"}])
    [sample] = Run.open(tmp_path).samples()
    assert (sample["response"], sample["prompt"], sample["step"]) == (text, "half ?", 1)


@pytest.mark.parametrize(("error", "status"), [(ValueError("boom"), "failed"), (KeyboardInterrupt(), "interrupted")])
def test_the_status_says_how_the_block_ended(tmp_path, error, status):
    with pytest.raises(type(error)), Recorder(tmp_path):
        raise error
    assert Run.open(tmp_path).status == status


@pytest.mark.parametrize("step", [-1, 1.5, "2", None])
def test_a_bad_step_is_refused(tmp_path, step):
    with Recorder(tmp_path) as recorder, pytest.raises(UsageError, match="whole number"):
        recorder.log_step(step, {})


def test_a_file_is_no_place_for_a_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot record in .*file"):
        Recorder(tmp_path / "file")


def test_no_secret_reaches_the_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "SECRET-from-env")
    harmless = {
        "max_tokens_per_gpu": 4096,
        "input_key": "question",
        "reward_key": "score",
        "eos_token": "<|im_end|>",
        "calculate_per_token_loss": True,
        "system_prompt": "Reply as key=value, one token: yes. Mail me@example.com.",
    }
    secrets = {
        "note": "the key is SECRET-quoted",
        "wandb_key": "SECRET-quoted",
        "hubToken": "SECRET",
        "rm_url": "https://me:SECRET@p@grader.example/score?api_key=SECRET&sig=SECRET&lang=en",
        "sglang_args": {"api-key": ["SECRET"], "port": ["1"]},
        "headers": {"Authorization": "Bearer SECRET"},
        "argv": ["--hf-token", "SECRET", "--password=SECRET", "X-Api-Key: SECRET", '{"api_key": "SECRET"}'],
        "slack_webhook_url": "https://hooks.example/SECRET",
    }
    with pytest.raises(OSError), Recorder(tmp_path, harmless | secrets) as recorder:
        recorder.log_event("grader", message="401 for SECRET-from-env", token="SECRET")
        raise OSError("cannot reach https://me:SECRET@grader.example")
    assert [path.name for path in tmp_path.iterdir() if "SECRET" in path.read_text()] == []
    saved = yaml.safe_load((tmp_path / "settings.yaml").read_text())
    assert harmless.items() <= saved.items() and harmless.items() <= Run.open(tmp_path).settings.items()
    assert saved["sglang_args"] == {"port": ["1"]} and "wandb_key" not in saved
    assert saved["rm_url"] == "https://grader.example/score?api_key=[hidden]&sig=[hidden]&lang=en"
    assert json.loads((tmp_path / "run.json").read_text())["versions"]["numpy"] == np.__version__
