"""Where the roles run: in this process (`local`), or on a Ray cluster (`ray`)."""
