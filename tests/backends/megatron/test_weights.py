"""Hugging Face to Megatron and back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from relax.errors import UsageError
from tests.backends.megatron.expected import distance, run, with_stacked_experts
from tests.backends.megatron.ranks import build_without_sinks, in_parts, layout, on_ranks, use_small_shards, weights
from tests.backends.torch.helpers import padded_scores, random_batch, stock_model
from tests.families import bits, stock_class, stored


def stock_weights(folder):
    return {name: parameter.detach() for name, parameter in stock_model(folder).named_parameters()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", layout(tp=2, pp=2)),
        ("qwen2", layout(tp=2)),
        ("qwen3", layout(cp=2)),
        ("moe", layout(tp=2, ep=2)),
        ("square", layout(tp=2)),
    ],
)
def test_there_and_back_is_bit_exact_and_scores_alike(models, tmp_path, name, options):
    """A transpose lost in both directions would survive the round trip, so the scores are compared too."""
    batch = random_batch()
    results = run(models(name), [use_small_shards, ("save", tmp_path), weights, ("log_probs", batch)], **options)
    expected = torch.cat(padded_scores(stock_model(models(name)), batch, 0.7)[0]).detach()
    for *_, found, log_probs in results:
        assert list(bits(found).items()) == list(bits(stock_weights(models(name))).items())
        np.testing.assert_allclose(np.concatenate(log_probs), expected, atol=2e-5)
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 3
    assert bits(stored(tmp_path / "model")) == bits(stored(models(name)))
    exported = torch.cat(padded_scores(stock_model(tmp_path / "model"), batch, 0.7)[0]).detach()
    assert torch.equal(exported, expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_vl_moe"])
def test_experts_are_joined_a_few_at_a_time(families, tmp_path, family):
    """One family for each way in which checkpoints hold experts: one by one, stacked, and transposed."""
    folder = families(family)
    stock = stock_class(folder).from_pretrained(folder).state_dict()
    stacks = {name: tensor for name, tensor in stock.items() if ".experts." in name and tensor.dim() == 3}
    largest = max(stacks.values(), key=torch.numel)
    limit = (len(largest) // 2 + 1) * largest[0].numel()  # The parts are uneven, and the first spans both ranks.

    options = {"hf_checkpoint": folder, "rollout_backend": "sglang"} | layout(ep=2)
    for sent, most_saved, most in on_ranks(in_parts, limit, tmp_path, **options):
        assert most_saved == limit and (most == limit or family == "gpt_oss")  # SGLang takes gpt-oss's whole.
        stacked = with_stacked_experts(sent)
        assert all(torch.equal(stacked[name], stack) for name, stack in stacks.items())
    assert bits(stored(tmp_path / "model")) == bits(stored(folder))


def test_bfloat16_comes_back_as_it_went_in(models, tmp_path):
    model = stock_model(models("qwen2")).to(torch.bfloat16)
    model.model.norm.weight.data[0] = -0.0  # Adding zeros to it as a number would lose its sign.
    model.save_pretrained(tmp_path / "source", max_shard_size="50KB")
    run(str(tmp_path / "source"), [("save", tmp_path)], dtype="bfloat16", **layout(tp=2))
    assert bits(stored(tmp_path / "model")) == bits(stored(tmp_path / "source"))
    assert json.loads((tmp_path / "model" / "config.json").read_text())["dtype"] == "bfloat16"


def test_fused_experts_in_a_pickle_with_only_the_head_of_the_tied_pair(models, tmp_path):
    expected = stock_weights(models("mixed"))
    shutil.copy(Path(models("mixed")) / "config.json", tmp_path)
    torch.save(
        {n.replace("model.embed_tokens", "lm_head"): t for n, t in expected.items()}, tmp_path / "pytorch_model.bin"
    )
    assert distance(run(str(tmp_path), [weights], **layout(ep=2))[1][0], expected) == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lack the tensor model.norm.weight"),
        (
            lambda tensors: tensors.update({"model.embed_tokens.weight": torch.zeros(300, 64)}),
            r"model.embed_tokens.weight has shape \[300, 64\], but the model's is \[258, 64\]",
        ),
        (
            lambda tensors: tensors.update({"model.layers.2.mlp.up_proj.weight": torch.zeros(96, 64)}),
            "has the tensor model.layers.2.mlp.up_proj.weight for which its config.json has no place",
        ),
        (None, "cannot read the weights in .*model.safetensors"),
    ],
)
def test_weights_that_do_not_fit_are_refused(models, tmp_path, damage, message):
    shutil.copytree(models("llama"), tmp_path, dirs_exist_ok=True)
    file = tmp_path / "model.safetensors"
    if damage:
        tensors = stored(models("llama"))
        damage(tensors)
        save_file(tensors, file)
    else:
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match=message):
        run(str(tmp_path), [])


def test_a_tensor_that_no_map_consumes_is_refused(models, families):
    with pytest.raises(UsageError, match=r"has the tensor model\.layers\.0\.self_attn\.sinks, and Megatron's has not"):
        on_ranks(build_without_sinks, hf_checkpoint=families("gpt_oss"))
