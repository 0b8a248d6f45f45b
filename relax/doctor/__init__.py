"""Finds what is going wrong in a run, from its recorded metrics."""

from relax.config.doctor import Thresholds
from relax.doctor.attach import attach
from relax.doctor.diagnosis import diagnose
from relax.doctor.findings import Diagnosis, Evidence, Finding, Severity, Solved
from relax.doctor.live import LiveDoctor

__all__ = ["Diagnosis", "Evidence", "Finding", "LiveDoctor", "Severity", "Solved", "Thresholds", "attach", "diagnose"]
