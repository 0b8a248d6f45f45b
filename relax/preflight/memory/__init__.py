"""Estimates the memory of a job, and judges whether it fits its GPUs."""

from relax.preflight.memory.verdict import check_memory

__all__ = ["check_memory"]
