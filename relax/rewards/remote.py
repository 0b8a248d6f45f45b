"""The `remote_rm` reward: asks a server for each sample's score."""

from typing import Any

from relax.config.rewards import RewardSettings
from relax.rewards.http import JsonClient
from relax.sample import Sample


class RemoteReward:
    def __init__(self, s: RewardSettings) -> None:
        self._client = JsonClient(s.rm_url or "", s.rm_timeout, "--rm-timeout", s.rm_retries, s.rm_concurrency)

    async def score(self, _args: Any, sample: Sample) -> Any:
        body = {name: getattr(sample, name) for name in ("prompt", "response", "label", "metadata")}
        answer = await self._client.post(body)
        if isinstance(answer, dict):
            return {key: value for key, value in answer.items() if isinstance(value, int | float)}
        if not isinstance(answer, int | float):
            raise self._client.fault("did not answer with a JSON number or object")
        return answer
