"""All that is checked and timed on a GPU. See `python -m benchmarks.gpu --help`."""
