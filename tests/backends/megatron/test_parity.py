"""Every layout takes the same three steps as the torch trainer, and as transformers with AdamW."""

import pytest

from tests.backends.megatron.expected import assert_trains_alike
from tests.backends.megatron.ranks import layout

FULL = {"recompute_granularity": "full"}
SELECTIVE = {"recompute_activations": True, "recompute_modules": ["core_attn", "layernorm", "mlp", "moe_act"]}
CASES = {
    "one-rank": ("llama", layout()),
    "tp2": ("llama", layout(tp=2)),
    "tp2-one-key-value-head": ("one-kv-head", layout(tp=2, **SELECTIVE)),
    "pp2-tied": ("llama", layout(pp=2)),
    "dp2": ("llama", layout(ranks=2)),
    "cp2": ("llama", layout(cp=2)),
    "ep2": ("moe", layout(ep=2)),
    "tp2-sequence-parallel-odd-vocabulary": ("qwen2", layout(tp=2, sequence_parallel=True, **FULL)),
    "tp2-qk-norm-selective-recompute": ("qwen3", layout(tp=2, micro_batch_size=2, **SELECTIVE)),
    "pp2-uneven-offloaded": ("qwen3", layout(pp=2, decoder_last_pipeline_num_layers=1, optimizer_cpu_offload=True)),
    "pp2-dp2-tied": ("llama", layout(pp=2, ranks=4, recompute_num_layers=2, **FULL)),
    "tp2-cp2-sequence-parallel": ("qwen3", layout(tp=2, cp=2, sequence_parallel=True, max_tokens_per_gpu=60)),
    "experts-split-by-tp": ("moe", layout(tp=2)),
    "experts-copied-across-tp": ("moe", layout(tp=2, etp=1)),
    "tp2-ep4": ("moe", layout(tp=2, ep=4, etp=1, **FULL)),
    "pp2-ep2-stage-without-experts": ("mixed", layout(pp=2, ep=2)),
}


@pytest.mark.parametrize("case", CASES)
def test_three_updates_agree(models, case):
    name, options = CASES[case]
    assert_trains_alike(models(name), **options)


@pytest.mark.parametrize(("name", "options"), [("llama", layout(ranks=3)), ("moe", layout(ep=2, cp=2, ranks=4))])
def test_a_batch_may_be_smaller_than_the_data_parallel_size(models, name, options):
    assert_trains_alike(models(name), size=1, **options)
