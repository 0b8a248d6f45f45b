import re
import subprocess
import sys

import pytest
from transformers import AutoConfig

from relax.backends.megatron.environment import environment
from relax.backends.megatron.layout import check_layout, check_shape
from relax.config.flags import Parser, parse_settings
from relax.config.settings import Settings
from relax.errors import UsageError
from tests.backends.megatron.ranks import layout

QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "rope_theta": 1e6}
DENSE = {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8}
SPARSE = {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4}
QWEN3_4B = AutoConfig.for_model("qwen3", **QWEN3, **DENSE, tie_word_embeddings=True)
QWEN3_30B = AutoConfig.for_model("qwen3_moe", **QWEN3, **SPARSE, num_experts=128, norm_topk_prob=True)
FLAGS_30B = f"""
    --disable-bias-linear --qk-layernorm --group-query-attention --num-attention-heads 32 --num-query-groups 4
    --kv-channels 128 --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --normalization RMSNorm
    --position-embedding-type rope --norm-epsilon 1e-6 --rotary-percent 1.0 --swiglu --vocab-size 151936
    --untie-embeddings-and-output-weights --rotary-base 1000000 --moe-ffn-hidden-size 768 --num-experts 128
    --moe-router-score-function softmax --moe-router-topk 8 --moe-layer-freq [{",".join("1" * 48)}]
    --moe-grouped-gemm --moe-token-drop-policy probs --moe-router-dtype fp32 --moe-permute-fusion
    --moe-aux-loss-coeff 0 --moe-router-load-balancing-type none --moe-token-dispatcher-type flex
    --moe-flex-dispatcher-backend deepep --tensor-model-parallel-size 4 --sequence-parallel
    --expert-model-parallel-size 8 --expert-tensor-parallel-size 1 --recompute-granularity full
    --recompute-method uniform --recompute-num-layers 1 --max-tokens-per-gpu 20480 --optimizer-cpu-offload
    --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer --attention-dropout 0.0 --hidden-dropout 0.0
    --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend flash
"""


def parse(flags):
    return parse_settings(flags.split(), Parser("relax", "", ""), Settings)[0]


def heads(queries, keys):
    sizes = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 12, "head_dim": 128}
    return AutoConfig.for_model("qwen3", num_attention_heads=queries, num_key_value_heads=keys, **sizes)


def test_tensor_parallelism_may_be_a_multiple_of_the_key_value_heads():
    config = AutoConfig.for_model("qwen3_5_moe", text_config={"num_attention_heads": 16, "num_key_value_heads": 2})
    assert check_layout(Settings(**layout(tp=4, ep=8, etp=1)), config, 8).startswith("8 ranks: TP 4 x PP 1")


def test_the_flags_of_a_real_mixture_of_experts_job():
    settings = parse(FLAGS_30B)
    check_shape(settings, QWEN3_30B)
    assert settings.model_parallel_ranks == 8
    assert check_layout(settings, QWEN3_30B, 16) == (
        "16 ranks: TP 4 x PP 1 x CP 1 x DP 4, sequence parallel; experts at TP 1 x EP 8 x DP 2"
    )
    assert environment(settings) == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


@pytest.mark.parametrize(
    ("config", "ranks", "options", "cause"),
    [
        (QWEN3_4B, 6, layout(tp=3), "--tensor-model-parallel-size 3 does not divide the 32 attention heads"),
        (QWEN3_30B, 64, layout(tp=64), "--tensor-model-parallel-size 64 does not divide the 32 attention heads"),
        (heads(12, 4), 6, layout(tp=6), "size 6 is neither a divisor nor a multiple of the 4 key-value heads"),
        (heads(12, 2), 6, layout(tp=6), "size 6 does not divide the 256 rows of the key projection"),
        (QWEN3_4B, 8, layout(pp=8), "--pipeline-model-parallel-size 8 does not divide the 36 layers"),
        (QWEN3_4B, 2, layout(pp=2, decoder_last_pipeline_num_layers=36), "36 layers, with 36 in the last stage"),
        (QWEN3_4B, 6, layout(tp=2, cp=2), "TP 2 x PP 1 x CP 2 does not divide the 6 trainer ranks"),
        (AutoConfig.for_model("gpt_oss"), 8, layout(tp=2, etp=2), "cannot split experts that have biases"),
        (AutoConfig.for_model("qwen3_5"), 32, layout(tp=4, cp=8), "CP 8 does not divide the delta net's 16 key heads"),
        (QWEN3_4B, 8, layout(ep=2), "--expert-model-parallel-size 2 needs a model with experts"),
        (QWEN3_30B, 24, layout(ep=3), "--expert-model-parallel-size 3 does not divide the 128 experts"),
        (QWEN3_30B, 8, layout(tp=4, ep=8), "expert TP 4 x EP 8 x PP 1 does not divide the 8 trainer ranks"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_some_that_do(config, ranks, options, cause):
    with pytest.raises(UsageError, match=re.escape(cause)) as refusal:
        check_layout(Settings(**options), config, ranks)
    offers = str(refusal.value).splitlines()[1:]
    assert len(offers) == 3
    for offer in offers:
        assert check_layout(parse(offer), config, ranks).startswith(f"{ranks} ranks")


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gemma2", {"architectures": ["Gemma2ForCausalLM"]}, "architecture Gemma2ForCausalLM"),
        ("gpt2", {}, "architecture gpt2"),
        ("llama", {"attention_bias": True}, "Llama with attention_bias"),
        ("llama", {"hidden_act": "gelu"}, "Llama with hidden_act 'gelu'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "Llama with partial_rotary_factor 0.5"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "Qwen3 with a quantization_config of awq"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "fp8 without a weight_block_size"),
        ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "Qwen3.5 with attn_output_gate False"),
        ("qwen3_next", {"layer_types": ["chunked_attention"] * 48}, "chunked_attention in layer_types"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "DeepSeek-V3 with scoring_func 'softmax'"),
        ("glm4_moe_lite", {"attention_bias": True}, "GLM-4.7-Flash with attention_bias"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "gpt-oss with swiglu_alpha 1.0"),
    ],
)
def test_other_architectures_are_refused_by_name(model_type, options, message):
    with pytest.raises(UsageError, match=message):
        check_layout(Settings(), AutoConfig.for_model(model_type, **options), 1)


def test_every_shape_flag_that_disagrees_is_named():
    with pytest.raises(UsageError) as refusal:
        check_shape(parse(FLAGS_30B + " --rotary-base 10000 --add-qkv-bias"), QWEN3_4B)
    named = re.findall(r"^  --([\w-]+)", str(refusal.value), re.MULTILINE)
    assert set(named) == {
        *("num-layers", "hidden-size", "ffn-hidden-size", "num-query-groups", "rotary-base", "add-qkv-bias"),
        *("untie-embeddings-and-output-weights", "num-experts", "moe-ffn-hidden-size", "moe-router-topk"),
        *("moe-router-score-function", "moe-layer-freq"),
    }
    assert "--rotary-base 10000, but config.json has rope_theta 1000000" in str(refusal.value)


def test_shape_flags_are_checked_for_models_that_only_the_torch_trainer_takes():
    check_shape(parse("--num-layers 12 --hidden-size 768 --normalization LayerNorm"), AutoConfig.for_model("gpt2"))
    with pytest.raises(UsageError, match=r"--num-layers 24, but config\.json has num_hidden_layers 12"):
        check_shape(parse("--num-layers 24"), AutoConfig.for_model("gpt2"))


@pytest.mark.parametrize("pattern", ["[0,1,1]", "([0]*1+[1]*2)", [0, 1, 1]])
def test_spellings_of_the_expert_pattern(pattern):
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[0])
    check_shape(Settings(moe_layer_freq=pattern), config)
    with pytest.raises(UsageError, match="experts in 48 of 48 layers"):
        check_shape(Settings(moe_layer_freq=pattern), QWEN3_30B)


@pytest.mark.parametrize(
    "flags",
    [
        "--hidden-dropout 0.1",
        "--moe-aux-loss-coeff 0.001",
        "--moe-router-load-balancing-type sinkhorn",
        "--moe-expert-capacity-factor 1.0",
        "--fp16",
        "--moe-layer-freq print(1)",
        "--moe-layer-freq [1]*99999999999",
        "--moe-layer-freq 0",
        "--decoder-last-pipeline-num-layers 2",
    ],
)
def test_flags_that_cannot_be_honoured_are_refused_by_name(flags):
    with pytest.raises(UsageError, match=flags.split()[0]):
        parse(flags)


def test_checking_needs_neither_megatron_nor_torch():
    program = (
        "import sys, relax.backends.megatron.layout; sys.exit('torch' in sys.modules or 'megatron' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
