"""Triton kernels that the engine and the trainer share.

In every forward kernel, a row's result is the same bit for bit whichever other rows are present. So tile sizes depend
on the model's shape and never on the batch, nothing is autotuned, and no sum is split across programs.
"""
