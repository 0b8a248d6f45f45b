"""Data files, the prompts in them, and the order in which a run takes them."""
