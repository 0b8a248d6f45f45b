"""Prints where a layout's actors would sit on the cluster at RAY_ADDRESS."""

import asyncio
import json
import sys

from relax.config.settings import Settings
from relax.jobs.connection import connect
from relax.runtime.ray.placement import Placer, cluster_gpus
from relax.training.layout import plan_layout


async def placements(settings):
    placer = Placer(settings, plan_layout(settings, cluster_gpus()), private=False)
    placer.check_capacity(placer.layout)
    found = {"ranks": await placer.place_trainer()}
    found["engines"] = [await placer.place_engine(slot) for slot in range(placer.layout.engines)]
    found["judges"] = [await placer.place_reward_model(each.role, each.gpus, 0) for each in placer.layout.served]
    placer.close()
    return {
        role: [[f"{part.ip}/{gpu}" for part in (first, *first.followers) for gpu in part.gpus] for first in each]
        for role, each in found.items()
    }


if __name__ == "__main__":
    with connect(None):
        for text in sys.argv[1:]:
            try:
                print(json.dumps(asyncio.run(placements(Settings(**json.loads(text))))))
            except Exception as error:
                print(json.dumps(str(error)))
