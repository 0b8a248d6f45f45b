"""The torch back end, for any Hugging Face causal language model, on the CPU or one GPU."""
