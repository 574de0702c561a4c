"""Trials of the real training step, and the plan that they choose."""
