"""The torch modules that Relax puts into Megatron's layers, and the spec that places them."""
