"""Modules that run scripts submit."""
