"""Puts a culprit into words, and into plain data for --json."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from relax.checkpoint.bad_steps import BadStep
from relax.config.settings import Settings
from relax.explain.step.culprit import Culprit, Token
from relax.record.text import one_line
from relax.sample import Trajectory

SHOWN_TOKENS, LISTED_TOKENS, CONTEXT_TOKENS = 3, 100, 12
TERM_SETTINGS = {"policy_loss": "policy_loss", "kl_loss": "kl_loss_type", "entropy_loss": "entropy_loss"}
INPUT_SOURCES = {
    "reward": "the reward function",
    "rollout_log_probs": "the engine or the generate function",
    "ref_log_probs": "the reference model",
    "values": "the critic",
    "old_log_probs": "the policy's forward pass",
    "advantages": "the advantage function",
    "scores": "the data",
}


def listed(noun: str, items: Iterable[Any], most: int = 8) -> str:
    """Such as "sample 4", or "samples 4, 5 and 9"."""
    words = list(map(str, items))
    words = words if len(words) <= most else [*words[:most], f"{len(words) - most} more"]
    return f"{noun} {words[0]}" if len(words) == 1 else f"{noun}s {', '.join(words[:-1])} and {words[-1]}"


@dataclass(frozen=True)
class Wording:
    bad: BadStep
    settings: Settings
    tokenizer: Any

    def labels(self, batch: Iterable[Trajectory]) -> list[tuple[str, int]]:
        """A sample goes by its id in the recording. A row of examples has none, and goes by its place in the step."""
        return sorted(
            {("example", self.bad.examples + t.group) if t.is_example else ("sample", t.sample or 0) for t in batch}
        )

    def numbers(self, batch: Iterable[Trajectory]) -> dict[str, list[int]]:
        labels = self.labels(batch)
        return {f"{noun}s": [number for kind, number in labels if kind == noun] for noun, _ in labels}

    def named(self, batch: Iterable[Trajectory]) -> str:
        return ", and ".join(listed(noun[:-1], numbers) for noun, numbers in self.numbers(batch).items())

    def term(self, term: str) -> str:
        if not (kind := TERM_SETTINGS.get(term)):
            return term
        chosen = getattr(self.settings, kind) or getattr(self.settings.algorithm_spec, kind)
        name = getattr(chosen, "__name__", chosen)
        return f"{term} ({name}{', times the weight of --use-tis' * (self.settings.use_tis and kind == 'policy_loss')})"

    def where(self, culprit: Culprit) -> str:
        """One sentence on where the fault begins."""
        if culprit.is_only_large:
            factor = f", whose own gradient is {culprit.loss_factor:.3g} times the median sample's"
            term = f"{self.term(culprit.term or '')}{factor if culprit.loss_factor else ''}"
            if culprit.origin == "loss":
                return f"It comes from the term {term}."
            return f"It is largest in {culprit.layer}. The loss does not stand out: its largest term is {term}."
        if culprit.origin == "loss":
            return f"The forward pass is finite, and the gradient of the term {self.term(culprit.term or '')} is not."
        if culprit.origin == "forward":
            return f"The forward pass is not finite from {culprit.layer} on, before any term of the loss."
        return f"The forward pass and the loss are finite, and the backward pass is not from {culprit.layer} on."

    def _token(self, token: Token) -> dict[str, Any]:
        tokens, at = token.trajectory.tokens, token.position
        return {
            "position": at,
            "id": int(tokens[at]),
            "text": self.tokenizer.decode(tokens[at : at + 1].tolist()),
            "after": self.tokenizer.decode(tokens[max(0, at - CONTEXT_TOKENS) : at].tolist()),
            "values": token.values,
        }

    def facts(self, culprit: Culprit) -> dict[str, Any]:
        first = culprit.unit[0]
        row, source = (None, None) if first.is_example else self.bad.rows.get(first.group, (None, None))
        return {
            **self.numbers(culprit.unit),
            "row": row,
            "source": source,
            "reward": first.reward,
            "prompt": self.tokenizer.decode(first.tokens[: first.targets[0]].tolist()),
            "response": self.tokenizer.decode(first.tokens[first.targets[0] :].tolist()),
            **{name: getattr(culprit, name) for name in ("grad_norm", "origin", "term", "layer", "loss_factor")},
            "token_count": len(culprit.tokens),
            "tokens": list(map(self._token, culprit.tokens[:LISTED_TOKENS])),
        }

    def lines(self, culprit: Culprit) -> list[tuple[str, str]]:
        facts = self.facts(culprit)
        place = "" if facts["row"] is None else f"row {facts['row']} of the source {facts['source']!r}, "
        reward = "" if culprit.unit[0].is_example else f"reward {facts['reward']:.4g}, "
        prompt = " ".join(facts["prompt"].split())
        lines = [
            (self.named(culprit.unit).capitalize(), f"{place}{reward}gradient norm {culprit.grad_norm:.3g} on its own"),
            ("  Prompt", prompt if len(prompt) <= 100 else f"…{prompt[-99:]}"),
            ("  Response", one_line(facts["response"])),
        ]
        for token in facts["tokens"][:SHOWN_TOKENS]:
            values = ", ".join(f"{name} {value:.3g}" for name, value in token["values"].items()) or "carries no loss"
            text = f"{token['text']!r} (id {token['id']}) after {token['after']!r}: {values}"
            lines.append((f"  Token {token['position']}", text))
        if (more := len(culprit.tokens) - SHOWN_TOKENS) > 0:
            lines.append(("", f"and {more} more"))
        if culprit.term:
            lines.append(("  Term", self.term(culprit.term)))
        how = f"is the first that is not finite, in the {'forward' if culprit.origin == 'forward' else 'backward'} pass"
        return [*lines, ("  Layer", f"{culprit.layer} {'has the largest gradient' if culprit.is_only_large else how}")]
