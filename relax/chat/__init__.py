"""A model's chat format: its template, reasoning markers, tool-call syntax and stop tokens."""
