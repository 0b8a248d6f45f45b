"""Says where a job on Ray is stuck."""

import logging
from collections.abc import Collection

from relax.jobs.stacks import Part, key_on_ray, warn_of_silence, watch_nodes
from relax.stacks import report
from relax.stacks.snapshot import Snapshot
from relax.stacks.watchdog import WATCH_SECONDS
from relax.tasks import in_background

logger = logging.getLogger(__name__)


async def watch(seconds: float = WATCH_SECONDS, only: Part | None = None) -> list[Snapshot]:
    """A failure to look must neither hide the stall, nor end a run that is only slow."""
    try:
        return warn_of_silence(await in_background(watch_nodes, [key_on_ray()], seconds, only))
    except Exception as failure:
        logger.warning("warning: the stacks could not be gathered: %s", failure)
        return []


async def explain_stall(roles: Collection[str], only: Part | None = None) -> str:
    """Logs all stacks, and looks for the culprit among the roles that the stalled work depends on."""
    processes = await watch(only=only)
    return report.explain_stall(processes, [process for process in processes if process.role in roles])
