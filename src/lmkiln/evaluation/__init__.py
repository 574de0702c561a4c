"""Scores and samples of a finished model."""
