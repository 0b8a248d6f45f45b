"""Runs a kept update again, and draws the conclusion."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relax.backends import sizes
from relax.backends.models import load_tokenizer, model_folder
from relax.checkpoint.bad_steps import BATCH, BadStep
from relax.checkpoint.batches import read_batch
from relax.checkpoint.identity import weights_fingerprint
from relax.checkpoint.scores import loss_fingerprints
from relax.config.section import flag
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.explain.explanation import Explanation
from relax.explain.step.bisection import MAX_CULPRITS, Search, find_culprits, units_of
from relax.explain.step.culprit import examine, inputs_not_finite
from relax.explain.step.replay import Replay, norm_of
from relax.explain.step.weights import how_to_get_exact_weights, nearest_weights
from relax.explain.step.wording import INPUT_SOURCES, Wording, listed
from relax.explain.subject import Subject, require_model

logger = logging.getLogger(__name__)

ADVICE = {
    "forward": "The model cannot compute these tokens. Look at that layer's weights, and at the sample's input.",
    "loss": "Mend that term, or what it reads at these tokens. Run this again to try a mended term on the same batch.",
    "backward": "The model's own backward pass does this at these tokens. Filter such samples, or use --dtype float32.",
}


class Experiment:
    def __init__(self, subject: Subject, bad: BadStep, folder: Path) -> None:
        self._subject, self._bad, self._batch = subject, bad, read_batch(folder / BATCH)
        if not self._batch or any("weights" not in t.fields or not len(t.targets) for t in self._batch):
            raise UsageError(f"{folder / BATCH} is not the batch of an update: its tokens have no weights in the loss.")
        self._weights = weights = nearest_weights(subject, bad, folder)
        self._units = units_of(self._batch)
        settings, device = self._settings(), "cuda" if torch.cuda.is_available() else "cpu"
        self._refuse_too_large(settings, device)
        self._wording = Wording(bad, settings, load_tokenizer(settings.hf_checkpoint, settings.trust_remote_code))
        logger.info("Running update %d of step %d again, on %s.", bad.update, bad.step, weights.name)
        adapter = weights.folder if settings.lora_rank else None
        self._replay = Replay(settings, adapter, bad.kl_scale, torch.device(device))
        rows = self._replay.model.get_input_embeddings().num_embeddings
        if any(t.tokens.min() < 0 or t.tokens.max() >= rows for t in self._batch):
            raise UsageError(f"{folder / BATCH} has tokens that are not among the {rows} of {settings.hf_checkpoint}.")
        self._differences = self._what_differs(settings)
        self._damaged = self._replay.weights_not_finite()

    def _settings(self) -> Settings:
        bad, folder, settings = self._bad, self._weights.folder, self._subject.settings.for_step(self._bad.step)
        settings = settings.for_critic() if bad.role == "critic" else settings
        model = str(folder) if folder and not settings.lora_rank else settings.hf_checkpoint
        if model == settings.hf_checkpoint:
            require_model(
                model, "the adapter's model" if folder else "the initial model, since the run has no other weights"
            )
        return settings.model_copy(update={"hf_checkpoint": model, "dtype": bad.dtype, "kernels": "torch"})

    def _refuse_too_large(self, settings: Settings, device: str) -> None:
        """The weights, two gradients unless only an adapter is trained, and the longest sequence's activations."""
        subject = replace(self._subject, settings=settings)
        config, tokens = subject.config(), max(sum(len(t.tokens) for t in unit) for unit in self._units)
        activations = tokens * sizes.activation_values(config, recompute=not settings.use_rollout_routing_replay)
        copies = (1 if settings.lora_rank else 3) + activations / sizes.parameters_with_towers(config)
        subject.refuse_too_large(copies * getattr(torch, settings.dtype).itemsize, device)

    def _what_differs(self, settings: Settings) -> list[str]:
        bad, own = self._bad, self._subject.settings
        now = loss_fingerprints(own)
        if settings.hf_checkpoint == own.hf_checkpoint:
            now["hf_checkpoint"] = weights_fingerprint(model_folder(own.hf_checkpoint))
        changed = [name for name in now if now[name] != bad.fingerprints.get(name)]
        notes = [f"{flag(name)} {getattr(own, name)} has changed since the step." for name in changed]
        if bad.masked_samples:
            notes.append(f"{bad.masked_samples} of the samples held a secret, whose tokens were stored as asterisks.")
        return notes

    def run(self) -> Explanation:
        bad = self._bad
        if bad.fault == "diverged":
            return self._diverged()
        gradient = self._replay.gradient(self._batch)
        norm = norm_of(gradient)
        # A gradient at half the threshold is no more sound than one just above it.
        limit = bad.spike_norm / 2 if bad.fault == "spike" and bad.spike_norm else math.inf
        if norm < max(limit, bad.grad_norm / 10 if bad.fault == "spike" else 0):
            return self._not_reproduced(norm)
        most = 1 if self._damaged else min(MAX_CULPRITS, max(1, len(self._units) // 2))
        return self._found(norm, find_culprits(self._replay, self._units, gradient, limit, most))

    def _diverged(self) -> Explanation:
        bad, culprit = self._bad, examine(self._replay, self._units[0])
        summary = f"Its gradient was finite, so the optimizer did this, at a learning rate of {bad.lr:g}."
        layer = culprit.layer if culprit.origin == "forward" else None
        lines = [("Change", f"{bad.weight_update_ratio:.3g} times the weights' norm")]
        if layer:
            lines.append(("Layer", f"{layer} is the first that is not finite, on these weights"))
        advice = f"Lower {'--critic-lr' if bad.role == 'critic' else '--lr'}, and go on from before step {bad.step}."
        return self._explanation("update_too_large", summary, advice, lines, layer=layer)

    def _not_reproduced(self, norm: float) -> Explanation:
        if not self._weights.is_exact:
            advice = f"This needs the update's own weights. {how_to_get_exact_weights(self._bad)}"
        elif self._differences:
            advice = "What has changed may have mended it."
        else:
            advice = (
                "The weights and the batch are the same. That leaves the trainer's kernels (try --kernels torch), its "
                "parallel layout, a faulty device, or a loss that has a state or draws random numbers."
            )
        summary = f"It could not be reproduced: the same batch now gives a gradient norm of {norm:.3g}."
        return self._explanation("not_reproduced", summary, advice, [], replayed_norm=norm)

    def _found(self, norm: float, search: Search) -> Explanation:
        culprits, wording = search.culprits, self._wording
        lines = [line for culprit in culprits[: None if search.is_complete else 2] for line in wording.lines(culprit)]
        if culprits:
            named, where = wording.named(t for each in culprits for t in each.unit), wording.where(culprits[0])
            lines.append(("The rest", f"gradient norm {search.rest_norm:.3g} without {named}"))
        if not culprits:
            cause, summary = "combination", "It happens again, but not for the sample that bisection leads to alone."
            advice = "Look for a loss that mixes the samples of a pass, such as by their mean or their deviation."
        elif self._damaged:
            cause, summary = "bad_weights", f"The weights were not finite already, first in {self._damaged[0]}. {where}"
            advice = "Go on from a checkpoint, or a model, whose weights are finite."
        elif search.is_complete:
            cause, advice = "bad_samples", ADVICE[culprits[0].origin]
            if name := next(iter(inputs_not_finite(culprits[0].unit)), None):
                advice = f"{name} was not finite before the loss read it. Mend {INPUT_SOURCES.get(name, 'its source')}."
            summary = f"The cause is {named}, among the update's {len(wording.labels(self._batch))}. {where}"
        else:
            cause, advice = "many_samples", "Look at what they share: the loss, its inputs and the weights."
            summary = f"No few samples explain it: it stays without the worst {len(culprits)}. {where}"
        facts = {"replayed_norm": norm, "rest_norm": search.rest_norm, "culprits": list(map(wording.facts, culprits))}
        return self._explanation(cause, summary, advice, lines, **facts)

    def _explanation(
        self, cause: str, summary: str, advice: str, findings: list[tuple[str, str]], **facts: Any
    ) -> Explanation:
        bad, weights, replay, inputs = self._bad, self._weights, self._replay, inputs_not_finite(self._batch)
        wording = self._wording
        again = f"gradient norm {facts['replayed_norm']:.3g}, " if "replayed_norm" in facts else ""
        lines = [
            ("In the run", f"update {bad.update}, gradient norm {bad.grad_norm:.3g}, in {bad.dtype} by {bad.trainer}"),
            ("Here", f"{again}by transformers' layers on one {replay.device.type} device. Passes: {replay.passes}"),
            ("Weights", weights.describe()),
            *(("Differs", note) for note in self._differences),
            *([("Not finite", listed("weight", self._damaged, 3))] if self._damaged else []),
        ]
        for name, holders in inputs.items():
            source = f", from {INPUT_SOURCES[name]}," if name in INPUT_SOURCES else ""
            lines.append(("Input", f"{name}{source} was not finite before the update, in {wording.named(holders)}"))
        facts = {
            **bad.model_dump(include={"fault", "role", "update", "grad_norm", "usual_norm", "dtype"}),
            "samples": len(wording.labels(self._batch)),
            "passes": replay.passes,
            "weights": {"source": weights.name, "exact": weights.is_exact, "not_finite": self._damaged},
            "differences": self._differences,
            "inputs_not_finite": {name: wording.numbers(holders) for name, holders in inputs.items()},
            "culprits": [],
        } | facts
        summary = f"In step {bad.step}, {bad.symptom()}. {summary}"
        return Explanation(cause, summary, True, bad.step, lines + findings, advice, facts)
