"""Follows a run from outside its job, and tells a webhook what is found."""

import html
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from relax.doctor.diagnosis import diagnose
from relax.doctor.findings import Diagnosis, Finding, FindingFilter
from relax.errors import UsageError
from relax.record import Run

logger = logging.getLogger(__name__)

PAYLOAD_VERSION = 1
TIMEOUT_S = 10
LONGEST_PAUSE_S = 300
LAST_ATTEMPTS = 3


class Watcher:
    def __init__(self, path: Path, thresholds: Mapping[str, float]) -> None:
        self.run = Run.open(path)
        self.diagnosis = Diagnosis([], {})
        self.status = "running"
        self._thresholds = thresholds

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "unknown")

    def follow(self, interval: float) -> Iterator[list[Finding]]:
        """Yields the new findings after each poll, until the run ends."""
        tail, news, first = self.run.tail(), FindingFilter(), True
        while True:
            began = time.monotonic()
            self.status = self.run.status  # Read before the rows, so that the last steps are never missed.
            update = tail.poll()
            if first or update.rows or update.resume_step is not None:
                # Diagnose the whole run again, so that the result always agrees with `relax doctor`.
                self.run, first = Run.open(self.run.path), False
                self.diagnosis = diagnose(self.run, self._thresholds)
            elif not self.run.path.is_dir():
                raise UsageError(f"{self.run.path} was removed while it was being watched.")
            if update.resume_step is not None:
                news.keep_only(self.diagnosis.findings)
            spent = time.monotonic() - began
            yield news.unreported(self.diagnosis.findings)
            if self.ended:
                return
            time.sleep(max(interval, 5 * spent))


class Webhook:
    """Posts JSON, in order. What cannot be delivered waits and is tried again. The URL is a secret and is not shown."""

    def __init__(self, url: str, run_name: str) -> None:
        try:
            parts = urlsplit(url)
            requests.Request("POST", url).prepare()
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("the webhook must be a URL that starts with http:// or https://.")
        self._url, self._run_name = url, run_name
        self._waiting: deque[dict[str, Any]] = deque()
        self._pause = self._next_try = 0.0

    def finding(self, finding: Finding) -> None:
        # Prompts and responses stay on the user's machines.
        fields = {name: value for name, value in finding.to_json().items() if name != "samples"}
        self._queue("finding", finding.line(), finding=fields)

    def ended(self, status: str) -> None:
        self._queue("end", f"the run has ended: {status}", status=status)

    def _queue(self, event: str, text: str, **details: Any) -> None:
        # Slack reads &, < and > in `text` as markup, which could mention a whole channel.
        text = html.escape(f"{self._run_name}: {text}", quote=False)
        self._waiting.append(
            {"version": PAYLOAD_VERSION, "event": event, "run": self._run_name, "text": text} | details
        )

    def send(self) -> None:
        while self._waiting and time.monotonic() >= self._next_try:
            try:
                reply = requests.post(self._url, json=self._waiting[0], timeout=TIMEOUT_S, allow_redirects=False)
            except requests.RequestException as error:
                self._back_off(type(error).__name__)  # Its message would hold the URL.
                continue
            if reply.status_code >= 500 or reply.status_code in (408, 429):
                self._back_off(f"HTTP {reply.status_code}")
                continue
            if reply.status_code >= 300:
                logger.warning("The webhook refused a message with HTTP %d. Check its URL.", reply.status_code)
            self._waiting.popleft()
            self._pause = 0.0

    def close(self) -> None:
        for attempt in range(LAST_ATTEMPTS):
            time.sleep(0.5 * attempt if self._waiting else 0)
            self._next_try = 0.0
            self.send()
        if self._waiting:
            logger.warning("Messages that never reached the webhook: %d.", len(self._waiting))

    def _back_off(self, reason: str) -> None:
        if not self._pause:
            logger.warning("The webhook did not take a message (%s). It will be tried again.", reason)
        self._pause = min(2 * self._pause or 1.0, LONGEST_PAUSE_S)
        self._next_try = time.monotonic() + self._pause
