"""Recording settings."""

from relax.config.section import Section


class RecordingSettings(Section):
    """Recording"""
