"""Values that change over a run."""

import math

from relax.config.core import OptimizerSettings
from relax.config.settings import Settings


def learning_rate(settings: OptimizerSettings, update: int, total: int) -> float:
    """The rate of an update, numbered from 0. Neither warm-up nor decay makes the first or the last rate 0."""
    warmup = settings.warmup_updates(total)
    if update < warmup:
        return settings.lr * (update + 1) / warmup
    progress = (update - warmup) / max(1, total - warmup)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining[settings.lr_decay_style]


def learning_rates(settings: Settings, step: int) -> list[float]:
    """The rate of each update of a step. The SFT warm-up and the phase after it each go through the whole schedule."""
    phase, switch = settings.for_step(step), settings.sft_warmup_steps
    done, steps = (step - 1, switch) if step <= switch else (step - 1 - switch, settings.num_rollout - switch)
    count = phase.updates_per_step
    return [learning_rate(phase, done * count + number, steps * count) for number in range(count)]


def kl_adjustment(kl: float, target: float, samples: int, horizon: int) -> float:
    """The factor by which an adaptive KL coefficient changes after a step."""
    return 1 + min(max(kl / target - 1, -0.2), 0.2) * samples / horizon if math.isfinite(kl) else 1.0
