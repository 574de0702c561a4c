"""Hot operations: each has a plain reference, and fast versions beside it."""
