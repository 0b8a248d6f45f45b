"""Rewards settings."""

from relax.config.section import Section


class RewardSettings(Section):
    """Rewards"""
