"""Tensor and pipeline parallelism: how the built-in transformer is split between ranks."""
