"""`relax.train`, and what is particular to `relax train --in-process`."""

import asyncio
import cProfile
import inspect
import json
import os
import pstats
import re
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch

import relax
from relax.algorithms import Algorithm
from relax.errors import RelaxError, UsageError
from relax.record import Run
from tests import forked
from tests.runs import Trained, write_rows

ROWS = [{"prompt": f"Say {n}:", "label": str(n)} for n in range(6)]


@pytest.fixture
def small(tiny_model, tmp_path):
    sizes = {"num_rollout": 2, "rollout_batch_size": 2, "n_samples_per_prompt": 4, "rollout_max_response_len": 5}
    return sizes | {"hf_checkpoint": tiny_model, "prompt_data": ROWS, "run_dir": tmp_path / "run", "lr": 3e-3}


def letters(response):
    return sum(character.isascii() and character.isalpha() for character in response) / 5


def weights(run):
    return (max(run.path.glob("checkpoints/step-*")) / "model/model.safetensors").read_bytes()


def test_rows_in_any_form_train_as_their_file_does(small, tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    bare = datasets.Dataset.from_dict({"n": range(6)})
    forms = [
        Path(write_rows(tmp_path / "rows.jsonl", ROWS)),
        ROWS,
        iter(ROWS),
        table,
        datasets.Dataset.from_list(ROWS[::-1]).select(range(5, -1, -1)),
        datasets.DatasetDict(test=table.select([0]), train=table),
        bare.with_transform(lambda rows: {key: [ROWS[n][key] for n in rows["n"]] for key in ("prompt", "label")}),
        table.to_pandas(),
    ]
    runs = [
        relax.train(reward=letters, **small | {"prompt_data": form, "run_dir": tmp_path / str(n), "num_rollout": 1})
        for n, form in enumerate(forms)
    ]
    assert len({weights(run) for run in runs}) == 1
    assert [run.status for run in runs] == ["finished"] * len(forms)


def test_each_form_of_reward_gets_what_it_asks_for(small):
    async def waits(args, sample):
        await asyncio.sleep(0)
        return args.seed

    def spoils(sample):
        sample.metadata["seen"] = sample.tokens[0] = -1
        return asyncio.run(asyncio.sleep(0, 5))

    rewards = {
        (lambda label, prompt: prompt == f"Say {label}:"): 2,
        (lambda s: len(s.metadata)): 1,
        (lambda args, samples: [len(samples)] * len(samples)): 1,
        waits: 0.5,
        spoils: 1,
        "math": 0.0,
    }
    run = relax.train(reward=rewards, seed=6, eval_prompt_data={"held_out": ROWS[:3]}, **small)
    before, first, _ = run.steps()
    assert (first["reward_mean"], first["reward_fault_frac"]) == (2 + 0 + 8 + 3 + 5, 0)
    assert first["reward_component.waits"] == 6 and first["logprob_gap_max"] < 1e-3
    assert (before["eval.held_out.prompts"], before["eval.held_out.reward_mean"]) == (3, 2 + 3 + 3 + 5)


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_rewards_and_the_trainer_run_on_the_callers_stack(small, in_a_notebook):
    callers = []

    def plain(sample):
        callers.append({frame.function for frame in inspect.stack(0)})
        return sample.index % 2

    async def awaited(sample):
        await asyncio.sleep(0)
        return plain(sample)

    def the_cell():
        with cProfile.Profile() as profile:
            relax.train(reward=[plain, awaited], **small)
        return {name for _, _, name in pstats.Stats(profile).stats}

    async def notebook():
        profiled, loop = the_cell(), asyncio.get_running_loop()
        assert await loop.run_in_executor(None, int) == 0 and asyncio.get_event_loop() is loop
        return profiled

    profiled = asyncio.run(notebook()) if in_a_notebook else the_cell()
    assert len(callers) == 2 * 16 and all("the_cell" in names for names in callers)
    assert {"plain", "awaited", "train_step"} <= profiled


def test_a_breakpoint_stops_at_a_sample_and_quitting_keeps_the_last_step(tiny_model, tmp_path):
    code = "def reward(args, sample):\n    if sample.group_index == 1:\n        breakpoint()\n    return sample.index\n"
    (tmp_path / "mine.py").write_text(code)
    flags = f"--hf-checkpoint {tiny_model} --prompt-data {write_rows(tmp_path / 'a.jsonl', ROWS)} --run-dir run"
    flags += " --custom-rm-path mine.py:reward --rollout-batch-size 1 --rollout-max-response-len 2 --rm-timeout 0.1"
    typed = "import time; time.sleep(0.3)\np sample.prompt\ncontinue\nquit\n"
    command = [sys.executable, "-m", "relax", "train", "--in-process", *flags.split()]
    done = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("reward()"), "'Say 1:'" in done.stdout) == (1, 2, True), done.stderr
    assert "mine.py:reward was interrupted" in done.stderr and "Gave the lowest" not in done.stderr
    assert done.stderr.endswith("step-000001. To go on from it, run the same command.\n")


def test_ctrl_c_saves_even_in_a_reward_that_hangs_and_the_call_again_resumes(small, tmp_path):
    def reward(sample):
        while hangs and sample.group_index == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return letters(sample.response)

    hangs, before = True, signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        relax.train(reward=reward, **small)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    stopped = Run.open(small["run_dir"])
    assert (stopped.status, len(stopped.steps())) == ("interrupted", 1)

    hangs = False
    resumed, unbroken = (relax.train(reward=reward, **small | {"run_dir": tmp_path / name}) for name in ("run", "b"))
    assert weights(resumed) == weights(unbroken)
    assert [event["resume_step"] for event in resumed.events() if "resume_step" in event] == [1]


def test_a_config_file_and_code_of_other_kinds(small, tmp_path):
    class Echo:
        def reset(self, sample): ...

        def step(self, reply):
            return "", letters(reply), True

    def doubled(log_probs, advantages):
        return -2 * advantages * log_probs

    (tmp_path / "job.yaml").write_text("seed: 3\nnum_rollout: 9\nadam_beta2: 0.5\n")
    plain = relax.train(tmp_path / "job.yaml", environment=Echo, **small | {"run_dir": tmp_path / "plain"})
    run = relax.train(tmp_path / "job.yaml", environment=Echo, algorithm=Algorithm(policy_loss=doubled), **small)
    assert (run.settings["adam_beta2"], len(run.steps())) == (0.5, 2)
    assert run.steps()[0]["grad_norm"] == pytest.approx(2 * plain.steps()[0]["grad_norm"], rel=1e-4)
    refused = forked.relax("eval", run.path)
    assert refused.returncode == 2 and "only its call of relax.train had" in refused.stderr


def test_an_edited_file_is_read_again_and_the_process_is_left_as_it_was(small, tmp_path):
    def state():
        return torch.get_num_threads(), sys.stdout, sys.stderr, signal.getsignal(signal.SIGTERM)

    before, means = state(), []
    for value in (1, 22):
        (tmp_path / "edited.py").write_text(f"def reward(sample):\n    return {value}\n")
        run = relax.train(
            reward=f"{tmp_path}/edited.py:reward", cpu_threads=3, **small | {"num_rollout": len(means) + 1}
        )
        means.append(run.steps()[-1]["reward_mean"])
    assert means == [1, 22] and state() == before
    assert [event["first_step"] for event in run.events() if event["kind"] == "reward_changed"] == [2]


def test_it_trains_although_the_caller_has_turned_gradients_off(small):
    with torch.no_grad():
        assert relax.train(reward=letters, **small).steps()[0]["grad_norm"] > 0


def test_staleness_is_bounded_in_one_process_too(small):
    run = relax.train(reward=letters, max_staleness=2, partial_rollout=True, **small | {"num_rollout": 8})
    assert max(row["staleness_max"] for row in run.steps()) in (1, 2)
    assert max(row.get("logprob_gap_max", 0) for row in run.steps()) < 1e-3


def test_a_failing_rewards_secret_reaches_neither_the_error_nor_a_stream(small, monkeypatch, capfd):
    def reward(sample):
        print("using", os.environ["MY_API_KEY"])
        raise ValueError(os.environ["MY_API_KEY"])

    monkeypatch.setenv("MY_API_KEY", "mk-31415926")
    with pytest.raises(RelaxError, match=r"ValueError: \[hidden\]") as failure:
        relax.train(reward=reward, **small)
    files = "".join(file.read_text() for file in small["run_dir"].glob("*.json*"))
    output = "".join(capfd.readouterr())
    assert "using" in output and "mk-31415926" not in str(failure.value) + output + files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resource": {"actor": [2, 0]}}, r"cannot have 2 trainer ranks \(--resource\)"),
        ({"resource": {"rollout": [3, 0]}}, r"cannot have 3 engines \(--resource\)"),
        ({"resource": {"actor": [1, 1], "rollout": [1, 1]}}, "cannot have 2 GPUs"),
        ({"train_backend": "megatron", "tensor_model_parallel_size": 2}, r"\(--tensor-model-parallel-size\)"),
        ({"ray_address": "10.0.0.1:6379"}, "cannot have --ray-address"),
        ({"in_process": False, "reward": lambda sample: 1}, "--custom-rm-path is a Python object"),
        ({"num_rolout": 3}, "no setting num_rolout. Did you mean num_rollout"),
        ({"lr": -1}, "--lr: input should be greater"),
        ({"reward": "excat"}, "Did you mean exact"),
        ({"reward": lambda outputs, **_: 1}, r"it takes \(outputs, _\), but is called as"),
        ({"prompt_data": [ROWS[0], {"promt": "a"}]}, "<python>:prompt_data, row 2: .*'prompt'"),
        ({"prompt_data": [ROWS[0], 7]}, "<python>:prompt_data, row 2"),
        ({"prompt_data": {"prompt": ["a"]}}, "Give a list with one dict for each row"),
        ({"prompt_data": []}, "no data is set"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:30],
)
def test_what_cannot_run_is_refused_by_name_before_anything_is_written(small, options, message):
    with pytest.raises(UsageError, match=message):
        relax.train(**{"reward": letters} | small | options)
    assert not small["run_dir"].exists()


def test_it_cannot_be_scaled(small):
    refused = forked.relax("scale", relax.train(reward=letters, **small).path, 2)
    assert refused.returncode == 2 and "runs with --in-process" in refused.stderr


def test_the_readmes_example_runs(roomy_model, tmp_path, monkeypatch, capsys):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text())
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r'"HuggingFaceTB/[^"]*"', json.dumps(roomy_model), code), scope := {})
    assert len(code.splitlines()) <= 10 and scope["run"].status == "finished" and capsys.readouterr().out


def test_a_response_that_is_carried_over_is_trained_only_on_its_new_tokens(small):
    options = {"partial_rollout": True, "mask_offpolicy_in_partial_rollout": True, "over_sampling_batch_size": 12}
    options |= {"rollout_batch_size": 2, "n_samples_per_prompt": 2, "rollout_max_response_len": 200, "num_rollout": 8}
    run = Trained(letters, rollout_stop_token_ids=list(range(60, 68)), **small | options)
    trajectories = [t for batch in run.batches for t in batch.trajectories]
    assert run.settings.max_staleness == 0 and any(0 < t.on_policy_from < len(t.targets) for t in trajectories)
    assert all(row["logprob_gap_max"] < 1e-3 for row in run.steps)  # Each step has new tokens.


def test_evaluation_may_have_a_top_k_of_its_own(small):
    options = {"eval_prompt_data": {"own": ROWS}, "n_samples_per_eval_prompt": 4, "eval_top_k": 1, "num_rollout": 1}
    run = relax.train(reward=letters, **small | options)
    distinct = {(sample["row"], sample["response"]) for sample in run.eval_samples("own", 0)}
    assert len(distinct) == len(ROWS) and len({sample["response"] for sample in run.samples()}) > 2
