"""Rewards for random models. Reward workers import this file, so it imports next to nothing."""

import zlib
from typing import Any


def noise(text: str) -> float:
    """Differs within a group, so that every sample has a gradient."""
    return zlib.crc32(text.encode()) / 2**32


def noisy(args: Any, sample: Any) -> float:
    return noise(sample.response)


def letters(args: Any, sample: Any) -> float:
    return sum(character.isascii() and character.isalpha() for character in sample.response) / 6
