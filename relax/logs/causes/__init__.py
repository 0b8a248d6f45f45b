"""The table of causes. A new cause is one entry in a module here.

Where a message fits two entries, the earlier one wins: running out of memory inside NCCL is `cuda_oom`.
"""

from relax.logs.causes.cluster import CLUSTER
from relax.logs.causes.crashes import CRASHES
from relax.logs.causes.entry import Cause
from relax.logs.causes.job import JOB
from relax.logs.causes.limits import LIMITS
from relax.logs.causes.scheduling import SCHEDULING
from relax.logs.causes.training import TRAINING
from relax.logs.causes.weights import WEIGHTS

UNKNOWN = Cause(
    "unknown",
    "This failure fits no known cause. Start from the line shown, and read what came before it with `relax logs`. "
    "If it was raised inside a framework, search that project's issues for it, and try its latest release.",
)
CAUSES = {cause.name: cause for cause in (*LIMITS, *SCHEDULING, *CLUSTER, *WEIGHTS, *CRASHES, *TRAINING, *JOB, UNKNOWN)}

__all__ = ["CAUSES", "LIMITS", "UNKNOWN", "Cause"]
