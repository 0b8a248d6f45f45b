"""Finds where a job's processes are, and which one holds up the others. Imports neither torch nor Ray."""
