"""The doctor's results: findings, their evidence, and the diagnosis of a run."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from relax.record.layout import strict
from relax.record.sources import REWARD
from relax.record.text import one_line

Severity: TypeAlias = Literal["info", "warning", "critical"]
RANK: dict[Severity, int] = {"info": 0, "warning": 1, "critical": 2}
# Signatures that learning itself brings about. They are `info` while the run learns.
SIDE_EFFECTS = {
    *("ENTROPY_COLLAPSE", "DEGENERATE_GROUPS", "ADV_COLLAPSE", "REWARD_STD_DEATH"),
    *("KL_BLOWUP", "REF_POLICY_DRIFT_ASYMMETRY", "GRAD_PATHOLOGY"),
}
STEPS_BEFORE_NOTICE = 25


@dataclass(frozen=True)
class Evidence:
    """One metric's level before the onset and after it. Every number is finite."""

    metric: str
    before: float
    after: float
    threshold: float | None = None

    def __str__(self) -> str:
        limit = "" if self.threshold is None else f" (threshold {self.threshold:.3g})"
        return f"{self.metric} {self.before:.3g} -> {self.after:.3g}{limit}"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    first_step: int
    """The onset: where the change began, which is earlier than where it crossed a threshold."""
    last_step: int
    """The latest step at which it held."""
    confidence: float
    """From 0 to 1. It grows as the condition persists, and is not a probability."""
    explanation: str
    evidence: list[Evidence]
    signature_id: str = ""
    suggested_actions: list[str] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    """A few recorded samples that show it, as `Run.samples` gives them."""

    @property
    def sources(self) -> list[str]:
        """The data sources that it names, the clearest case first."""
        return [each.metric.removeprefix(REWARD) for each in self.evidence if each.metric.startswith(REWARD)]

    @property
    def is_side_effect(self) -> bool:
        return self.severity == "info" and self.signature_id in SIDE_EFFECTS

    def to_json(self) -> dict[str, Any]:
        return {"signature_id": self.signature_id} | strict(asdict(self))

    def line(self) -> str:
        """One line for a job's log. It says "steps", since people find progress lines by "step" and a number."""
        span = f"steps {self.first_step} to {self.last_step}"
        return f"{self.severity} {self.signature_id} ({span}): {one_line(self.explanation, 1000)}"


@dataclass(frozen=True)
class Solved:
    """The mean reward has stood at the top of its range from `step` on, and nothing contradicts it."""

    step: int
    last_step: int
    scores: str
    """The training and held-out rewards, in words."""

    @property
    def long_ago(self) -> bool:
        """Whether it is worth telling before the run ends."""
        return self.last_step - self.step >= STEPS_BEFORE_NOTICE

    def details(self) -> str:
        after = self.last_step - self.step
        share = after / max(self.last_step, 1)
        return f"{share:.0%} of the run ({after:,} of {self.last_step:,} steps) came after that. {self.scores}"

    def __str__(self) -> str:
        return f"The task was solved at step {self.step:,}. {self.details()}"

    def line(self) -> str:
        """For a job's log, where people find progress lines by "step" and a number."""
        return f"Doctor: the task was solved in {self.step:,} steps. {self.details()}"


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    """Worst first. Within a severity the earliest comes first, since it is the likeliest cause of the others."""
    not_judged: dict[str, str]
    """The reason, for each signature that could not be judged."""
    notes: list[str] = field(default_factory=list)
    """Flaws in the recording that limit the answer."""
    unmoved_reward: str | None = None
    """A sentence with the figures, if the mean reward has not risen by more than its noise."""
    judged: int = 0
    """The number of signatures that were judged. One that does not apply to the run is not in `not_judged` either."""
    solved: Solved | None = None
    """If it is set, `findings` lacks what follows from it, such as low entropy and groups with equal rewards."""

    @property
    def critical(self) -> bool:
        return any(finding.severity == "critical" for finding in self.findings)


class FindingFilter:
    """Reports each signature once, and again only if its severity rises or it names another source.

    It leaves out the side effects of learning, which ask nothing of someone who follows a run.
    """

    def __init__(self) -> None:
        self._worst: dict[tuple[str, str], int] = {}

    def unreported(self, findings: list[Finding]) -> list[Finding]:
        findings = [f for f in findings if not f.is_side_effect]
        news = [f for f in findings if any(RANK[f.severity] > self._worst.get(key, -1) for key in _keys(f))]
        self._worst |= {key: RANK[f.severity] for f in news for key in _keys(f)}
        return news

    def keep_only(self, findings: list[Finding]) -> None:
        """Forgets the signatures that are not among `findings`, so that they are reported again if they return."""
        self._worst = {key: RANK[f.severity] for f in findings for key in _keys(f) if key in self._worst}


def _keys(finding: Finding) -> list[tuple[str, str]]:
    return [(finding.signature_id, source) for source in finding.sources or [""]]
