"""All settings of a run, as one flat, frozen object."""

from typing import Any, Self

from pydantic import model_validator

from relax.config.algorithm import AlgorithmSettings, FamilySettings, PhaseSettings
from relax.config.asynchrony import AsyncSettings, FaultSettings
from relax.config.core import (
    CheckpointSettings,
    EvaluationSettings,
    ModelSettings,
    OptimizerSettings,
    SamplingSettings,
    SizeSettings,
)
from relax.config.data import DataSettings
from relax.config.debugging import DebugSettings
from relax.config.doctor import DoctorSettings
from relax.config.episodes import EpisodeSettings
from relax.config.megatron import MegatronSettings
from relax.config.placement import PlacementSettings
from relax.config.recording import RecordingSettings
from relax.config.registry import OTHER_NAMES, Algorithm, find_algorithm
from relax.config.rewards import RewardSettings
from relax.config.sglang import SGLangSettings
from relax.config.sources import Entry, HeldOutSet
from relax.config.tuning import TuningSettings
from relax.errors import UsageError

# Turns off the KL, entropy and importance terms, and the user's replacements for the algorithm's parts.
_PLAIN_LOSS: dict[str, Any] = {
    **{"use_kl_loss": False, "kl_coef": 0.0, "kl_target": None, "entropy_coef": 0.0, "use_tis": False},
    "use_rollout_logprobs": False,
    **dict.fromkeys(("advantage_fn", "policy_loss", "sample_strategy", "loss_aggregation")),
}


class Settings(
    ModelSettings,
    DataSettings,
    RewardSettings,
    SizeSettings,
    SamplingSettings,
    EpisodeSettings,
    AlgorithmSettings,
    FamilySettings,
    PhaseSettings,
    OptimizerSettings,
    TuningSettings,
    EvaluationSettings,
    CheckpointSettings,
    PlacementSettings,
    AsyncSettings,
    FaultSettings,
    RecordingSettings,
    DoctorSettings,
    DebugSettings,
    MegatronSettings,
    SGLangSettings,
):
    """Users' functions receive this as `args`. A part that needs one section asks for that section's type."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_algorithm(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = str(values.get("algorithm", "grpo"))
        name = OTHER_NAMES.get(name, name)
        corrected = {"use_tis": False} if values.get("use_rollout_logprobs") else {}
        return {**find_algorithm(name).defaults, **corrected, **values, "algorithm": name}

    @model_validator(mode="after")
    def _one_correction(self) -> Self:
        if self.use_rollout_logprobs and self.use_tis:
            raise ValueError("--use-tis and --use-rollout-logprobs would each correct for the engine. Give one.")
        return self

    @model_validator(mode="after")
    def _entries_are_valid(self) -> Self:
        if self.has_entries:
            try:
                self.variants()
            except UsageError as error:
                raise ValueError(str(error)) from None
        return self

    @property
    def has_entries(self) -> bool:
        """Whether a source or a held-out set may have settings of its own."""
        return bool(self.sources) or any(isinstance(each, HeldOutSet) for each in self.eval_prompt_data.values())

    def by_source(self) -> dict[str, Self]:
        """The settings of each source. Plain paths are one source without a name."""
        sources = {each.name: self._with(each, each.name, self, prompt_data=each.path) for each in self.sources}
        return sources or {"": self}

    def by_held_out_set(self) -> dict[str, Self]:
        """The settings of each set. One that has a source's name starts from that source's settings."""
        sources, sets = self.by_source(), {}
        for name, given in self.eval_prompt_data.items():
            sets[name] = sources.get(name, self).for_evaluation()
            if self.has_entries:
                entry = given if isinstance(given, HeldOutSet) else HeldOutSet(path=given)
                own: dict[str, Any] = {"eval_rm_type": None} if "rm_weights" in entry.changes else {}
                sets[name] = sets[name]._with(entry, name, self, prompt_data="", **own)
        return sets

    def variants(self) -> list[Self]:
        return [*self.by_source().values(), *self.by_held_out_set().values()] if self.has_entries else [self]

    def _with(self, entry: Entry, name: str, run: Self, **changes: Any) -> Self:
        if isinstance(media := entry.changes.get("multimodal_keys"), dict) and "video" not in media:
            changes["use_audio_in_video"] = False
        try:
            settings = self.replace(**entry.changes, **changes, eval_prompt_data={})
        except UsageError as error:
            raise UsageError(f"the {entry.KIND} {name}: {error}") from None
        if kinds := sorted(settings.multimodal_keys.keys() - run.multimodal_keys.keys()):
            raise UsageError(f"the {entry.KIND} {name} has {kinds[0]}s, so the run's --multimodal-keys must name them.")
        if not (entry.path or settings.has_own_tasks):
            raise UsageError(f"the {entry.KIND} {name} has no path.")
        return settings

    @property
    def longest_response(self) -> int:
        """The limit of a training response, over all sources."""
        return max(each.rollout_max_response_len for each in self.by_source().values())

    @property
    def algorithm_spec(self) -> Algorithm:
        return find_algorithm(self.algorithm)

    @property
    def samples_responses(self) -> bool:
        """Whether the run has engines and rewards."""
        return self.algorithm_spec.use_rollout and not self.debug_train_only

    @property
    def needs_reference(self) -> bool:
        return self.has_kl_term or self.algorithm_spec.use_reference

    @property
    def reference_model(self) -> str:
        return self.teacher_load or self.ref_load or self.hf_checkpoint

    @property
    def loads_reference(self) -> bool:
        """Under LoRA, the policy with its adapter off can be the reference."""
        return self.needs_reference and not (self.lora_rank and self.reference_model == self.hf_checkpoint)

    @property
    def may_have_media(self) -> bool:
        """Tools and the user's own episode code can add images."""
        return bool(self.multimodal_keys or self.has_episodes)

    @property
    def has_episodes(self) -> bool:
        """Whether any source or held-out set has episodes of several turns."""
        return any(each.drivers for each in self.variants())

    def may_outgrow(self, window: int | None) -> bool:
        """Whether a sequence may be longer than a model's sliding window."""
        if not window:
            return False
        if self.has_entries:
            return any(each.may_outgrow(window) for each in self.variants())
        if self.drivers and (self.max_episode_tokens or window + 1) > window:
            return True
        response = max(self.rollout_max_response_len, self.eval_max_response_len or 0)
        return not self.rollout_max_prompt_len or self.rollout_max_prompt_len + response > window

    @property
    def default_reward(self) -> str | None:
        return super().default_reward or ("environment" if set(self.drivers) - {"tools"} else None)

    @property
    def served_roles(self) -> list[str]:
        """The models that score responses, and that the run itself must start."""
        roles = {"genrm": self.genrm_model_path and not self.genrm_url, "reward_model": self.reward_model}
        return [role for role, wanted in roles.items() if wanted and self.samples_responses]

    @property
    def models(self) -> dict[str, str]:
        """The models that a run loads, by the setting that names each."""
        wanted = {
            "hf_checkpoint": True,
            "ref_load": self.needs_reference,
            "teacher_load": self.needs_reference,
            "critic_load": self.algorithm_spec.use_critic,
            "reward_model": "reward_model" in self.served_roles,
            "genrm_model_path": "genrm" in self.served_roles,
        }
        return {name: getattr(self, name) for name, used in wanted.items() if used and getattr(self, name)}

    def for_step(self, step: int) -> Self:
        """The settings that a step trains with. A step of the warm-up is one SFT update."""
        if step > self.sft_warmup_steps:
            return self
        return self.replace(
            **_PLAIN_LOSS,
            algorithm="sft",
            calculate_per_token_loss=True,
            lr=self.lr if self.sft_lr is None else self.sft_lr,
            rollout_batch_size=self.sft_batch_size or self.rollout_batch_size,
            global_batch_size=None,
        )

    def for_score_head(self, model: str) -> Self:
        """The settings that load `model` with a score head."""
        return self.replace(**_PLAIN_LOSS, algorithm="reward", hf_checkpoint=model, use_rollout_routing_replay=False)

    def for_critic(self) -> Self:
        """The critic is a score head that is trained on the value loss, at its own learning rate."""
        own: dict[str, Any] = {"lr": self.lr if self.critic_lr is None else self.critic_lr}
        if self.critic_lr_warmup_iters is not None:
            own |= {"lr_warmup_iters": self.critic_lr_warmup_iters, "lr_warmup_fraction": None}
        return self.for_score_head(self.critic_load or self.hf_checkpoint).replace(policy_loss="value", **own)

    def for_judge(self) -> "Settings":
        """Those of the judge's engine."""
        names = {"max_context_len": "context-length"}
        flags = {
            names.get(name, name.replace("_", "-")): [] if value is True else [str(value)]
            for name, value in self.genrm_engine_config.items()
            if value is not False
        }
        shared = ("dtype", "trust_remote_code", "seed", "sglang_python", "startup_timeout", "engine_timeout")
        return Settings(
            **{name: getattr(self, name) for name in shared},
            hf_checkpoint=self.genrm_model_path or "",
            rollout_backend=self.genrm_backend or self.rollout_backend,
            rollout_max_response_len=self.judge_sampling.max_response_len,
            rollout_num_gpus_per_engine=self.genrm_num_gpus_per_engine,
            sglang_args=flags,
        )
