"""Reads a job's log as raw bytes.

We poll the file from a byte offset, so a dropped connection loses and repeats nothing. Ray's two ways of following a
log are both unsuitable. The job API reads text, and fails at the first byte that is not UTF-8. A stream from the state
API is never released once its file stops growing, and a hundred of those lock everyone out of that API.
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
LOCAL_RECONNECT_SECONDS = 10  # No network outage can explain a silent local cluster, so it is probably gone.
REFETCH_BYTES_PER_SECOND = 500_000
MAX_BUFFERED_LINE = 1 << 20


class _Reader:
    def __init__(self, cluster: Cluster, offset: int) -> None:
        self.cluster, self.offset = cluster, offset
        # The agent on the job's node serves byte ranges. A tunnel reaches only the dashboard, which sends whole files.
        self.use_ranges = cluster.is_direct

    def _open(self, job: JobState) -> requests.Response:
        name = f"job-driver-{job.id}.log"
        if self.use_ranges and job.agent_url:
            try:
                wanted = {"Range": f"bytes={self.offset}-"}
                response = self.cluster.download(f"{job.agent_url}/logs/{quote(name)}", headers=wanted)
                if response.status_code in (206, 416):
                    return response
                response.close()
            except requests.RequestException:
                self.use_ranges = self.offset > 0  # If it has never answered, a firewall is in the way.
        query = {"node_id": job.node_id or "", "filename": name, "lines": "-1", "timeout": "3600"}
        return self.cluster.download(f"{self.cluster.url}/api/v0/logs/file", query=query)

    def read_new(self, job: JobState) -> Iterator[bytes]:
        """Yields the bytes that were appended since the last call."""
        try:
            with self._open(job) as response:
                if response.status_code == 416:
                    return
                if not response.ok:
                    reason = response.text.strip().rpartition("\n")[2]
                    raise Unreachable(f"the cluster at {self.cluster.address} cannot serve it: {reason}")
                to_skip = 0 if response.status_code == 206 else self.offset
                for chunk in response.iter_content(1 << 18):
                    new, to_skip = chunk[to_skip:], max(to_skip - len(chunk), 0)
                    self.offset += len(new)
                    if new:
                        yield new
        except requests.RequestException:
            raise Unreachable(f"the connection to {self.cluster.url} broke.") from None

    def delay(self) -> float:
        """Seconds to wait before the next read. This limits the bandwidth spent on fetching the whole file again."""
        return 0 if self.use_ranges else min(self.offset / REFETCH_BYTES_PER_SECOND, 60)


def raw_log(cluster: Cluster, job_id: str, *, follow: bool, skip: int = 0) -> Iterator[bytes]:
    """Yields the log after its first `skip` bytes. With `follow`, polls until the job ends, yielding b"" each time."""
    timeout = RECONNECT_SECONDS if follow and not cluster.is_local else LOCAL_RECONNECT_SECONDS
    reader = _Reader(cluster, skip)
    due, lost_at, warned = 0.0, None, False
    while True:
        try:
            job = cluster.job(job_id)  # Asked first, so that the log of an ended job is read in full.
            last = job.ended or not follow
            if job.node_id and (last or time.monotonic() >= due):
                yield from reader.read_new(job)
                due = time.monotonic() + reader.delay()
            if last:
                return
            lost_at, warned = None, False
            yield b""
        except Unreachable as error:
            lost_at = lost_at or time.monotonic()
            waited = time.monotonic() - lost_at
            if waited > timeout:
                raise RelaxError(f"gave up on the log of job {job_id} after {waited:.0f} s: {error}") from None
            if waited > 2 and not warned:
                log.warning("Lost contact with the cluster. Trying again for up to %d s.", timeout)
                warned = True
        time.sleep(POLL_SECONDS)


def whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Regroups chunks so that each ends with a line, unless that line is very long. Empty chunks pass through."""
    buffer = b""
    for chunk in chunks:
        buffer += chunk
        end = len(buffer) if len(buffer) > MAX_BUFFERED_LINE and b"\n" not in chunk else buffer.rfind(b"\n") + 1
        if end or not chunk:
            yield buffer[:end]
            buffer = buffer[end:]
    if buffer:
        yield buffer


def job_log(address: str | None, job_id: str, *, follow: bool) -> Iterator[bytes]:
    """A job's log in whole lines, none lost or repeated if the connection drops.

    With `follow`, it ends when the job does, and yields b"" twice a second while the job is silent.
    """
    return whole_lines(raw_log(Cluster(address), job_id, follow=follow))
