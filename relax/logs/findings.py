"""Turns lines into findings: joins each writer's tracebacks, and weighs what they and other lines say."""

import re
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

from relax.logs import signals
from relax.logs.causes import CAUSES, UNKNOWN, Cause
from relax.logs.lines import Line
from relax.logs.patterns import AnyOf, FirstOf
from relax.logs.quotes import Quote


class Weight(IntEnum):
    """How much a finding says about the cause. Those from WAIT up also show that the job is not well."""

    REMARK = 0  # An error that nothing shows to be fatal.
    OMEN = 1
    WAIT = 2
    CASCADE = 3
    SYMPTOM = 4
    GUESS = 5
    SIGN = 6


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


_MATCH = FirstOf(
    ((cause, weight), getattr(cause, group))
    for group, weight in (
        ("signs", Weight.SIGN),
        ("symptoms", Weight.SYMPTOM),
        ("waits", Weight.WAIT),
        ("omens", Weight.OMEN),
    )
    for cause in CAUSES.values()
)
_GUESS = FirstOf((cause, cause.guesses) for cause in CAUSES.values())
_WORDS = FirstOf((cause, cause.words) for cause in CAUSES.values())
_OWN = FirstOf((cause, cause.own) for cause in CAUSES.values())
_CASCADE = AnyOf(signals.CASCADE)
_INNOCENT = AnyOf(signals.INLINE_REWARDS, signals.DUMP)
_SURVIVED = AnyOf(signals.SURVIVED)
_GAVE_UP = AnyOf(signals.GAVE_UP)
_ALARMED = AnyOf(signals.ALARMED)
_IGNORED = AnyOf(signals.IGNORED)
_RAY_REPORT = AnyOf(signals.RAY_REPORT)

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
_MAIN = re.compile(r"in (?:<module>|_run_module_as_main)$")
_LAST_ATTEMPT = re.compile(r"(?:attempt|retry|try) (\d+) ?(?:/|of) ?\1\b", re.IGNORECASE)
# Ray lists what may have killed a worker. The list is the same whatever did.
_SPECULATION = re.compile(r"(?:There are some potential root causes|Some common causes include).*")

_BEFORE, _AFTER = 10, 8
# How many lines of other writers may come between two of one traceback.
LONGEST_GAP = 200


def classify(text: str) -> tuple[Cause, Weight] | None:
    """What a message says by its words alone."""
    return _MATCH(_SPECULATION.sub("", text)) or ((UNKNOWN, Weight.CASCADE) if _CASCADE(text) else None)


def classify_exception(message: str, frames: list[str]) -> tuple[Cause, Weight]:
    """What an exception says by its words or, failing those, by its type and the place that raised it."""
    found = classify(message)
    if found and found[1] >= Weight.CASCADE:
        return found
    place = f"{message.replace('@', ' ')} @ {' '.join(frames[-1:])} @ {' '.join(frames[:-1])}"
    guess = found[0] if found else _GUESS(place) or _WORDS(message)
    return (guess, Weight.GUESS) if guess else (UNKNOWN, Weight.SYMPTOM)


def classify_own(message: str) -> tuple[Cause, Weight]:
    """What the message after `relax: error:` says."""
    found = classify(message)
    if found and found[1] >= Weight.SYMPTOM:
        return found
    if cause := _OWN(message):
        # A death or a stall is what the driver saw. The actor may have said why.
        return cause, Weight.SYMPTOM if cause.name in ("native_crash", "stalled") else Weight.GUESS
    if inner := _INNER.search(message):
        cause, weight = classify_exception(message[inner.start() :], [])
        return cause, max(weight, Weight.SYMPTOM)
    if _FLAG.search(message) and not re.search("failed|dropped|halted|used up", message):
        return CAUSES["bad_config"], Weight.GUESS
    return UNKNOWN, Weight.SYMPTOM


def is_innocent(line: Line) -> bool:
    return _INNOCENT(line.body)


@dataclass
class Writer:
    """Reads the lines of one process."""

    quote: Quote = field(default_factory=Quote)
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=_BEFORE))
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=12))
    statement: tuple[Line, int] | None = None
    """The `assert` in the innermost frame, and its line number."""
    header: Finding | None = None
    """Stands in for the exception until that comes, since the log may end first."""
    in_traceback: bool = False
    remote: str | None = None
    """The actor that the traceback came from, if Ray passed it on."""
    handled: bool = False
    """Whether the writer has said that it outlives the traceback that comes next."""
    excused: Cause | None = None
    """The cause that it named when it said so."""
    ignored: bool = False
    uncaught: bool = False
    last: Finding | None = None
    """The finding whose message may go on in the next lines."""
    lines_after: int = 0
    number: int = 0

    def read(self, line: Line, number: int) -> Finding | None:
        if number - self.number > LONGEST_GAP:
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
        elif "raised in its creation task" in body:
            self.uncaught = True
        self.in_traceback, self.last = True, None
        self.frames.clear()
        self._withdraw_header()
        self.header = self._finding(line, number, UNKNOWN, self._lessened(Weight.CASCADE))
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
            return self._finding(line, number, UNKNOWN, Weight.REMARK)
        statement = self.statement if traced and message.rstrip(":") == "AssertionError" else None
        if statement:
            # A bare assertion says nothing, so its code stands for its message.
            message = f"AssertionError: {statement[0].body.strip()}"
        cause, weight = classify_exception(message, frames)
        if line.level in ("info", "warning") or (not traced and self._says_it_survives(line)):
            self.handled, self.excused = True, cause
        # A remark such as "skipping" that happens to come first does not excuse a full disk.
        grave = weight == Weight.SIGN and not cause.often_benign and cause is not self.excused and not self.ignored
        finding = self._finding(line, number, cause, weight if grave else self._lessened(weight))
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
        self.handled = inherited or announces
        if is_innocent(line):
            self.ignored = self.ignored or (line.logged and body.endswith(":"))
            return None
        found = classify(body)
        self.excused = found[0] if found else None
        if found is None:
            return self._finding(line, number, UNKNOWN, Weight.REMARK) if line.level == "error" else None
        cause, weight = found
        mild = (line.level in ("info", "warning") or survives) and not _RAY_REPORT(body)
        if cause.often_benign and weight == Weight.SIGN and not (last and last.raised):
            weight, mild = Weight.SYMPTOM, mild or not (line.level == "error" or _ALARMED(body))
        if weight > Weight.WAIT and (mild or inherited or (last and last.line.level == "warning" and body[0] == " ")):
            weight = Weight.OMEN if cause is not UNKNOWN else Weight.REMARK
        if last and last.weight >= Weight.CASCADE:
            return self._refine(last, line, number, cause, weight)
        return self._finding(line, number, cause, weight)

    def _refine(self, last: Finding, line: Line, number: int, cause: Cause, weight: Weight) -> Finding | None:
        """A later line of a message can say more than its first, as NCCL's `Last error:` does."""
        order = list(CAUSES)
        sharper = weight == last.weight == Weight.SIGN and order.index(cause.name) < order.index(last.cause.name)
        if sharper and last.cause.name in cause.explains:
            last.cause, last.line, last.number = cause, line, number
            return None
        finding = self._finding(line, number, cause, weight)
        finding.actor, finding.ends_driver, finding.raised = last.actor, last.ends_driver, last.raised
        return finding

    def _says_it_survives(self, line: Line) -> bool:
        return _SURVIVED(line.body) and not (_GAVE_UP(line.body) or _LAST_ATTEMPT.search(line.body))

    def _lessened(self, weight: Weight) -> Weight:
        if self.ignored:
            return Weight.REMARK
        if self.handled and not self.uncaught:
            return Weight.OMEN if weight > Weight.CASCADE else Weight.REMARK
        return weight

    def _finding(self, line: Line, number: int, cause: Cause, weight: Weight) -> Finding:
        return Finding(cause, weight, line, number, line.actor, [*self.recent, line.text])
