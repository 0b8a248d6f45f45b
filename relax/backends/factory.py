"""Builds the trainer or the engine that the settings name. Each is imported only when chosen."""

from relax.backends.devices import check_dtype
from relax.backends.protocols import Engine, Rank, Trainer
from relax.config.settings import Settings


def make_trainer(settings: Settings, rank: Rank) -> Trainer:
    check_dtype(settings, rank.device)
    if settings.train_backend == "megatron":
        from relax.backends.megatron.trainer import MegatronTrainer

        return MegatronTrainer(settings, rank)
    from relax.backends.torch.trainer import TorchTrainer

    return TorchTrainer(settings, rank)


def make_engine(settings: Settings, num_gpus: int, url: str | None = None, *, updated: bool = True) -> Engine:
    """`updated`: it may be sent weights, and so must not keep a quantized model quantized."""
    if settings.rollout_backend == "sglang":
        from relax.backends.sglang.engine import SGLangEngine

        return SGLangEngine(settings, num_gpus, url, updated=updated)
    from relax.backends.torch.engine import TorchEngine

    check_dtype(settings, "cuda" if num_gpus else "cpu")
    return TorchEngine(settings, num_gpus)
