"""Megatron settings."""

from relax.config.section import Section


class MegatronSettings(Section):
    """Megatron"""
