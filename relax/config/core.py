"""The settings of the loop itself: model, sizes, sampling, algorithm, optimizer, evaluation and checkpoints."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from relax.config.section import Location, MaybePath, Section, Words
from relax.config.sources import HeldOutSet, parse_held_out

DEFAULT_PASS_TOKENS = 4096

Share = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Section):
    """Model"""

    hf_checkpoint: Location = ""
    """The model to start from: a Hugging Face name or folder. Required."""
    ref_load: Location | None = None
    """The reference model of the KL terms, as a Hugging Face name or folder. Default: --hf-checkpoint."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of computation; auto is bfloat16 on a GPU and float32 on the CPU. Master weights are always fp32."""
    kernels: Literal["auto", "triton", "native", "torch"] = "auto"
    """The kernels of the torch trainer and engine. auto takes Triton's on a GPU if they pass a trial, the native ones
    on a CPU, and otherwise torch's."""
    trust_remote_code: bool = False
    """Run the Python code that a model's repository ships."""
    seed: NonNegativeInt = 1234
    """Seeds the data order and every sample."""

    def dtype_on(self, device: str) -> Literal["float32", "bfloat16"]:
        if self.dtype != "auto":
            return self.dtype
        return "float32" if device == "cpu" else "bfloat16"


class SizeSettings(Section):
    """Sizes"""

    num_rollout: PositiveInt = 100
    """Steps to run. A step is one rollout round and the updates on it."""
    num_epoch: PositiveFloat | None = None
    """Run as many steps as this many passes over the data take, instead of --num-rollout."""
    rollout_batch_size: PositiveInt = 8
    """Rows of the data a step."""
    n_samples_per_prompt: PositiveInt = 8
    """Responses to each prompt: the size of a group. A demonstration is one sample, and a pair two."""
    global_batch_size: PositiveInt | None = None
    """Samples an update. It must divide the samples of a step. Default: all of them, in one update."""
    max_tokens_per_gpu: PositiveInt | None = None
    """Token budget of one forward and backward pass. It changes memory and speed, never the gradient. Default: what
    the free memory holds for the torch trainer on a GPU, and otherwise 4096."""
    log_probs_max_tokens_per_gpu: PositiveInt | None = None
    """Token budget of a pass without gradients. Default: --max-tokens-per-gpu."""
    micro_batch_size: PositiveInt | None = None
    """At most this many samples a pass, within the token budget."""
    use_dynamic_batch_size: bool = False
    """Fill each pass by the token budget alone, even if --micro-batch-size is given."""

    @property
    def pass_tokens(self) -> int:
        return self.max_tokens_per_gpu or DEFAULT_PASS_TOKENS

    @property
    def samples_per_step(self) -> int:
        return self.rollout_batch_size * self.n_samples_per_prompt

    @property
    def samples_per_update(self) -> int:
        return self.global_batch_size or self.samples_per_step

    @property
    def updates_per_step(self) -> int:
        return self.samples_per_step // self.samples_per_update

    @property
    def samples_per_pass(self) -> int | None:
        return None if self.use_dynamic_batch_size else self.micro_batch_size

    @model_validator(mode="after")
    def _updates_divide_the_step(self) -> Self:
        total = self.samples_per_step
        if total % self.samples_per_update:
            divisors = [size for size in range(1, min(total, 100_000) + 1) if total % size == 0]
            nearest = sorted(sorted(divisors, key=lambda size: abs(size - self.samples_per_update))[:4])
            raise ValueError(
                f"--global-batch-size {self.global_batch_size} does not divide the {total} samples of a step "
                f"(--rollout-batch-size {self.rollout_batch_size} x --n-samples-per-prompt "
                f"{self.n_samples_per_prompt}). These would: {', '.join(map(str, nearest))}."
            )
        return self


class SamplingSettings(Section):
    """Sampling"""

    rollout_max_response_len: PositiveInt = 512
    """Most tokens in a response."""
    rollout_temperature: PositiveFloat = 1.0
    """Sampling temperature. The trainer scores tokens at the same one."""
    rollout_top_p: Share = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    rollout_top_k: Annotated[int, Field(ge=-1)] = -1
    """Sample from this many of the likeliest tokens; -1 or 0 for all."""
    rollout_stop_token_ids: Annotated[list[NonNegativeInt], Words] = []
    """Tokens that end a response, besides the model's own."""
    engine_max_running_samples: PositiveInt = 256
    """Most responses that one torch engine decodes at once."""
    engine_max_cache_gb: PositiveFloat | None = None
    """Limit of one torch engine's KV cache. Default: 4 on the CPU, 70% of the free memory on a GPU."""


class OptimizerSettings(Section):
    """Optimizer"""

    optimizer: Literal["adam"] = "adam"
    """Adam with decoupled weight decay."""
    lr: NonNegativeFloat = 1e-6
    """Peak learning rate."""
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to --min-lr over the run."""
    lr_warmup_iters: NonNegativeInt = 0
    """Updates over which the learning rate rises to its peak."""
    lr_warmup_fraction: Beta | None = None
    """The same, as a share of the run's updates."""
    min_lr: NonNegativeFloat = 0.0
    """Where a decaying learning rate ends."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay of matrices. Biases and norms have none."""
    adam_beta1: Beta = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: Beta = 0.999
    """Decay of Adam's second moment."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    clip_grad: NonNegativeFloat = 1.0
    """Largest gradient norm; 0 turns clipping off."""

    def warmup_updates(self, total: int) -> int:
        return int(self.lr_warmup_fraction * total) if self.lr_warmup_fraction else self.lr_warmup_iters

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.lr_warmup_fraction and self.lr_warmup_iters:
            raise ValueError("--lr-warmup-fraction and --lr-warmup-iters both set the warm-up. Give one of them.")
        return self


class EvaluationSettings(Section):
    """Evaluation"""

    eval_prompt_data: Annotated[dict[str, str | HeldOutSet], Words, MaybePath] = {}
    """Held-out sets, as NAME PATH pairs (a mapping in YAML). A lone PATH is named `eval`. In place of its path, a set
    may be a mapping with the path and its own settings."""
    eval_interval: NonNegativeInt | None = None
    """Also evaluate every this many steps, besides before and after training. 0 turns all evaluation off."""
    skip_eval_before_train: bool = False
    """Do not evaluate at step 0."""
    n_samples_per_eval_prompt: PositiveInt = 1
    """Responses to each held-out prompt. pass@k is reported for the powers of two up to this, and for this."""
    eval_temperature: NonNegativeFloat | None = None
    """Default: greedy with one response a prompt, otherwise --rollout-temperature."""
    eval_top_p: Share | None = None
    """Default: --rollout-top-p."""
    eval_top_k: Annotated[int, Field(ge=-1)] | None = None
    """Default: --rollout-top-k."""
    eval_max_response_len: PositiveInt | None = None
    """Default: --rollout-max-response-len."""
    eval_pass_reward: float | None = None
    """A response passes if its reward is at least this. Default: if a `correct` or `acc` component is 1, else 1."""
    log_passrate: bool = False
    """Record pass@k of the training groups too."""

    @field_validator("eval_prompt_data", mode="before")
    @classmethod
    def _parse_sets(cls, value: Any) -> Any:
        sets = cls._pair_names_with_paths(value)
        if not isinstance(sets, dict):
            return sets
        if "path" in sets and len(sets) > 1 and sets.keys() <= set(HeldOutSet.known_keys()):
            sets = {"eval": sets}
        return {name: parse_held_out(name, each) for name, each in sets.items()}

    @classmethod
    def _pair_names_with_paths(cls, value: Any) -> Any:
        words = [value] if isinstance(value, str) else value
        if not isinstance(words, list):
            return value or {}
        if words and all(isinstance(each, dict) for each in words):
            names = [str(each.get("name") or "") for each in words]
            if not all(names) or len(set(names)) < len(names):
                raise ValueError(f"each held-out set needs a name of its own, but they are {names}.")
            return {n: {k: v for k, v in each.items() if k != "name"} for n, each in zip(names, words, strict=True)}
        if words and all(isinstance(each, list) for each in words):  # The flag's words, for each time it was given.
            if sum(len(each) == 1 for each in words) > 1:
                raise ValueError("--eval-prompt-data is given several paths without names. Give each as NAME PATH.")
            return {name: path for each in words for name, path in cls._pair_names_with_paths(each).items()}
        if len(words) == 1:
            return {"eval": words[0]}
        if len(words) % 2 or len(set(map(str, words[::2]))) < len(words) // 2:
            raise ValueError(f"--eval-prompt-data takes NAME PATH pairs with distinct names, but got {words}.")
        return dict(zip(words[::2], words[1::2], strict=True))


class CheckpointSettings(Section):
    """Run directory and checkpoints"""

    run_dir: str | None = None
    """Holds settings, metrics and checkpoints. The same one again resumes. Default: --save, else a new one in runs/."""
    save: str | None = None
    """The run directory, if --run-dir is not given."""
    load: str | None = None
    """Resume from this run directory or checkpoint, unless the run has a checkpoint of its own."""
    save_interval: NonNegativeInt | None = None
    """Save every this many steps, instead of by the clock. 0 turns periodic saving off. A stop saves too."""
    save_minutes: PositiveFloat = 15.0
    """Without --save-interval, save this often, or less often if that would take over 4% of the time."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints to keep, besides the one with the best held-out reward."""
    save_hf: str | None = None
    """Export the final weights to this folder, which may contain {rollout_id}."""
