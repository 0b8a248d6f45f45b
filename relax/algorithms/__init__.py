"""Advantages, losses and schedules: tensors in, tensors out."""
