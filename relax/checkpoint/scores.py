"""Fingerprints what rewards, losses and held-out scores depend on, so that only comparable ones are compared."""

import contextlib
import hashlib
import importlib.util
import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relax.config.episodes import DRIVERS
from relax.config.settings import Settings
from relax.importing import GIVEN, given, is_path

LOSS_CODE = ("algorithm", "policy_loss", "entropy_loss", "kl_loss_type")
_REWARD_SETTINGS = {
    *("rm_type", "custom_rm_path", "rm_weights", "reward_key", "rm_format_regex", "rm_url", "reward_model"),
    *("genrm_model_path", "genrm_template", "genrm_rubric", "genrm_verdict", "genrm_sampling_config", *DRIVERS),
}
_EVAL_SETTINGS = {
    *("n_samples_per_eval_prompt", "eval_temperature", "eval_top_p", "eval_max_response_len"),
    *("rollout_max_response_len", "system_prompt", "max_turns", "dpo_beta"),
}


def _code_id(path: str) -> str:
    """Identifies a function by its name and the contents of its file, so that the file may move."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    with contextlib.suppress(ImportError, ValueError, OSError, TypeError):
        if path.startswith(GIVEN):
            return f"{name} {inspect.getsource(given(path))}"
        file = Path(where).expanduser() if where.endswith(".py") else Path(where.replace(".", "/") + ".py")
        if not file.is_file() and (spec := importlib.util.find_spec(where.partition(".")[0])) and spec.origin:
            file = Path(spec.origin).parent.parent / file if spec.submodule_search_locations else Path(spec.origin)
        return f"{name} {hashlib.sha256(file.read_bytes()).hexdigest()}"
    return path


def loss_fingerprints(settings: Settings) -> dict[str, str]:
    """Of each part of the loss that is the user's own code, by setting."""
    return {name: _digest(_code_id(path)) for name in LOSS_CODE if is_path(path := getattr(settings, name))}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def reward_fingerprint(settings: Settings) -> str:
    values = settings.model_dump(mode="json", include=_REWARD_SETTINGS)
    for name in ("custom_rm_path", "environment", "agent", "custom_generate_function_path"):
        values[name] = values[name] and _code_id(values[name])
    if "code" in settings.reward_terms():
        values |= settings.model_dump(mode="json", include={"sandbox_timeout", "sandbox_memory_mb", "sandbox_packages"})
    if settings.environment_args:
        values |= settings.model_dump(mode="json", include={"environment_args"})
    values["tools"] = list(map(_code_id, settings.tools))
    values["rm_weights"] = {_code_id(term) if is_path(term) else term: w for term, w in settings.rm_weights.items()}
    values["reward_model"] = settings.reward_model and Path(settings.reward_model).name
    values["genrm_model_path"] = settings.genrm_model_path and Path(settings.genrm_model_path).name
    sources = {name: reward_fingerprint(own) for name, own in settings.by_source().items() if name}
    return _digest(values | ({"sources": sources} if sources else {}))


def score_scale(settings: Settings, held_out: Iterable[str]) -> str:
    """A digest that is equal for checkpoints with comparable scores. `held_out` has the data sets' fingerprints."""
    if settings.has_entries:
        return _digest([[score_scale(own, ()) for own in settings.by_held_out_set().values()], sorted(held_out)])
    sampling = settings.model_dump(mode="json", include=_EVAL_SETTINGS)
    sampling |= settings.model_dump(include={"eval_top_k"}, exclude_none=True)
    return _digest([reward_fingerprint(settings.for_evaluation()), sampling, sorted(held_out)])
