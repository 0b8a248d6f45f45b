"""The roles and phases beyond GRPO's, through Ray and Serve."""

import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import requests
from transformers import AutoModelForSequenceClassification

from relax.record import Run
from tests.forked import relax
from tests.runs import write_rows
from tests.runtime.jobs import Job
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.cluster

PLAYERS = Path(__file__).parents[1] / "rollout/players.py"


def test_ppo_after_a_warm_up_resumes_exactly_before_at_and_after_the_switch(tiny_model, tmp_path):
    rows = [{"prompt": f"Say {n}:", "completion": "a" * n} for n in range(1, 8)]
    flags = f"--algorithm ppo --sft-data {write_rows(tmp_path / 'sft.jsonl', rows)} --sft-warmup-steps 2 --kl-coef 0.01"
    flags += " --num-rollout 5 --save-interval 1 --keep-checkpoints 9 --lr-decay-style cosine --in-process"
    with Job(tiny_model, tmp_path / "whole", flags, "letters").start() as whole:
        whole.finish()
    assert [(row["step"], "value_loss" in row) for row in whole.steps()] == [(3, True), (4, True), (5, True)]

    def ends(job):
        last = job.run_dir / "checkpoints/step-000005"
        return [(last / part / "model/model.safetensors").read_bytes() for part in (".", "critic")]

    for step in (1, 3):  # The run from 1 passes through the switch by itself.
        with Job(tiny_model, tmp_path / str(step), flags, "letters") as resumed:
            name = f"checkpoints/step-00000{step}"
            shutil.copytree(whole.run_dir / name, tmp_path / f"kept-{step}" / name)
            more = ("--load", str(tmp_path / f"kept-{step}"), "--save-interval", "0", "--keep-checkpoints", "1")
            assert ends(resumed.start(*more).finish()) == ends(whole)
        assert (resumed.run_dir / "checkpoints/step-000002").exists() == (step == 1)


def test_an_agent_trains_against_a_judge_until_the_judge_dies(roomy_model, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model = save_tiny_model(tmp_path / "judge", max_position_embeddings=4096, initializer_range=1e-3)  # Even odds.
    flags = f"--genrm-model-path {model} --genrm-template rubric --genrm-verdict logprobs --num-rollout 99"
    scorer = AutoModelForSequenceClassification.from_pretrained(roomy_model, num_labels=1, pad_token_id=0)
    scorer.save_pretrained(shutil.copytree(roomy_model, tmp_path / "scorer"))
    flags += f" --reward-model {tmp_path / 'scorer'}"
    with_spaces = (
        "--agent",
        f"{PLAYERS}:forgetful",
        "--rm-weights",
        '{"custom": 1, "genrm": 0.1, "reward_model": 0.1}',
    )
    with Job(roomy_model, tmp_path, flags).start(*with_spaces) as job:
        job.reach(2)
        urls = job.events("routes")[0]
        (judge,) = [event for event in job.events("grader_started") if event["role"] == "genrm"]
        token = Path(psutil.Process(judge["pid"]).environ()["RAY_AUTH_TOKEN_PATH"]).read_text().strip()

        def post(body, url=urls["genrm"] + "/genrm/generate", token=token):
            return requests.post(url, json=body, headers={"Authorization": f"Bearer {token}"}, timeout=60)

        good = {"messages": [{"role": "user", "content": "Hi"}], "sampling_params": {"max_new_tokens": 3}}
        assert 0 < len(post(good).json()["response"]) <= 3
        bad = [{}, {"messages": [1]}, good | {"sampling_params": {"heat": 1}}]
        bad += [{"messages": [{"role": "user", "content": "a" * size}]} for size in (5000, 2**23)]
        assert [post(body).status_code for body in bad] == [400, 400, 400, 400, 413]
        chat = [*good["messages"], {"role": "assistant", "content": "Hello"}]
        scores = [post(body, urls["reward_model"] + "/score") for body in ({"messages": chat}, good)]
        assert isinstance(scores[0].json()["score"], float) and scores[1].status_code == 400
        episode = urls["rollout"] + "/episodes/0/v1/chat/completions"
        assert [post(good, token="").status_code, post(good, episode, token="").status_code] == [401, 401]

        job.signal(judge["pid"], signal.SIGKILL)
        job.finish(status=1)

    assert all(row["logprob_gap_max"] < 1e-3 and row["grad_norm"] > 0 for row in job.steps())
    assert all(0 < row["reward_component.genrm"] < 1 for row in job.steps())
    assert "relax: error: the judge is down" in job.log and not job.survivors()
    assert json.loads(relax("triage", tmp_path / "log", "--json").stdout)["cause"] == "native_crash"


def test_the_three_stages_run_from_chatllamas_files_and_resume(tiny_model, tmp_path):
    asks = [{"user_input": f"Say {n}:"} for n in range(8)]
    scored = [ask | {"completion": text, "score": score} for ask in asks for text, score in (("yes", 5), ("no", 0))]
    for name, rows in {"reward": scored, "actor": scored, "rlhf": asks}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    shared = {"model": tiny_model, "batch_size": 8, "lr": 5e-3, "epochs": 10}
    config = {
        "reward_config": shared | {"train_dataset_path": "reward.json", "validation_dataset_path": "reward.json"},
        "actor_config": shared | {"train_dataset_path": "actor.json", "max_tokens": 5},
        "trainer_config": {"examples_path": "rlhf.json", "num_episodes": 12, "batch_size": 32, "actor_lr": 1e-3},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    words = ["rlhf", tmp_path / "config.yaml", "--run-dir", tmp_path / "run"]

    first = relax(*words, "--stage", "REWARD", "--resource", '{"actor": [2, 0]}')
    assert first.returncode == 0, first.stderr
    assert "2 trainer ranks" in first.stderr and "100.0% of 8 pairs ranked rightly" in first.stdout
    rest = relax(*words, "--in-process")
    assert rest.returncode == 0, rest.stderr
    assert "All 20 steps are done already" in rest.stderr and (tmp_path / "run/rl-model-12/config.json").exists()

    runs = {stage: Run.open(tmp_path / "run" / stage) for stage in ("reward", "actor", "rl")}
    started = {
        stage: {e["kind"] for e in run.events() if e["kind"].endswith("_started")} for stage, run in runs.items()
    }
    assert started["reward"] == started["actor"] == {"controller_started", "trainer_started"}
    assert started["rl"] - started["actor"] == {"engine_started", "grader_started"}
    rewards = [row["reward_mean"] for row in runs["rl"].steps()]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 1


def test_responses_that_are_carried_over_go_on_under_the_new_weights_on_two_engines(tiny_model, tmp_path):
    flags = '--num-rollout 6 --resource {"actor":[1,0],"rollout":[2,0]} --over-sampling-batch-size 12 --partial-rollout'
    flags += " --mask-offpolicy-in-partial-rollout --rollout-batch-size 2 --rollout-max-response-len 200"
    with Job(tiny_model, tmp_path, f"{flags} --rollout-stop-token-ids 60 61 62 63", "letters").start() as job:
        job.finish()
    assert any(sample["weight_version"] < sample["step"] - 1 for sample in job.samples())
    assert len(job.steps()) == 6 and max(row["logprob_gap_max"] for row in job.steps()) < 1e-3
