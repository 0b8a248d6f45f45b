"""Kernels in C for the Llama family on a CPU. They are compiled for the processor at hand, and are optional."""
