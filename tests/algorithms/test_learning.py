"""Every algorithm moves its own objective the right way, on a tiny model, with the run's own parts."""

import json
import re
from pathlib import Path

import pytest
import torch

from relax.errors import UsageError
from relax.rollout.sources import examples_of
from tests.runs import Trained, plan_of, write_rows
from tests.tiny import save_tiny_model

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "configs/algorithms/best_of_group.py"
SMALL = {"num_rollout": 12, "rollout_batch_size": 4, "lr": 3e-3, "apply_chat_template": False}


def letters(sample):
    return sum(character.isascii() and character.isalpha() for character in sample.response) / 6


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, prompts = tmp_path_factory.mktemp("rows"), [f"Say {n}:" for n in range(16)]
    kinds = {
        "prompts": [{"prompt": p} for p in prompts],
        "demonstrations": [{"prompt": p, "completion": "abcde"} for p in prompts],
        "pairs": [{"prompt": p, "chosen": "yes" + p[4], "rejected": "no!" + p[4]} for p in prompts],
        "scores": [{"user_input": p, "completion": c, "score": s} for p in prompts for c, s in (("yes", 2), ("no", 0))],
    }
    return {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in kinds.items()}


@pytest.mark.parametrize(
    "options",
    [
        *({"algorithm": name} for name in ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "opmd")),
        {"algorithm": "reinforce_pp", "kl_coef": 0.001, "kl_penalty_type": "abs"},
        {"algorithm": f"{EXAMPLE}:BEST_OF_GROUP"},
        {"algorithm": "grpo", "lora_rank": 8, "lr": 2e-2, "use_kl_loss": True},
    ],
    ids=lambda options: options["algorithm"].rpartition(":")[2] + "-lora" * ("lora_rank" in options),
)
def test_rl_raises_the_reward(tiny_model, files, options):
    run = Trained(
        letters, hf_checkpoint=tiny_model, prompt_data=files["prompts"], global_batch_size=16, **SMALL | options
    )
    before, after = run.ends("reward_mean")
    assert after > before + 0.15
    assert max(row["logprob_gap_max"] for row in run.steps) < 1e-3


def test_a_second_epoch_is_held_against_the_policy_that_sampled(tiny_model, files):
    options = SMALL | {"hf_checkpoint": tiny_model, "prompt_data": files["prompts"], "num_rollout": 1}
    once, twice = (Trained(letters, ppo_epochs=epochs, **options).steps[0] for epochs in (1, 2))
    assert once["clip_fraction"] == 0 < twice["clip_fraction"]
    assert twice["logprob_gap_max"] < 1e-3


def test_the_documented_example_is_the_file_that_runs_and_is_short():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 50
    assert text[text.index("from relax") :] in (ROOT / "docs/algorithms.md").read_text()


def test_ppo_trains_only_its_critic_at_first_and_then_raises_the_reward(tiny_model, files):
    options = {"algorithm": "ppo", "rollout_batch_size": 32, "num_critic_only_steps": 6, "num_rollout": 22}
    run = Trained(letters, hf_checkpoint=tiny_model, prompt_data=files["prompts"], **SMALL | options)
    assert ["grad_norm" in row for row in run.steps] == [False] * 6 + [True] * 16
    assert run.steps[5]["value_loss"] < run.steps[0]["value_loss"]
    assert run.ends("reward_mean")[1] > run.ends("reward_mean")[0] + 0.15
    assert run.ends("value_explained_variance")[1] > 0


def test_mix_learns_from_its_expert_and_from_the_reward(tiny_model, files):
    options = {"algorithm": "mix", "sft_data": files["demonstrations"], "global_batch_size": 16}
    run = Trained(letters, hf_checkpoint=tiny_model, prompt_data=files["prompts"], **SMALL | options)
    assert [sum(t.is_example for t in batch.trajectories) for batch in run.batches] == [32] * 12
    assert run.ends("expert_loss")[1] < run.ends("expert_loss")[0] - 1
    assert run.ends("reward_mean")[1] > run.ends("reward_mean")[0] + 0.15


def test_distillation_nears_the_teacher_without_a_reward(tiny_model, files, tmp_path):
    teacher = save_tiny_model(tmp_path, "qwen3", seed=1, hidden_size=96)
    options = {"algorithm": "distill", "teacher_load": teacher, "rm_type": None, "num_rollout": 20}
    before, after = Trained(hf_checkpoint=tiny_model, prompt_data=files["prompts"], **SMALL | options).ends(
        "teacher_kl"
    )
    assert 0 < after < 0.85 * before


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("demonstrations", {"algorithm": "sft"}),
        ("pairs", {"algorithm": "dpo", "global_batch_size": 4}),
        ("pairs", {"algorithm": "dpo", "policy_loss": "rso", "lora_rank": 4}),
        ("pairs", {"algorithm": "reward", "micro_batch_size": 2}),
        ("scores", {"algorithm": "reward", "num_epoch": 3}),
    ],
    ids=str,
)
def test_learning_from_examples_lowers_their_loss(tiny_model, files, kind, options):
    run = Trained(hf_checkpoint=tiny_model, prompt_data=files[kind], **SMALL | options)
    assert len(run.steps) == (24 if "num_epoch" in options else 12)
    found = run.learner.assess(examples_of(list(run.plan.prompts)))
    assert found["loss"] < 0.6 * run.steps[0]["loss"]
    assert found.get("pair_accuracy", 1) == 1 and found.get("pairs") == (None if kind == "demonstrations" else 16)
    if options["algorithm"] == "dpo":  # The policy starts as the reference.
        assert run.steps[0]["pair_accuracy"] >= 0.5


def test_the_warm_up_is_sft_and_then_rl_takes_over(tiny_model, files):
    options = {"sft_data": files["demonstrations"], "sft_warmup_steps": 8, "sft_batch_size": 3, "sft_lr": 1e-2}
    run = Trained(letters, hf_checkpoint=tiny_model, prompt_data=files["prompts"], use_kl_loss=True, **SMALL | options)
    assert [(len(d.trajectories), row["lr"]) for d, row in zip(run.batches, run.steps, strict=True)] == [
        (3, 1e-2)
    ] * 8 + [(32, 3e-3)] * 4
    assert run.steps[7]["loss"] < run.steps[0]["loss"] - 2 and "kl_mean" not in run.steps[7]
    assert run.steps[8]["logprob_gap_max"] < 1e-3 < run.steps[8]["kl_mean"]


async def better_half(sources, step):
    batch = await sources.rollouts()
    return sorted(batch, key=lambda trajectory: -trajectory.reward)[: 16 + step]


def test_a_users_sample_strategy_and_the_profiler(tiny_model, files, tmp_path):
    options = {"sample_strategy": f"{__file__}:better_half", "num_rollout": 3, "profile_step_start": 2}
    run = Trained(
        letters, hf_checkpoint=tiny_model, prompt_data=files["prompts"], run_dir=str(tmp_path), **SMALL | options
    )
    assert [len(batch.trajectories) for batch in run.batches] == [17, 18, 19]
    (trace,) = (tmp_path / "profile").iterdir()
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert trace.name == "step-000002-rank-0.json" and "aten::mm" in names
    assert 0.1 < run.steps[0]["peak_memory_gb.actor"] < 20
    assert not torch.autograd.profiler._is_profiler_enabled


def reads_the_reference(log_probs, ref_log_probs):
    return log_probs - ref_log_probs


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("prompts", {"n_samples_per_prompt": 1}, "GRPO compares .* at least 2"),
        ("prompts", {"algorithm": "rloo", "n_samples_per_prompt": 1}, "at least 2"),
        ("prompts", {"algorithm": f"{EXAMPLE}:BEST_OF_GROUP", "n_samples_per_prompt": 1}, "groups of two or more"),
        ("pairs", {"algorithm": "dpo", "global_batch_size": 1}, "--global-batch-size 1 would split a pair"),
        ("pairs", {"algorithm": "reward", "micro_batch_size": 3}, "--micro-batch-size 3 would split a pair"),
        ("prompts", {"algorithm": "ppo", "resource": {"actor": (1, 0)}}, "ppo needs a critic"),
        (
            "prompts",
            {"algorithm": "dpo"},
            "line 1: the row has the wrong schema: it has prompt, .* chosen and rejected",
        ),
        ("pairs", {"algorithm": "sft"}, "is a preference pair, .* messages, or prompt"),
        ("demonstrations", {"algorithm": "reward"}, "is a demonstration, .* completion and score"),
        ("pairs", {"rm_type": "exact"}, "no column 'label'.* is a preference pair"),
        ("prompts", {"algorithm": "mix"}, "--sft-data"),
        ("prompts", {"algorithm": "distill"}, "--teacher-load"),
        ("prompts", {"sft_warmup_steps": 2}, "needs demonstrations"),
        ("pairs", {"algorithm": "dpo", "kl_coef": 0.1}, "--kl-coef needs rollouts"),
        ("prompts", {"policy_loss": "cispoo"}, "Did you mean cispo"),
        ("prompts", {"kl_loss_type": "k4"}, "k1, k2, k3, abs, low_var_kl"),
        ("prompts", {"advantage_fn": "gae"}, "needs a model that grpo does not have"),
        ("prompts", {"policy_loss": f"{__file__}:reads_the_reference"}, "reads 'ref_log_probs', which grpo does not"),
        ("prompts", {"optimizer_in_backward": True}, "cannot clip their norm"),
        ("prompts", {"optimizer_in_backward": True, "clip_grad": 0, "micro_batch_size": 8}, "cannot accumulate"),
    ],
)
def test_what_cannot_work_is_refused_in_preflight(tiny_model, files, kind, options, message):
    with pytest.raises(UsageError) as refusal:
        plan_of(hf_checkpoint=tiny_model, prompt_data=files[kind], **options)
    assert re.search(message, str(refusal.value))
