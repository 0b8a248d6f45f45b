"""A job's log, as the bytes that it wrote.

Ray's job API reads logs as text, and fails at the first byte that is not UTF-8. Its state API serves the file itself,
always from the start, so after a reconnection we drop as many bytes as we already have.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Generator, Iterator

import aiohttp

from relax.errors import RelaxError
from relax.jobs.client import Cluster, JobState
from relax.jobs.head import Unreachable

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RECONNECT_SECONDS = 600
LOCAL_RECONNECT_SECONDS = 10  # There is no network to come back: the cluster is gone.
SILENCE_SECONDS = 300  # A connection can die without a sign, so a silent one is replaced.
LONGEST_HELD_LINE = 1 << 20


def _download(cluster: Cluster, job: JobState, *, live: bool) -> Generator[bytes, None, None]:
    """The file from its start, with b"" for each second of silence. A live download has no end."""
    url = f"{cluster.url}/api/v0/logs/{'stream' if live else 'file'}"
    query = {"node_id": job.node_id or "", "filename": f"job-driver-{job.id}.log", "lines": "-1", "timeout": "3600"}

    async def connect() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(headers=cluster.headers, timeout=aiohttp.ClientTimeout(sock_connect=10))

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        session = loop.run_until_complete(connect())
        try:
            response = loop.run_until_complete(asyncio.wait_for(session.get(url, params=query), 60))
            if response.status != 200:
                reason = loop.run_until_complete(response.text()).strip().rpartition("\n")[2]
                raise Unreachable(f"the cluster at {cluster.address} cannot serve the log of job {job.id}: {reason}")
            heard = time.monotonic()
            while not response.content.at_eof():
                try:
                    chunk = loop.run_until_complete(asyncio.wait_for(response.content.readany(), POLL_SECONDS))
                    heard = time.monotonic()
                except TimeoutError:
                    if time.monotonic() - heard > SILENCE_SECONDS:
                        if live:
                            return
                        raise
                    chunk = b""
                yield chunk
        except (aiohttp.ClientError, OSError):
            raise Unreachable(f"the connection to {cluster.url} broke.") from None
        finally:
            loop.run_until_complete(session.close())


def raw_log(cluster: Cluster, job_id: str, *, follow: bool, skip: int = 0) -> Iterator[bytes]:
    """The log after its first `skip` bytes. With `follow`, until the job ends, with b"" while it is silent."""
    patience = RECONNECT_SECONDS if follow and not cluster.is_local else LOCAL_RECONNECT_SECONDS
    lost_at = None
    while True:
        try:
            job = cluster.job(job_id)
            live = follow and not job.ended
            if job.node_id is not None:
                position, checked = 0, time.monotonic()
                with contextlib.closing(_download(cluster, job, live=live)) as chunks:
                    for chunk in chunks:
                        new = chunk[max(skip - position, 0) :]
                        position += len(chunk)
                        skip += len(new)
                        if position >= skip:
                            lost_at = None
                        if new or (live and not chunk):
                            yield new
                        if live and time.monotonic() - checked >= POLL_SECONDS:
                            if cluster.job(job_id).ended:
                                break  # Only the finished file says where the log ends.
                            checked = time.monotonic()
            if not live:
                return
            time.sleep(POLL_SECONDS / 4)
            if job.node_id is None:
                yield b""
        except Unreachable as error:
            lost_at = lost_at or time.monotonic()
            waited = time.monotonic() - lost_at
            if waited > patience:
                raise RelaxError(f"gave up on the log of job {job_id} after {waited:.0f} s: {error}") from None
            if 2 <= waited < 2 + POLL_SECONDS:
                log.warning("Lost contact with the cluster. Trying again for up to %d s.", patience)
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

    With `follow`, it ends when the job does, and yields b"" about once a second while the job is silent.
    """
    return whole_lines(raw_log(Cluster(address), job_id, follow=follow))
