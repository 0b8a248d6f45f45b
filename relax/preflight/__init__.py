"""Everything that can be found out about a run before Ray starts."""
