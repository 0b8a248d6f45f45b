"""Rewards that give a random tiny model something to learn, and the tests a hold on time."""

import asyncio
import os
import sys
from pathlib import Path


def letters(args, sample, **kwargs):
    return sum(character.isascii() and character.isalpha() for character in sample.response) / 8


async def gated(args, sample, **kwargs):
    """Waits while the number of steps in the run's `gate` file would be exceeded."""
    gate = Path(args.run_dir).with_name("gate")
    while gate.exists() and sample.group_index >= int(gate.read_text() or 0) * args.rollout_batch_size:
        await asyncio.sleep(0.02)
    return letters(args, sample)


async def breakable(args, sample, **kwargs):
    """While the run's `fault` file names one, fails in that way after the number of steps that follows."""
    folder = Path(args.run_dir).parent
    if (folder / "fault").exists():
        fault, steps = (folder / "fault").read_text().split()
        if sample.group_index >= int(steps) * args.rollout_batch_size:
            return 1.0 if fault == "solved" else quotes_secrets(args, sample)
    return await gated(args, sample) + sample.index % 4 / 100  # No group's rewards are equal by chance.


def quotes_secrets(args, sample, **kwargs):
    known = [os.environ.get(name) for name in ("PGPASSWORD", "DB_PASS", "MY_API_KEY", "DATABASE_URL")]
    print("connecting with", known, file=sys.stderr)
    raise ValueError(f"refused {known} and {args.genrm_url} with {args.algorithm_args}")


def raises_later(args, sample, **kwargs):
    if sample.group_index >= 4:
        return sample.metadata["no such key"]
    return float("nan") if sample.index == 1 else letters(args, sample)
