"""Shared storage: the remote, the records of results, and the mirror of checkpoints."""
