"""The training loop, and the wiring of its parts. It sees the roles only through `protocols`."""
