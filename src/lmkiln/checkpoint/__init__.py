"""Saving an unfinished run, and finding it again."""
