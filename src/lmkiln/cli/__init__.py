"""The lmkiln command."""
