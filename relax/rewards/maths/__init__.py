"""Rewards for mathematical answers."""

from relax.rewards.maths.rules import dapo, deepscaler, math, openr1mm

__all__ = ["dapo", "deepscaler", "math", "openr1mm"]
