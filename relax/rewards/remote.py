"""The `remote_rm` reward: asks a server for each sample's score."""

import asyncio
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from relax.config.rewards import RewardSettings
from relax.rewards.results import Fault
from relax.sample import Sample

MAX_ANSWER_BYTES = 2**20
RETRIED_STATUSES = {408, 425, 429, 500, 502, 503, 504}


class _Passing(Exception):
    """A failure that another try may not meet."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


class RemoteReward:
    """Messages never quote the HTTP library or the server, since either may repeat the URL's secrets."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._url = settings.rm_url or ""
        self._threads = ThreadPoolExecutor(settings.rm_concurrency)
        self._local = threading.local()

    async def score(self, _args: Any, sample: Sample) -> Any:
        body = {name: getattr(sample, name) for name in ("prompt", "response", "label", "metadata")}
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, json.dumps(body))

    def _ask(self, body: str) -> Any:
        limit, retries = self._settings.rm_timeout, self._settings.rm_retries
        deadline = time.monotonic() + 0.95 * limit  # Ahead of the grader's, which could not say what went wrong.
        tries = 0
        while True:
            tries += 1
            left = deadline - time.monotonic()
            try:
                # A request that is never answered must leave time for another.
                return self._post(body, left / 2 if tries == 1 and retries else left)
            except _Passing as failure:
                wait = max(failure.wait, min(0.25 * 2 ** min(tries, 6), limit / 10) * random.uniform(0.5, 1))
                if tries > retries or time.monotonic() + wait + 0.05 >= deadline:
                    raise self._fault(f"{failure} (tries: {tries})") from None
                time.sleep(wait)

    def _post(self, body: str, timeout: float) -> Any:
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
        headers, content = {"Content-Type": "application/json"}, b""
        try:
            # A redirect would turn the POST into a GET, or take the sample to another host.
            with self._local.session.post(
                self._url, data=body, headers=headers, timeout=max(timeout, 0.001), stream=True, allow_redirects=False
            ) as response:
                status = f"answered with HTTP status {response.status_code}"
                if response.status_code in RETRIED_STATUSES:
                    after = response.headers.get("Retry-After", "")
                    raise _Passing(status, float(after) if after.isdecimal() else 0.0)
                if response.status_code >= 300:
                    raise self._fault(status)
                for chunk in response.iter_content(2**16):
                    content += chunk
                    if len(content) > MAX_ANSWER_BYTES:
                        raise self._fault(f"answered with more than {MAX_ANSWER_BYTES:,} bytes")
        except requests.Timeout:
            raise _Passing("did not answer in time (--rm-timeout)") from None
        except (requests.RequestException, ValueError) as error:
            raise _Passing(f"could not be reached: {type(error).__name__}") from None
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            answer = None
        if isinstance(answer, dict):
            return {key: value for key, value in answer.items() if isinstance(value, int | float)}
        if not isinstance(answer, int | float):
            raise self._fault("did not answer with a JSON number or object")
        return answer

    def _fault(self, what: str) -> Fault:
        return Fault(f"at {self._settings.public_rm_url} {what}")
