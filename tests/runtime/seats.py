"""Prints where a layout's actors would sit on the cluster at RAY_ADDRESS."""

import asyncio
import json
import sys

from relax.config.settings import Settings
from relax.jobs.connection import connect
from relax.preflight.layout import plan_layout
from relax.runtime.placement import Placer, cluster_gpus


async def seats(settings):
    placer = Placer(settings, plan_layout(settings, cluster_gpus()), private=False)
    placer.check_capacity(placer.layout)
    found = {"ranks": await placer.trainer_seats()}
    found["engines"] = [await placer.engine_seat(slot) for slot in range(placer.layout.engines)]
    placer.close()
    return {role: [[f"{seat.ip}/{gpu}" for gpu in seat.gpus] for seat in each] for role, each in found.items()}


if __name__ == "__main__":
    with connect(None):
        for text in sys.argv[1:]:
            try:
                print(json.dumps(asyncio.run(seats(Settings(**json.loads(text))))))
            except Exception as error:
                print(json.dumps(str(error)))
