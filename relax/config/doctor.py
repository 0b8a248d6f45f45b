"""Doctor settings."""

from relax.config.section import Section


class DoctorSettings(Section):
    """Doctor"""
