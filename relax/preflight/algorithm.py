"""Checks the algorithm and its parts against the other settings."""

import math
from typing import Any

from relax.algorithms import parts
from relax.algorithms.advantages import COMPARE_WITHIN_A_GROUP, gae, teacher_gap
from relax.algorithms.losses import OF_PAIRS
from relax.backends import models
from relax.backends.megatron.families import describe
from relax.config.section import flag
from relax.config.settings import Settings
from relax.data.mixture import Prompts
from relax.errors import UsageError
from relax.rollout.filters import load_filter

# These settings only affect rollouts, so an algorithm without rollouts refuses them.
NEED_ROLLOUTS = (
    "sft_data",
    "sft_warmup_steps",
    "kl_coef",
    "kl_target",
    "max_staleness",
    "use_tis",
    "use_rollout_logprobs",
)


def fitted_to(settings: Settings, rows: Prompts) -> Settings:
    """What only the data can settle: the steps of --num-epoch, and whether a reward model learns from scores."""
    changes: dict[str, Any] = {}
    if settings.num_epoch:
        steps = math.ceil(round(settings.num_epoch * len(rows) / settings.rollout_batch_size, 6))
        changes["num_rollout"] = settings.sft_warmup_steps + steps
    if not settings.algorithm_spec.use_rollout:  # A row is as many samples as it has responses.
        changes["n_samples_per_prompt"] = 2 if rows.schema == "pairs" else 1
    if rows.schema == "scores" and not settings.policy_loss and settings.algorithm_spec.policy_loss == "pairwise":
        changes["policy_loss"] = "scored"
    return settings.replace(**changes)


def check_algorithm(settings: Settings, config: Any) -> None:
    algorithm = settings.algorithm_spec
    if problem := algorithm.check(settings):
        raise UsageError(f"--algorithm {settings.algorithm}: {problem}.")
    _check_parts(settings)
    if not algorithm.can_balance_batch:
        size, unit = settings.n_samples_per_prompt, "group" if algorithm.use_rollout else "pair"
        for name, value in (
            ("global_batch_size", settings.global_batch_size),
            ("micro_batch_size", settings.samples_per_pass),
        ):
            if value and value % size:
                raise UsageError(
                    f"{flag(name)} {value} would split a {unit} across batches: it counts samples, and a {unit} is "
                    f"{size}. Give a multiple of {size}."
                )
    if settings.teacher_load and (settings.ref_load or settings.has_kl_term or not algorithm.use_reference):
        raise UsageError("--teacher-load takes the reference's place in --algorithm distill: no --ref-load or KL term.")
    if settings.use_rollout_routing_replay and not ((family := describe(config)) and family.experts):
        why = "has no experts" if family else "is of no family whose router Relax knows"
        raise UsageError(f"--use-rollout-routing-replay: this {config.model_type} model {why}.")
    if algorithm.use_rollout:
        _check_rollouts(settings)
    elif given := [name for name in NEED_ROLLOUTS if getattr(settings, name)]:
        raise UsageError(f"{flag(given[0])} needs rollouts, and {settings.algorithm} has none.")
    elif settings.prompt_sampling != "uniform":
        raise UsageError(f"--prompt-sampling pass_rate needs rollouts, and {settings.algorithm} has none.")
    elif settings.ppo_epochs > 1:
        raise UsageError(f"--ppo-epochs needs rollouts, and {settings.algorithm} has none. Use --num-epoch.")
    elif settings.rollout_temperature != 1:
        raise UsageError(f"{settings.algorithm} samples nothing, and --rollout-temperature would scale its logits.")


def _check_parts(settings: Settings) -> None:
    algorithm = settings.algorithm_spec
    for kind in ("kl_loss_type", "kl_penalty_type"):
        parts.part(settings, kind)
    for kind in ("policy_loss", *["entropy_loss"] * bool(settings.entropy_coef)):
        parts.refuse_unknown_keys(settings, kind, parts.loss_keys(settings))
    parts.refuse_unknown_keys(settings, "sample_strategy", ("sources", "step"))
    if parts.part(settings, "policy_loss") in OF_PAIRS and (
        algorithm.can_balance_batch or settings.n_samples_per_prompt != 2
    ):
        raise UsageError(f"--policy-loss {settings.policy_loss} needs pairs, as --algorithm dpo and reward read them.")
    if not algorithm.use_advantage:
        if settings.advantage_fn:
            raise UsageError(f"--advantage-fn has no use under {settings.algorithm}, which has no advantages.")
        return
    parts.refuse_unknown_keys(settings, "advantage_fn", ("batch",))
    advantage = parts.part(settings, "advantage_fn")
    if advantage in COMPARE_WITHIN_A_GROUP and settings.n_samples_per_prompt < 2:
        raise UsageError(
            f"{settings.algorithm.upper()} compares the responses to one prompt, so "
            "--n-samples-per-prompt must be at least 2."
        )
    if (advantage is gae and not algorithm.use_critic) or (advantage is teacher_gap and not settings.needs_reference):
        raise UsageError(f"--advantage-fn {advantage.__name__} needs a model that {settings.algorithm} does not have.")


def _check_rollouts(settings: Settings) -> None:
    if (settings.over_sampling_batch_size or settings.rollout_batch_size) < settings.rollout_batch_size:
        raise UsageError(f"--over-sampling-batch-size is less than --rollout-batch-size {settings.rollout_batch_size}.")
    if settings.kl_target and not settings.has_kl_term:
        raise UsageError("--kl-target adapts a KL term, but none is on. Add --use-kl-loss or --kl-coef.")
    if settings.sft_warmup_steps and not settings.sft_data:
        raise UsageError("--sft-warmup-steps needs demonstrations as --sft-data.")
    if (
        settings.sft_data
        and not settings.sft_warmup_steps
        and parts.part(settings, "sample_strategy") is parts.STRATEGIES["rollouts"]
    ):
        raise UsageError("--sft-data would not be used. Add --sft-warmup-steps, or choose --algorithm mix.")
    if settings.num_critic_only_steps and not settings.algorithm_spec.use_critic:
        raise UsageError(f"--num-critic-only-steps needs a critic, which {settings.algorithm} does not have.")
    load_filter(settings)


def check_other_models(settings: Settings, config: Any, tokenizer: Any) -> None:
    """The reference, the teacher and the critic read the policy's token ids."""
    for setting in settings.models.keys() & {"ref_load", "teacher_load", "critic_load"}:
        name = getattr(settings, setting)
        try:
            theirs = models.load_config(name, settings.trust_remote_code)
        except UsageError as error:
            optional = ", and may be left out" * (setting != "teacher_load")
            raise UsageError(f"{flag(setting)} takes a Hugging Face model{optional}: {error}") from None
        sizes = theirs.get_text_config().vocab_size, config.get_text_config().vocab_size
        if sizes[0] < sizes[1] or (sizes[0] > sizes[1] and setting == "ref_load"):
            raise UsageError(
                f"{flag(setting)} has a vocabulary of {sizes[0]} tokens, but --hf-checkpoint has {sizes[1]}."
            )
        if (
            setting != "ref_load"
            and models.load_tokenizer(name, settings.trust_remote_code).get_vocab() != tokenizer.get_vocab()
        ):
            raise UsageError(
                f"{flag(setting)} has another tokenizer than --hf-checkpoint, whose token ids it must read."
            )
    if settings.algorithm_spec.use_critic:
        name = settings.critic_load or settings.hf_checkpoint
        models.refuse_unless_scorer(models.load_config(name, settings.trust_remote_code), name)
