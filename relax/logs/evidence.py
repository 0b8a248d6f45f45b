"""Collects a log's findings, drops those that the job recovered from, and picks the root cause among the rest."""

from relax.logs import signals
from relax.logs.causes import CAUSES, UNKNOWN
from relax.logs.findings import MAX_GAP, Finding, Weight, Writer, Writers, classify, classify_relax_error
from relax.logs.lines import Line
from relax.logs.patterns import AnyOf, FirstOf
from relax.logs.progress import bar_in, step_in

# An asynchronous job can finish a step or two after one of its parts has died.
STEPS_TO_FORGET = 3
# A run is unfinished below this share of its steps. The last updates of a progress bar are often lost.
_NEARLY_DONE = 0.95
_MAX_PER_KIND = 3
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
        ("shutdown", signals.SHUTDOWN),
        ("moved on", signals.MOVED_ON),
    ]
)
_SIGNS_OF_A_STALL = ("stalled", "nccl_timeout", "nccl_error", "unreachable_address")
_STARTUP_WAITS = ("insufficient_resources", "unreachable_address", "ray_start_failed", "stalled")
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
        self._bar: tuple[Line, int] | None = None
        """The latest progress bar, and its line number."""
        self._shutdown: Line | None = None
        self._findings: list[Finding] = []
        self._writers = Writers()

    def read(self, line: Line, number: int) -> int:
        """Reads one line. Returns how many of the following lines must be read even if they match no pattern."""
        if bar_in(line):
            self._bar = (line, number)
        step = healthy_step(line)
        if step is not None:
            self._on_step(step, line, number)
            return 0
        writer = self._writers[line.writer]
        quoted, since = writer.read_quote(line, number)
        if since is not None:
            self._findings = [f for f in self._findings if f.number < since or f.line.writer != line.writer]
        if quoted:
            return 0 if writer.quote.since is None else _INTERLEAVED
        finding = writer.read(line, number)
        event = _EVENT(line.body)
        if event == "failed":
            finding = self._on_failure(writer, line, number)
        elif event and not (finding and finding.weight >= Weight.CASCADE):
            self._on_event(event, line)
        if finding:
            self._keep(finding)
        if writer.in_traceback:
            return MAX_GAP
        if finding and finding.weight >= Weight.CASCADE:
            return _INTERLEAVED
        return 3 if finding or writer.handled else 0

    def forget(self) -> None:
        """Drops all evidence, because the job has restarted or made progress since."""
        self._findings, self._writers, self.step, self.outcome = [], Writers(), None, ""
        self._bar = self._shutdown = None

    def root_cause(self, failed: bool) -> Finding | None:
        """Returns the finding that explains the others, or None for a healthy job. Set `failed` if it surely failed."""
        failed = failed or self.outcome == "failed"
        fresh = [f for f in self._findings if f.steps_after <= f.ends_driver and not f.withdrawn]
        if self.outcome in ("succeeded", "finished") and not failed:
            least = Weight.GUESS if self.outcome == "finished" else Weight.DEFINITE + 1
            fresh = [f for f in fresh if f.weight >= least or (f.cause.name == "nan_loss" and f.weight >= Weight.WAIT)]
        if not failed and all(f.weight < Weight.WAIT for f in fresh):
            return self._early_end()
        # What comes after the driver's own error is the noise of shutting down.
        if death := next((f for f in fresh if f.ends_driver and f.weight > Weight.SYMPTOM), None):
            fresh = [f for f in fresh if f.number <= death.number or f.ends_driver]
        best = max(filter(_can_explain, fresh), key=_rank, default=None)
        if best is None or best.weight < Weight.SYMPTOM or (best.weight == Weight.SYMPTOM and not best.raised):
            # No recent finding explains the failure. The job may have finished one more step after the real cause.
            older = (f for f in self._findings if f.weight == Weight.DEFINITE and f.steps_after == 1)
            best = next((f for f in older if not f.cause.often_benign), best)
        if best is None or best.weight == Weight.CASCADE:
            older = (f for f in self._findings if f.weight >= Weight.GUESS and f.steps_after)
            best = next(older, best)
        if best is None:
            return None
        # Our own account of a stall names the culprit, which the timeouts of those who waited for it do not.
        stall = next((f for f in fresh if f.ends_driver and f.cause.name == "stalled"), None)
        if stall and best.weight <= Weight.SYMPTOM and best.cause.name in _SIGNS_OF_A_STALL:
            return stall
        # Ray reports a lost node or a kill for memory only after the survivors have noticed it.
        best = next((f for f in fresh if f.weight == Weight.DEFINITE and best.cause.name in f.cause.explains), best)
        return next((f for f in fresh if f.number < best.number and _leads_to(f, best)), best)

    def _early_end(self) -> Finding | None:
        """A job that wound down with no failure while its progress bar was well short of the end."""
        if self._bar is None or not (self._shutdown or self.outcome == "succeeded"):
            return None
        line, number = self._bar
        done, planned = bar_in(line) or (0, 0)
        if max(done, self.step or 0) + 2 >= _NEARLY_DONE * planned:
            return None
        context = [line.text, self._shutdown.text] if self._shutdown else [line.text]
        return Finding(CAUSES["ended_early"], Weight.GUESS, line, number, line.actor, context)

    def _on_step(self, step: int, line: Line, number: int) -> None:
        self._writers.pop(line.writer, None)
        self._writers[line.writer].recent.append(line.text)
        if step == self.step or (self.outcome == "failed" and number <= self._replay_end):
            return
        if self.outcome == "failed":
            self._findings = []  # The job was started again, and its log goes on in the same file.
        if step < (self.step or 0):
            self._bar = None  # It belongs to an earlier run.
        self.step, self.outcome, self._shutdown = step, "", None
        for finding in self._findings:
            finding.steps_after += 1
        self._findings = [f for f in self._findings if f.steps_after < STEPS_TO_FORGET]

    def _on_failure(self, writer: Writer, line: Line, number: int) -> Finding:
        own = line.body.startswith("relax: error: ")
        self.outcome, self._replay_end = "failed", number + (0 if own else _REPLAYED)
        found = classify_relax_error(line.body.removeprefix("relax: error: ")) if own else classify(line.body)
        cause, weight = found or (UNKNOWN, Weight.CASCADE)
        writer.last = Finding(cause, max(weight, Weight.CASCADE), line, number, line.actor, list(writer.recent))
        writer.last.ends_driver = writer.last.raised = own
        writer.lines_after, writer.handled = 0, False
        return writer.last

    def _on_event(self, event: str, line: Line) -> None:
        if event == "started":
            self.forget()
        elif event == "shutdown":
            self._shutdown = self._shutdown or line
        elif event == "moved on":
            self._findings = [f for f in self._findings if not _is_startup_wait(f)]
        elif self.outcome != "failed":
            self.outcome = event
            if event == "finished":
                self._bar = None

    def _keep(self, finding: Finding) -> None:
        self._findings = [f for f in self._findings if not f.withdrawn]
        kind = (finding.cause, finding.weight, finding.raised, finding.ends_driver, 0)
        similar = sum((f.cause, f.weight, f.raised, f.ends_driver, f.steps_after) == kind for f in self._findings)
        if similar < _MAX_PER_KIND:
            self._findings.append(finding)


def _is_startup_wait(finding: Finding) -> bool:
    return finding.cause.name in _STARTUP_WAITS and not finding.raised


def _can_explain(finding: Finding) -> bool:
    return finding.weight != Weight.WARNING or finding.raised or "unknown" in finding.cause.explains


def _rank(finding: Finding) -> tuple[int, bool, int]:
    """Prefers the highest weight, then the earliest line. Among CASCADE findings, it prefers an exception."""
    return finding.weight, finding.raised and finding.weight == Weight.CASCADE, -finding.number


def _leads_to(earlier: Finding, later: Finding) -> bool:
    # Within one process, a crash or a failed clean-up is a result of the exception that was raised first.
    raised_there = earlier.raised and earlier.weight >= Weight.SYMPTOM and earlier.line.writer == later.line.writer
    if raised_there and later.cause.name in ("native_crash", "user_code_error"):
        return True
    if earlier.weight == Weight.MINOR or earlier.cause is UNKNOWN:
        return False
    if later.cause is UNKNOWN:
        # `unknown` in `explains` covers a crash with no message, not an exception that has its own.
        return later.weight <= Weight.CASCADE and _can_explain(earlier)
    if earlier.weight == Weight.WARNING and "unknown" not in earlier.cause.explains:
        return False
    return later.cause is earlier.cause or later.cause.name in earlier.cause.explains
