import functools
import importlib.util

import pytest

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
UNTIED = {"tie_word_embeddings": False}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1}),
    "qwen2": ("qwen2", {"vocab_size": 259, **UNTIED}),
    "qwen3": ("qwen3", {"head_dim": 24, "num_hidden_layers": 3, "rope_parameters": YARN}),
    "moe": ("qwen3_moe", UNTIED),
    "mixed": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    # Every matrix is 64 by 64, so a lost transpose changes no shape.
    "square": (
        "qwen3_moe",
        {"num_key_value_heads": 4, "intermediate_size": 64, "moe_intermediate_size": 64, "mlp_only_layers": [1]},
    ),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of a tiny model by its name in MODELS."""
    if not importlib.util.find_spec("megatron"):
        pytest.skip("needs the megatron extra")
    from tests.tiny import save_tiny_model

    @functools.cache
    def folder(name, seed=0):
        model_type, overrides = MODELS[name]
        return save_tiny_model(tmp_path_factory.mktemp(name), model_type, seed, **overrides)

    return folder
