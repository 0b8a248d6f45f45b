"""Parses a log line into the process that wrote it, its level and its message."""

import re
from typing import NamedTuple

_MAX_LENGTH = 8192

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # Nearly all control codes are these, and this is far quicker.
_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    r"|(?:\ufffd|\^\[|\\x1b|\\u001b|\\033|#033)\[[0-9;]{1,12}m|\[(?:0|3\d)m"  # Colour codes, mangled by a copy.
)
_REPEAT = re.compile(r" ?\[repeated \d+x across cluster\](?: \(Ray deduplicates logs.*)?\s*$")
# What kubectl, docker, Slurm, pdsh, mpirun and torchrun put before each line, and then Ray and vLLM.
_ORIGIN = re.compile(
    r"""(?:\[pod/[^\]]+\]\ )?(?:(?:ERROR\ |INFO\ )?\d{4}-\d\d-\d\dT[\d:.]+Z\ (?:std(?:out|err)\ [FP]\ )?)?
    (?:\[?\d{4}-\d\d-\d\d[\ T][\d:.,]+\]?\ (?=\())?(?:\w{3}\ \w{3}\ [\ \d]\d\ [\d:]{8}\ \d{4}(?=\[))?
    (?P<task>\ {0,3}\d{1,4}:\ |\d+\.\d+\.\d+\.\d+:\ |\[default\d+\]:|\[\d+,\d+\](?=<std))?(?:<std(?:out|err)>:)?
    (?:\((?P<actor>[^()]{0,200}?pid=(?:\d+|gcs_server)[^()]{0,60}|(?:raylet|autoscaler|gcs_server)[^()]{0,60})\)\ ?
       (?P<inner>(?:\([^()]{0,100}?pid=\d+[^()]{0,60}\)\ ?)*))?
    (?:\[(?P<rank>rank\ ?\d+)\]:\ ?)?
    (?:\ {2,}\|\ )?  # The margin of an exception group.
    """,
    re.VERBOSE,
)
_BAR = re.compile(r"[^|]{0,100}\d%\|[^|]*\|[^\[]{0,40}\[[^\]]*\]")
_LEVELS = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_TIME = r"(?:\d{4}[-/])?\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?Z?|\d\d:\d\d:\d\d(?:[.,]\d+)?"
# One field of a logger's header. Loggers agree on the fields, but not on their order.
_FIELD = re.compile(
    rf"""(?:\[(?:{_TIME})(?:\ (?P<a>[DIWEFC])\ )?(?P<b>[^\]]{{0,80}})\]
      | (?:{_TIME})
      | \[?(?P<c>[IWEF])\d{{3,4}}\ \d\d:\d\d:\d\d\.\d+[^\]]{{0,200}}\]
      | \[?(?P<d>{_LEVELS})\b\]?
      | \[?[\w./-]{{1,100}}\.(?:py|cc|cpp):\d+(?::\w+)?\]?
    )(?:[ \t]*(?:--|[-|:])(?=\s|$))?:?[ \t]?""",
    re.VERBOSE,
)
_LATE_LEVEL = re.compile(rf"\s*(?:[\w.]{{1,60}}\s[-|]\s)?(?=\[?(?:{_LEVELS})\b)")
_NAMED_LEVEL = re.compile(rf"\b(?:{_LEVELS})\b")
_WARNING = re.compile(r"(?:\S*:\d+: )?\w*Warning: |\[?warn(?:ing)?\b|wandb: WARNING", re.IGNORECASE)


class Line(NamedTuple):
    text: str
    """The whole line, without colour and control codes."""
    actor: str | None
    """Such as `Trainer pid=7, ip=10.0.0.2` or `rank3`. None for the job's driver."""
    writer: str
    """Tells apart the processes whose lines are interleaved."""
    level: str
    """`info`, `warning`, `error`, or empty where the line does not say."""
    logged: bool
    """Whether the line has a logger's header, which a bare `print` lacks."""
    body: str
    """What is left after the prefixes and the header, with its indentation."""
    repeated: bool
    """Whether this is Ray's summary of duplicate lines, which comes seconds after they were written."""


def shorten(text: str, limit: int) -> str:
    """Cuts out the middle of a text that is longer than `limit`."""
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def parse(text: str) -> Line:
    text = body = _strip_control_codes(shorten(text, _MAX_LENGTH)).rstrip()
    repeat = _REPEAT.search(text) if "across cluster]" in text else None
    if repeat:
        body = text[: repeat.start()]
    # A progress bar leaves its line open, so the next message lands behind it.
    if "%|" in body and (bar := _BAR.match(body)) and body[bar.end() :].lstrip().startswith("("):
        body = body[bar.end() :].lstrip()
    origin = _ORIGIN.match(body)
    assert origin is not None
    body = body[origin.end() :]
    if "%|" in body and (bar := _BAR.match(body)) and body[bar.end() :].strip():
        body = body[bar.end() :].lstrip()
    level, end = _header(body)
    body = body[end:]
    if not level and _WARNING.match(body):
        level = "warning"
    writer = "".join(part or "" for part in origin.groups())
    return Line(text, origin["actor"] or origin["rank"], writer, level, end > 0, body, repeat is not None)


def parse_all(raw: bytes, whole: bool = False) -> list[Line]:
    """Splits `raw` at carriage returns and parses each part. Long parts are shortened, unless `whole` is set."""
    lines: list[Line] = []
    for part in raw.decode(errors="replace").rstrip("\r\n").split("\r"):
        if lines and not part:
            continue
        line = parse(part)
        if whole and len(part) > _MAX_LENGTH:
            line = line._replace(text=_strip_control_codes(part))
        if lines and lines[0].actor and not line.writer:
            # Ray's prefix stands before the first part only.
            first = lines[0]
            line = line._replace(text=f"({first.actor}) {line.text}", actor=first.actor, writer=first.writer)
        lines.append(line)
    return lines


def _strip_control_codes(text: str) -> str:
    text = _COLOUR.sub("", text)
    return text if text.isprintable() and "[0m" not in text else _CONTROL.sub("", text)


def _header(body: str) -> tuple[str, int]:
    """The level that a logger's header gives, and where the header ends."""
    letter, end = "", 0
    while field := _FIELD.match(body, end):
        inside = _NAMED_LEVEL.search(field["b"]) if field["b"] else None
        letter = letter or field["a"] or field["c"] or field["d"] or (inside[0] if inside else "")
        end = field.end()
        if not letter and (late := _LATE_LEVEL.match(body, end)):
            end = late.end()
    return {"": "", "D": "info", "I": "info", "W": "warning"}.get(letter[:1], "error"), end
