"""The algorithm, its parts, and the terms of its loss."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from relax.config.section import Location, OptionalPaths, Section

Fraction = Annotated[float, Field(ge=0, le=1)]


class AlgorithmSettings(Section):
    """Algorithm"""

    algorithm: Location = "grpo"
    """sft, reward, dpo, ppo, grpo, dr_grpo, dapo, gspo, cispo, sapo, rloo, reinforce_pp, opmd, mix, distill, or your
    own as file.py:NAME. Each has defaults of its own for other settings. --advantage-estimator is the same flag."""
    advantage_fn: Location | None = None
    """Replaces the algorithm's advantage function, by name or as file.py:function."""
    policy_loss: Location | None = None
    """Replaces the algorithm's loss, by name or as file.py:function."""
    entropy_loss: Location | None = None
    """Replaces the function behind --entropy-coef, as file.py:function."""
    sample_strategy: Location | None = None
    """Replaces what draws a step's batch, by name or as file.py:function."""
    algorithm_args: dict[str, Any] = {}
    """Values for the parameters of your own parts, such as {"temperature": 0.5}."""
    loss_key_map: dict[str, str] = {}
    """Your loss's names for the batch's keys, such as {"lp": "log_probs"}. Those of verl are known."""
    ppo_epochs: PositiveInt = 1
    """How often a step's rollouts are trained on. Each epoch repeats the step's updates, at the same learning rates."""
    eps_clip: PositiveFloat = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    eps_clip_high: PositiveFloat | None = None
    """The probability ratio is clipped above at 1 plus this. Default: --eps-clip."""
    eps_clip_c: Annotated[float, Field(gt=1)] | None = None
    """Dual clipping: under a negative advantage, the probability ratio is also clipped above at this."""
    use_rollout_logprobs: bool = False
    """Take the ratio against the engine's log-probs, instead of the trainer's at the start of the step."""
    disable_grpo_std_normalization: bool = False
    """Centre rewards in their group without dividing by its standard deviation."""
    calculate_per_token_loss: bool = False
    """The same as --loss-aggregation token."""
    loss_aggregation: Literal["sample", "token", "constant"] | None = None
    """Average the loss over each sample and then the update (the default), over the update's tokens, or over its
    samples times --rollout-max-response-len."""
    kl_coef: NonNegativeFloat = 0.0
    """Subtract this times a response's KL to the reference from its reward."""
    kl_penalty_type: Location = "k1"
    """Estimator of the KL, in the reward. It takes the values of --kl-loss-type."""
    use_kl_loss: bool = False
    """Add the KL to the reference to the loss."""
    kl_loss_coef: NonNegativeFloat = 0.001
    """Weight of the KL loss, under --use-kl-loss."""
    kl_loss_type: Location | None = None
    """Estimator of the KL, in the loss and in the metrics: k1, k2 (the default), k3, abs, low_var_kl, or
    file.py:function."""
    kl_target: PositiveFloat | None = None
    """Adapt the KL coefficients to keep `kl_mean` near this."""
    kl_horizon: PositiveInt = 10_000
    """Samples over which an adaptive KL coefficient can change by a fifth."""
    use_tis: bool = False
    """Weigh each token by the trainer's probability over the engine's (importance sampling)."""
    tis_mode: Literal["truncate", "mask", "taper"] = "truncate"
    """A weight out of bounds is cut to the bound (truncate), or its token is left out (mask). taper also keeps it at
    least 1 under a positive advantage and at most 1 under a negative one, and is the default above staleness 0."""
    tis_clip: PositiveFloat = 2.0
    """Upper bound of an importance weight."""
    tis_clip_low: NonNegativeFloat = 0.0
    """Lower bound of an importance weight."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    missing_eos_penalty: NonNegativeFloat = 0.0
    """Subtracted from the reward of a response that was cut off."""
    min_response_len: NonNegativeInt = 0
    """A response of fewer tokens than this gets --short-response-penalty."""
    short_response_penalty: NonNegativeFloat = 1.0
    """Subtracted from the reward of a response under --min-response-len."""
    overlong_penalty: NonNegativeFloat = 0.0
    """Subtracted from the reward at --rollout-max-response-len, and in proportion within --overlong-buffer-len."""
    overlong_buffer_len: PositiveInt | None = None
    """Tokens before the limit at which --overlong-penalty begins. Default: a fifth of the limit."""
    use_rollout_routing_replay: bool = False
    """For mixture-of-experts models: train with the experts that the engine chose."""

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.eps_clip, 1 + (self.eps_clip_high or self.eps_clip)

    @property
    def has_kl_term(self) -> bool:
        return self.use_kl_loss or self.kl_coef > 0

    @property
    def aggregation(self) -> str:
        return self.loss_aggregation or ("token" if self.calculate_per_token_loss else "sample")


class FamilySettings(Section):
    """Settings of single algorithms"""

    critic_load: Location | None = None
    """ppo: the model that the critic starts from, such as a reward model. Default: --hf-checkpoint."""
    critic_lr: NonNegativeFloat | None = None
    """ppo: the critic's peak learning rate. Default: --lr."""
    critic_lr_warmup_iters: NonNegativeInt | None = None
    """ppo: updates over which the critic's learning rate rises. Default: the actor's warm-up."""
    num_critic_only_steps: NonNegativeInt = 0
    """ppo: only the critic learns in this many of the first steps of RL."""
    value_clip: PositiveFloat = 0.2
    """ppo: how far a value may move within a step."""
    gamma: Fraction = 1.0
    """ppo, reinforce_pp: the discount of each token."""
    lambd: Fraction = 0.95
    """ppo: the lambda of GAE."""
    dpo_beta: PositiveFloat = 0.1
    """dpo: the scale of the log-ratios to the reference."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """dpo, reward: the chance that a pair's order is wrong."""
    sapo_tau_pos: PositiveFloat = 1.0
    """sapo: the temperature of the gate where the advantage is positive."""
    sapo_tau_neg: PositiveFloat = 1.05
    """sapo: the temperature of the gate elsewhere."""
    opmd_tau: PositiveFloat = 1.0
    """opmd: the strength of the pull toward the sampling policy."""
    opmd_baseline: Literal["mean", "logavgexp"] = "mean"
    """opmd: what is subtracted from a group's rewards."""
    mix_mu: Fraction = 0.1
    """mix: the weight of the SFT loss."""
    expert_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """mix: the share of a step's rows that come from --sft-data."""
    teacher_load: Location | None = None
    """distill: the teacher, which must have the same tokenizer. It takes the place of the reference."""


class PhaseSettings(Section):
    """SFT warm-up"""

    sft_data: OptionalPaths = None
    """Demonstrations, for the warm-up and for the expert rows of mix."""
    sft_warmup_steps: NonNegativeInt = 0
    """This many of the first steps are SFT on --sft-data. The run saves at the switch to RL, and keeps that."""
    sft_batch_size: PositiveInt | None = None
    """Rows in a step of the warm-up. Default: --rollout-batch-size."""
    sft_lr: NonNegativeFloat | None = None
    """Peak learning rate of the warm-up. Default: --lr."""
