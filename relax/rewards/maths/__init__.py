"""Rewards for mathematical answers."""

from relax.rewards.maths.rules import dapo, deepscaler, math

__all__ = ["dapo", "deepscaler", "math"]
