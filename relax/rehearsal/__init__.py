"""Runs a shrunken copy of a GPU job on this CPU, and says what that proves."""

from relax.rehearsal.rehearsal import Rehearsal

__all__ = ["Rehearsal"]
