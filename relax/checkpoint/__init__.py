"""Checkpoints: saved atomically, verified before use, and exported."""
