"""Rewards that give a random tiny model something to learn, and the tests a hold on time."""

import asyncio
from pathlib import Path


def letters(args, sample, **kwargs):
    return sum(character.isascii() and character.isalpha() for character in sample.response) / 8


async def gated(args, sample, **kwargs):
    """Waits while the number of steps in the run's `gate` file would be exceeded."""
    gate = Path(args.run_dir).with_name("gate")
    while gate.exists() and sample.group_index >= int(gate.read_text() or 0) * args.rollout_batch_size:
        await asyncio.sleep(0.02)
    return letters(args, sample)


def raises_later(args, sample, **kwargs):
    if sample.group_index >= 4:
        return sample.metadata["no such key"]
    return float("nan") if sample.index == 1 else letters(args, sample)
