"""A run's report: one HTML file that needs nothing else."""

from relax.doctor.report.page import render

__all__ = ["render"]
