"""Keeps the findings that a job has not outlived, and picks the first cause among them."""

from relax.logs import signals
from relax.logs.causes import CAUSES, UNKNOWN
from relax.logs.findings import LONGEST_GAP, Finding, Weight, Writer, classify, classify_own
from relax.logs.lines import Line
from relax.logs.patterns import AnyOf, FirstOf
from relax.logs.progress import step_in

# An asynchronous job can finish a step or two after one of its parts has died.
STEPS_TO_FORGET = 3
_MOST_WRITERS = 512
_PER_KIND = 3
# Other writers' lines may come between those of one message or sample.
_INTERLEAVED = 40
# After a failure, Ray's CLI prints the last ten lines of the log again.
_REPLAYED = 25

_EVENT = FirstOf(
    [
        ("failed", signals.JOB_FAILED),
        ("started", signals.JOB_STARTED),
        ("succeeded", signals.JOB_SUCCEEDED),
        ("finished", signals.FINISHED),
        ("moved on", signals.MOVED_ON),
    ]
)
_NAN = AnyOf(CAUSES["nan_loss"].waits)


def healthy_step(line: Line) -> int | None:
    """The step that the line reports, unless its loss is NaN or it is a late repeat."""
    step = step_in(line)
    return None if step is None or line.repeated or _NAN(line.body) else step


class Evidence:
    def __init__(self) -> None:
        self.step: int | None = None
        self.outcome = ""
        """`failed`, `succeeded` or `finished`, once the log has said so."""
        self._replay_end = 0
        self._findings: list[Finding] = []
        self._writers: dict[str, Writer] = {}

    def read(self, line: Line, number: int) -> int:
        """Takes in a line. Returns how many of the next lines matter, whatever words they have."""
        step = healthy_step(line)
        if step is not None:
            self._progress(step, line, number)
            return 0
        writer = self._writer(line)
        quoted, since = writer.quote.read(line, number, writer.in_traceback)
        if since is not None:
            self._findings = [f for f in self._findings if f.number < since or f.line.writer != line.writer]
            writer.in_traceback, writer.last = False, None
        if quoted:
            return 0 if writer.quote.since is None else _INTERLEAVED
        finding = writer.read(line, number)
        event = _EVENT(line.body)
        if event == "failed":
            finding = self._failed(writer, line, number)
        elif event and not (finding and finding.weight >= Weight.CASCADE):
            self._passed(event)
        if finding:
            self._keep(finding)
        if writer.in_traceback:
            return LONGEST_GAP
        if finding and finding.weight >= Weight.CASCADE:
            return _INTERLEAVED
        return 3 if finding or writer.handled else 0

    def forget(self) -> None:
        """Drops everything: the job has outlived it."""
        self._findings, self._writers, self.step, self.outcome = [], {}, None, ""

    def first_cause(self, failed: bool) -> Finding | None:
        """The finding that explains the rest, or None for a job that is well. `failed` says that it is not."""
        failed = failed or self.outcome == "failed"
        fresh = [f for f in self._findings if f.steps_after <= f.ends_driver and not f.withdrawn]
        if self.outcome in ("succeeded", "finished") and not failed:
            least = Weight.GUESS if self.outcome == "finished" else Weight.SIGN + 1
            fresh = [f for f in fresh if f.weight >= least or (f.cause.name == "nan_loss" and f.weight >= Weight.WAIT)]
        if not failed and all(f.weight < Weight.WAIT for f in fresh):
            return None
        # What comes after the driver's own error is the noise of shutting down.
        if death := next((f for f in fresh if f.ends_driver and f.weight > Weight.SYMPTOM), None):
            fresh = [f for f in fresh if f.number <= death.number or f.ends_driver]
        best = max(filter(_can_explain, fresh), key=_rank, default=None)
        if best is None or best.weight < Weight.SYMPTOM or (best.weight == Weight.SYMPTOM and not best.raised):
            # Nothing new explains it, so the job may have taken one more step after the blow.
            older = (f for f in self._findings if f.weight == Weight.SIGN and f.steps_after == 1)
            best = next((f for f in older if not f.cause.often_benign), best)
        if best is None or best.weight == Weight.CASCADE:
            older = (f for f in self._findings if f.weight >= Weight.GUESS and f.steps_after)
            best = next(older, best)
        if best is None:
            return None
        # Ray reports a lost node or a kill for memory only after the survivors have noticed it.
        best = next((f for f in fresh if f.weight == Weight.SIGN and best.cause.name in f.cause.explains), best)
        return next((f for f in fresh if f.number < best.number and _leads_to(f, best)), best)

    def _writer(self, line: Line) -> Writer:
        if line.writer not in self._writers:
            if len(self._writers) >= _MOST_WRITERS:
                del self._writers[next(iter(self._writers))]
            self._writers[line.writer] = Writer()
        return self._writers[line.writer]

    def _progress(self, step: int, line: Line, number: int) -> None:
        self._writers.pop(line.writer, None)
        self._writer(line).recent.append(line.text)
        if step == self.step or (self.outcome == "failed" and number <= self._replay_end):
            return
        if self.outcome == "failed":
            self._findings = []  # The job was started again, and its log goes on in the same file.
        self.step, self.outcome = step, ""
        for finding in self._findings:
            finding.steps_after += 1
        self._findings = [f for f in self._findings if f.steps_after < STEPS_TO_FORGET]

    def _failed(self, writer: Writer, line: Line, number: int) -> Finding:
        own = line.body.startswith("relax: error: ")
        self.outcome, self._replay_end = "failed", number + (0 if own else _REPLAYED)
        found = classify_own(line.body.removeprefix("relax: error: ")) if own else classify(line.body)
        cause, weight = found or (UNKNOWN, Weight.CASCADE)
        writer.last = Finding(cause, max(weight, Weight.CASCADE), line, number, line.actor, list(writer.recent))
        writer.last.ends_driver = writer.last.raised = own
        writer.lines_after, writer.handled = 0, False
        return writer.last

    def _passed(self, event: str) -> None:
        if event == "started":
            self.forget()
        elif event == "moved on":
            self._findings = [f for f in self._findings if not _is_wait_for_a_start(f)]
        elif self.outcome != "failed":
            self.outcome = event

    def _keep(self, finding: Finding) -> None:
        self._findings = [f for f in self._findings if not f.withdrawn]
        kind = (finding.cause, finding.weight, finding.raised, finding.ends_driver, 0)
        if sum((f.cause, f.weight, f.raised, f.ends_driver, f.steps_after) == kind for f in self._findings) < _PER_KIND:
            self._findings.append(finding)


def _is_wait_for_a_start(finding: Finding) -> bool:
    return finding.cause.name in ("insufficient_resources", "unreachable_address") and not finding.raised


def _can_explain(finding: Finding) -> bool:
    return finding.weight != Weight.OMEN or finding.raised or "unknown" in finding.cause.explains


def _rank(finding: Finding) -> tuple[int, bool, int]:
    """The weightiest first, and then the earliest. Of the aftermath, an exception says the most."""
    return finding.weight, finding.raised and finding.weight == Weight.CASCADE, -finding.number


def _leads_to(earlier: Finding, later: Finding) -> bool:
    # In one process, a crash or a failing clean-up comes of what was raised first.
    raised_there = earlier.raised and earlier.weight >= Weight.SYMPTOM and earlier.line.writer == later.line.writer
    if raised_there and later.cause.name in ("native_crash", "user_code_error"):
        return True
    if earlier.weight == Weight.REMARK or earlier.cause is UNKNOWN:
        return False
    if later.cause is UNKNOWN:
        # An exception with a message of its own is no bare death.
        return later.weight <= Weight.CASCADE and _can_explain(earlier)
    if earlier.weight == Weight.OMEN and "unknown" not in earlier.cause.explains:
        return False
    return later.cause is earlier.cause or later.cause.name in earlier.cause.explains
