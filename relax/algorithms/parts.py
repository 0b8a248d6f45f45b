"""Finds an algorithm's parts, and calls each with what its parameters ask for."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from relax.algorithms.advantages import ADVANTAGES
from relax.algorithms.kl import ESTIMATORS
from relax.algorithms.losses import ENTROPY_LOSSES, POLICY_LOSSES
from relax.algorithms.strategies import STRATEGIES
from relax.config.section import flag
from relax.config.settings import Settings
from relax.errors import UsageError, suggestion
from relax.importing import import_for, is_path

TABLES: dict[str, Mapping[str, Callable[..., Any]]] = {
    "advantage_fn": ADVANTAGES,
    "policy_loss": POLICY_LOSSES,
    "kl_loss_type": ESTIMATORS,
    "kl_penalty_type": ESTIMATORS,
    "entropy_loss": ENTROPY_LOSSES,
    "sample_strategy": STRATEGIES,
}

# What verl and Trinity-RFT call the keys of a batch.
KEY_MAP = {
    **dict.fromkeys(("log_prob", "logprob"), "log_probs"),
    **dict.fromkeys(("old_log_prob", "old_logprob"), "old_log_probs"),
    **dict.fromkeys(("ref_log_prob", "ref_logprob"), "ref_log_probs"),
    **dict.fromkeys(("response_mask", "action_mask", "eos_mask"), "mask"),
    "rollout_log_prob": "rollout_log_probs",
    "vpreds": "outputs",
}


def part(settings: Settings, kind: str) -> Callable[..., Any]:
    chosen = getattr(settings, kind) or getattr(settings.algorithm_spec, kind)
    if callable(chosen):
        return chosen
    if is_path(chosen):
        return import_for(flag(kind), chosen)
    if chosen not in (table := TABLES[kind]):
        known = f"There are: {', '.join(table)}, and your own as file.py:function."
        raise UsageError(f"{flag(kind)}: there is no {chosen!r}.{suggestion(str(chosen), table)} {known}")
    return table[chosen]


@functools.cache
def parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """The names of a function's parameters, and whether each must be given."""
    every = inspect.signature(function).parameters.values()
    return {p.name: p.default is p.empty for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def keys_read(function: Callable[..., Any], settings: Settings) -> dict[str, str]:
    """Maps each of the function's parameters to the batch key that it reads."""
    names = KEY_MAP | settings.loss_key_map
    return {name: names.get(name, name) for name in parameters(function)}


def loss_keys(settings: Settings) -> set[str]:
    """What a loss can read in a run with these settings."""
    algorithm = settings.algorithm_spec
    keys = {"outputs", "weights", "sequence", "mask", "config"}
    keys |= {"scores"} if algorithm.trains_scorer else {"log_probs", "old_log_probs", "entropy"}
    keys |= {"rollout_log_probs"} if algorithm.use_rollout else set()
    keys |= {"advantages"} if algorithm.use_advantage else set()
    keys |= {"values", "returns"} if algorithm.use_critic else set()
    return keys | ({"ref_log_probs"} if settings.needs_reference else set())


def refuse_unknown_keys(settings: Settings, kind: str, offered: Collection[str]) -> None:
    function, known = part(settings, kind), {*offered, "settings"}
    for name, key in keys_read(function, settings).items():
        if parameters(function)[name] and key not in known and name not in settings.algorithm_args:
            raise UsageError(
                f"{flag(kind)} {getattr(function, '__name__', '')} reads {name!r}, which {settings.algorithm} does not "
                f"have with these settings. It has: {', '.join(sorted(known))}. Rename a key with --loss-key-map, or "
                "give a value in --algorithm-args."
            )


def call(function: Callable[..., Any], settings: Settings, offered: Mapping[str, Any]) -> Any:
    offered = {**offered, "settings": settings}
    found = {name: offered[key] for name, key in keys_read(function, settings).items() if key in offered}
    given = {name: value for name, value in settings.algorithm_args.items() if name in parameters(function)}
    return function(**given | found)
