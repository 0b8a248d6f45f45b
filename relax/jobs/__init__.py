"""Forming Ray clusters, connecting to them, submitting jobs and cleaning up after them."""
