"""Readers of the files that people have. Each yields documents, and reports what it skips."""
