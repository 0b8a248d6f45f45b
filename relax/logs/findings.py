"""Turns lines into findings: reassembles each process's tracebacks, and classifies them and other messages."""

import re
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

from relax.logs import signals
from relax.logs.causes import CAUSES, LIMITS, UNKNOWN, Cause
from relax.logs.frames import owner
from relax.logs.lines import Line
from relax.logs.patterns import AnyOf, FirstOf
from relax.logs.quotes import Quote


class Weight(IntEnum):
    """How strongly a finding points to the cause. WAIT and above also show that the job is unhealthy."""

    MINOR = 0  # An error with no evidence that it is fatal.
    WARNING = 1  # A problem that the job can survive.
    WAIT = 2  # A message that a stuck job repeats.
    CASCADE = 3  # A consequence of a failure elsewhere.
    SYMPTOM = 4  # A failure that several causes can produce.
    GUESS = 5  # The cause is inferred, such as from an exception's type and frames.
    DEFINITE = 6  # The message states the cause.


@dataclass
class Finding:
    cause: Cause
    weight: Weight
    line: Line
    number: int
    actor: str | None
    context: list[str]
    ends_driver: bool = False
    """Whether the driver died of it."""
    raised: bool = False
    """Whether it is an exception, and not just a message."""
    withdrawn: bool = False
    steps_after: int = 0


# The patterns that classify a message by its text alone, in order of precedence.
MESSAGE_PATTERNS = [
    *(((cause, Weight.DEFINITE), cause.definite) for cause in CAUSES.values()),
    *(((cause, Weight.SYMPTOM), cause.symptoms) for cause in CAUSES.values()),
    *(((cause, Weight.WAIT), cause.waits) for cause in CAUSES.values()),
    *(((cause, Weight.WARNING), cause.warnings) for cause in CAUSES.values()),
]
_MATCH = FirstOf(MESSAGE_PATTERNS)
_GUESS = FirstOf((cause, cause.guesses) for cause in CAUSES.values())
_OVERRIDE = FirstOf((cause, cause.overrides) for cause in CAUSES.values())
_FALLBACK = FirstOf((cause, cause.fallback) for cause in CAUSES.values())
_KEYWORDS = FirstOf((cause, cause.keywords) for cause in CAUSES.values())
_RELAX_ERROR = FirstOf((cause, cause.own) for cause in CAUSES.values())
_CASCADE = AnyOf(signals.CASCADE)
_SURVIVED = AnyOf(signals.SURVIVED)
_GAVE_UP = AnyOf(signals.GAVE_UP)
_ALARMING = AnyOf(signals.ALARMING)
_NOTICE = AnyOf(signals.NOTICE)
_IGNORED = AnyOf(signals.IGNORED)
_RAY_REPORT = AnyOf(signals.RAY_REPORT)
is_harmless = AnyOf(signals.HARMLESS, signals.DUMP)

TRACEBACK = re.compile(r"Traceback \(most recent call last\)|\bray::[\w.:<>]+\(\) \(pid=")
FRAME = re.compile(r'\s*File "[^"]+", line \d+')
EXCEPTION = re.compile(r"(?:[A-Za-z_][\w.]*\.)?(?:[A-Z_]\w*)?(?:\w(?:Error)|Exception)(?:\(\w+\))?(?::|$)")
_ANY_EXCEPTION = re.compile(r"(?:[a-z_][\w.]*\.\w+|[A-Z]\w+)(?:\(\w+\))?(?::|$)")
_STOPPED = re.compile(r"KeyboardInterrupt|SystemExit|GeneratorExit|[\w.]*\bCancelledError")
_REMOTE = re.compile(r"\bray::([\w:]+)[\w.<>]*\(\) \(pid=(\d+)(, ip=[\w.:]+)?")
_DIED = re.compile(r"\s*(class_name|pid|ip): (\S+)$")
_STACK_DUMP = re.compile(r'", line \d+ in ')  # faulthandler's frames lack the comma, and no exception follows them.
_INNER = re.compile(r"(?<=: )[\w.]*(?:Error|Exception): ")
_FLAG = re.compile(r"(?<![\w-])--[a-z]")
_ABOUT_SETTINGS = re.compile(r"--[a-z]|[^:]*(?:\.ya?ml|config\.json|settings file|run script)\b")
_STALL = re.compile(r"[^:]*(?:: it)? stalled\b")
_MAIN = re.compile(r"in (?:<module>|_run_module_as_main)$")
_LAST_ATTEMPT = re.compile(r"(?:attempt|retry|try) (\d+) ?(?:/|of) ?\1\b", re.IGNORECASE)
# Ray lists what may have killed a worker. The list is always the same, so it is no evidence.
_POSSIBLE_CAUSES = re.compile(r"(?:There are some potential root causes|Some common causes include).*")

_BEFORE, _AFTER = 10, 8
# How many lines of other writers may come between two of one traceback.
MAX_GAP = 200
_MAX_WRITERS = 512


def classify(text: str) -> tuple[Cause, Weight] | None:
    """Classifies a message by its text alone."""
    return _MATCH(_POSSIBLE_CAUSES.sub("", text)) or ((UNKNOWN, Weight.CASCADE) if _CASCADE(text) else None)


def classify_exception(message: str, frames: list[str]) -> tuple[Cause, Weight]:
    """Classifies an exception by its message or, failing that, by its type and the frames that raised it."""
    found = classify(message)
    parts = (message, " ".join([owner(frames), *frames[-1:]]), " ".join(frames[:-1]))
    place = " @ ".join(part.replace("@", " ") for part in parts)
    if not (found and found[0] in LIMITS) and (cause := _OVERRIDE(place)):
        return cause, found[1] if found and found[1] >= Weight.SYMPTOM else Weight.GUESS
    if found and found[1] >= Weight.CASCADE:
        return found
    guess = found[0] if found else _GUESS(place) or _KEYWORDS(message) or _FALLBACK(place)
    return (guess, Weight.GUESS) if guess else (UNKNOWN, Weight.SYMPTOM)


def classify_relax_error(message: str) -> tuple[Cause, Weight]:
    """Classifies the message after `relax: error:`."""
    if _STALL.match(message):  # It goes on to name functions and files, which may hold any word.
        return CAUSES["stalled"], Weight.SYMPTOM
    found, cause = classify(message), _RELAX_ERROR(message)
    if found and found[1] == Weight.DEFINITE:
        return found
    if _ABOUT_SETTINGS.match(message) and cause in (None, CAUSES["bad_data"], CAUSES["bad_config"]):
        return CAUSES["bad_config"], Weight.GUESS
    if found and found[1] >= Weight.SYMPTOM:
        return found
    if cause:
        # A crash or a stall is only the symptom that the driver saw. The actor may have logged the cause.
        return cause, Weight.SYMPTOM if cause.name in ("native_crash", "stalled") else Weight.GUESS
    if inner := _INNER.search(message):
        cause, weight = classify_exception(message[inner.start() :], [])
        return cause, max(weight, Weight.SYMPTOM)
    if _FLAG.search(message) and not re.search("failed|dropped|halted|used up", message):
        return CAUSES["bad_config"], Weight.GUESS
    return UNKNOWN, Weight.SYMPTOM


@dataclass
class Writer:
    """Reads the lines of one process."""

    quote: Quote = field(default_factory=Quote)
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_BEFORE))
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=12))
    statement: tuple[Line, int] | None = None
    """The `assert` in the innermost frame, and its line number."""
    header: Finding | None = None
    """The finding for the traceback's first line. It stands in for the exception, since the log may end first."""
    in_traceback: bool = False
    remote: str | None = None
    """The actor that the traceback came from, if Ray passed it on."""
    handled: bool = False
    """Whether the process has said that it recovers from the next traceback, as in "retrying"."""
    handled_cause: Cause | None = None
    """The cause that the process named in that message."""
    ignored: bool = False
    uncaught: bool = False
    last: Finding | None = None
    """The finding whose message may go on in the next lines."""
    lines_after: int = 0
    number: int = 0

    def read_quote(self, line: Line, number: int) -> tuple[bool, int | None]:
        """Calls `Quote.read`, and drops the open traceback or message if it turns out to have been quoted."""
        quoted, since = self.quote.read(line, number, self.in_traceback)
        if since is not None:
            self.in_traceback, self.last = False, None
        return quoted, since

    def read(self, line: Line, number: int) -> Finding | None:
        if number - self.number > MAX_GAP:
            self.in_traceback = self.handled = self.ignored = False
            self.last = None
        elif number - self.number > 3 and not self.in_traceback:
            self.handled = self.ignored = False
        self.number = number
        if not line.body.strip():
            return None
        finding = self._read(line, number)
        self.recent.append(line.text)
        if finding:
            self.last, self.lines_after = finding, 0
        return finding

    def _read(self, line: Line, number: int) -> Finding | None:
        body = line.body
        if TRACEBACK.search(body) and "\\n" not in body:
            return self._open(line, number)
        if FRAME.match(body) and not _STACK_DUMP.search(body):
            if not self.frames or not self.in_traceback:
                self.frames.clear()
                self.uncaught = self.uncaught or (line.actor is None and _MAIN.search(body) is not None)
            self.in_traceback, self.last, self.statement = True, None, None
            self.frames.append(body.strip())
            return None
        message = body.strip()
        if self.in_traceback and body[0] in " \t" and not EXCEPTION.match(message):
            if body.lstrip().startswith("assert "):
                self.statement = (line, number)
            if self.frames:
                self.frames[-1] = f"{self.frames[-1]} {body.strip()}"[:600]
            return None
        if EXCEPTION.match(message) or (self.in_traceback and _ANY_EXCEPTION.match(message) and line.level != "info"):
            return self._exception(line, number, message)
        if body[0] in " \t" and message.startswith("raise "):
            return None  # Ray has dropped the frames above it as repeats. The exception follows.
        if message.startswith(("During handling of the above", "The above exception was")):
            self.last = None
            return None
        return self._message(line, number)

    def _open(self, line: Line, number: int) -> Finding | None:
        body = line.body
        remote = _REMOTE.search(body)
        if remote:
            self.remote = f"{remote[1]} pid={remote[2]}{remote[3] or ''}"
        elif not self.in_traceback and not body.startswith("Original "):
            self.remote = None
        if line.level in ("info", "warning") or self._says_it_survives(line):
            self.handled = True
        elif "raised in its creation task" in body or "Scheduler hit an exception" in body:
            self.uncaught = True
        self.in_traceback, self.last = True, None
        self.frames.clear()
        self._withdraw_header()
        self.header = self._finding(line, number, UNKNOWN, self._downgraded(Weight.CASCADE))
        return self.header

    def _withdraw_header(self) -> None:
        if self.header:
            self.header.withdrawn, self.header = True, None

    def _exception(self, line: Line, number: int, message: str) -> Finding | None:
        traced = self.in_traceback
        frames = list(self.frames) if traced else []
        self.in_traceback = False
        self._withdraw_header()
        if _STOPPED.match(message):
            return self._finding(line, number, UNKNOWN, Weight.MINOR)
        statement = self.statement if traced and message.rstrip(":") == "AssertionError" else None
        if statement:
            # A bare assertion has no message, so its source line is used instead.
            message = f"AssertionError: {statement[0].body.strip()}"
        cause, weight = classify_exception(message, frames)
        if line.level in ("info", "warning") or (not traced and self._says_it_survives(line)):
            self.handled, self.handled_cause = True, cause
        # An unrelated "skipping" on an earlier line must not downgrade a definite cause, such as a full disk.
        severe = (
            weight == Weight.DEFINITE
            and not cause.often_benign
            and cause is not self.handled_cause
            and not self.ignored
        )
        finding = self._finding(line, number, cause, weight if severe else self._downgraded(weight))
        finding.line, finding.number = statement or (line, number)
        finding.actor, finding.raised = self.remote or line.actor, True
        finding.ends_driver = traced and line.actor is None and finding.weight >= Weight.CASCADE
        finding.ends_driver &= self.uncaught or self.remote is not None
        return finding

    def _message(self, line: Line, number: int) -> Finding | None:
        body, last = line.body, self.last
        if line.logged or self.lines_after >= _AFTER:
            last = self.last = None
        if last:
            self.lines_after += 1
            last.context.append(line.text)
            if (detail := _DIED.match(body)) and last.line.actor is None:
                named = {"class_name": "{1}", "pid": "{0} pid={1}", "ip": "{0}, ip={1}"}[detail[1]]
                last.actor = named.format(last.actor or "actor", detail[2])
        self.ignored = _IGNORED(body)
        survives = self._says_it_survives(line)
        if line.logged or not last:
            self.in_traceback = self.uncaught = self.handled = False
            self.remote = None
        inherited = self.handled and last is not None
        announces = survives and "Warning: " not in body and (line.actor is not None or line.level == "warning")
        announces = announces and (_ALARMING(body) or not _NOTICE(body))
        self.handled = inherited or announces
        if is_harmless(body):
            self.ignored = self.ignored or (line.logged and body.endswith(":"))
            return None
        found = classify(body)
        self.handled_cause = found[0] if found else None
        if found is None:
            return self._finding(line, number, UNKNOWN, Weight.MINOR) if line.level == "error" else None
        cause, weight = found
        mild = (line.level in ("info", "warning") or survives) and not _RAY_REPORT(body)
        if cause.often_benign and weight == Weight.DEFINITE and not (last and last.raised):
            weight, mild = Weight.SYMPTOM, mild or not (line.level == "error" or _ALARMING(body))
        if weight > Weight.WAIT and (mild or inherited or (last and last.line.level == "warning" and body[0] == " ")):
            weight = Weight.WARNING if cause is not UNKNOWN else Weight.MINOR
        if last and last.weight >= Weight.CASCADE:
            return self._refine(last, line, number, cause, weight)
        return self._finding(line, number, cause, weight)

    def _refine(self, last: Finding, line: Line, number: int, cause: Cause, weight: Weight) -> Finding | None:
        """A later line of a message can say more than its first, as NCCL's `Last error:` does."""
        order = list(CAUSES)
        more_specific = weight == last.weight == Weight.DEFINITE and order.index(cause.name) < order.index(
            last.cause.name
        )
        if more_specific and last.cause.name in cause.explains:
            last.cause, last.line, last.number = cause, line, number
            return None
        finding = self._finding(line, number, cause, weight)
        finding.actor, finding.ends_driver, finding.raised = last.actor, last.ends_driver, last.raised
        return finding

    def _says_it_survives(self, line: Line) -> bool:
        return _SURVIVED(line.body) and not (_GAVE_UP(line.body) or _LAST_ATTEMPT.search(line.body))

    def _downgraded(self, weight: Weight) -> Weight:
        if self.ignored:
            return Weight.MINOR
        if self.handled and not self.uncaught:
            return Weight.WARNING if weight > Weight.CASCADE else Weight.MINOR
        return weight

    def _finding(self, line: Line, number: int, cause: Cause, weight: Weight) -> Finding:
        return Finding(cause, weight, line, number, line.actor, [*self.recent, line.text])


class Writers(dict[str, Writer]):
    """Creates a Writer for each process on first use. When full, it drops the oldest."""

    def __missing__(self, name: str) -> Writer:
        if len(self) >= _MAX_WRITERS:
            del self[next(iter(self))]
        return self.setdefault(name, Writer())
