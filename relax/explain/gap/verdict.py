"""Scores a step's tokens, runs the experiments in the order of their cost, and words the answer."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from relax.checkpoint.batches import read_batch
from relax.checkpoint.scores import LOSS_CODE
from relax.errors import UsageError
from relax.explain.explanation import Explanation
from relax.explain.gap.case import Case, Cause
from relax.explain.gap.config import examine_config
from relax.explain.gap.layers import examine_layers
from relax.explain.gap.rounding import Gap
from relax.explain.gap.routing import examine_recorded_experts, examine_rerouting
from relax.explain.gap.sampling import examine_sampling
from relax.explain.gap.servers import examine_servers
from relax.explain.gap.steps import examinable_steps, has_gap, most_telling
from relax.explain.gap.tokens import describe_onsets, examine_tokens
from relax.explain.gap.versions import settings_at, versions_on_disk
from relax.explain.gap.weights import examine_tensors, examine_versions, stale
from relax.explain.subject import Subject, open_run, require_model, usable_settings
from relax.explain.trust import ENGINE_CODE
from relax.importing import is_path
from relax.progress import progress
from relax.record.layout import Row
from relax.sample import Batch
from relax.training.gap_evidence import FOLDER, KeptStep

logger = logging.getLogger(__name__)

BYTES_PER_PARAMETER = 14
"""Three copies in float32, such as two versions and a gradient, and one in bfloat16."""
TOKENS_A_ROUND = 2048
MOST_TOKENS = {"cpu": 1 << 16, "cuda": math.inf}
EXPERIMENTS: dict[str, Callable[[Case], Cause | None]] = {
    "temperature and truncation": examine_sampling,
    "the recorded experts": examine_recorded_experts,
    "older weights": examine_versions,
    "edits of the tokens": examine_tokens,
    "the servers": examine_servers,
    "other config values": examine_config,
    "single tensors": examine_tensors,
    "a fresh engine": examine_layers,
}


def explain_gap(
    run_dir: Path, step: int | None, changes: dict[str, Any] | None = None, *, trust_code: bool = False
) -> Explanation:
    """Without a step, it takes the kept one that tells most. `changes` replace settings of the run."""
    run = open_run(run_dir)
    # No experiment here computes a loss, so the user's own need not be at hand.
    values = {name: value for name, value in run.settings.items() if not (name in LOSS_CODE and is_path(value))}
    subject = Subject(
        run, usable_settings(values, changes or {}, None if trust_code else run.path / FOLDER, ENGINE_CODE)
    )
    rows = {row["step"]: row for row in subject.run.steps() if row["step"]}
    candidates = examinable_steps(subject, rows, step)
    require_model(subject.settings.hf_checkpoint, "the model that the run began with")
    device, versions = _device(subject), versions_on_disk(subject, rows)
    kept = most_telling(candidates, versions)
    batch, recorded = _tokens_of(kept, subject), _recorded(rows[kept.step])
    logger.info("Scoring the tokens of step %d.", kept.step)
    case = Case(
        kept.step, settings_at(subject, kept.step), subject.dtype, versions, device, subject.run.status == "running"
    )
    _score(case, batch, recorded)
    return _explanation(case, _cause(case, recorded, kept, rows), recorded, kept)


def _device(subject: Subject) -> str:
    if torch.cuda.is_available():
        try:
            subject.refuse_too_large(BYTES_PER_PARAMETER, "cuda")
            return "cuda"
        except UsageError:
            logger.info("The model does not fit in the GPU's free memory, so this runs on the CPU.")
    subject.refuse_too_large(BYTES_PER_PARAMETER)
    return "cpu"


def _tokens_of(kept: KeptStep, subject: Subject) -> Batch:
    batch, vocabulary = read_batch(kept.path), subject.config().get_text_config().vocab_size
    usable = (
        "rollout_log_probs" in t.fields
        and 0 <= t.on_policy_from < len(t.targets)
        and 0 <= t.tokens.min() <= t.tokens.max() < vocabulary
        for t in batch
    )
    if not (batch and all(usable)):
        raise UsageError(f"{kept.path} does not hold tokens that this run's model sampled. Remove it.")
    return batch


def _recorded(row: Row) -> Gap:
    return Gap(row["logprob_gap_mean"], row["logprob_gap_max"])


def _is_rounding(case: Case, recorded: Gap) -> bool:
    """The trainer measures its gap on only some sequences, which may be those that round most."""
    return recorded.within(case.rounding.limit if case.off() else case.rounding.sequence_limit)


def _score(case: Case, batch: Batch, recorded: Gap) -> None:
    """Goes on until the recorded gap is found in the tokens, or rounding accounts for it."""
    part, total, most = [], 0, MOST_TOKENS[case.reference.device]
    with progress("Scoring sequences", len(batch)) as reached:
        for number, t in enumerate(batch, 1):
            part.append(t)
            if (tokens := sum(len(each.tokens) for each in part)) >= TOKENS_A_ROUND or number == len(batch):
                case.score(part)
                reached(number)
                part, total = [], total + tokens
                found = case.off() and case.gap.max >= recorded.max / 4
                if found or _is_rounding(case, recorded) or total >= most:
                    return


def _cause(case: Case, recorded: Gap, kept: KeptStep, rows: dict[int, Row]) -> Cause:
    if _is_rounding(case, recorded):
        return examine_rerouting(case, recorded) or _rounding(case, recorded)
    if off := case.off():
        case.choose_probe()
        case.notes.append(("Where", describe_onsets(case)))
        for name, experiment in EXPERIMENTS.items():
            logger.info("Trying %s.", name)
            if cause := experiment(case):
                return cause
    if not case.has_own_weights:
        return _without_weights(case, recorded, rows)
    if not off and len(case.scored) == kept.sampled:
        return Cause(
            "trainer",
            "The trainer is the one that is off: on every token of the step, the engine's log-probs are those that "
            "transformers computes from the same weights.",
            "Run a step with --kernels torch, with fewer kinds of parallelism, or with the other --train-backend, and "
            "see which of them closes the gap.",
        )
    summary = "No experiment accounts for the gap. It is larger than rounding, and its cause is unknown."
    if not off:
        return Cause(
            "unexplained",
            f"{summary} The engine is right on the sequences that were scored, so the gap is in the others, or in the "
            "trainer.",
            "Run a step that is small enough to be kept and scored whole, with a lower --rollout-batch-size.",
        )
    return Cause(
        "unexplained",
        summary,
        "Two causes at once defeat these experiments. A line above that leaves a much smaller gap may be one of them.",
    )


def _rounding(case: Case, recorded: Gap) -> Cause:
    summary = (
        f"The gap is rounding. At step {case.step} it is {recorded.mean:.2g} on average, and {case.dtype} alone gives "
        f"about {case.rounding.expected.mean:.2g} on these tokens."
    )
    if case.has_own_weights and case.off():
        summary += (
            " But the engine differs from transformers by more than that. Either these are not the weights that the "
            "run had, or the trainer differs too, or it is in samples that the trainer skipped for having no advantage."
        )
    return Cause("rounding", summary, "")


def _without_weights(case: Case, recorded: Gap, rows: dict[int, Row]) -> Cause:
    """The engine may match an older version. That is staleness only if the trainer matched it too, in its time."""
    number, limit = case.version.number, case.rounding.sequence_limit
    then = rows.get(number + 1, {})
    agreed_then = number < case.step - 1 and has_gap(then) and _recorded(then).within(limit)
    if agreed_then and not case.off() and recorded.mean > limit.mean:
        return stale(number, case.step)
    raise UsageError(
        f"the gap of step {case.step}, {recorded}, is larger than rounding. To explain it needs the checkpoint of step "
        f"{case.step - 1}, which the run does not have: with {case.version}, no experiment accounts for it. Put that "
        "checkpoint back, or train until the gap shows again with --save-interval 1."
    )


def _explanation(case: Case, cause: Cause, recorded: Gap, kept: KeptStep) -> Explanation:
    rounding, tokens = case.rounding, sum(len(each.differences) for each in case.scored)
    gone = "" if case.has_own_weights else f". Its own, version {case.step - 1}, is not on disk"
    lines = [
        ("Step", f"{case.step}: {tokens:,} sampled tokens in {len(case.scored)} of its {kept.sampled} sequences"),
        ("Reference", f"transformers in float32, with the weights of {case.version}{gone}"),
        ("Engine and trainer", str(recorded)),
        ("Engine and reference", str(case.gap)),
        (f"Rounding of {case.dtype}", f"{rounding.expected}. Up to {rounding.limit} counts as rounding"),
        *dict.fromkeys(case.notes),
    ]
    if case.trials:
        lines.append(("Experiments", f"On the worst sequences, whose gap is {case.probe_gap()}"))
        lines += [(f"  {kind}", f"With {change}: {left}") for kind, (change, left) in case.trials.items()]
    facts = {
        "dtype": case.dtype,
        "reference_version": case.version.number,
        "tokens": tokens,
        "recorded_gap": recorded._asdict(),
        "engine_to_reference": case.gap._asdict(),
        "rounding": rounding.expected._asdict(),
        "rounding_limit": rounding.limit._asdict(),
        "experiments": {kind: {"change": change} | left._asdict() for kind, (change, left) in case.trials.items()},
    }
    return Explanation(
        cause.name, cause.summary, cause.name != "rounding", case.step, lines, cause.advice, facts | cause.facts
    )
