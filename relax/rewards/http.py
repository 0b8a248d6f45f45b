"""Posts JSON to a user's server, within a deadline and with retries."""

import asyncio
import contextlib
import email.utils
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
import tenacity

from relax.config.urls import without_secrets
from relax.masking import masked, masked_settings, remember
from relax.rewards.results import Fault

MAX_ANSWER_BYTES = 2**20
RETRIED_STATUSES = {408, 425, 429, 500, 502, 503, 504}


class _TransientError(Exception):
    """A failure that a retry may fix."""

    def __init__(self, reason: str, wait: float = 0.0, rate_limited: bool = False) -> None:
        super().__init__(reason)
        self.wait, self.rate_limited = wait, rate_limited


class Unreachable(Fault):
    pass


class BadRequest(Fault):
    """The server refused what the request holds. `detail` is its own reason."""


def _retry_after(header: str) -> float:
    """In seconds, from a number or a date."""
    with contextlib.suppress(ValueError):
        return seconds if math.isfinite(seconds := float(header)) else 0.0
    with contextlib.suppress(ValueError, TypeError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def _reason(content: bytes) -> str:
    """The server's explanation of a failure, taken from OpenAI's error format if it uses that."""
    reason: Any = content.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        reason = json.loads(content)
    for key in ("error", "message", "detail"):
        reason = reason.get(key, reason) if isinstance(reason, dict) else reason
    return " ".join(masked(str(reason)).split())[:300]


class JsonClient:
    """Posts JSON with retries. Its messages never quote the HTTP library's errors, which repeat the URL."""

    def __init__(
        self, url: str, seconds: float, flag: str, retries: int, concurrency: int, key: str | None = None
    ) -> None:
        self._url, self._seconds, self._flag, self._retries = url, seconds, flag, retries
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._threads = ThreadPoolExecutor(concurrency)
        self._local = threading.local()
        masked_settings({"url": url})
        remember("password", key or "")

    async def post(self, body: Any) -> Any:
        """The answer, or None if it is not JSON. Raises Fault."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, json.dumps(body))

    def _ask(self, body: str) -> Any:
        seconds = 0.95 * self._seconds  # Gives up before the pool's time-out, which could not report the cause.
        deadline, failures = time.monotonic() + seconds, list[_TransientError]()
        backoff = tenacity.wait_random_exponential(
            multiplier=0.5, max=min(16, seconds / 10), min=min(0.1, seconds / 20)
        )
        too_late = tenacity.stop_before_delay(seconds - 0.05)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            wait=lambda state: max(failures[-1].wait, backoff(state)),
            # A rate limit passes with time, so only the deadline ends those tries.
            stop=lambda state: too_late(state) or sum(not each.rate_limited for each in failures) > self._retries,
            reraise=True,
        )

        def attempt() -> Any:
            left = deadline - time.monotonic()
            try:
                # A request that is never answered must leave time for another.
                return self._post(body, left / 2 if self._retries and not failures else left)
            except _TransientError as failure:
                failures.append(failure)
                raise

        try:
            return retrying(attempt)
        except _TransientError as failure:
            kind = Unreachable if str(failure).startswith("could not be reached") else Fault
            raise kind(self.fault(f"{failure} (tries: {len(failures)})").reason) from None

    def _post(self, body: str, timeout: float) -> Any:
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
        headers, content = self._headers, b""
        try:
            # A redirect would turn the POST into a GET, or take the sample to another host.
            with self._local.session.post(
                self._url, data=body, headers=headers, timeout=max(timeout, 0.001), stream=True, allow_redirects=False
            ) as response:
                for chunk in response.iter_content(2**16):
                    content += chunk
                    if len(content) > MAX_ANSWER_BYTES:
                        raise self.fault(f"answered with more than {MAX_ANSWER_BYTES:,} bytes")
        except requests.Timeout:
            raise _TransientError(f"did not answer in time ({self._flag})") from None
        except (requests.RequestException, ValueError) as error:
            raise _TransientError(f"could not be reached: {type(error).__name__}") from None
        if (status := response.status_code) >= 300:
            problem = f"answered with HTTP status {status}: {(reason := _reason(content))}".removesuffix(": ")
            # OpenAI also answers 429 to an account without credit, and waiting does not fix that.
            if status in RETRIED_STATUSES and b"insufficient_quota" not in content:
                raise _TransientError(problem, _retry_after(response.headers.get("Retry-After", "")), status == 429)
            raise BadRequest(self.fault(problem).reason, reason) if status in (400, 422) else self.fault(problem)
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            return None

    def fault(self, what: str) -> Fault:
        return Fault(f"at {without_secrets(self._url)} {what}")
