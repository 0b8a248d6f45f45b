"""ChatLLaMA's config.yaml, and the PEFT and DeepSpeed files that it names."""

import json
from pathlib import Path

import pytest
import yaml

from relax.cli.main import main

CONFIG = """---
trainer_config:
  actor_lr: 0.000005
  critic_lr: 9e-6
  actor_eps_clip: 0.3
  critic_eps_clip: 0.4
  beta_s: 0.02
  gamma_discounted: 0.9
  examples_path: "./datasets/rlhf_training_data.json"
  num_episodes: 100
  batch_size: 2
  epochs: 3
actor_config:
  model: "some/model"
  train_dataset_path: "./datasets/actor_training_data.json"
  validation_dataset_path: null
  max_sequence_length: 2048
  max_tokens: 64
  temperature: 0.8
  batch_size: 4
  lr: 0.000009
  epochs: 2
  peft_enable: True
  peft_config_path: "./artifacts/peft_config.yaml"
  deepspeed_enable: True
  deepspeed_config_path: "./artifacts/ds_config.json"
  accelerate_enable: False
reward_config:
  model: "other/model"
  train_dataset_path: "./datasets/reward_training_data.json"
critic_config:
  model: "other/model"
"""
DEEPSPEED = {
    "train_batch_size": "auto",
    "gradient_clipping": 0.5,
    "fp16": {"enabled": True},
    "optimizer": {"params": {"betas": [0.8, 0.95], "eps": 1e-7}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "overlap_comm": True},
}


@pytest.fixture
def converted(tmp_path, capsys):
    def run(config=CONFIG, deepspeed=DEEPSPEED, status=0):
        (folder := tmp_path / "artifacts").mkdir(exist_ok=True)
        (folder / "config.yaml").write_text(config)
        (folder / "peft_config.yaml").write_text("r: 8\nlora_alpha: 32\nlora_dropout: 0.1\n")
        (folder / "ds_config.json").write_text(deepspeed if isinstance(deepspeed, str) else json.dumps(deepspeed))
        assert main(["rlhf", str(folder / "config.yaml"), "--print-config"]) == status
        out, errors = capsys.readouterr()
        return yaml.safe_load(out), errors

    return run


def test_each_setting_reaches_its_stage_and_the_rest_is_listed(converted):
    stages, messages = converted()

    lora = {"lora_rank": 8, "lora_alpha": 32}
    rl = {"lr": 5e-6, "eps_clip": 0.3, "value_clip": 0.4, "entropy_coef": 0.02, "gamma": 0.9, "num_rollout": 100}
    rl |= {"rollout_batch_size": 2, "rollout_max_response_len": 64, "rollout_temperature": 0.8, "ppo_epochs": 3}
    actor = {"lr": 9e-6, "num_epoch": 2, "rollout_batch_size": 4, "clip_grad": 0.5, "adam_beta1": 0.8, "adam_eps": 1e-7}
    actor |= {"fsdp_reshard_after_forward": False, "fsdp_cpu_offload": True}
    assert (rl | lora).items() <= stages["rl"].items() and (actor | lora).items() <= stages["actor"].items()
    assert float(stages["rl"]["critic_lr"]) == 9e-6 and stages["reward"]["hf_checkpoint"] == "other/model"
    left_out = (
        "max_sequence_length",
        "lora_dropout",
        "fp16",
        "overlap_comm",
        "critic_config",
    )
    assert [name for name in left_out if name not in messages] == [] and "accelerate_enable" not in messages
    assert converted(deepspeed={"zero_optimization": {"stage": 3}})[0]["actor"]["fsdp_reshard_after_forward"]


def test_timesteps_become_steps_and_a_response_leaves_room_for_its_prompt(converted):
    timesteps = "  max_timesteps: 32\n  update_timesteps: 8\n  num_examples: 3\n  epochs: 3"
    rl = converted(CONFIG.replace("  epochs: 3", timesteps).replace("max_tokens: 64", "max_tokens: 2048"))[0]["rl"]
    sizes = ("num_rollout", "rollout_batch_size", "global_batch_size", "rollout_max_response_len")
    assert [rl[name] for name in sizes] == [400, 24, 2, 1024]


def test_the_printed_form_is_a_config_that_means_the_same(converted):
    stages, _ = converted()
    assert converted(yaml.safe_dump(stages)) == (stages, "")


@pytest.mark.parametrize(
    ("old", "new", "deepspeed", "message"),
    [
        (
            "batch_size: 4",
            "batch_size: -4",
            DEEPSPEED,
            "batch_size: rollout_batch_size: input should be greater",
        ),
        ("examples_path", "example_path", DEEPSPEED, "has no examples_path. Did you mean example_path?"),
        ("critic_config", "critik_config", DEEPSPEED, "line 31: ChatLLaMA has no section critik_config. Did you mean"),
        ("peft_config.yaml", "gone.yaml", DEEPSPEED, "gone.yaml: No such file"),
        ("", "", "{,}", "ds_config.json is not valid JSON"),
        ("", "", {"zero_optimization": {"stage": 4}}, "stage must be from 0 to 3"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(converted, old, new, deepspeed, message):
    assert message in converted(CONFIG.replace(old, new), deepspeed, status=2)[1]


def test_a_late_stage_is_checked_before_the_first_starts(tiny_model, tmp_path, capsys):
    shipped = Path(__file__).parents[2] / "configs/rlhf/config.yaml"
    words = ["rlhf", str(shipped), "--run-dir", str(tmp_path / "run"), "--hf-checkpoint", tiny_model]

    assert main([*words, "--rollout-max-response-len", "600"]) == 2
    assert "in the stage rl: " in capsys.readouterr().err and not (tmp_path / "run").exists()
    assert main([*words, "--stage", "RL"]) == 2
    assert "Run that stage first" in capsys.readouterr().err
