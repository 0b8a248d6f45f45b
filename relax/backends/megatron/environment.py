"""Variables that must be set before a Megatron rank's process starts."""

from relax.config.megatron import MegatronSettings


def environment(settings: MegatronSettings) -> dict[str, str]:
    if max(settings.tensor_model_parallel_size, settings.expert_tensor_ranks, settings.context_parallel_size) > 1:
        # Megatron overlaps a collective with the next matrix product. A single CUDA queue keeps their launch order.
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return {}
