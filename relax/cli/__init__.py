"""The `relax` command: one thin file a command family."""
