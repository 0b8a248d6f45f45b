"""Calls the user's reward on the thread that runs the loop, where a debugger or a profiler can see it."""

import copy
import inspect
from bdb import BdbQuit

from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.rewards.functions import load_reward, path_of
from relax.rewards.results import Fault, Outcome
from relax.sample import Sample
from relax.tasks import outside_event_loop


class InProcessReward:
    """It has no time limit, since a breakpoint would use that up."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._reward, self._path = load_reward(name, settings), path_of(name, settings)
        self.style = self._reward.style
        self._interruption: RelaxError | None = None

    async def __call__(self, samples: list[Sample]) -> list[Outcome]:
        if self._interruption:
            raise self._interruption
        # As in a worker process, the function gets copies, so it cannot change what is trained.
        samples = [copy.deepcopy(sample).with_lists() for sample in samples]
        try:
            with outside_event_loop():
                result = self._reward.call(samples)
            return self._reward.outcomes(await result if inspect.isawaitable(result) else result, samples)
        except (KeyboardInterrupt, BdbQuit) as error:
            self._interruption = RelaxError(f"the reward {self._path} was interrupted.\n{Fault.of(error).detail}")
            raise self._interruption from None
        except (Exception, SystemExit) as error:
            return [Fault.of(error)] * len(samples)
