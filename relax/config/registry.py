"""What an algorithm declares, and the table of those that are built in. The parts are in `relax.algorithms`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from relax.config.algorithm import FamilySettings, PhaseSettings
from relax.errors import UsageError, suggestion
from relax.importing import import_object, is_path

Schema: TypeAlias = Literal["prompts", "demonstrations", "pairs", "scores"]
Part: TypeAlias = str | Callable[..., Any]
"""A built-in part's name, the path of a function, or the function."""


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Left as it is, this is GRPO. The flag of a part's name replaces that part."""

    advantage_fn: Part | None = "group_relative"
    policy_loss: Part = "clipped"
    kl_loss_type: Part = "k2"
    entropy_loss: Part = "bonus"
    sample_strategy: Part = "rollouts"
    schemas: tuple[Schema, ...] = ("prompts",)
    """The kinds of row that --prompt-data may hold. Engines run only for prompts."""
    use_critic: bool = False
    use_reference: bool = False
    """Load the reference even without a KL term."""
    use_reward: bool = True
    """If false, responses are scored only if a reward is given, and only to be reported."""
    can_balance_batch: bool = True
    """If false, a group stays together, in order, in one pass of the model."""
    trains_scorer: bool = False
    """The model gives a score instead of the next token."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings, for where the user gives none."""
    check: Callable[[Any], str | None] = lambda settings: None
    """Returns what is wrong with the settings, if anything."""

    @property
    def use_rollout(self) -> bool:
        return "prompts" in self.schemas

    @property
    def use_advantage(self) -> bool:
        return self.advantage_fn is not None


def _check_dpo(s: Any) -> str | None:
    if s.aggregation != "sample":
        return "it weighs every pair the same, so --loss-aggregation must be sample"
    return "the RSO loss has no --label-smoothing" if s.policy_loss == "rso" and s.label_smoothing else None


def _check_mix(s: PhaseSettings) -> str | None:
    return None if s.sft_data else "it needs the expert's demonstrations as --sft-data"


def _check_distillation(s: FamilySettings) -> str | None:
    return None if s.teacher_load else "it needs the teacher, a Hugging Face name or folder, as --teacher-load"


_EXAMPLES: dict[str, Any] = {"advantage_fn": None, "sample_strategy": "examples", "use_reward": False}
_PER_TOKEN = {"calculate_per_token_loss": True}

ALGORITHMS = {
    "sft": Algorithm(
        **_EXAMPLES, policy_loss="sft", schemas=("demonstrations",), defaults=_PER_TOKEN | {"n_samples_per_prompt": 1}
    ),
    "reward": Algorithm(
        **_EXAMPLES,
        policy_loss="pairwise",
        schemas=("pairs", "scores"),
        can_balance_batch=False,
        trains_scorer=True,
        defaults={"n_samples_per_prompt": 2},
    ),
    "dpo": Algorithm(
        **_EXAMPLES,
        policy_loss="dpo",
        schemas=("pairs",),
        use_reference=True,
        can_balance_batch=False,
        defaults={"n_samples_per_prompt": 2},
        check=_check_dpo,
    ),
    "ppo": Algorithm(advantage_fn="gae", use_critic=True, defaults=_PER_TOKEN | {"n_samples_per_prompt": 1}),
    "grpo": Algorithm(),
    "dr_grpo": Algorithm(defaults={"disable_grpo_std_normalization": True, "loss_aggregation": "constant"}),
    "dapo": Algorithm(
        defaults=_PER_TOKEN
        | {"eps_clip_high": 0.28, "dynamic_sampling_filter_path": "nonzero_std", "overlong_penalty": 1.0}
    ),
    "gspo": Algorithm(policy_loss="gspo", defaults={"eps_clip": 3e-4, "eps_clip_high": 4e-4}),
    "cispo": Algorithm(policy_loss="cispo", defaults=_PER_TOKEN | {"eps_clip": 1.0, "eps_clip_high": 4.0}),
    "sapo": Algorithm(policy_loss="sapo"),
    "rloo": Algorithm(advantage_fn="leave_one_out", policy_loss="sequence_clipped"),
    "reinforce_pp": Algorithm(advantage_fn="whitened_returns", defaults=_PER_TOKEN),
    "opmd": Algorithm(advantage_fn="opmd", policy_loss="opmd", defaults=_PER_TOKEN),
    "mix": Algorithm(sample_strategy="mix", defaults=_PER_TOKEN, check=_check_mix),
    "distill": Algorithm(
        advantage_fn="teacher_gap", use_reference=True, use_reward=False, defaults=_PER_TOKEN, check=_check_distillation
    ),
}
OTHER_NAMES = {"reinforce_plus_plus": "reinforce_pp", "on_policy_distillation": "distill", "opd": "distill"}


def find_algorithm(name: str) -> Algorithm:
    """Raises ValueError if there is none."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    if not is_path(name):
        known = f"There are: {', '.join(ALGORITHMS)}, and your own as file.py:NAME."
        raise ValueError(f"--algorithm: there is no algorithm {name!r}.{suggestion(name, ALGORITHMS)} {known}")
    try:
        return import_object(name, "Algorithm", lambda value: isinstance(value, Algorithm))
    except UsageError as error:
        raise ValueError(f"--algorithm {name} cannot be imported: {error}") from None
