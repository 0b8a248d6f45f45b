"""Reads job logs: `filter` drops the noise, and `triage` names the cause of a failure."""
