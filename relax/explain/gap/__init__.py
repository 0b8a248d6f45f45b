"""`relax explain --gap`: why the engine's log-probs are not the trainer's.

transformers scores the recorded tokens with the weights that sampled them. Each experiment then changes one thing in
that reference. A cause is named only if its change brings the reference within rounding of the engine's record.
"""

from relax.explain.gap.verdict import explain_gap

__all__ = ["explain_gap"]
