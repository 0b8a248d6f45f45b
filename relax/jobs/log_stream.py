"""A job's log, as the bytes that it wrote.

We poll the file from a byte offset, so a dropped connection loses and repeats nothing. Ray's two ways of following a
log are both unfit. The job API reads text, and fails at the first byte that is not UTF-8. A stream from the state API
is never released once its file stops growing, and a hundred of those lock everyone out of that API.
"""

import logging
import time
from collections.abc import Iterator
from urllib.parse import quote

import requests

from relax.errors import RelaxError
from relax.jobs.client import Cluster, JobState
from relax.jobs.head import Unreachable

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
RECONNECT_SECONDS = 600
LOCAL_RECONNECT_SECONDS = 10  # There is no network to come back: the cluster is gone.
REFETCH_BYTES_PER_SECOND = 500_000
LONGEST_HELD_LINE = 1 << 20


class _Reader:
    def __init__(self, cluster: Cluster, offset: int) -> None:
        self.cluster, self.offset = cluster, offset
        # The agent on the job's node serves a range of the file. The dashboard, all that a tunnel reaches, only all.
        self.ranges = cluster.is_direct

    def _open(self, job: JobState) -> requests.Response:
        name = f"job-driver-{job.id}.log"
        if self.ranges and job.agent_url:
            try:
                wanted = {"Range": f"bytes={self.offset}-"}
                response = self.cluster.download(f"{job.agent_url}/logs/{quote(name)}", headers=wanted)
                if response.status_code in (206, 416):
                    return response
                response.close()
            except requests.RequestException:
                self.ranges = self.offset > 0  # If it has never answered, a firewall is in the way.
        query = {"node_id": job.node_id or "", "filename": name, "lines": "-1", "timeout": "3600"}
        return self.cluster.download(f"{self.cluster.url}/api/v0/logs/file", query=query)

    def news(self, job: JobState) -> Iterator[bytes]:
        """What the file has gained."""
        try:
            with self._open(job) as response:
                if response.status_code == 416:
                    return
                if not response.ok:
                    reason = response.text.strip().rpartition("\n")[2]
                    raise Unreachable(f"the cluster at {self.cluster.address} cannot serve it: {reason}")
                known = 0 if response.status_code == 206 else self.offset
                for chunk in response.iter_content(1 << 18):
                    new, known = chunk[known:], max(known - len(chunk), 0)
                    self.offset += len(new)
                    if new:
                        yield new
        except requests.RequestException:
            raise Unreachable(f"the connection to {self.cluster.url} broke.") from None

    def pause(self) -> float:
        """Seconds until it is fair to ask again."""
        return 0 if self.ranges else min(self.offset / REFETCH_BYTES_PER_SECOND, 60)


def raw_log(cluster: Cluster, job_id: str, *, follow: bool, skip: int = 0) -> Iterator[bytes]:
    """The log after its first `skip` bytes. With `follow`, until the job ends, with b"" between looks at it."""
    patience = RECONNECT_SECONDS if follow and not cluster.is_local else LOCAL_RECONNECT_SECONDS
    reader = _Reader(cluster, skip)
    due, lost_at, warned = 0.0, None, False
    while True:
        try:
            job = cluster.job(job_id)  # Asked first, so that the log of an ended job is read in full.
            last = job.ended or not follow
            if job.node_id and (last or time.monotonic() >= due):
                yield from reader.news(job)
                due = time.monotonic() + reader.pause()
            if last:
                return
            lost_at, warned = None, False
            yield b""
        except Unreachable as error:
            lost_at = lost_at or time.monotonic()
            waited = time.monotonic() - lost_at
            if waited > patience:
                raise RelaxError(f"gave up on the log of job {job_id} after {waited:.0f} s: {error}") from None
            if waited > 2 and not warned:
                log.warning("Lost contact with the cluster. Trying again for up to %d s.", patience)
                warned = True
        time.sleep(POLL_SECONDS)


def whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Regroups chunks so that each ends with a line, unless that line is very long. Empty chunks pass through."""
    held = b""
    for chunk in chunks:
        held += chunk
        end = len(held) if len(held) > LONGEST_HELD_LINE and b"\n" not in chunk else held.rfind(b"\n") + 1
        if end or not chunk:
            yield held[:end]
            held = held[end:]
    if held:
        yield held


def job_log(address: str | None, job_id: str, *, follow: bool) -> Iterator[bytes]:
    """A job's log in whole lines, none lost or repeated if the connection drops.

    With `follow`, it ends when the job does, and yields b"" twice a second while the job is silent.
    """
    return whole_lines(raw_log(Cluster(address), job_id, follow=follow))
