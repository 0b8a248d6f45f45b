"""The table of causes. A new cause is one entry in `cluster.py` or `job.py`.

Where a message fits two entries, the earlier one wins: running out of memory inside NCCL is `cuda_oom`.
"""

from relax.logs.causes.cluster import CLUSTER
from relax.logs.causes.entry import Cause
from relax.logs.causes.job import JOB

UNKNOWN = Cause(
    "unknown",
    "This failure fits no known cause. Start from the line shown, and read what came before it with `relax logs`.",
)
CAUSES = {cause.name: cause for cause in (*CLUSTER, *JOB, UNKNOWN)}

__all__ = ["CAUSES", "UNKNOWN", "Cause"]
