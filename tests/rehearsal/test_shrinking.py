from pathlib import Path

import pytest
from transformers import AutoConfig

from relax.backends.megatron.layout import check_layout
from relax.backends.models import load_config
from relax.config.settings import Settings
from relax.preflight.stand_ins import byte_tokenizer
from relax.record.sinks import sinks_for
from relax.rehearsal.model import shrink_config, write_model
from relax.rehearsal.settings import shrink_settings
from relax.training.layout import plan_layout
from tests.preflight.commands import ROOT

GPU = {"train_backend": "megatron", "rollout_backend": "sglang", "resource": {"actor": (1, 64), "rollout": (1, 8)}}


def shrink(cap=2, **values):
    job = Settings(**values)
    return shrink_settings(job, plan_layout(job, 0), Path("/scratch"), 40, cap, keep_engine=False)


def test_nothing_of_the_jobs_folders_cluster_or_trackers_is_left():
    places = ("run_dir", "save", "save_hf", "load", "ref_load", "hf_checkpoint", "tensorboard_dir", "ray_address")
    trackers = [name for name in Settings.model_fields if name.removeprefix("use_") in ("wandb", "mlflow", "comet")]
    small = shrink(
        **GPU,
        **dict.fromkeys(places, "/theirs"),
        **dict.fromkeys([*trackers, "use_clearml", "use_tensorboard", "print_metrics"], True),
        sglang_urls=["http://theirs:1"],
    )
    assert "theirs" not in small.model_dump_json()
    assert small.ray_address == "local" and not sinks_for(small) and plan_layout(small, 8).gpus == 0


def test_the_algorithm_the_reward_and_the_sampling_are_kept():
    kept = {"eps_clip_high": 0.28, "use_kl_loss": True, "rm_type": "dapo", "reward_key": "acc", "max_staleness": 2}
    kept |= {"use_tis": False, "rollout_temperature": 0.6, "recompute_granularity": "full", "partial_rollout": True}
    small = shrink(**GPU, **kept, rollout_batch_size=64, global_batch_size=32)
    assert {name: getattr(small, name) for name in kept} == kept
    assert small.updates_per_step == 2 and small.weight_sync == "collective"


@pytest.mark.parametrize(
    ("model", "sizes", "cap", "layout"),
    [
        ("qwen3-4B", (1, 1, 1, 1), 2, "2 ranks: TP 1 x PP 1 x CP 1 x DP 2"),
        ("qwen3-4B", (8, 1, 1, 1), 2, "4 ranks: TP 2 x PP 1 x CP 1 x DP 2"),
        ("qwen3-32B", (8, 4, 1, 1), 2, "4 ranks: TP 2 x PP 2 x CP 1 x DP 1"),
        ("qwen3-32B", (8, 4, 2, 1), 1, "1 rank: TP 1 x PP 1 x CP 1 x DP 1"),
        ("qwen3-32B", (8, 4, 2, 1), 3, "18 ranks: TP 3 x PP 3 x CP 2 x DP 1"),
        ("qwen3-30B-A3B", (4, 1, 2, 8), 2, "4 ranks: TP 2 x PP 1 x CP 2 x DP 1"),
        ("qwen3-30B-A3B", (4, 1, 2, 8), 8, "16 ranks: TP 4 x PP 1 x CP 2 x DP 2"),
    ],
)
def test_the_small_model_fits_the_capped_layout(model, sizes, cap, layout):
    names = "tensor_model", "pipeline_model", "context", "expert_model"
    parallel = {f"{name}_parallel_size": size for name, size in zip(names, sizes, strict=True)}
    small = shrink(cap, **GPU, **parallel, expert_tensor_parallel_size=1)
    full = load_config(str(ROOT / "scripts" / "models" / f"{model}.json"))
    config = shrink_config(full, byte_tokenizer(), small)
    assert check_layout(small, config, plan_layout(small, 0).ranks).startswith(layout)
    for name in ("model_type", "tie_word_embeddings", "rope_parameters", "head_dim"):
        assert getattr(config, name) == getattr(full, name)
    assert config.num_attention_heads > config.num_key_value_heads


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma3_text", "mixtral", "phi3", "deepseek_v3"])
def test_other_architectures_shrink_from_their_full_size(tmp_path, family):
    write_model(AutoConfig.for_model(family), byte_tokenizer(), shrink(), tmp_path)
    assert load_config(str(tmp_path)).model_type == family
    assert (tmp_path / "model.safetensors").stat().st_size < 20e6
