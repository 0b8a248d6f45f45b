"""The Megatron-Core trainer. `architecture`, `layout` and `environment` need neither Megatron nor torch."""
