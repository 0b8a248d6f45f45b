"""Checkpoints as they are published: quantized, with stacked experts, and with multi-token-prediction layers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from relax.backends.export import export_model
from relax.backends.tensor_files import TensorFiles
from relax.errors import UsageError
from tests.backends.megatron.expected import distance, run, updates
from tests.backends.megatron.ranks import bytes_read, calls, layout, on_ranks, weights
from tests.backends.torch.helpers import make_trainer, random_batch, stock_model
from tests.families import add_tensors, bits, stored
from tests.quantized import save_quantized

FSDP = {"train_backend": "torch", "ranks": 3}
TRAINERS = {"megatron": layout(tp=2, ep=2, etp=1), "fsdp": FSDP, "torch": {"train_backend": "torch"}}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_quantized_weights_are_read_and_saved_plain(families, tmp_path, family, trainer):
    quantized, plain = save_quantized(families(family), tmp_path)
    found = run(quantized, [("save", tmp_path), weights], **TRAINERS[trainer])[0][-1]
    expected = stock_model(plain).state_dict()
    assert bits(found) == bits(expected) == bits(stock_model(tmp_path / "model").state_dict())
    assert "quantization_config" not in json.loads((tmp_path / "model" / "config.json").read_text())


@pytest.mark.parametrize(
    ("suffix", "tensor", "config", "message"),
    [
        ("_scale_inv", None, {}, "o_proj.weight is quantized, but its scales, .*_scale_inv, are missing"),
        ("_scale_inv", torch.ones(1, 1), {}, r"has shape \[1, 1\], but weight_block_size makes \[4, 3\]"),
        ("_unused", None, {"quantization_config": None}, "holds FP8 weights, but config.json has no weight_block_size"),
    ],
)
def test_scales_that_do_not_fit_are_refused(families, tmp_path, suffix, tensor, config, message):
    quantized, name = save_quantized(families("deepseek_v3"), tmp_path)[0], "model.layers.0.self_attn.o_proj.weight"
    add_tensors(quantized, {name + suffix: tensor}, **config)
    with pytest.raises(UsageError, match=message):
        TensorFiles(Path(quantized)).read(name)


@pytest.mark.parametrize("trainer", ["megatron", "torch"])
@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5_moe", "mtp.fc.weight"), ("glm4_moe", "model.layers.2.eh_proj.weight")]
)
def test_multi_token_prediction_survives_training_and_export(families, tmp_path, family, name, trainer):
    source, extra = shutil.copytree(families(family), tmp_path / "source"), torch.randn(64, 128)
    add_tensors(source, {name: extra})
    if "qwen" in family:  # Its published experts are stacked, and its tower is not trained by text.
        stacks = {name: t for name, t in stock_model(source).state_dict().items() if ".experts." in name}
        add_tensors(source, {name: None for name in stored(source) if ".experts." in name} | stacks)
    steps = [*updates(random_batch(), 1), ("save", tmp_path), ("load", tmp_path), weights]
    trained = run(str(source), steps, weight_decay=0.0, **TRAINERS[trainer])[0][-1]
    export_model(tmp_path, tmp_path / "export", dtype="bfloat16")
    for folder in (tmp_path / "model", tmp_path / "export"):
        assert torch.equal(TensorFiles(folder).read(name), extra)
    assert bits(stock_model(tmp_path / "model").state_dict()) == bits(trained)
    tower = {name: tensor for name, tensor in stored(source).items() if "visual" in name}
    assert bits({name: trained[name] for name in tower}) == bits(tower)


@pytest.mark.parametrize("trainer", ["megatron", "torch"])
def test_the_key_by_which_sglang_finds_the_delta_nets_is_saved(families, tmp_path, trainer):
    add_tensors(source := shutil.copytree(families("qwen3_next"), tmp_path / "source"), {}, layer_types=None)
    run(str(source), [("save", tmp_path)], train_backend=trainer)
    assert json.loads((tmp_path / "model" / "config.json").read_text())["full_attention_interval"] == 2


def test_an_fsdp_rank_reads_only_its_own_rows_and_trains_alike(families, tmp_path):
    folder, steps = families("qwen3_5_moe_text"), [*updates(random_batch(), 2), weights]
    size = sum(tensor.nbytes for tensor in stored(folder).values())
    counts = on_ranks(bytes_read, hf_checkpoint=folder, **FSDP)
    assert sum(counts) == size and max(counts) < size / 2
    expected = calls(make_trainer(folder, adam_eps=1e-5), steps)[-1]
    resumed = [steps[0], ("save", tmp_path), steps[0], ("load", tmp_path), *steps[1:]]
    assert distance(on_ranks(calls, resumed, hf_checkpoint=folder, adam_eps=1e-5, **FSDP)[0][-1], expected) < 1e-5
