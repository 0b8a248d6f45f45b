"""A package, so that the `laptop` cluster ends with these tests: idle, it takes a fifth of a core."""
