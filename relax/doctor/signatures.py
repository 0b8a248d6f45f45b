"""The catalogue: for each signature, its detector, its remedies, and which samples show it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from relax.doctor.detectors import learning_signal, optimisation, policy, responses, sources, stragglers, system
from relax.doctor.findings import Finding
from relax.doctor.history import History
from relax.record.layout import Row


@dataclass(frozen=True)
class Signature:
    detect: Callable[[History], Finding | None]
    remedies: tuple[str, ...]
    relevance: Callable[[Row], float] | None = None
    """Scores a sample: the highest are shown with the finding. None where samples have no bearing."""


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e100 else 0.0


def _any(sample: Row) -> float:
    return 0.0


def _reward(sample: Row) -> float:
    return _number(sample.get("reward"))


def _length(sample: Row) -> float:
    return _number(sample.get("response_length")) or len(str(sample.get("response", "")))


def _cut_off(sample: Row) -> float:
    return float(bool(sample.get("truncated")))


def _unscored(sample: Row) -> float:
    return float(sample.get("reward") is None)


def _no_advantage(sample: Row) -> float:
    return -abs(_number(sample.get("advantage")))


def _repetition(sample: Row) -> float:
    text = str(sample.get("response", ""))
    pieces = [text[i : i + 8] for i in range(len(text) - 7)]
    return 1 - len(set(pieces)) / len(pieces) if pieces else 0.0


def _format_lead(sample: Row) -> float:
    parts = sample.get("reward_components")
    items = parts.items() if isinstance(parts, dict) else ()
    return sum(_number(value) * (1 if responses.FORMAT_NAME.search(name) else -1) for name, value in items)


_LOWER_LR = "Lower --lr, or warm it up with --lr-warmup-iters."
_ANCHOR = "Hold the policy near the reference: --use-kl-loss, with a higher --kl-loss-coef."
_CHECK_REWARD = "Check that the reward (--rm-type or --custom-rm-path) scores a good and a bad response differently."
_READ = "Read the best-scored responses with `relax samples`."

# Between findings of one severity and onset, this order decides: causes stand before their effects.
SIGNATURES: dict[str, Signature] = {
    "GRADER_FAILING": Signature(
        system.grader_failing,
        (
            "Find the grader's first failure in the job's log, and run `relax check` on the same settings.",
            "Make the function in --custom-rm-path handle empty and cut-off responses.",
        ),
        _unscored,
    ),
    "LOGPROB_DRIFT": Signature(
        system.logprob_drift,
        (
            "Run `relax explain RUN --gap`, which finds the cause by experiment on the recorded tokens.",
            "If the engines' weights are stale or damaged, try --weight-sync disk.",
            "If the experts are routed differently, turn on --use-rollout-routing-replay.",
        ),
    ),
    "GRAD_PATHOLOGY": Signature(
        optimisation.grad_pathology,
        (
            "For a spike or a NaN, run `relax explain RUN --step N`, which finds the samples and the term behind it.",
            "Lower --lr; or, if the weights do not change, check that it and --min-lr are above 0.",
            "Keep --clip-grad on, and look for extreme rewards in the steps named.",
            "If values overflow, try --dtype float32.",
        ),
        lambda sample: -_no_advantage(sample),
    ),
    "KL_BLOWUP": Signature(
        policy.kl_blowup, (_LOWER_LR, _ANCHOR, "Check that --ref-load is the model that training began from."), _reward
    ),
    "CLIP_SATURATION": Signature(
        policy.clip_saturation,
        (
            "Train on fresher samples: raise --global-batch-size, or lower --max-staleness.",
            _LOWER_LR,
            "Widen --eps-clip or --eps-clip-high.",
        ),
    ),
    "STALENESS_SATURATED": Signature(
        system.staleness_saturated,
        (
            "Lower --max-staleness: a full buffer makes samples older and the run no faster.",
            "Give the trainer more of the GPUs in --resource, so that it keeps up with the engines.",
            "If the samples are older than the bound, check the transfer of weights: try --weight-sync disk.",
        ),
    ),
    "VALUE_DIVERGENCE": Signature(
        optimisation.value_divergence,
        ("Lower the critic's learning rate, and keep the rewards bounded.", "Do without a critic: --algorithm grpo."),
    ),
    "REWARD_HACK_LENGTH": Signature(
        responses.length_hack,
        (_READ, "Make the reward (--custom-rm-path) indifferent to length.", "Cap --rollout-max-response-len."),
        _length,
    ),
    "FORMAT_GAMING": Signature(
        responses.format_gaming,
        (_READ, "In the reward (--custom-rm-path), weigh the format less, or pay for it only with a right answer."),
        _format_lead,
    ),
    "HELDOUT_DIVERGENCE": Signature(
        system.heldout_divergence,
        (
            "Use a checkpoint from before the onset; --save-interval and --keep-checkpoints decide which there are.",
            "Train on more, and more varied, --prompt-data.",
            _ANCHOR,
        ),
        _reward,
    ),
    "SOURCE_REGRESSION": Signature(
        sources.source_regression,
        (
            "Read that source's responses with `relax samples`, and check its reward on them.",
            "Give it more weight in --prompt-data, and a held-out set in --eval-prompt-data to confirm the fall.",
            "If its responses are now cut off, raise its response limit (--rollout-max-response-len).",
            _ANCHOR,
        ),
        lambda sample: -_reward(sample),
    ),
    "ENTROPY_COLLAPSE": Signature(
        policy.entropy_collapse,
        (_LOWER_LR, "Reward exploration with --entropy-coef, or a higher --eps-clip-high.", _ANCHOR),
        _any,
    ),
    "REPETITION_SPIRAL": Signature(
        responses.repetition_spiral,
        (_LOWER_LR, "Penalise repetition in the reward (--custom-rm-path).", "Raise --rollout-temperature."),
        _repetition,
    ),
    "TRUNCATION_STARVE": Signature(
        responses.truncation_starve,
        (
            "Raise --rollout-max-response-len.",
            "If responses run on past their answer, check the chat template and --rollout-stop-token-ids.",
        ),
        _cut_off,
    ),
    "REWARD_STD_DEATH": Signature(
        learning_signal.reward_std_death,
        (_CHECK_REWARD, "If the responses are all alike or all nonsense, lower --lr and start again."),
        _any,
    ),
    "DEGENERATE_GROUPS": Signature(
        learning_signal.degenerate_groups,
        (
            _CHECK_REWARD,
            "Use --prompt-data that the model gets right some of the time.",
            "Raise --n-samples-per-prompt or --rollout-temperature.",
        ),
        _no_advantage,
    ),
    "ADV_COLLAPSE": Signature(
        learning_signal.advantage_collapse,
        (
            _CHECK_REWARD,
            "Raise --n-samples-per-prompt.",
            "If the rewards differ only slightly, drop --disable-grpo-std-normalization.",
        ),
        _no_advantage,
    ),
    "REF_POLICY_DRIFT_ASYMMETRY": Signature(
        policy.drift_asymmetry,
        ("Look for a fixed opening or ending in the responses, with `relax samples`.", _ANCHOR),
        _reward,
    ),
    "STRAGGLER": Signature(
        stragglers.straggler,
        (
            "While the run is live, `relax stacks RUN` shows its node, its process id and the code that it is in.",
            "On that node, look for a throttled or shared GPU, for other jobs, and for slow storage.",
            "If the hardware is at fault, take the node out of the cluster, and resume.",
        ),
    ),
    "THROUGHPUT_ROT": Signature(
        system.throughput_rot,
        (
            "See in `relax report` which part of a step grew, and with `relax stacks RUN` where a live run is.",
            "If it is generation, lower --rollout-max-response-len or give the engines more of --resource.",
            "If it is everything, look for swapping, or for other jobs on the machines.",
        ),
    ),
}
