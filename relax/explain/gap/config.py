"""Experiments on the model's config: the values that an attached server has, and those that often go wrong."""

import copy
from collections.abc import Iterator
from typing import Any

from relax.explain.gap.case import Case, Cause
from relax.record.layout import flatten, plain

# For each key, the values that published models have, or that an engine falls back on.
COMMON_VALUES: dict[str, tuple[Any, ...]] = {
    "rope_theta": (1e4, 1e5, 5e5, 1e6, 5e6, 1e7),
    "rope_type": ("default",),
    "partial_rotary_factor": (1.0,),
    "rms_norm_eps": (1e-5, 1e-6),
    "norm_topk_prob": (True, False),
    "routed_scaling_factor": (1.0,),
    "sliding_window": (1 << 30,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "hidden_act": ("silu", "gelu", "gelu_pytorch_tanh"),
}


def values_of(config: Any) -> dict[str, Any]:
    """Those of the language model, with dotted names for nested ones."""
    return flatten(plain(config.get_text_config().to_dict()))


def examine_config(case: Case) -> Cause | None:
    ours = values_of(case.reference.config)
    changes: Iterator[dict[str, Any]] = (
        {key: value}
        for key, own in ours.items()
        for value in COMMON_VALUES.get(key.rpartition(".")[2], ())
        if own is not None and value != own
    )
    return next(filter(None, (try_config(case, change, "The engine") for change in changes)), None)


def try_config(case: Case, changes: dict[str, Any], who: str) -> Cause | None:
    config, ours = copy.deepcopy(case.reference.config), values_of(case.reference.config)
    try:
        for key, value in changes.items():
            *parents, last = key.split(".")
            holder = vars(config.get_text_config())
            for parent in parents:
                holder = holder[parent]
            holder[last] = value
        log_probs = case.reference.variant(config).log_probs(case.probe)
    except (RuntimeError, LookupError, TypeError, ValueError):  # The weights do not fit a model with these values.
        return None
    theirs = ", ".join(f"{key} = {value}" for key, value in changes.items())
    if not case.accounts_for_gap("Config", theirs, log_probs):
        return None
    return Cause(
        "config",
        f"{who} computes the model with {theirs}. The trainer has {', '.join(str(ours.get(key)) for key in changes)}.",
        "Give the engine the config.json of --hf-checkpoint, without overrides: a weight sync does not carry the "
        "config. If it has that file already, its version of transformers may read the key differently.",
        {"differences": {key: {"engine": value, "trainer": ours.get(key)} for key, value in changes.items()}},
    )
