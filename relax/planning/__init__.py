"""`relax plan`: layouts that fit a model on some GPUs, ranked by a rough step time."""
